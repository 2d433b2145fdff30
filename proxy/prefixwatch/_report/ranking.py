"""The problems within a range of time: what each cost, in which release, and whether it has stopped."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from prefixwatch._report.problems import Problem
from prefixwatch._report.status import Course, Outage, Stop, courses_of, stop_of
from prefixwatch._report.tallies import History, Tally, grouped, latest_of
from prefixwatch._report.totals import Totals, added_up


class Ranked:
    """One problem of one agent. `steps` has the tallies that have it, for each step of the range."""

    def __init__(self, root: Problem, steps: Sequence[Sequence[Tally]], courses: Sequence[Course]) -> None:
        self._steps, tallies = steps, [tally for step in steps for tally in step]
        self.totals, self.last = _share_of(root, tallies), latest_of(tallies).last
        self.trend = [sum(tally.totals.turns for tally in step) for step in steps]
        self.releases = grouped(tallies, lambda tally: tally.labels.release)
        costliest = max(self.releases.values(), key=lambda own: (_share_of(root, own).by_cost, latest_of(own).last))
        self.example = latest_of(costliest)
        self.problem = next(problem for problem in self.example.problems if problem.root == root)
        self.courses = [course for course in courses if not course.releases.isdisjoint(self.releases)]

    @property
    def stop(self) -> Stop | None:
        return stop_of(self.courses)

    @property
    def rank(self) -> tuple[object, ...]:
        """A key that is highest for the costliest."""
        return self.totals.by_cost[:-1], self.problem.stops_turns, self.totals.turns, self.last

    def outages(self, now: float) -> list[Outage]:
        """Return the outages that the problem is causing in these releases."""
        outages = (outage for course in self.courses for outage in course.outages(now))
        return [outage for outage in outages if outage.labels.release in self.releases]

    def only(self, releases: Collection[str]) -> "Ranked":
        steps = [[tally for tally in step if tally.labels.release in releases] for step in self._steps]
        return Ranked(self.problem.root, steps, self.courses)


def problems_in(shown: History, evidence: Sequence[Tally]) -> list[Ranked]:
    """Return the problems of the shown turns. `evidence` adds the turns that can show that one has stopped."""
    found: defaultdict[tuple[str, Problem], list[list[Tally]]] = defaultdict(lambda: [[] for _ in shown.steps])
    for at, step in enumerate(shown.steps):
        for tally in step:
            for problem in tally.problems:
                found[tally.labels.agent, problem.root][at].append(tally)
    traffic = grouped(evidence, lambda tally: tally.labels.agent)
    return [Ranked(root, steps, courses_of(root, traffic[agent])) for (agent, root), steps in found.items()]


def leading_problem(tallies: list[Tally]) -> Problem | None:
    """Of the problems that can lose money, the one that lost most."""
    troubled = (tally for tally in tallies if tally.labels.problems)
    groups = grouped(troubled, lambda tally: next(iter(tally.problems), None))
    costs = {problem: _share_of(problem, own).by_cost for problem, own in groups.items() if problem and problem.is_loss}
    return max(costs, key=costs.__getitem__, default=None)


def _share_of(problem: Problem, tallies: list[Tally]) -> Totals:
    return added_up(tally.totals_for(problem) for tally in tallies)
