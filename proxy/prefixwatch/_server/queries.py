"""The questions that the API and the page ask of the store."""

from collections import Counter
from typing import Any, NamedTuple

from prefixwatch._core.excerpt import excerpts
from prefixwatch._core.openings import Revision, revisions
from prefixwatch._core.shown import plain
from prefixwatch._core.totals import Problem, Totals, figures, lost_usd
from prefixwatch._core.turn import Finding, Turn
from prefixwatch._engine.patience import aside
from prefixwatch._engine.watch import Watch
from prefixwatch._store.fleet import Listing, Release, Tally

_LEADING_CAUSES = 5
_PROBLEMS = 30


class ConversationRow(NamedTuple):
    latest: Turn
    totals: Totals
    first_turn: str

    def json(self) -> dict[str, Any]:
        turn = self.latest
        about = {"id": turn.conversation, "agent": turn.agent, "release": turn.release, "model": turn.model}
        state = {
            "last_seen": turn.time,
            "latest_turn": turn.id,
            "stable_streak": turn.stable_streak,
            "hit_streak": turn.hit_streak,
        }
        return about | state | {"family": turn.family, "sub_agent": turn.sub_agent} | figures(self.totals)


class ReleaseRow(NamedTuple):
    release: Release
    previous: Release | None
    revisions: list[Revision]
    reviews: list[Finding]

    def json(self) -> dict[str, Any]:
        changes = [
            {
                "section": one.section,
                "change": one.how,
                "name": one.name or None,
                "tokens_before": one.old and one.old.tokens,
                "tokens_after": one.new and one.new.tokens,
            }
            for one in self.revisions
        ]
        previous = self.previous and _release_json(self.previous)
        return _release_json(self.release) | {
            "review_findings": plain(self.reviews),
            "prompt_changes": changes,
            "previous": previous,
        }


class ProblemRow(NamedTuple):
    problem: Problem
    totals: Totals
    example: Turn


def by_cost(tally: Tally) -> tuple[int, int, int]:
    return tally.totals["lost"], tally.totals["lost_tokens"], tally.totals["turns"]


def leading_causes(release: Release) -> list[tuple[Problem, Tally]]:
    losses = [(problem, tally) for problem, tally in release.problems.items() if problem.kind != "rule"]
    return sorted(losses, key=lambda pair: by_cost(pair[1]), reverse=True)[:_LEADING_CAUSES]


def _release_json(release: Release) -> dict[str, Any]:
    causes = [
        {
            "kind": problem.kind,
            "section": problem.subject if problem.kind != "miss" else None,
            "cause": problem.detail or None,
            "reason": problem.subject if problem.kind == "miss" else None,
            "turns": tally.totals["turns"],
            "lost_tokens": tally.totals["lost_tokens"],
            "lost_usd": lost_usd(tally.totals),
            "example_turn": tally.example,
        }
        for problem, tally in leading_causes(release)
    ]
    about = {
        "agent": release.agent,
        "release": release.release,
        "first_seen": release.first_seen,
        "last_seen": release.last_seen,
    }
    return about | figures(release.totals) | {"causes": causes}


class Queries:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._fleet, self._history = watch, watch.fleet, watch.history

    async def turn(self, turn_id: str) -> Turn | None:
        """A turn that is still streaming, or that the store could not take, is known to its own replica."""
        return self._watch.recent.get(turn_id) or (await self._history.turns([turn_id]))[0]

    async def conversation(self, conversation: str) -> list[Turn]:
        return await self._history.conversation(conversation)

    async def conversations(self, listing: Listing, skip: int, limit: int) -> list[ConversationRow]:
        found = await self._fleet.conversations(listing, skip, limit)
        latest = await self._history.turns([one.latest for one in found])
        return [ConversationRow(turn, one.totals, one.first) for one, turn in zip(found, latest, strict=True) if turn]

    async def first_turns(self, rows: list[ConversationRow]) -> list[Turn | None]:
        return await self._history.turns([row.first_turn for row in rows])

    async def releases(self, agent: str = "") -> list[Release]:
        """Newest first."""
        found = [one for one in await self._fleet.releases() if agent in ("", one.agent)]
        return sorted(found, key=lambda one: -one.first_seen)

    async def compared(self, releases: list[Release], among: list[Release]) -> list[ReleaseRow]:
        """Each release beside the one of its agent that came before it."""

        def before(release: Release) -> Release | None:
            return next(
                (one for one in among if one.agent == release.agent and one.first_seen < release.first_seen), None
            )

        pairs = [(release, before(release)) for release in releases]
        needed = list({id(one): one for pair in pairs for one in pair if one}.values())
        details = dict(zip(map(id, needed), await self._fleet.details(needed), strict=True))

        def row(release: Release, previous: Release | None) -> ReleaseRow:
            openings, reviews = details[id(release)]
            return ReleaseRow(
                release, previous, revisions(details[id(previous)][0], openings) if previous else [], reviews
            )

        return await aside(len(pairs) > 2, lambda: [row(*pair) for pair in pairs])

    async def problems(self, releases: list[Release]) -> list[ProblemRow]:
        """Dearest first. A problem leaves the list when its latest turn expires."""
        found = [pair for release in releases for pair in release.problems.items()]
        found = sorted(found, key=lambda pair: by_cost(pair[1]), reverse=True)[: 10 * _PROBLEMS]
        examples = await self._history.turns([tally.example for _, tally in found])
        rows = [
            ProblemRow(problem, tally.totals, turn)
            for (problem, tally), turn in zip(found, examples, strict=True)
            if turn
        ]
        return rows[:_PROBLEMS]

    async def excerpts(self, revision: Revision) -> tuple[str, str] | None:
        return excerpts(await self._history.text(revision.old), await self._history.text(revision.new))


def added_up(releases: list[Release]) -> Totals:
    return sum((release.totals for release in releases), Counter())
