"""The questions that the API and the page ask of the store."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiohttp import web

from prefixwatch._admin.releases import Comparison
from prefixwatch._engine.engine import Engine
from prefixwatch._model.turn import Turn
from prefixwatch._report.differences import Difference, Shown, wanted_texts
from prefixwatch._report.hindsight import under_plan, with_hindsight
from prefixwatch._report.periods import ALL_TIME, BucketRange, Period
from prefixwatch._report.tallies import History, Tally
from prefixwatch._report.totals import Totals
from prefixwatch._store.listings import Listing
from prefixwatch._store.releases import Release

_TURNS_AT_ONCE = 64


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
        return about | state | {"family": turn.family, "sub_agent": turn.sub_agent} | self.totals.figures


class Example(NamedTuple):
    turn: Turn | None
    is_stored: bool  # False for a copy that has outlived its conversation


class Queries:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.store, self._rollups = engine, engine.store, engine.store.rollups

    def notices(self) -> list[str]:
        """What every page says about the proxy itself."""
        return list(filter(None, [self._engine.config.shadow_notice, self.store.backend.evictions.notice]))

    def not_found(self, what: str) -> web.HTTPNotFound:
        """Return the 404 for an id, which may be wrong or only old."""
        hours = self._engine.config.store.retention_hours
        kept = f"A conversation is kept for {hours:g} hours after its last turn."
        return web.HTTPNotFound(text=f"No such {what} is on record. Check the id. {kept}")

    async def turn(self, turn_id: str) -> Turn:
        if turn := await self._engine.turn(turn_id):
            return turn
        raise self.not_found("turn")

    async def conversation(self, conversation: str) -> list[Turn]:
        if turns := await self.store.turns.of_conversation(conversation):
            return turns
        raise self.not_found("conversation")

    async def conversations(
        self, listing: Listing, skip: int, limit: int, period: Period = ALL_TIME
    ) -> list[ConversationRow]:
        """Return the conversations that were last active within the period, most recent first."""
        found = await self._rollups.conversations(listing, skip, limit, period.until)
        latest = await self._turns([conversation.latest for conversation in found])
        pairs = zip(found, latest, strict=True)
        return [
            ConversationRow(turn, conversation.totals, conversation.first)
            for conversation, turn in pairs
            if turn and turn.time >= period.since
        ]

    async def of_session(self, session: str, limit: int) -> list[ConversationRow]:
        """The conversations to which a client gave this id."""
        return await self.conversations(Listing(session_digest=self._engine.owners.session_digest(session)), 0, limit)

    async def relatives(self, first: Turn, limit: int) -> list[tuple[ConversationRow, Turn]]:
        """The forks, sub-agents and side requests around a conversation, each with its first turn."""
        found = {
            row.latest.conversation: row
            for family in {first.family, first.conversation} - {""}
            for row in await self.conversations(Listing(family=family), 0, limit)
        }
        found.pop(first.conversation, None)
        rows = sorted(found.values(), key=lambda row: -row.latest.time)
        starts = await self._turns([row.first_turn for row in rows])
        return [(row, start) for row, start in zip(rows, starts, strict=True) if start]

    async def releases(self, agent: str = "", limit: int | None = None) -> list[Release]:
        """Return the releases that were seen last, newest first."""
        return sorted(await self._rollups.releases(agent, limit), key=lambda release: -release.first_seen)

    async def compared(self, pairs: Sequence[tuple[Release, Release | None]]) -> list[Comparison]:
        needed = {release.name: release for pair in pairs for release in pair if release}
        details = dict(zip(needed, await self._rollups.details(list(needed.values())), strict=True))
        return await asyncio.to_thread(lambda: [Comparison.of(*pair, details) for pair in pairs])

    async def shown(self, differences: Sequence[Difference]) -> list[Shown]:
        texts = await self.store.texts.kept(wanted_texts(differences))
        return await asyncio.to_thread(lambda: [difference.shown(texts) for difference in differences])

    async def history(self, cover: BucketRange, releases: Sequence[Release]) -> History:
        return await asyncio.to_thread(with_hindsight, await self._rollups.history(cover, releases))

    async def calls(self, cover: BucketRange) -> History:
        return await self._rollups.calls(cover)

    async def examples(self, tallies: Sequence[Tally]) -> list[Example]:
        stored, copies = (
            await self._turns([tally.example for tally in tallies]),
            await self.store.timeline.examples(tallies),
        )
        examples = []
        for tally, turn, copy in zip(tallies, stored, copies, strict=True):
            if (shown := turn or copy) and tally.plan:
                shown = under_plan(shown, tally.plan, tally.totals.wasted // tally.totals.turns)
            examples.append(Example(shown, turn is not None))
        return examples

    async def _turns(self, addresses: list[str]) -> list[Turn | None]:
        """Read turns in batches, so that the event loop can serve the relay in between."""
        turns = []
        for start in range(0, len(addresses), _TURNS_AT_ONCE):
            turns += await self.store.turns.at(addresses[start : start + _TURNS_AT_ONCE])
            await asyncio.sleep(0)
        return turns
