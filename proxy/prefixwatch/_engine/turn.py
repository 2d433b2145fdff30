r"""One turn, from its request's bytes to its record. Start at `TurnRunner.run`.

    read -> forward ------------------------------------------------------> the reply
        \-> count -> match -> assess -> limits -> announce -> budget -> explain     \-> settle -> store -> sinks

A request leaves as soon as no limit or rule can refuse it, which is usually before it is counted, and is judged while
the provider works. One task runs all of this, and no other changes the turn.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import Cache
from prefixwatch._cache.counterfactual import Counterfactual
from prefixwatch._cache.prices import PricingOptions
from prefixwatch._engine.assess import Assessment, assess, scale_of, with_assessment
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.exchange import Ending, Exchange, Request, Response
from prefixwatch._engine.explain import Explainer, Explanation, with_explanation
from prefixwatch._engine.filing import TurnWriter, pending_record, was_overtaken
from prefixwatch._engine.gate import Gate
from prefixwatch._engine.intake import Intake
from prefixwatch._engine.openings import FiledTurn, file_opening
from prefixwatch._engine.services import Services
from prefixwatch._engine.settle import (
    Settler,
    as_if_unrepaired,
    trace_with_reply,
    weight_of_moved_lines,
    with_bill,
    with_settlement,
    with_usage,
)
from prefixwatch._engine.waiting import StoreWaitBudget
from prefixwatch._engine.workers import ClientLeft, Worker
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.query import Caller, Query
from prefixwatch._model.prompt import Envelope, Prompt
from prefixwatch._model.reply import Reply
from prefixwatch._model.trace import Record
from prefixwatch._model.turn import Finding, Note, Turn
from prefixwatch._policy.limits import LastOverflow, Ruling, apply_limits
from prefixwatch._repair.routing import affinity_value
from prefixwatch._report.fixes import diagnosis
from prefixwatch._store.operations import StoreAway
from prefixwatch._store.turns import IndexEntries
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.clients import identify

log = logging.getLogger(__name__)

_IDS = random.Random()
_REMATCHES = 3  # after losing the race to carry a parent on this many times, a turn is recorded as a fork
_USUAL_WAIT_SECONDS = 1.0  # for a reply to begin, where a recording does not say


class Placement(Struct, frozen=True):
    """A request's place among the stored turns."""

    match: Match
    assessment: Assessment
    ruling: Ruling
    account: str  # the budget that it spends from; empty if that is unknown
    is_known: bool  # false if the store was away


class Judged(Struct, frozen=True):
    """What is kept of a request while its reply streams. It holds neither the body nor the prompt."""

    assessment: Assessment
    explanation: Explanation
    config: TurnConfig
    moved_weight: int  # of the lines that a repair moved to the end
    was_repaired_earlier: bool  # by the proxy that recorded it, so the recorded usage is that of another body
    counterfactual: Counterfactual | None
    filed: FiledTurn | None  # under its release's opening


class Unjudged(Struct, frozen=True):
    """What is kept of a request that there was no time to judge. It is enough to price the reply."""

    pricing: PricingOptions
    config: TurnConfig


class TurnRunner:
    def __init__(self, services: Services, request: Request) -> None:
        """The configuration is taken here, once, so that a reload changes no turn that has begun."""
        config, self._catalog = services.config, services.catalog
        self._services, self._store, self._health = services, services.store, services.health
        self._client = client = identify(request.headers, config.agent, config.release)
        route, owner = request.route, services.owners.of(request.route, request.headers, request.credential, client)
        upstream, by_credential = route.name + request.log_scope, route.scope == "credential"
        self._caller = Caller(services.hasher, upstream, request.credential, client, by_credential=by_credential)

        # An id is a conversation's id and a suffix, which stays the same in whichever conversation the turn lands.
        self._own_conversation, self._suffix = f"{_IDS.getrandbits(48):012x}", f"{_IDS.getrandbits(32):08x}"
        ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._worker, self._writer = Worker(services.backlog, ending), TurnWriter(services.store, self._suffix)
        wait_seconds = config.store.wait_ms / 1000 if config.redis else None
        store_wait = StoreWaitBudget(wait_seconds, services.store.backend, self._worker, services.health)
        turn = Turn(
            id=f"{self._own_conversation}-{self._suffix}",
            time=request.time,
            agent=client.agent,
            release=client.release,
            upstream=route.name,
            dialect=request.dialect.name,
            sub_agent=client.sub_agent,
            subscription=client.subscription,
            notes=["simulated_usage"] if request.repair_action == "applied" else [],
            repairs=request.repairs,
            repair_action=request.repair_action,
            team=owner.team,
            key_digest=owner.key_digest,
            session_digest=owner.session_digest,
            traceparent=client.traceparent,
        )
        self.exchange = Exchange(turn, ending, store_wait)
        self._gate = Gate(services, self.exchange, request.dialect, client, self._caller)
        self._reply: Reply | None = None  # kept, so that its usage outlives a fault in settling
        self._was_refused = request.was_refused

    async def run(self, request: Request) -> None:
        """Take the turn. A fault of ours anywhere in it ends up here, and costs the verdict but never the request."""
        judging = self._judge(request)
        del request  # The body is freed once it has been judged, which may be minutes before the reply ends.
        try:
            await self._complete(await judging)
        except Exception:
            log.exception("analysis failed for turn %s", self._turn.id)
            self._health.analysis_errors += 1
            self._note("analysis_error")
        else:
            return self._close()
        # The request still needs its decision, and the reply its usage counted. The same fault may well strike again.
        with suppress(Exception):
            await self._gate.decide_without_verdict()
        with suppress(Exception):
            await self._complete(None)
        return self._close()

    async def _judge(self, request: Request) -> Judged | Unjudged | None:
        """Do everything that needs the request. Returns None if it cannot be read, or its client has left."""
        services, gate, worker, client = self._services, self._gate, self._worker, self._client
        # Without an id, all of a caller's conversations would wait for this turn, so it is listed only once counted.
        if self._caller.thread:
            services.matching.unstored.add(self._caller, self.exchange)

        intake = Intake(services.body_tools(self._catalog.item_limits), self._catalog, request, client.agent, worker)
        try:
            reading = await intake.read()
        except OutOfBounds as error:
            gate.report([Finding("bounds", f"The request is refused because {error}.", action="refused")])
            return None
        except Unreadable as error:
            config = self._catalog.config_for(request.route, request.dialect.name, "", client.agent)
            self._note("unreadable_body")
            gate.report(config.policy.unreadable_findings(str(error)))
            return None
        except ClientLeft:
            return None
        config, asked = reading.config, reading.draft.body.envelope
        floor = config.policy.rules.lost_tokens_floor
        self._turn = replace(self._turn, model=asked.model or None, lost_tokens_floor=floor)
        if reading.repair_failed:
            self._note("repair_failed")

        gate.hold(reading)
        lacks_affinity = config.repairs.affinity_header and config.repairs.affinity_header not in request.headers
        if lacks_affinity and (value := await worker.run(affinity_value, reading.draft.body, client.thread)):
            gate.add_affinity_header(value, config)
        if request.repair_action == "rejected" and not request.former_cap:  # Its first attempt passed the limits.
            await gate.decide()
        await gate.open_if_safe(reading.prompt)

        if reading.is_slow_to_count and gate.decided and not services.backlog.has_room_for(len(reading.text)):
            return await self._pass_over(asked, config)
        try:
            prompt = await intake.count(reading, forwarded=gate.decided)
        except ClientLeft:
            return None
        services.matching.unstored.add(self._caller, self.exchange)
        await gate.open_if_safe(prompt)

        placement = await self._place(Query(prompt, self._caller), config)
        match, assessment = placement.match, placement.assessment
        self._turn = with_assessment(self._turn, assessment, client)
        gate.report(placement.ruling.findings)
        if config.policy.budget and not self._turn.refusal:
            await self._check_budget(placement, config)
        await gate.decide()
        _reach(self.exchange.judged)

        explanation, filed = Explanation(), None
        if placement.is_known:
            explainer = Explainer(self._store, worker, client, match, scale_of(match, config, assessment.size), config)
            explanation = await explainer.explain(assessment.forecast)
            self._writer.sample_slot = explanation.slot
            self._turn = with_explanation(self._turn, explanation)
            records = self._store.rollups.openings
            filed = await file_opening(records, worker, client, match, reading.draft.body, config.profile)
        moved_weight = weight_of_moved_lines(reading.moved) if reading.moved else 0
        counterfactual = None
        if self._can_compare(request, config, prompt):
            unrepaired = await intake.count_unrepaired(reading) if reading.unrepaired else prompt
            counterfactual = await self._without_repairs(assessment.forecast.cache, unrepaired, prompt)
        return Judged(
            assessment, explanation, config, moved_weight, request.repair_action == "applied", counterfactual, filed
        )

    def _can_compare(self, request: Request, config: TurnConfig, prompt: Prompt) -> bool:
        """Whether repairs are on for the turn, and what it would have cost without them can be worked out."""
        if (
            not (config.repairs.turned_on and self._gate.forwarded)
            or config.policy.rules.shadow
            or request.repair_action
        ):
            return False
        # Neither the history that a provider holds nor a load balancer's choice can be followed.
        is_unseen = prompt.envelope.previous or prompt.envelope.hidden or "affinity_header" in self._turn.repairs
        return not (is_unseen or self._services.backlog.is_behind)

    async def _without_repairs(self, cache: Cache, *prompts: Prompt) -> Counterfactual | None:
        """Follow the unrepaired prompt and the repaired one through the cache."""
        routing = partial(self._caller.routing, affinity=self._client.affinity)
        versions = [(prompt, routing(prompt.envelope.cache_key)) for prompt in prompts]
        with suppress(StoreAway):
            earlier = await self._gate.ask(self._store.footprints.before(self._turn))
            return await self._worker.run(Counterfactual.of, cache, versions, earlier, self._turn.time)
        return None

    async def _complete(self, judged: Judged | Unjudged | None) -> None:
        """Wait for the reply to end, and do everything that needs it."""
        exchange, writer = self.exchange, self._writer
        await self._gate.decide()
        _reach(exchange.judged)

        # With the embedded store a child comes to this replica, and waits for its parent here. A budget does not wait.
        exchange.holds_last_event = exchange.store_wait.is_limited or writer.has_reservation
        self._worker.start_afresh()
        ending, response = await exchange.ending, await exchange.response
        if ending == "withdrawn":
            await self._write(*writer.charge(Reply(), billed=False), *writer.withdraw(restore=True))
            await self._write(*writer.note_cached(None))
            return
        if response:
            self._turn = replace(self._turn, status=response.status)
        if response and response.tap and not response.failed and self._reply is None:
            self._worker.expect(body=response.tap.pending)
            self._reply = await self._worker.run(response.tap.close)
        reply = self._reply or Reply()
        reply.error |= reply.cut and ending != "abandoned"  # A client that hangs up is no failure.

        self._turn = with_usage(self._turn, reply)
        if isinstance(judged, Unjudged):
            self._turn = with_bill(self._turn, judged.pricing, reply, judged.config)
        record, index = Record(self._turn, None), None
        if isinstance(judged, Judged):
            record, index = await self._settle(judged, response, reply)
            if judged.filed:
                self._store.rollups.openings.count(self._turn, *judged.filed)
        billed = self._gate.forwarded and (reply.complete or ending == "abandoned")
        is_as_good_as_stored = self._store.backend.writes_at_once and not writer.has_reservation
        # The budget goes first, so that it is settled before a child can find the turn.
        writes = [*writer.charge(reply, billed=billed), *writer.complete(record, index)]
        began = None
        if self._gate.forwarded and response and not response.failed:
            began = response.began or self._turn.time + _USUAL_WAIT_SECONDS
            if isinstance(judged, Judged) and (compared := judged.counterfactual):
                writes.append(self._store.footprints.add(self._turn, compared.opening, compared.footprint(began)))
        if is_as_good_as_stored:
            await asyncio.sleep(0)  # The writes leave in this step, and so ahead of the reply's last event.
            _reach(exchange.stored)
        await self._write(*writes)
        _reach(exchange.stored)

        await self._write(*writer.note_cached(began, read_nothing=reply.usage.cache_read == 0))

    def _close(self) -> None:
        _reach(self.exchange.stored)
        if self.exchange.ending.result() != "withdrawn":
            self._services.sinks.deliver(self._turn)

    async def _pass_over(self, asked: Envelope, config: TurnConfig) -> Unjudged:
        """Give up the verdict. The usage still goes to a budget that only reports, if the client's ids name one."""
        self._health.passed_over += 1
        self._note("passed_over")
        family = await self._services.matching.family_of(self._client, self._caller, None)
        self._turn = replace(self._turn, family=family)
        if family and config.policy.budget:
            await self._write(self._writer.reserve(family, 0, None, config.policy.limits))
        return Unjudged(PricingOptions.of(asked, asked.lifetime, 0), config)

    async def _write(self, *writes: Awaitable[object]) -> None:
        """Wait for writes that are on their way. The turn goes on without those that fail."""
        with suppress(StoreAway):
            for write in writes:
                await self._gate.ask(write)

    async def _place(self, query: Query, config: TurnConfig) -> Placement:
        """Match the turn and announce it. If the announcement shows that another overtook it, match it again."""
        matching, worker = self._services.matching, self._worker
        match = await self._match(matching.find(query, self._turn.time, worker))
        nominees: list[str] = []
        while True:
            placement = await self._assess(query, match, config)
            self._gate.apply(placement.ruling)
            if not config.policy.enforces_budget:
                await self._gate.decide()
            # No model sees a refused turn, so nothing can carry it on.
            if match is None or self._turn.refusal or self._was_refused:
                return placement

            assessment, account, compacting = placement.assessment, placement.account, placement.ruling.compacting
            turn = with_assessment(self._turn, assessment, self._client)
            pending = await worker.run(pending_record, match, assessment, turn, self._client, account, compacting)
            try:
                receipt = await self._gate.ask(self._writer.announce(turn, pending, match))
            except StoreAway:
                return placement
            if self._writer.announcements > _REMATCHES + 1 or not was_overtaken(match, receipt, nominees):
                return placement

            await self._write(*self._writer.withdraw(restore=False))
            # The displaced turn may withdraw too, and the index then has no trail to the parent's first child.
            nominees += filter(None, (receipt.displaced, receipt.rival, match.parent and match.parent.first_child))
            overtaken = match
            if self._writer.announcements <= _REMATCHES:
                match = await self._match(matching.from_store(query, nominees, worker))
            # A turn that saw this one's announcement may have become its child, and so cannot be its parent.
            if match is overtaken or (match and match.parent and match.parent.turn.parent == turn.id):
                match = overtaken.as_later_child()

    async def _match(self, search: Awaitable[Match]) -> Match | None:
        try:
            return await self._gate.ask(search)
        except StoreAway:
            return None

    async def _assess(self, query: Query, found: Match | None, config: TurnConfig) -> Placement:
        """Move the turn to the conversation that it was matched to, size it up, and apply the limits."""
        services, client = self._services, self._client
        match = found or Match(query, "unknown", notes=["store_away"])
        named_family = await self._gate.ask(
            services.matching.family_of(client, self._caller, match.parent if match.continues else None)
        )
        ratio = services.ratio(self._turn.model or "")
        if config.window and 2 * query.prompt.weight > config.window:  # Near its limit, it may be counted again.
            self._worker.expect(new_text=4 * query.prompt.weight)
        assessment = await self._worker.run(assess, match, config, ratio, client, self._turn.time)

        parent = match.parent.turn if match.parent else None
        conversation = parent.conversation if parent and match.continues else self._own_conversation
        address, family = f"{conversation}-{self._suffix}", named_family or (parent and parent.family) or conversation
        turn_id = self.exchange.told_id or address
        self._turn = replace(self._turn, id=turn_id, stored_as="" if turn_id == address else address, family=family)
        # Without a family that the client's ids name, a budget follows only sure evidence.
        account = named_family or match.account or (self._own_conversation if found else "")
        return Placement(match, assessment, await self._apply_limits(match, assessment, config), account, bool(found))

    async def _apply_limits(self, match: Match, assessment: Assessment, config: TurnConfig) -> Ruling:
        on_busts: list[Finding] = []
        if match.verdict == "bust":
            in_words = partial(diagnosis, dialect=self._turn.dialect, profile=config.profile)
            on_busts += config.policy.bust_findings(assessment.changes, assessment.streaks.pattern, in_words)
        limits = partial(apply_limits, config.policy, self._client, match, assessment.size, on_busts)
        ruling = limits()
        if ruling.overflows and not self._gate.forwarded:
            turn, thread, budgets = self._turn, self._caller.thread, self._store.budgets
            owner = f"{turn.family} {thread.hex()}" if thread else turn.conversation
            with suppress(StoreAway):
                ruling = limits(await self._gate.ask(budgets.last_overflow(owner)))
                if ruling.overflow:
                    overflow = LastOverflow(turn.time, match.query.prompt.items[-1].digest)
                    await self._gate.ask(budgets.note_overflow(owner, overflow))
        return ruling

    async def _check_budget(self, placement: Placement, config: TurnConfig) -> None:
        policy = config.policy
        if placement.account:
            wanted = policy.limits.budget_weights.reservation(placement.assessment.size.tokens)
            limit = policy.budget if policy.enforces_budget and not self._gate.forwarded else None
            with suppress(StoreAway):
                spent = await self._gate.ask(self._writer.reserve(placement.account, wanted, limit, policy.limits))
                self._gate.report(policy.budget_findings(spent, wanted))
                return
        self._gate.report_unchecked_budget(config)

    async def _settle(
        self, judged: Judged, response: Response | None, reply: Reply
    ) -> tuple[Record, IndexEntries | None]:
        """Work out the outcome and the cost. Returns the record to store, and its entries in the index."""
        services, assessment, pending = self._services, judged.assessment, self._writer.pending
        model, now, failed = self._turn.model or "", self._turn.time, (self._turn.status or 0) >= 300
        if judged.was_repaired_earlier:
            reply = as_if_unrepaired(reply, assessment, judged.explanation.sharing)
        was_held = "warm_first" in self._turn.repairs
        settler = Settler(assessment, judged.explanation, judged.config, now, judged.counterfactual, was_held)
        settlement = settler.settle(reply, judged.moved_weight, refused=not self._gate.forwarded, failed=failed)
        self._turn = turn = with_settlement(self._turn, assessment, settlement)
        if settlement.is_unpriced and judged.config.profile.hosted:
            self._catalog.note_unpriced(model)
        if not (pending and self._gate.forwarded):
            return Record(turn, None), None

        self._worker.expect(new_text=sum([len(block.text) for block in reply.blocks]))
        items = await self._worker.run(services.fingerprinter.items, reply.blocks)
        wait = response.began - now if response and response.began else None
        trace = trace_with_reply(pending.trace, assessment, reply, items, settlement, wait)
        if settlement.size:
            services.learn_ratio(model, trace, assessment.size.base, now)
        trace, index = pending.filed(trace, reply, failed=failed)
        return Record(turn, services.matching.remember(self._caller, turn, trace)), index

    @property
    def _turn(self) -> Turn:
        return self.exchange.turn

    @_turn.setter
    def _turn(self, turn: Turn) -> None:
        self.exchange.turn = turn

    def _note(self, note: Note) -> None:
        self._turn = replace(self._turn, notes=[*self._turn.notes, note])


def _reach(step: asyncio.Future[None]) -> None:
    if not step.done():
        step.set_result(None)
