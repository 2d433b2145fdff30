"""Turns added up by who sent them and what went wrong, for one bucket of time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._model.turn import Turn
from prefixwatch._report.periods import Cover
from prefixwatch._report.totals import Problem, Totals, add_to, failure_of, problems_of, totals_of
from prefixwatch._text.strings import label

Key = TypeVar("Key", bound=Hashable)


class Labels(Struct, frozen=True, array_like=True, gc=False):
    """What the turns of one tally have in common. This is stored, so add fields at the end only, with defaults."""

    agent: str
    release: str
    team: str | None = None
    model: str | None = None
    problems: tuple[tuple[str, str, str, str], ...] = ()  # the fields of each; only the first can have lost money


class Tally(Struct, array_like=True, gc=False):
    """This is stored too."""

    labels: Labels
    totals: dict[str, int]
    first: float
    last: float
    example: str  # the address of the last turn

    @classmethod
    def of(cls, turn: Turn) -> "Tally":
        problems = (*(problem for problem, _ in problems_of(turn)), *failure_of(turn))
        labels = Labels(turn.agent, turn.release, turn.team, turn.model and label(turn.model, 200), problems)
        return cls(labels, totals_of([turn]), turn.time, turn.time, turn.address)

    @property
    def problems(self) -> Sequence[Problem]:
        """Without those that only a later release knows."""
        return _known(self.labels.problems)

    def add(self, other: "Tally") -> None:
        add_to(self.totals, other.totals)
        self.first = min(self.first, other.first)
        if other.last >= self.last:
            self.last, self.example = other.last, other.example

    def copy(self, labels: Labels) -> "Tally":
        return Tally(labels, dict(self.totals), self.first, self.last, self.example)


Counted = Sequence[tuple[Turn, Tally]]  # turns, each with a tally of its own that nobody may change


class History(NamedTuple):
    cover: Cover
    steps: list[list[Tally]]  # for each of the cover's steps

    @property
    def tallies(self) -> list[Tally]:
        return [tally for step in self.steps for tally in step]

    def only(self, **labels: str) -> "History":
        """The tallies that have these labels. An empty one matches all."""
        if not (wanted := {name: value for name, value in labels.items() if value}):
            return self
        pick = attrgetter(*wanted)
        values = pick(replace(Labels("", ""), **wanted))
        return History(self.cover, [[one for one in step if pick(one.labels) == values] for step in self.steps])


def merged(tallies: Iterable[Tally]) -> list[Tally]:
    """One for each set of labels. The first of each is changed."""
    alike: dict[Labels, Tally] = {}
    for tally in tallies:
        if (first := alike.setdefault(tally.labels, tally)) is not tally:
            first.add(tally)
    return list(alike.values())


def total(tallies: Iterable[Tally]) -> Totals:
    totals: dict[str, int] = {}
    for tally in tallies:
        add_to(totals, tally.totals)
    return Counter(totals)


def grouped(tallies: Iterable[Tally], key: Callable[[Tally], Key]) -> dict[Key, list[Tally]]:
    groups = defaultdict(list)
    for tally in tallies:
        groups[key(tally)].append(tally)
    return groups


@lru_cache(maxsize=4096)
def _known(problems: tuple[tuple[str, str, str, str], ...]) -> Sequence[Problem]:
    return tuple(problem for problem in map(Problem._make, problems) if problem.is_known)
