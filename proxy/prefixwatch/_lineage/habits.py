"""What an agent varies from one conversation to another, going by all the templates of two releases.

A template that has had few conversations cannot show that by itself, so a user's name would look like an edit.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from itertools import groupby
from typing import NamedTuple

from prefixwatch._lineage.templates import Pair, Template
from prefixwatch._text.segments import chars_of

_EDGE = 0  # the key of what lies before the instructions, and behind them
_BLANK_CHARS = 4  # a clause this short is a line's end or the like, which does not tell one place from another


class Habits(NamedTuple):
    clauses: Set[int] = frozenset()
    settings: Set[tuple[str, str]] = frozenset()  # each a name and one of its values
    shuffles_tools: bool = False


def habits_in(pairs: Sequence[Pair]) -> Habits:
    templates = [template for pair in pairs for template in pair if template.openings]
    old, new = (Template(opening for pair in pairs for opening in pair[side].openings) for side in (0, 1))
    paired = [pair for pair in pairs if pair.is_in_both]
    clauses = {key for template in templates for key in template.ever - template.always}.union(
        *(_what_sets_apart(pair.latest) for pair in pairs if not pair.is_in_both),
        *(_exchanged(pair, (old.ever - old.always) & (new.ever - new.always)) for pair in paired),
        *(_in_the_same_place(paired, side) for side in (0, 1)),
    )
    varying = {name for template in templates for name in template.settings if len(template.values(name)) > 1}
    settings = {(name, value) for name in varying for value in old.values(name) & new.values(name)}
    return Habits(clauses, settings, _shuffles_tools(old) and _shuffles_tools(new))


def _what_sets_apart(template: Template) -> Set[int]:
    """Return the clauses by which a template differs from the nearest one that it may be a version of."""
    return min((template.always ^ sample.keys for sample in template.kin), key=len, default=frozenset())


def _exchanged(pair: Pair, stock: Set[int]) -> Set[int]:
    """Return what a template has lost or gained from the clauses that both releases send at times, such as notes.

    One that it has only lost, or only gained, while nothing else in it varies, is an edit.
    """
    lost, gained = (pair.old.ever - pair.new.ever) & stock, (pair.new.ever - pair.old.ever) & stock
    return lost | gained if (lost and gained) or any(side.always != side.ever for side in pair) else frozenset()


def _in_the_same_place(pairs: Sequence[Pair], side: int) -> Iterator[int]:
    """Yield one release's changed clauses that stand where another template has changed too, and with other words."""
    kept = {_EDGE}.union(*(pair.old.ever & pair.new.ever for pair in pairs))
    places: defaultdict[tuple[str, int], dict[Pair, set[int]]] = defaultdict(dict)
    for pair in pairs:
        keys = [key for key in pair[side].samples[0].clauses if chars_of(key) > _BLANK_CHARS]
        runs = [list(run) for _, run in groupby([_EDGE, *keys, _EDGE], kept.__contains__)]
        for before, changed, after in zip(runs[::2], runs[1::2], runs[2::2], strict=False):
            for place in ("after", before[-1]), ("before", after[0]):
                places[place].setdefault(pair, set()).update(changed)
    for versions in places.values():
        yield from set.union(*versions.values()) - set.intersection(*versions.values())


def _shuffles_tools(release: Template) -> bool:
    orders = {tuple(tool.item.name for tool in sample.tools) for sample in release.samples}
    return len(orders) > len(set(map(frozenset, orders)))
