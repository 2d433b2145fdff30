"""Turns added up by who sent them and what went wrong, for one bucket of time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple, TypeVar

from msgspec import Struct

from prefixwatch._model.turn import Note, Plan, PlanTotals, RepairName, Turn
from prefixwatch._report.periods import BucketRange
from prefixwatch._report.problems import Problem, problems_of
from prefixwatch._report.totals import Totals, added_up

Key = TypeVar("Key", bound=Hashable)

NO_TEAM = "(none)"  # as a filter, it picks the turns that have no team
_COST_THE_VERDICT = ("passed_over", "store_away", "unreadable_body", "hidden_history", "analysis_error")


class Labels(Struct, frozen=True, array_like=True, gc=False):
    """What the turns of one tally have in common. This is stored, so add fields at the end only, with defaults."""

    agent: str
    release: str
    team: str | None = None
    model: str | None = None
    problems: tuple[tuple[str, str, str, str], ...] = ()  # the fields of each; only the first can have lost money
    unjudged: Note | None = None  # why the turns have no verdict
    skipped: tuple[str, str] | None = None  # for calls that are no turns, their path and why it is not read
    repairs: tuple[RepairName, ...] = ()  # those that were applied

    @classmethod
    def of(cls, turn: Turn) -> "Labels":
        unjudged = turn.verdict == "unknown"
        repairs = tuple(turn.repairs) if turn.repaired else ()
        because = next((note for note in turn.notes if note in _COST_THE_VERDICT), None) if unjudged else None
        return cls(turn.agent, turn.release, turn.team, turn.model, problems_of(turn), because, repairs=repairs)


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """Like turns, added up. This is stored too."""

    labels: Labels
    totals: Totals
    first: float
    last: float
    example: str  # the address of the last turn
    plan_totals: PlanTotals | None = None
    plan: Plan | None = None  # that would have saved the waste that `hindsight.py` has added to the totals

    @classmethod
    def of(cls, turn: Turn) -> "Tally":
        return cls(Labels.of(turn), Totals.of(turn), turn.time, turn.time, turn.address, turn.plan_totals)

    @classmethod
    def of_call(cls, labels: Labels, time: float) -> "Tally":
        """Return the tally of a call to a model that did not become a turn. One with a problem was denied."""
        return cls(labels, Totals(turns=1, unknown=1, refused=len(labels.problems)), time, time, "")

    @property
    def problems(self) -> Sequence[Problem]:
        """The tally's problems, without those that only a later release knows."""
        return _known(self.labels.problems)

    def totals_for(self, problem: Problem) -> Totals:
        """Return what counts towards one of its problems."""
        return self.totals.losses if problem.is_loss else Totals(turns=self.totals.turns)

    def __add__(self, other: "Tally") -> "Tally":
        own, others, latest = self.plan_totals, other.plan_totals, other if other.last >= self.last else self
        plan_totals = own + others if own and others else own or others
        first = min(self.first, other.first)
        return Tally(self.labels, self.totals + other.totals, first, latest.last, latest.example, plan_totals)


Counted = Sequence[tuple[Turn, Tally]]  # turns, each with a tally of its own


class History(NamedTuple):
    cover: BucketRange
    steps: list[list[Tally]]  # for each of the cover's steps

    @property
    def tallies(self) -> list[Tally]:
        return [tally for step in self.steps for tally in step]

    def only(self, agent: str = "", release: str = "", team: str = "") -> "History":
        """Return the tallies that have these labels. An empty one matches all."""

        def matches(own: Labels) -> bool:
            return agent in ("", own.agent) and release in ("", own.release) and team in ("", own.team or NO_TEAM)

        return self._replace(steps=[[tally for tally in step if matches(tally.labels)] for step in self.steps])


def merged(tallies: Iterable[Tally]) -> list[Tally]:
    """Return one tally for each set of labels."""
    return [reduce(add, alike) for alike in grouped(tallies, lambda tally: tally.labels).values()]


def total(tallies: Iterable[Tally]) -> Totals:
    return added_up(tally.totals for tally in tallies)


def latest_of(tallies: Iterable[Tally]) -> Tally:
    return max(tallies, key=lambda tally: tally.last)


def grouped(tallies: Iterable[Tally], key: Callable[[Tally], Key]) -> dict[Key, list[Tally]]:
    groups = defaultdict(list)
    for tally in tallies:
        groups[key(tally)].append(tally)
    return groups


@lru_cache(maxsize=4096)
def _known(problems: tuple[tuple[str, str, str, str], ...]) -> Sequence[Problem]:
    return tuple(problem for problem in map(Problem._make, problems) if problem.is_known)
