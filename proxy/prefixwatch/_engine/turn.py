r"""One turn, from its request's bytes to its record. Start at `TurnRunner.run`.

    read -> forward ------------------------------------------------------> the reply
        \-> count -> match -> assess -> limits -> announce -> budget -> explain     \-> settle -> store -> sinks

A request leaves as soon as no limit or rule can refuse it, which is usually before it is counted, and is judged while
the provider works. One task runs all of this, and no other changes the turn.
"""

import asyncio
import logging
import random
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import Cache
from prefixwatch._cache.counterfactual import Counterfactual
from prefixwatch._cache.prices import PricingOptions, bill_for
from prefixwatch._engine.assess import scale_of
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.exchange import Ending, Exchange, Request, Response
from prefixwatch._engine.explain import Explainer, Explanation, with_explanation
from prefixwatch._engine.filing import TurnWriter
from prefixwatch._engine.gate import Gate
from prefixwatch._engine.intake import Intake, Reading
from prefixwatch._engine.openings import file_opening
from prefixwatch._engine.placing import Placer
from prefixwatch._engine.services import Services
from prefixwatch._engine.settle import Judged, settle, trace_with_reply, with_bill, with_usage
from prefixwatch._engine.waiting import StoreWaitBudget
from prefixwatch._engine.workers import BacklogFull, ClientLeft, Worker
from prefixwatch._lineage.query import Caller, Query
from prefixwatch._model.prompt import Envelope, Prompt
from prefixwatch._model.reply import Reply
from prefixwatch._model.trace import Record
from prefixwatch._model.turn import Finding, Note, Turn
from prefixwatch._repair.routing import affinity_value
from prefixwatch._store.operations import StoreAway
from prefixwatch._store.turns import IndexEntries
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.clients import identify

log = logging.getLogger(__name__)

_IDS = random.Random()
_USUAL_WAIT_SECONDS = 1.0  # for a reply to begin, where a recording does not say


class Unjudged(Struct, frozen=True):
    """What is kept of a request that there was no time to judge. It is enough to price the reply."""

    pricing: PricingOptions
    config: TurnConfig


class TurnRunner:
    def __init__(self, services: Services, request: Request) -> None:
        """The configuration is taken here, once, so that a reload changes no turn that has begun."""
        config, self._catalog = services.config, services.catalog
        self._services, self._store, self._route = services, services.store, request.route
        self._client = client = identify(request.headers, config.agent, config.release)
        route, owner = request.route, services.owners.of(request.route, request.headers, request.credential, client)
        upstream, by_credential = route.name + request.log_scope, route.scope == "credential"
        self._caller = Caller(services.hasher, upstream, request.credential, client, by_credential=by_credential)

        # An id is a conversation's id and a suffix, which stays the same in whichever conversation the turn lands.
        own_conversation, suffix = f"{_IDS.getrandbits(48):012x}", f"{_IDS.getrandbits(32):08x}"
        ending: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        self._worker, self._writer = Worker(services.backlogs, ending), TurnWriter(services.store, suffix)
        wait_seconds = config.store.wait_ms / 1000 if config.redis else None
        store_wait = StoreWaitBudget(wait_seconds, services.store.backend, self._worker, services.health)
        turn = Turn(
            id=f"{own_conversation}-{suffix}",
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

    async def run(self, request: Request) -> None:
        """Take the turn. A fault of ours anywhere in it ends up here, and costs the verdict but never the request."""
        judging, judged = self._judge(request), None
        del request  # The body is freed once it has been judged, which may be minutes before the reply ends.
        try:
            with suppress(ClientLeft):
                judged = await judging
            await self._complete(judged)
        except Exception:
            log.exception("analysis failed for turn %s", self._turn.id)
            self._services.health.analysis_errors += 1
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
        """Do everything that needs the request. Returns None if it cannot be read."""
        services, gate, worker, client = self._services, self._gate, self._worker, self._client
        # Without an id, all of a caller's conversations would wait for this turn, so it is listed only once counted.
        if self._caller.thread:
            services.matching.unstored.add(self._caller, self.exchange)

        intake = Intake(services.body_tools(self._catalog.item_limits), self._catalog, request, client.agent, worker)
        if not (reading := await self._read(intake, request)):
            return None
        config, body = reading.config, reading.draft.body
        await gate.open_if_safe(reading.prompt)
        try:
            prompt = await intake.count(reading, forwarded=gate.decided)
        except BacklogFull:
            return await self._pass_over(body.envelope, config)
        services.matching.unstored.add(self._caller, self.exchange)
        await gate.open_if_safe(prompt)

        query = Query(prompt, self._caller)
        placer = Placer(services, self.exchange, gate, worker, self._writer, client, query, config)
        placement = await placer.place(was_refused=request.was_refused)
        match, assessment = placement.match, placement.assessment
        await gate.decide()
        _reach(self.exchange.judged)

        explanation, filed, counterfactual = Explanation(), None, None
        if placement.is_known:
            explainer = Explainer(self._store, worker, client, match, scale_of(match, config, assessment.size), config)
            explanation = await explainer.explain(assessment.forecast)
            self._writer.sample_slot = explanation.slot
            self._turn = with_explanation(self._turn, explanation)
            filed = await file_opening(self._store.rollups.openings, worker, client, match, body, config.profile)
        if self._can_compare(request, config, prompt):
            with suppress(BacklogFull, StoreAway):
                unrepaired = await intake.count_unrepaired(reading) if reading.unrepaired else prompt
                counterfactual = await self._without_repairs(assessment.forecast.cache, unrepaired, prompt)
        was_repaired = request.repair_action == "applied"
        return Judged(assessment, explanation, config, reading.moved_o200k_tokens, was_repaired, counterfactual, filed)

    async def _read(self, intake: Intake, request: Request) -> Reading | None:
        """Read the request, and hand it to the gate in the form in which it would leave."""
        gate, client = self._gate, self._client
        try:
            reading = await intake.read()
        except OutOfBounds as error:
            gate.report([Finding("bounds", f"The request is refused because {error}.", action="refused")])
            return None
        except Unreadable as error:
            policy = self._catalog.config_for(request.route, request.dialect.name, "", client.agent).policy
            self._note("unreadable_body")
            gate.report(policy.unreadable_findings(str(error)))
            return None
        config, body = reading.config, reading.draft.body
        floor = config.policy.rules.lost_tokens_floor
        self._turn = replace(self._turn, model=body.envelope.model or None, lost_tokens_floor=floor)
        if reading.repair_failed:
            self._note("repair_failed")

        gate.hold(reading)
        lacks_affinity = config.repairs.affinity_header and config.repairs.affinity_header not in request.headers
        if lacks_affinity and (value := await self._worker.run(affinity_value, body, client.thread)):
            gate.add_affinity_header(value, config)
        if request.repair_action == "rejected" and not request.former_cap:  # Its first attempt passed the limits.
            await gate.decide()
        return reading

    async def _pass_over(self, asked: Envelope, config: TurnConfig) -> Unjudged:
        """Give up the verdict. The usage still goes to a budget that only reports, if the client's ids name one."""
        self._services.health.passed_over += 1
        self._note("passed_over")
        family = await self._services.matching.family_of(self._client, self._caller, None)
        self._turn = replace(self._turn, family=family)
        if family and config.policy.budget:
            await self._gate.wait_for_writes(self._writer.reserve(family, 0, None, config.policy.limits))
        return Unjudged(PricingOptions.of(asked, asked.lifetime, 0), config)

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
        return not (is_unseen or self._services.backlogs.slow.is_behind)

    async def _without_repairs(self, cache: Cache, *prompts: Prompt) -> Counterfactual:
        """Follow the unrepaired prompt and the repaired one through the cache."""
        routing = partial(self._caller.routing, affinity=self._client.affinity)
        versions = [(prompt, routing(prompt.envelope.cache_key)) for prompt in prompts]
        earlier = await self._gate.ask(self._store.footprints.before(self._turn))
        return await self._worker.run(Counterfactual.of, cache, versions, earlier, self._turn.time)

    async def _complete(self, judged: Judged | Unjudged | None) -> None:
        """Wait for the reply to end, and do everything that needs it."""
        exchange, gate, writer = self.exchange, self._gate, self._writer
        await gate.decide()
        _reach(exchange.judged)

        # A child that comes to this replica waits for its parent here. A budget does not wait.
        stays_here = self._services.matching.keeps_its_conversations and self._store.backend.writes_at_once
        exchange.holds_last_event = (exchange.store_wait.is_limited and not stays_here) or writer.has_reservation
        ending, response = await exchange.ending, await exchange.response
        if ending == "withdrawn":
            await gate.wait_for_writes(*writer.charge(Reply(), billed=False), *writer.withdraw(restore=True))
            await gate.wait_for_writes(*writer.note_cached(None))
            return

        reply = await self._read_reply(response, ending)
        if isinstance(judged, Unjudged):
            bill = bill_for(judged.pricing, reply, judged.config.price_list, self._turn.time)
            self._turn = with_bill(self._turn, bill)
        record, index = Record(self._turn, None), None
        if isinstance(judged, Judged):
            record, index = await self._settle(judged, response, reply)

        is_as_good_as_stored = self._store.backend.writes_at_once and not writer.has_reservation
        billed = gate.forwarded and (reply.complete or ending == "abandoned")
        # The budget goes first, so that it is settled before a child can find the turn.
        writes = [*writer.charge(reply, billed=billed), *writer.complete(record, index)]
        began = None
        if gate.forwarded and response and not response.failed:
            began = response.began or self._turn.time + _USUAL_WAIT_SECONDS
            if isinstance(judged, Judged) and (compared := judged.counterfactual):
                writes.append(self._store.footprints.add(self._turn, compared.opening, compared.footprint(began)))
        if is_as_good_as_stored:
            await asyncio.sleep(0)  # The writes leave in this step, and so ahead of the reply's last event.
            _reach(exchange.stored)
        await gate.wait_for_writes(*writes)
        _reach(exchange.stored)
        await gate.wait_for_writes(*writer.note_cached(began, read_nothing=reply.usage.cache_read == 0))

    async def _read_reply(self, response: Response | None, ending: Ending) -> Reply:
        """Read the reply, and put its status and its usage on the turn."""
        self._worker.start_afresh()
        if response:
            self._turn = replace(self._turn, status=response.status)
        if response and response.tap and not response.failed and self._reply is None:
            self._worker.expect(body=response.tap.pending)
            self._reply = await self._worker.run(response.tap.close)
        reply = self._reply or Reply()
        reply.error |= reply.cut and ending != "abandoned"  # A client that hangs up is no failure.
        self._turn = with_usage(self._turn, reply)
        return reply

    async def _settle(
        self, judged: Judged, response: Response | None, reply: Reply
    ) -> tuple[Record, IndexEntries | None]:
        """Work out the outcome and the cost. Returns the record to store, and its entries in the index."""
        services, assessment, pending = self._services, judged.assessment, self._writer.pending
        model, now, experience = self._turn.model or "", self._turn.time, services.learning.experience(self._turn)
        self._catalog.note_server(self._route, model, reply)
        reply = experience.cached_counts.completed(reply, assessment.forecast.if_failed)
        settlement = settle(self._turn, judged, reply, experience.recent_turns, refused=not self._gate.forwarded)
        self._turn = turn = settlement.turn
        if turn.outcome in ("hit", "miss"):
            experience.recent_turns += settlement.cache.past[-1:]
        if settlement.is_unpriced and judged.config.profile.hosted:
            self._catalog.note_unpriced(model)
        if judged.filed:
            self._store.rollups.openings.count(turn, *judged.filed)
        if not (pending and self._gate.forwarded):
            return Record(turn, None), None

        self._worker.expect(new_text=sum([len(block.text) for block in reply.blocks]))
        items = await self._worker.run(services.fingerprinter.items, reply.blocks)
        wait = response.began - now if response and response.began else None
        trace = trace_with_reply(pending.trace, assessment, reply, items, settlement, wait)
        if settlement.size:
            services.learning.note_size(model, trace, assessment.size.base, now)
        trace, index = pending.filed(trace, reply, failed=bool(response and response.failed))
        return Record(turn, services.matching.remember(self._caller, turn, trace)), index

    def _close(self) -> None:
        _reach(self.exchange.stored)
        if self.exchange.ending.result() != "withdrawn":
            self._services.sinks.deliver(self._turn)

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
