"""Placing a counted request among the stored turns: matching it, applying the limits, and announcing it."""

from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._engine.assess import Assessment, assess, with_assessment
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.exchange import Exchange
from prefixwatch._engine.filing import TurnWriter, pending_record, was_overtaken
from prefixwatch._engine.gate import Gate
from prefixwatch._engine.services import Services
from prefixwatch._engine.workers import Worker
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.query import Query
from prefixwatch._model.turn import Client, Finding
from prefixwatch._policy.limits import LastOverflow, Ruling, apply_limits
from prefixwatch._report.fixes import diagnosis
from prefixwatch._store.operations import StoreAway

_REMATCHES = 3  # after losing the race to carry a parent on this many times, a turn is recorded as a fork


class Placement(Struct, frozen=True):
    """A request's place among the stored turns."""

    match: Match
    assessment: Assessment
    ruling: Ruling
    account: str  # the budget that it spends from; empty if that is unknown
    is_known: bool  # false if the store was away


class Placer(Struct, frozen=True):
    """Places one request."""

    services: Services
    exchange: Exchange
    gate: Gate
    worker: Worker
    writer: TurnWriter
    client: Client
    query: Query
    config: TurnConfig

    async def place(self, *, was_refused: bool) -> Placement:
        """Give the turn its verdict and its findings. `was_refused` is for a request that a recording shows refused."""
        placement = await self._match_and_announce(was_refused)
        self.exchange.turn = with_assessment(self.exchange.turn, placement.assessment, self.client)
        self.gate.report(placement.ruling.findings)
        if self.config.policy.budget and not self.exchange.turn.refusal:
            await self._check_budget(placement)
        return placement

    async def _match_and_announce(self, was_refused: bool) -> Placement:
        """If the announcement shows that another turn overtook this one, it is matched again."""
        matching, gate, worker, writer = self.services.matching, self.gate, self.worker, self.writer
        first_id, nominees = self.exchange.turn.id, list[str]()
        match = await self._match(matching.find(self.query, self.exchange.turn.time, worker))
        while True:
            placement = await self._assess(match, first_id)
            gate.apply(placement.ruling)
            if not self.config.policy.enforces_budget:
                await gate.decide()
            # No model sees a refused turn, so nothing can carry it on.
            if match is None or self.exchange.turn.refusal or was_refused:
                return placement

            assessment, account, compacting = placement.assessment, placement.account, placement.ruling.compacting
            turn = with_assessment(self.exchange.turn, assessment, self.client)
            pending = await worker.run(pending_record, match, assessment, turn, self.client, account, compacting)
            try:
                receipt = await gate.ask(writer.announce(turn, pending, match))
            except StoreAway:
                return placement
            if writer.announcements > _REMATCHES + 1 or not was_overtaken(match, receipt, nominees):
                return placement

            await gate.wait_for_writes(*writer.withdraw(restore=False))
            # The displaced turn may withdraw too, and the index then has no trail to the parent's first child.
            nominees += filter(None, (receipt.displaced, receipt.rival, match.parent and match.parent.first_child))
            overtaken = match
            if writer.announcements <= _REMATCHES:
                match = await self._match(matching.from_store(self.query, nominees, worker))
            # A turn that saw this one's announcement may have become its child, and so cannot be its parent.
            if match is overtaken or (match and match.parent and match.parent.turn.parent == turn.id):
                match = overtaken.as_later_child()

    async def _match(self, search: Awaitable[Match]) -> Match | None:
        try:
            return await self.gate.ask(search)
        except StoreAway:
            return None

    async def _assess(self, found: Match | None, first_id: str) -> Placement:
        """Move the turn to the conversation that it was matched to, size it up, and apply the limits."""
        services, exchange, client, config, query = self.services, self.exchange, self.client, self.config, self.query
        match = found or Match(query, "unknown", notes=["store_away"])
        previous = match.parent if match.continues else None
        named_family = await self.gate.ask(services.matching.family_of(client, query.caller, previous))
        ratio = services.learning.ratio(query.prompt.envelope.model)
        if config.window and 2 * query.prompt.o200k_tokens > config.window:  # Near its limit, it may be counted again.
            self.worker.expect(new_text=4 * query.prompt.o200k_tokens)
        assessment = await self.worker.run(assess, match, config, ratio, client, exchange.turn.time)

        own_conversation, _, suffix = first_id.partition("-")
        conversation = previous.turn.conversation if previous else own_conversation
        address = f"{conversation}-{suffix}"
        family = named_family or (match.parent and match.parent.turn.family) or conversation
        turn_id = exchange.told_id or address
        exchange.turn = replace(
            exchange.turn, id=turn_id, stored_as="" if turn_id == address else address, family=family
        )
        # Without a family that the client's ids name, a budget follows only sure evidence.
        account = named_family or match.account or (own_conversation if found else "")
        return Placement(match, assessment, await self._apply_limits(match, assessment), account, bool(found))

    async def _apply_limits(self, match: Match, assessment: Assessment) -> Ruling:
        turn, policy, budgets = self.exchange.turn, self.config.policy, self.services.store.budgets
        on_busts: list[Finding] = []
        if match.verdict == "bust":
            in_words = partial(diagnosis, profile=self.config.profile)
            on_busts += policy.bust_findings(assessment.changes, assessment.streaks.pattern, in_words)
        limits = partial(apply_limits, policy, self.client, match, assessment.size, on_busts)
        ruling = limits()
        if ruling.overflows and not self.gate.forwarded:
            thread = self.query.caller.thread
            owner = f"{turn.family} {thread.hex()}" if thread else turn.conversation
            with suppress(StoreAway):
                ruling = limits(await self.gate.ask(budgets.last_overflow(owner)))
                if ruling.overflow:
                    overflow = LastOverflow(turn.time, self.query.prompt.items[-1].digest)
                    await self.gate.ask(budgets.note_overflow(owner, overflow))
        return ruling

    async def _check_budget(self, placement: Placement) -> None:
        gate, policy = self.gate, self.config.policy
        if placement.account:
            wanted = policy.limits.budget_weights.reservation(placement.assessment.size.provider_tokens)
            limit = policy.budget if policy.enforces_budget and not gate.forwarded else None
            with suppress(StoreAway):
                spent = await gate.ask(self.writer.reserve(placement.account, wanted, limit, policy.limits))
                gate.report(policy.budget_findings(spent, wanted))
                return
        gate.report_unchecked_budget(self.config)
