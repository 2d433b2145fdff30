"""What the versions of a tool or a block show: which differences between two releases are edits, and which chance."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from prefixwatch._lineage.edits import Hunk
from prefixwatch._lineage.templates import Template
from prefixwatch._model.openings import OpeningPart, Sample
from prefixwatch._text.segments import keys_of

HABIT = 3  # how often something must happen before it is taken to be more than chance
_KEY_BYTES = 4


@dataclass
class Versions:
    """A tool or a block in one release. None stands for the lack of it."""

    template: Template
    part: OpeningPart | None  # the version that is set beside the other release's
    by_sample: Mapping[Sample, OpeningPart | None]  # for the template's witnesses, and perhaps others
    habits: Set[int] = frozenset()  # clauses that are known to vary

    @cached_property
    def keys(self) -> Sequence[int]:
        return keys_in(self.part)

    @cached_property
    def parts(self) -> set[OpeningPart | None]:
        return {self.by_sample[sample] for sample in self.template.samples}

    @cached_property
    def ever(self) -> set[int]:
        return set().union(*map(keys_in, self.parts))

    @cached_property
    def witnessed(self) -> set[bytes]:
        """The clauses of each version that a witness has."""
        return {_with_edges(self.by_sample[sample]) for sample in self.template.witnesses}

    @cached_property
    def fixed(self) -> set[int]:
        return {key for key in self.keys if key not in self.habits}.intersection(*map(keys_of, self.witnessed))

    @cached_property
    def exact(self) -> list[Sequence[int]]:
        """The keys of `part`, and then of each version, with their times and dates as they were sent."""
        return [keys_of(part.exact or part.clauses) for part in (self.part, *self.parts) if part]

    def run_at(self, place: range) -> bytes:
        """Return the keys of the clauses in this place, between those of their neighbours."""
        return _with_edges(self.part)[_KEY_BYTES * place.start : _KEY_BYTES * (place.stop + 2)]

    def is_steady_at(self, place: range) -> bool:
        run = self.run_at(place)
        return all(run in version for version in self.witnessed)


def keys_in(part: OpeningPart | None) -> Sequence[int]:
    return keys_of(part.clauses if part else b"")


def _with_edges(part: OpeningPart | None) -> bytes:
    return bytes(_KEY_BYTES) + (part.clauses if part else b"") + bytes(_KEY_BYTES)


def would_have_varied(steady: Sequence[Sample], varying: Sequence[Sample], versions: int) -> bool:
    """Whether the one release was sampled often enough to show a variation like the other's, with so many versions."""
    enough = min(HABIT, versions)
    ours, theirs = (sum(sample.conversations for sample in samples) for samples in (steady, varying))
    return sum(sample.turns for sample in steady) >= enough and ours >= enough * theirs / versions


def is_edit(hunk: Hunk, old: Versions, new: Versions) -> bool:
    """Whether a difference between two versions is one between their releases.

    It is if neither release varies there, or if one release always has something there that the other never has.
    """
    sides = (old, hunk.old, new), (new, hunk.new, old)
    is_habit = any(side.keys[at] in side.habits for side, place, _ in sides for at in place)
    if not is_habit and old.is_steady_at(hunk.old) and new.is_steady_at(hunk.new):
        return True
    for side, place, other in sides:
        has_own_clause = any(side.keys[at] in side.fixed and side.keys[at] not in other.ever for at in place)
        is_shared_run = any(side.run_at(place) in _with_edges(part) for part in other.parts)
        has_own_run = side.is_steady_at(place) and not (is_habit or is_shared_run)
        is_sampled = would_have_varied(side.template.witnesses, other.template.witnesses, len(other.witnessed))
        if is_sampled and (has_own_clause or has_own_run):
            return True
    return False


def trimmed(hunk: Hunk, old: Versions, new: Versions) -> Hunk:
    """Leave out the clauses at either end of an edit that vary in both releases."""
    gone, came = hunk
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while gone and came and old.keys[gone[end]] not in old.fixed and new.keys[came[end]] not in new.fixed:
            gone, came = gone[rest], came[rest]
    return Hunk(gone, came) if gone or came else hunk


def ticking_version(steady: Versions, ticking: Versions) -> OpeningPart | None:
    """Return one of the other versions, if a time or an id that is fixed in the one release varies in the other."""
    texts = {part for part in ticking.parts if part and keys_in(part) == steady.keys}
    if len(steady.parts) > 1 or len(texts) < HABIT:
        return None
    is_shown = would_have_varied(steady.template.samples, ticking.template.samples, len(texts))
    return min(texts - steady.parts, key=lambda part: part.item.digest) if is_shown else None


def changed_times(hunks: Sequence[Hunk], old: Versions, new: Versions) -> Iterator[Hunk]:
    """Yield the times, dates and ids between these hunks that one release always has, and the other never."""

    def alone_has(side: Versions, at: int, other: Versions) -> bool:
        key = side.exact[0][at]
        return all(key in keys for keys in side.exact) and not any(key in keys for keys in other.exact)

    for was, now in unchanged(hunks, len(old.keys), len(new.keys)):
        if old.exact[0][was] != new.exact[0][now] and (alone_has(old, was, new) or alone_has(new, now, old)):
            yield Hunk(range(was, was + 1), range(now, now + 1))


def unchanged(hunks: Sequence[Hunk], *lengths: int) -> Iterator[tuple[int, int]]:
    """Return the old and the new position of all that lies between the hunks, in two lists of these lengths."""
    old, new = (sorted(set(range(lengths[side])).difference(*(hunk[side] for hunk in hunks))) for side in (0, 1))
    return zip(old, new, strict=True)
