"""What a turn costs in two releases. Like turns have the same template, model and place in their conversations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import hypot, isclose, sqrt
from operator import add
from statistics import stdev
from typing import NamedTuple

from prefixwatch._lineage.templates import Pair, Template
from prefixwatch._model.openings import MODEL, Costs

MILLIONTHS = 1_000_000
_SMALLEST_CHANGE = 0.05


class LikeCosts(NamedTuple):
    """The new release's turns on one model, beside like turns of the old release."""

    model: str
    previous_model: str  # another one, where a template has changed its model
    turns: int
    before_usd: float  # for a turn
    after_usd: float
    margin_usd: float | None  # how large a difference chance can explain. None if there are too few turns to tell

    @property
    def differs(self) -> bool:
        """Whether the two amounts differ by enough to matter, though it may be by chance."""
        return abs(self.after_usd - self.before_usd) > _SMALLEST_CHANGE * self.before_usd

    @property
    def ratio(self) -> float | None:
        """How many times as much a turn costs now. None unless the traffic shows a change."""
        is_shown = self.margin_usd is not None and abs(self.after_usd - self.before_usd) > self.margin_usd
        return self.after_usd / self.before_usd if is_shown and self.differs and self.before_usd else None


class _Cell(NamedTuple):
    """Like turns in each release."""

    old: Costs
    new: Costs

    @property
    def has_spread(self) -> bool:
        return min(self.old.turns, self.new.turns) > 1

    @property
    def difference(self) -> float:
        return self.new.total / self.new.turns - self.old.total / self.old.turns

    @property
    def has_same_size(self) -> bool:
        """Whether the messages and replies are about as long in both."""
        return isclose(
            self.old.own_tokens / self.old.turns, self.new.own_tokens / self.new.turns, rel_tol=_SMALLEST_CHANGE
        )

    @property
    def margin(self) -> float:
        """How large a `difference` chance can explain, going by the spread of the turns."""
        freedom = self.old.turns + self.new.turns - 2
        variance = sum(costs.squares - costs.total**2 / costs.turns for costs in self) / freedom
        return _student_t(freedom) * sqrt(max(0, variance) * sum(1 / costs.turns for costs in self))


def _student_t(freedom: int) -> float:
    """Return about how many standard errors chance exceeds once in fifty times, with these degrees of freedom."""
    return 2.33 + 3.3 / freedom + 12 / freedom**2


def like_costs(pairs: Iterable[Pair]) -> list[LikeCosts]:
    """Compare the costs model by model, the one with the largest bill first."""
    by_models: defaultdict[tuple[str, str], list[list[_Cell]]] = defaultdict(list)
    for pair in pairs:
        for models, cells in _cells(pair):
            by_models[models].append(cells)
    found = [_compared(*models, templates) for models, templates in by_models.items() if any(templates)]
    return sorted(found, key=lambda costs: -costs.turns * costs.after_usd)


def _cells(pair: Pair) -> Iterator[tuple[tuple[str, str], list[_Cell]]]:
    """Yield a template's like turns for each model that it kept, and for one that took the place of another."""
    was, now = map(_costs_by_model, pair)
    models = [(model, model) for model in now if model in was]
    gone, came = was.keys() - now.keys(), now.keys() - was.keys()
    if len(gone) == len(came) == 1:
        models.append((came.pop(), gone.pop()))
    for new, old in models:
        yield (new, old), [_Cell(was[old][place], costs) for place, costs in now[new].items() if place in was[old]]


def _costs_by_model(template: Template) -> dict[str, dict[int, Costs]]:
    found: defaultdict[str, dict[int, Costs]] = defaultdict(dict)
    for opening in template.openings:
        for place, costs in opening.costs.items():
            own = found[(opening.settings or {}).get(MODEL, "")]
            own[place] = Costs(*map(add, own.get(place, Costs()), costs))
    return found


def _compared(model: str, previous_model: str, templates: Sequence[Sequence[_Cell]]) -> LikeCosts:
    """Weigh each cell by the new release's turns, so that both amounts are for the same mix of turns."""
    measured = [[cell for cell in cells if cell.has_spread] for cells in templates]
    if 2 * _sums(chain(*measured)).after > _sums(chain(*templates)).after:
        turns, before, after = _sums(chain(*measured))
        # The turns of a conversation rise and fall together, so their margins add up. Those of two templates do not.
        margin: float | None = hypot(*(sum(cell.new.turns * cell.margin for cell in own) for own in measured)) / turns
    else:
        turns, before, after = _sums(chain(*templates))
        margin = _margin_without_spread(templates)
    before_usd, after_usd = before / turns / MILLIONTHS, after / turns / MILLIONTHS
    return LikeCosts(model, previous_model, turns, before_usd, after_usd, margin and margin / MILLIONTHS)


class _Sums(NamedTuple):
    turns: int
    before: float
    after: float


def _sums(cells: Iterable[_Cell]) -> _Sums:
    cells = list(cells)
    before = sum(cell.new.turns * cell.old.total / cell.old.turns for cell in cells)
    return _Sums(sum(cell.new.turns for cell in cells), before, sum(cell.new.total for cell in cells))


def _margin_without_spread(templates: Sequence[Sequence[_Cell]]) -> float | None:
    """Return how large a difference chance can explain where most templates have one conversation in a release."""
    cells = list(chain(*templates))
    if all(cell.has_same_size for cell in cells):
        # The same conversations were sent to both releases, as by a test. Only each turn's luck is left to chance.
        differences = [cell.difference for cell in cells]
    else:
        differences = [(after - before) / turns for turns, before, after in map(_sums, filter(None, templates))]
    count = len(differences)
    return _student_t(count - 1) * stdev(differences) / sqrt(count) if count > 1 else None
