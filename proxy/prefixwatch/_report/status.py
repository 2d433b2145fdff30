"""What an agent's traffic shows about one of its problems: whether it has stopped, is repaired or is breaking it.

Only like turns are evidence: those of the same model and teams that could have had the problem. A request that was
rate limited, a title request on another model and a conversation's first turn say nothing about a clock in a chat.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from math import inf, log
from typing import NamedTuple

from prefixwatch._model.items import SECTIONS
from prefixwatch._model.turn import Plan, PlanTotals
from prefixwatch._report.periods import DAY, MINUTE
from prefixwatch._report.problems import Problem
from prefixwatch._report.tallies import Labels, Tally, grouped, latest_of, total
from prefixwatch._report.totals import Totals

_FEWEST_TURNS = 3
_FEWEST_UNSURE_TURNS = 20  # where the totals do not show which turns could have had the problem
_BY_LUCK = 0.05  # a problem has stopped once so long a run without it would be this unlikely, if it had not
_EARLIER_RUNS = 2  # problems come in bursts, so the run must also be this many times as long as any between them
# A clock ticks by time and not by turns. So the run must also outlast a few of the problem's usual gaps.
_USUAL_GAPS, _LONGEST_WAIT = 3, 10 * MINUTE
_BROKEN_SHARE = 0.5  # of an agent's latest turns
_BROKEN_FOR = DAY  # after its last turn, since an agent that gets only errors often gives up


class Stop(NamedTuple):
    time: float  # of the problem's last turn
    turns: int  # that could have had the problem since, and did not
    release: str | None  # set if only a release that never had the problem shows that it has stopped


class Outage(NamedTuple):
    """Most of a release's latest turns got errors."""

    labels: Labels  # of the last turn with the problem
    totals: Totals  # of the latest turns


class Course:
    """The course of one problem on one model. `traffic` is all of the agent's, in every release."""

    def __init__(self, root: Problem, had: Sequence[Tally], traffic: Sequence[Tally]) -> None:
        self._root, self._had, self._traffic, self._totals = root, had, traffic, total(had)
        self._latest = latest_of(had)
        self.labels = self._latest.labels
        self._first, self._last = min(tally.first for tally in had), self._latest.last
        self.releases = {tally.labels.release for tally in had}

    @cached_property
    def stop(self) -> Stop | None:
        """The evidence that the problem has stopped, if there is enough."""
        clean = self._clean_since
        if self._is_enough(list(filter(self._is_own, clean))):
            return Stop(self._last, self._count(clean), None)
        if self._is_enough(clean):
            others = [tally for tally in clean if not self._is_own(tally)]
            return Stop(self._last, self._count(clean), latest_of(others).labels.release)
        return None

    @cached_property
    def repaired(self) -> Totals | None:
        """The model's turns since the problem's last one, if the repair for it is at work on them and saves money."""
        repair, model = self._root.row.repair, self.labels.model
        mended = [tally for tally in self._clean_since if repair in tally.labels.repairs]
        if not mended:
            return None
        # Not every turn needs the repair. But after an unusually long run without it, it has been taken out.
        untouched, last = [tally for tally in self._clean if repair not in tally.labels.repairs], latest_of(mended).last
        run = self._count([tally for tally in untouched if tally.first > last])
        newest = latest_of([tally for tally in self._like if tally.totals.input] or mended)
        if run >= self._unusual_run(untouched, between=mended) or not newest.totals.compared:
            return None
        since = total(tally for tally in self._traffic if tally.labels.model == model and tally.last > self._last)
        return since if since.with_repairs < since.without_repairs else None

    def outages(self, now: float) -> list[Outage]:
        """Return an outage for each release that the problem is breaking."""
        if not self._root.stops_turns or self.stop:
            return []
        releases = grouped(self._had, lambda tally: self._root.kind == "denial" or tally.labels.release).values()
        suspects = (latest_of(had) for had in releases if self._latest in had or total(had).turns >= _FEWEST_TURNS)
        return list(filter(None, (self._outage(latest) for latest in suspects if now - latest.last <= _BROKEN_FOR)))

    def _outage(self, latest: Tally) -> Outage | None:
        """Look at the turns that end with a release's latest tally of the problem, and at any that followed."""
        own: list[Tally] = []
        for release, tallies in grouped(self._like, lambda tally: tally.labels.release).items():
            if release == latest.labels.release or self._root.kind == "denial":
                own += tallies
            elif all(tally.first > latest.last for tally in tallies) and total(tallies).turns >= _FEWEST_TURNS:
                return None  # another release has taken over
        # One bucket can hold an outage and the recovery from it, which shows only in when the last answer came.
        answered = max((tally.last for tally in own if not tally.totals.errors), default=0)
        if answered - latest.last >= min(MINUTE, _wait_after(latest.totals.turns, latest.last - latest.first)):
            return None
        since, totals = inf, Totals()
        for tally in sorted(own, key=lambda tally: tally.last, reverse=True):
            if totals.turns >= _FEWEST_TURNS and tally.last < since:  # tallies that overlap in time are taken together
                break
            since, totals = min(since, tally.first), totals + tally.totals
        is_broken = since <= latest.last and totals.errors >= _BROKEN_SHARE * totals.turns
        return Outage(latest.labels, totals) if is_broken else None

    @cached_property
    def _like(self) -> Sequence[Tally]:
        """The turns of the same model and teams."""
        if self.labels.model is None:  # the requests were not read
            return self._traffic
        models: set[str | None] = {self.labels.model}
        if self._root == Problem("failure", "404"):  # a model that was not in use beside it may have replaced it
            start = self._first if self._totals.turns >= _FEWEST_TURNS else -inf
            beside = (tally for tally in self._traffic if tally.last > start and tally.first < self._last)
            in_use = {tally.labels.model for tally in beside if self._is_own(tally)}
            models |= {tally.labels.model for tally in self._traffic} - in_use
        teams = {tally.labels.team for tally in self._had}
        return [tally for tally in self._traffic if tally.labels.model in models and tally.labels.team in teams]

    @cached_property
    def _clean(self) -> list[Tally]:
        """The like turns that could have had the problem, and did not."""
        return list(filter(self._chances, self._like))

    @cached_property
    def _clean_since(self) -> list[Tally]:
        """The clean turns since the problem's last one, without any tally that began before that."""
        return [tally for tally in self._clean if tally.first > self._last]

    def _is_own(self, tally: Tally) -> bool:
        """Whether its release has had the problem. A denied call has no release, and so stands for all."""
        return tally.labels.release in self.releases or self._root.kind == "denial"

    def _is_enough(self, clean: Sequence[Tally]) -> bool:
        """Whether these turns, which came after the problem's last one, show that it has stopped."""
        if not clean or self._latest.totals.undated:
            return False
        releases = self.releases | {tally.labels.release for tally in clean}
        earlier = [tally for tally in self._clean if tally.first <= self._last and tally.labels.release in releases]
        if self._root.needs_a_long_conversation and self._length(clean) <= self._length(earlier):
            return False
        hits, meanwhile = self._totals.turns, [tally for tally in earlier if tally.last > self._first]
        rate = hits / (hits + self._count(meanwhile) + 1)
        is_unsure = self._root.subject == "parallel" or (self._root.needs_a_pause and not self._latest.plan_totals)
        needed = max(
            log(_BY_LUCK) / log(1 - rate),
            self._unusual_run(meanwhile, between=self._had),
            _FEWEST_UNSURE_TURNS if is_unsure else 0,
        )
        # A release that was running all along shows only that the others have been silent, as after a rollback.
        wait = _wait_after(hits, self._last - self._first) if all(map(self._is_own, earlier)) else _LONGEST_WAIT
        return self._count(clean) >= needed and latest_of(clean).last - self._last >= wait

    def _unusual_run(self, clean: Sequence[Tally], *, between: Sequence[Tally]) -> int:
        """Return how long a run of clean turns must be to stand out from those that lay between the other tallies."""
        times = sorted((tally.first, tally.last) for tally in between)
        starts, ends = [first for first, _ in times], list(accumulate((last for _, last in times), max))
        runs: Counter[int] = Counter()
        for tally in clean:
            if 0 < (gap := bisect(starts, tally.last)) < len(starts) and tally.first > ends[gap - 1]:
                runs[gap] += self._chances(tally)
        return max(_FEWEST_TURNS, _EARLIER_RUNS * max(runs.values(), default=0))

    def _length(self, clean: Sequence[Tally]) -> float:
        """Return for how many turns the average conversation went without the problem."""
        return self._count(clean) / max(1, total(clean).new)

    def _count(self, clean: Sequence[Tally]) -> int:
        return sum(map(self._chances, clean))

    def _chances(self, tally: Tally) -> int:
        """Return how many of a tally's turns could have had the problem, and did not."""
        root, totals, had, plans = self._root, tally.totals, self._totals, tally.plan_totals
        if root.kind == "denial":
            return 0 if any(other.kind == "denial" for other in tally.problems) else totals.turns
        if totals.undated or any(_hides(other, root) for other in tally.problems):
            return 0
        if root.kind == "failure" or had.unknown == had.turns:
            return totals.turns
        if root.kind in ("miss", "waste") and not totals.input:
            return 0  # these show only in a reply's cache figures
        if root.needs_a_pause and plans and not _outlasted_a_pause(plans):
            return 0
        is_of_first_turns = had.new + had.retry + had.unknown == had.turns
        return totals.new if is_of_first_turns else totals.append + totals.fork + totals.compaction + totals.bust


def courses_of(root: Problem, traffic: Sequence[Tally]) -> list[Course]:
    """Return a problem's course on each model that has had it, and in each team if it is about their credentials."""
    had = (tally for tally in traffic if any(problem.root == root for problem in tally.problems))
    groups = grouped(had, lambda tally: (tally.labels.model, root.is_about_credentials and tally.labels.team))
    return [Course(root, own, traffic) for own in groups.values()]


def stop_of(courses: Sequence[Course]) -> Stop | None:
    """Return the evidence that a problem has stopped, if it has in each of its courses."""
    stops = list(filter(None, (course.stop for course in courses)))
    if len(stops) < len(courses):
        return None
    times, turns, releases = zip(*stops, strict=True)
    return Stop(max(times), sum(turns), next(filter(None, releases), None))


def _wait_after(hits: int, seconds: float) -> float:
    """Return how long a problem that hit so often within so many seconds must stay away."""
    return min(_LONGEST_WAIT, _USUAL_GAPS * seconds / (hits - 1)) if hits > 1 else _LONGEST_WAIT


def _outlasted_a_pause(plans: PlanTotals) -> bool:
    """Whether the turns asked for the longer lifetime and it paid, which it does only after a pause."""
    return plans.saving(plans.usual_plan) > plans.saving(Plan(plans.usual_plan.marks))


def _hides(other: Problem, root: Problem) -> bool:
    """Whether a turn with the other problem cannot show that it is free of this one. Only its first loss is named."""
    if other.root == root or other.stops_turns or other.kind == root.kind == "waste":
        return True
    if other.root.kind != "bust" or not root.is_loss:
        return False
    return root.kind != "bust" or SECTIONS.index(other.subject) <= SECTIONS.index(root.subject)
