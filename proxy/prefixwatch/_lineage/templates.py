"""Finding the templates of two releases, and which of the one is which of the other.

A template is one kind of request that an agent sends: its main prompt, a sub-agent's, or one that asks for a title.
Each can have many versions, as when it holds a user's name. Templates are told apart by the text that both releases
have sent, so an edit does not hide which is which. Nothing here depends on the order in which they came.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import cached_property, reduce
from operator import attrgetter, sub
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from prefixwatch._model.openings import MODEL, Sample, SentOpening
from prefixwatch._text.segments import chars_of

T = TypeVar("T")

_OWN_CHARS = 200  # a prompt with less text of its own may be another template with another user's name
_FEW = 4  # more prompts than this, which all begin differently, are put together from data
_OVERDUE = 5  # how many times something should have come before its absence counts
_TEST = 30  # a release with no more conversations than this may be a test, which sends the same ones each time


class Template:
    """Some openings of one release. `kin` holds the samples of others, which may be versions of the same template."""

    def __init__(self, openings: Iterable[SentOpening], kin: Iterable[Sample] = ()) -> None:
        self.openings, self.kin = list(openings), list(kin)
        self.samples = [sample for opening in self.openings for sample in opening.samples]
        self.turns = sum(opening.turns for opening in self.openings)
        self.conversations = sum(opening.conversations for opening in self.openings)

    @cached_property
    def always(self) -> frozenset[int]:
        return frozenset.intersection(*(sample.keys for sample in self.samples))

    @cached_property
    def ever(self) -> frozenset[int]:
        return frozenset().union(*(sample.keys for sample in self.samples))

    @property
    def witnesses(self) -> list[Sample]:
        """The samples that show what varies in it."""
        return [*self.samples, *self.kin]

    @property
    def settings(self) -> set[str]:
        """The names of those that are not always at their defaults."""
        return {name for opening in self.openings for name in opening.settings or ()}

    def values(self, setting: str) -> set[str]:
        """Return the values that were sent for a setting. An empty one is its default."""
        return {opening.settings.get(setting, "") for opening in self.openings if opening.settings is not None}

    @property
    def models(self) -> list[str]:
        return sorted(self.values(MODEL) - {""})

    def is_overdue(self, release: "Template", other: "Template") -> bool:
        """Whether these openings were so frequent in their release that the other release should have sent them."""
        may_be_a_test = release.conversations - self.conversations <= _TEST

        def is_enough(own: int, total: int, since: int) -> bool:
            rest = total - own if self.conversations else total  # What begins no conversation may come at its end.
            return since * own >= _OVERDUE * total or (may_be_a_test and since >= rest)

        by_turns = self.turns > 0 and is_enough(self.turns, release.turns, other.turns)
        return by_turns and is_enough(self.conversations, release.conversations, other.conversations)


class Pair(NamedTuple):
    """A template in the earlier release and in the later one. A release that lacks it has no openings here."""

    old: Template
    new: Template

    @property
    def is_in_both(self) -> bool:
        return bool(self.old.openings and self.new.openings)

    @property
    def latest(self) -> Template:
        return self.new if self.new.openings else self.old

    @property
    def conversations(self) -> int:
        """How many conversations show what varies in it, in the release that has more of them."""
        return max(sum(sample.conversations for sample in side.samples) for side in self)


def pair_up(releases: Pair) -> list[Pair]:
    """Return each template of either release, beside its counterpart if it has one."""
    releases = Pair(*map(_split_by_numbers, releases))
    pairs = _with_strays_paired(_partition(releases, _fixed_keys(releases)))
    pairs = [part for pair in pairs for part in ([pair] if _is_one_template(pair, releases) else _apart(pair))]
    return [_with_kin(pair, [other for other in pairs if other is not pair]) for pair in pairs]


def pair_up_costs(releases: Pair) -> list[Pair]:
    """Do as `pair_up`, but keep together the openings whose costs were counted together."""
    is_crowded = any(opening.stands_in for release in releases for opening in release.openings)
    pairs = _with_strays_paired(_partition(releases, _beginning if is_crowded else _fixed_keys(releases)))
    return [pair for pair in pairs if _is_one_template(pair, releases)]


def _beginning(opening: SentOpening) -> Set[int]:
    """Return the keys of its tools, and of its first clause."""
    return opening.samples[0].tool_keys.union(opening.samples[0].clauses[:1])


def _split_by_numbers(release: Template) -> Template:
    """Split each opening by the numbers with which conversations began. Later numbers go with the most similar."""
    openings = []
    for opening in release.openings:
        starts: dict[Set[int], list[Sample]] = {sample.keys: [] for sample in opening.samples if sample.conversations}
        if len(starts) < 2:
            openings.append(opening)
            continue
        for sample in opening.samples:
            starts[max(starts, key=lambda keys: likeness(keys, sample.keys))].append(sample)
        for samples in starts.values():
            turns, conversations = sum(own.turns for own in samples), sum(own.conversations for own in samples)
            openings.append(replace(opening, samples=samples, turns=turns, conversations=conversations))
    return Template(openings)


def _fixed_keys(releases: Pair) -> Callable[[SentOpening], Set[int]]:
    """Return a function that gives an opening's keys, without those that come and go within any one opening."""
    singles = [Template([opening]) for release in releases for opening in release.openings]
    restless = set[int]().union(*(single.ever - single.always for single in singles))
    return lambda opening: opening.samples[0].keys - restless


def _partition(releases: Pair, keys: Callable[[SentOpening], Set[int]]) -> list[Pair]:
    """Divide the openings again and again into those that have some text and those that lack it, longest text first.

    A text divides a group if both releases send it, and only in that group. One that cuts across the groups is data.
    One that would leave a release's openings on their own waits for a second round, since it may just have been
    removed from them. A set of openings is a mask of bits.
    """
    openings = [*releases.old.openings, *releases.new.openings]
    everything, old = (1 << len(openings)) - 1, (1 << len(releases.old.openings)) - 1
    holders, chars = Counter[int](), Counter[int]()
    for at, opening in enumerate(openings):
        holders.update(dict.fromkeys(keys(opening), 1 << at))
    for key, mask in holders.items():
        chars[mask] += chars_of(key)

    def is_in_both(group: int) -> bool:
        return bool(group & old and group & ~old)

    groups = [everything]
    for may_leave_strays in (False, True):
        for mask in sorted(filter(is_in_both, chars), key=lambda mask: (-chars[mask], mask)):
            at = next(at for at, group in enumerate(groups) if group & mask)
            rest = groups[at] & ~mask
            if rest and not mask & ~groups[at] and (may_leave_strays or is_in_both(rest)):
                groups[at : at + 1] = mask, rest

    def template(group: int) -> Template:
        return Template(opening for at, opening in enumerate(openings) if group >> at & 1)

    return [Pair(template(group & old), template(group & ~old)) for group in groups]


def _with_strays_paired(pairs: Sequence[Pair]) -> list[Pair]:
    """Take a template that went and one that came for the same, if each is more like the other than any third is."""
    strays = [pair for pair in pairs if not pair.is_in_both]
    gone, came = [old for old, _ in strays if old.openings], [new for _, new in strays if new.openings]
    found = [Pair(*pair) for pair in best_matches(gone, came, lambda old, new: likeness(old.ever, new.ever))]
    found = [pair for pair in found if _stand_out(pair, [other for other in pairs if other.latest not in pair])]
    return [pair for pair in pairs if not any(pair.latest in other for other in found)] + found


def _is_one_template(pair: Pair, releases: Pair) -> bool:
    """Whether both releases have sent it. If its two sides share little, each may be a rare template of its own."""
    is_counted = all(release.turns for release in releases)  # 0.2.0 and earlier counted no turns
    return pair.is_in_both and (
        _is_mostly_shared(pair) or pair.new.is_overdue(releases.new, releases.old) or not is_counted
    )


def _is_mostly_shared(pair: Pair) -> bool:
    """Whether one of the releases has sent the greater part of the other's instructions."""
    old, new = (side.samples[0].clauses for side in pair)
    return any(
        2 * _chars(filter(other.__contains__, keys)) > _chars(keys)
        for keys, other in ((old, pair.new.ever), (new, pair.old.ever))
    )


def _chars(keys: Iterable[int]) -> int:
    return sum(map(chars_of, keys))


def _apart(pair: Pair) -> Iterator[Pair]:
    """Yield each side without the other, and on their own the openings that begin differently, if those are few."""
    for side in filter(attrgetter("openings"), pair):
        groups: dict[Set[int], list[SentOpening]] = {}
        for opening in side.openings:
            groups.setdefault(_beginning(opening), []).append(opening)
        for template in map(Template, groups.values()) if len(groups) <= _FEW else [side]:
            yield Pair(template, Template([])) if side is pair.old else Pair(Template([]), template)


def _own_keys(template: Template, others: Sequence[Pair]) -> Set[int]:
    """Return the keys of one of its samples that none of the others has."""
    return reduce(sub, (side.ever for other in others for side in other), template.samples[0].keys)


def _has_own_text(template: Template, others: Sequence[Pair]) -> bool:
    return _chars(_own_keys(template, others)) >= min(_OWN_CHARS, _chars(template.samples[0].keys) / 2)


def _stand_out(pair: Pair, others: Sequence[Pair]) -> bool:
    """Whether the two share a text that no other has, or each has much text of its own."""
    return bool(_own_keys(pair.old, others) & pair.new.ever) or all(_has_own_text(side, others) for side in pair)


def _with_kin(pair: Pair, others: Sequence[Pair]) -> Pair:
    """Add the other templates from which this one may differ only by its data, such as a user's name."""
    if pair.is_in_both:
        shared = pair.old.ever & pair.new.ever
        kin = [other for other in others if shared <= other.old.ever or shared <= other.new.ever]
        kin = kin if kin and _is_mostly_shared(pair) else []
    else:
        kin = [] if _has_own_text(pair.latest, others) else list(others)
    old, new = ([sample for other in kin for sample in other[side].samples] for side in (0, 1))
    return Pair(Template(pair.old.openings, old), Template(pair.new.openings, new))


def best_matches(old: Sequence[T], new: Sequence[T], score: Callable[[T, T], float]) -> Iterator[tuple[T, T]]:
    """Yield the pairs in which each scores higher with the other than with any third."""
    rows = [[score(ours, theirs) for theirs in new] for ours in old]
    for ours, row in zip(old, rows, strict=True) if new else ():
        best = max(row)
        column = [other[row.index(best)] for other in rows]
        if row.count(best) == 1 and best == max(column) and column.count(best) == 1:
            yield ours, new[row.index(best)]


def likeness(ours: Set[int], theirs: Set[int]) -> float:
    """Return the share of their keys that both have."""
    shared = len(ours & theirs)
    return shared / max(1, len(ours) + len(theirs) - shared)
