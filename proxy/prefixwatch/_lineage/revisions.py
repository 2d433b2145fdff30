"""What changed in a template from one release to the next. What varies within both releases is no change."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence, Set
from difflib import SequenceMatcher
from itertools import zip_longest
from math import factorial
from typing import Literal, NamedTuple

from prefixwatch._lineage import versions
from prefixwatch._lineage.edits import Edit, Hunk, align_keys, edits_in_fingerprints, edits_in_texts
from prefixwatch._lineage.habits import Habits, habits_in
from prefixwatch._lineage.templates import Pair, Template, best_matches, likeness
from prefixwatch._lineage.versions import HABIT, Versions, keys_in
from prefixwatch._model.openings import MARKERS, MODEL, OpeningPart, Sample
from prefixwatch._text import clauses

Subject = Literal["model", "settings", "markers", "templates", "tools", "instructions"]
# `volatile` was the same in every request and now varies, and `steady` is the reverse.
# `dated` differs only in what may be a clock, and `varied` only where a release varies anyway.
How = Literal["added", "removed", "edited", "moved", "volatile", "steady", "dated", "varied"]

_MANY = 8  # so many conversations show by themselves what varies in a template


class Revision(NamedTuple):
    """One difference between two releases."""

    section: Subject
    how: How
    name: str = ""  # of the tool or the setting
    old: OpeningPart | None = None
    new: OpeningPart | None = None
    number: int = 0  # of a block among the instructions, from 1
    hunks: Sequence[Hunk] = ()  # the clauses that changed, where others differ too
    before: tuple[str, ...] = ()  # the values of a setting. An empty one is its default
    after: tuple[str, ...] = ()
    is_certain: bool = True  # False if the traffic does not show that the release made this difference

    @property
    def identity(self) -> Hashable:
        """A value that is equal for the same change in several templates."""
        was, now = (tuple(keys_in(part)) for part in (self.old, self.new))
        changed = tuple((was[gone.start : gone.stop], now[came.start : came.stop]) for gone, came in self.hunks)
        return self._replace(old=None, new=None, hunks=()), changed or (was, now)

    def edits(self, old_text: str | None, new_text: str | None) -> Iterator[Edit]:
        """Yield the changed places, given the texts as far as they are kept."""
        if old_text is not None and new_text is not None:
            # The hunks count clauses, so they hold only for texts that are cut as they were when they were stored.
            sides = ((self.old, old_text), (self.new, new_text))
            fit = all(part and len(keys_in(part)) == len(clauses.cut(text)) for part, text in sides)
            yield from edits_in_texts(old_text, new_text, self.hunks if fit else ())
        elif self.old and self.new:
            yield from edits_in_fingerprints(self.old.clauses, self.new.clauses, self.hunks)


def revisions(pairs: Sequence[Pair]) -> Iterator[tuple[Pair, Revision]]:
    """Yield the differences in the templates that both releases have."""
    all_habits = habits_in(pairs)
    for pair in (pair for pair in pairs if pair.is_in_both):
        habits, (old, new) = all_habits if pair.conversations < _MANY else Habits(), _nearest_samples(pair)
        found = *_of_settings(pair, habits), *_of_tools(pair, old, new, habits), *_of_blocks(pair, old, new, habits)
        yield from ((pair, revision) for revision in found)


def _nearest_samples(pair: Pair) -> tuple[Sample, Sample]:
    """Return a similar sample from each release, and if possible one that the other release has not sent."""
    old, new = pair.old.samples, pair.new.samples
    in_both = {sample.keys for sample in old} & {sample.keys for sample in new}
    start = next((sample for sample in (*new, *old) if sample.keys not in in_both), new[0])
    nearest = max(old, key=lambda sample: likeness(sample.keys, start.keys))
    return nearest, start if start in new else max(new, key=lambda sample: likeness(sample.keys, nearest.keys))


def _of_settings(pair: Pair, habits: Habits) -> Iterator[Revision]:
    for name in sorted(pair.old.settings | pair.new.settings):
        was, now = (template.values(name) for template in pair)
        if was and now and was != now:
            section: Subject = "model" if name == MODEL else "markers" if name.startswith(MARKERS) else "settings"
            how: How = "added" if was == {""} else "removed" if now == {""} else "edited"
            is_certain = any((name, value) not in habits.settings for value in was ^ now) and _is_shown(pair, name)
            before, after = tuple(sorted(was)), tuple(sorted(now))
            yield Revision(section, how, name.removeprefix(MARKERS), before=before, after=after, is_certain=is_certain)


def _is_shown(pair: Pair, name: str) -> bool:
    """Whether the values of a setting differ by more than chance."""
    was, now = (template.values(name) for template in pair)
    if name != MODEL and "" not in was | now and len(was ^ now) > max(HABIT, len(was & now)):
        return False  # Each request may have a value of its own.

    def is_overdue(values: Set[str], own: Template, other: Template) -> bool:
        sent = Template(opening for opening in own.openings if (opening.settings or {}).get(name, "") in values)
        return sent.is_overdue(own, other)

    return was.isdisjoint(now) or is_overdue(was - now, *pair) or is_overdue(now - was, pair.new, pair.old)


def _of_tools(pair: Pair, old: Sample, new: Sample, habits: Habits) -> Iterator[Revision]:
    by_name = {sample: _by_name(sample) for template in pair for sample in template.witnesses}
    for name in by_name[old] | by_name[new]:
        parts = {sample: tools.get(name) for sample, tools in by_name.items()}
        sides = Versions(pair.old, parts[old], parts), Versions(pair.new, parts[new], parts)
        yield from (found._replace(name=name[0]) for found in _of_part("tools", *sides))
    if habits.shuffles_tools:
        return

    shared = set(by_name[old]).intersection(*(by_name[sample] for template in pair for sample in template.samples))
    before, after = ({tuple(filter(shared.__contains__, by_name[own])) for own in side.samples} for side in pair)
    if len(before) == len(after) == 1:
        kept = SequenceMatcher(None, before.pop(), order := after.pop(), autojunk=False).get_matching_blocks()
        in_place = {name for run in kept for name in order[run.b : run.b + run.size]}
        yield from (Revision("tools", "moved", name[0]) for name in order if name not in in_place)
    elif 1 in (len(before), len(after)):
        steady, shuffled = pair if len(before) == 1 else pair[::-1]
        odds = factorial(len(shared)) ** min(steady.turns - 1, 10)  # against a shuffle that gives one order each time
        is_sampled = versions.would_have_varied(steady.samples, shuffled.samples, max(len(before), len(after)))
        yield Revision("tools", "volatile" if len(before) == 1 else "steady", is_certain=is_sampled and odds >= 100)


def _by_name(sample: Sample) -> dict[tuple[str, int], OpeningPart]:
    """Return the tools in their order. A number tells apart those that have the same name, or none."""
    tools, seen = {}, Counter[str]()
    for tool in sample.tools:
        seen[tool.item.name] += 1
        tools[tool.item.name, seen[tool.item.name]] = tool
    return tools


def _of_blocks(pair: Pair, old: Sample, new: Sample, habits: Habits) -> Iterator[Revision]:
    for was, now in _block_pairs(old.instructions, new.instructions):
        sides = _block_at(was, old, pair.old, habits), _block_at(now, new, pair.new, habits)
        number = ((was if now is None else now) or 0) + 1
        yield from (found._replace(number=number) for found in _of_part("instructions", *sides))


def _block_at(at: int | None, sample: Sample, template: Template, habits: Habits) -> Versions:
    """Return a block, or the lack of one, with what stands in its place in each sample."""
    block = None if at is None else sample.instructions[at]

    def in_its_place(other: Sample) -> OpeningPart | None:
        if block in other.instructions:
            return block
        return next(iter(other.instructions[len(sample.instructions) if at is None else at :]), None)

    return Versions(template, block, {other: in_its_place(other) for other in template.witnesses}, habits.clauses)


def _block_pairs(old: Sequence[OpeningPart], new: Sequence[OpeningPart]) -> Iterator[tuple[int | None, int | None]]:
    """Yield the place of each block in the old instructions and in the new ones."""
    hunks = align_keys([block.clauses for block in old], [block.clauses for block in new])
    yield from versions.unchanged(hunks, len(old), len(new))
    was, now = ([set(keys_in(block)) for block in blocks] for blocks in (old, new))
    for gone, came in hunks:
        matched = dict(best_matches(gone, came, lambda ours, theirs: likeness(was[ours], now[theirs])))
        yield from matched.items()
        yield from zip_longest(
            (at for at in gone if at not in matched), (at for at in came if at not in matched.values())
        )


def _of_part(section: Subject, old: Versions, new: Versions) -> Iterator[Revision]:
    if old.parts == new.parts:
        return
    how: How = "edited" if old.part and new.part else "added" if new.part else "removed"
    found, hunks = Revision(section, how, old=old.part, new=new.part), align_keys(old.keys, new.keys)
    if edits := [hunk for hunk in hunks if versions.is_edit(hunk, old, new)]:
        yield found._replace(hunks=[versions.trimmed(hunk, old, new) for hunk in edits])
    if (rest := [hunk for hunk in hunks if hunk not in edits]) and old.ever != new.ever:
        yield found._replace(how="varied" if how == "edited" else how, hunks=rest, is_certain=False)
    if not (old.part and new.part):
        return
    if not hunks and (other := versions.ticking_version(old, new)):
        yield found._replace(how="volatile", new=other)
    elif not hunks and (other := versions.ticking_version(new, old)):
        yield found._replace(how="steady", old=other)
    elif times := list(versions.changed_times(hunks, old, new)):
        yield found._replace(how="dated", hunks=times, is_certain=False)
    elif not hunks and len(old.parts) == len(new.parts) == 1 and old.part.item.digest != new.part.item.digest:
        yield found._replace(how="dated", is_certain=False)  # Its clauses are not on record.
