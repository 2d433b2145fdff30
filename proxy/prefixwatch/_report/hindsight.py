"""Adds the waste that only a whole stretch of traffic can show: what the best markers and lifetime would have saved.

The plan is chosen for each agent, release and model. What it saves is shared out among the turns on which it would
have cost less, so that the parts add up to the whole however they are grouped.

A miss that came before its cause was known gets that cause too.
"""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple, cast

from msgspec.structs import replace

from prefixwatch._cache.evidence import evidence_of
from prefixwatch._cache.plans import Choice, choose
from prefixwatch._model.turn import NANO, Plan, PlanTotals, Reason, Turn, Waste, WasteKind
from prefixwatch._report.problems import Problem, cache_problem_of
from prefixwatch._report.tallies import History, Labels, Tally, grouped
from prefixwatch._report.totals import Totals

_Sender = tuple[str, str, str | None]
_UNEXPLAINED = Problem("miss", "provider")
# These lie with the servers, and so hold for all of a sender's turns.
_OF_THE_SERVERS = (
    Problem("miss", "routing", item=evidence_of("caches_take_turns")),
    Problem("miss", "provider", item=evidence_of("never_read")),
)
_MOST_UNEXPLAINED = 10  # for each miss that shows one of them. With more, something else is wrong too


class _Verdict(NamedTuple):
    choice: Choice
    gains: int  # what the plan saves on the turns on which it saves anything

    def share_of(self, totals: PlanTotals) -> int:
        gain = max(0, totals.saving(self.choice.plan))
        return round(self.choice.saving * gain / self.gains) if self.choice.saving else 0


class Hindsight:
    """The best plan for each sender among some tallies."""

    def __init__(self, tallies: Sequence[Tally]) -> None:
        self._turns: Counter[tuple[_Sender, Problem]] = Counter()
        for tally in tallies:
            for problem in tally.problems[:1]:
                self._turns[_sender(tally.labels), problem] += tally.totals.turns
        senders = grouped((tally for tally in tallies if tally.plan_totals), lambda tally: _sender(tally.labels))
        self._verdicts = {sender: _verdict_on(own) for sender, own in senders.items()}

    @property
    def is_too_early(self) -> bool:
        """Whether some writes have not been read, and the traffic ends too soon to say that they never will be."""
        return any(verdict.choice.is_too_early for verdict in self._verdicts.values())

    def tally(self, tally: Tally) -> Tally:
        """Return a tally with its share of the waste, and with the problem that the share is due to."""
        problems, totals, plan = tuple(tally.problems), tally.totals, None
        problem = problems[0] if problems and problems[0].is_loss else None
        others = problems[bool(problem) :]
        problem = problem and self._explained(problem, tally.labels)
        if sums := tally.plan_totals:
            verdict = self._verdicts[_sender(tally.labels)]
            if share := verdict.share_of(sums):
                plan, totals = verdict.choice.plan, totals + Totals(wasted=share, lost=share * (not sums.unpriced))
                kind = _kind_of_waste(problem, plan, sums.usual_plan)
                problem = Problem("waste", kind) if kind else problem
        if problem and problem.is_only_about_money and totals.input_bill and not totals.wasted:
            problem = None
        shown = (problem, *others) if problem else others
        if totals is tally.totals and shown == problems:
            return tally
        return replace(tally, labels=replace(tally.labels, problems=shown), totals=totals, plan=plan)

    def turn(self, turn: Turn) -> Turn:
        """Return a turn with its share of the waste, and with the plan that its fix should follow."""
        if turn.reason == "provider" and (problem := cache_problem_of(turn)) and problem.kind == "miss":
            problem = self._explained(problem, turn)
            turn = replace(turn, reason=cast("Reason", problem.subject), evidence=problem.item or None)
        if not (sums := turn.plan_totals):
            return turn
        verdict = self._verdicts[_sender(turn)]
        if not (share := verdict.share_of(sums)):
            problem = cache_problem_of(turn)
            is_waste = turn.wasted or (problem and not problem.is_only_about_money)
            plan = verdict.choice.plan if is_waste and verdict.choice.saving else sums.usual_plan
            return replace(turn, plan=plan, waste=turn.waste if is_waste else None)
        return under_plan(turn, verdict.choice.plan, turn.wasted + share)

    def _explained(self, problem: Problem, of: Labels | Turn) -> Problem:
        """Return the cause that the sender's other turns have shown for an unexplained miss."""
        sender = _sender(of)
        kind, _, suspect = problem.item.partition(":")
        if kind == "perhaps":
            proven = Problem("miss", "server_edit", item=suspect)
            if self._turns[sender, proven]:
                return proven
        elif problem != _UNEXPLAINED:
            return problem
        least = max(1, self._turns[sender, problem] / _MOST_UNEXPLAINED)
        return next((cause for cause in _OF_THE_SERVERS if self._turns[sender, cause] >= least), problem)


def under_plan(turn: Turn, plan: Plan, wasted: int) -> Turn:
    """Return a turn that wasted so much, given the plan that would have saved it."""
    sums = turn.plan_totals
    kind = sums and _kind_of_waste(cache_problem_of(turn), plan, sums.usual_plan)
    lost_usd = round(wasted / NANO, 8) if sums and not sums.unpriced else None
    return replace(turn, plan=plan, waste=Waste(kind) if kind else turn.waste, wasted=wasted, lost_usd=lost_usd)


def with_hindsight(history: History) -> History:
    hindsight = Hindsight(history.tallies)
    return history._replace(steps=[list(map(hindsight.tally, step)) for step in history.steps])


def _sender(of: Labels | Turn) -> _Sender:
    return of.agent, of.release, of.model


def _verdict_on(tallies: Sequence[Tally]) -> _Verdict:
    sums = [tally.plan_totals for tally in tallies if tally.plan_totals]
    seconds = max(tally.last for tally in tallies) - min(tally.first for tally in tallies)
    choice = choose(reduce(add, sums), seconds)
    return _Verdict(choice, sum(max(0, totals.saving(choice.plan)) for totals in sums))


def _kind_of_waste(problem: Problem | None, plan: Plan, sent_with: Plan) -> WasteKind | None:
    """Return what a plan's saving on a turn is due to, unless the turn's own problem says that already."""
    if problem == Problem("waste", "unmarked") and plan.marks == "none":
        return "unread_writes"  # a marker in a better place would not be read either
    if problem and problem != Problem("miss", "expired"):
        return None
    if plan.long > sent_with.long:
        return None if problem else "short_lifetime"
    if plan.caches_less_than(Plan(sent_with.marks)):
        return "unread_writes"
    if plan.long < sent_with.long:
        return "needless_lifetime"
    return None if problem else "unmarked"
