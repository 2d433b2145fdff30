"""The decision whether a request leaves, and the findings that it rests on."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from prefixwatch._engine.assess import size_of
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.exchange import Decision, Exchange, Refusal
from prefixwatch._engine.intake import Reading
from prefixwatch._engine.services import Services
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.query import Caller, Query
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.reply import Overflow
from prefixwatch._model.turn import Client, Finding, RepairName
from prefixwatch._policy.limits import Ruling, apply_limits
from prefixwatch._policy.screening import breaks_an_item_limit, needs_verdict
from prefixwatch._store.operations import StoreAway
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.prefixes import long_prefixes

T = TypeVar("T")

_HANDOVER_STEPS = 3  # of the event loop, in which a transport takes a decision and writes to an open connection
_ASSUMED_LIFETIME = 300  # seconds, for a cache that only evicts


class Gate:
    """Holds one request back for as long as a limit could refuse it, and decides once.

    It can decide at any point from what is known so far, so neither a silent store nor a fault keeps a client waiting.
    """

    def __init__(
        self, services: Services, exchange: Exchange, dialect: Dialect, client: Client, caller: Caller
    ) -> None:
        self._services, self._exchange = services, exchange
        self._dialect, self._client, self._caller = dialect, client, caller
        self._arrived = time.perf_counter()
        self.decided = self.forwarded = False
        self._reading: Reading | None = None  # from when it is read until it is decided
        self._headers: dict[str, str] = {}  # that a repair adds
        self._follows_unseen = False  # whether only its parent's record can say how large the prompt is
        self._unchecked: Prompt | None = None  # a prompt that a limit may refuse, until the limits have been applied
        self._overflow: Overflow | None = None  # set if the refusal should make the agent compact

    def hold(self, reading: Reading) -> None:
        """Take the request in the form in which it would leave, and note on the turn what was changed in it."""
        self._reading, draft, knows = reading, reading.draft, self._services.fingerprinter.knows
        has_own_window = reading.config.policy.limits.window_tokens
        self._follows_unseen = bool(draft.body.envelope.previous or (has_own_window and draft.skips_a_turn(knows)))
        if reading.truncation:
            self.report([reading.truncation])
        if reading.repairs:
            self._note_repairs(reading.repairs, reading.config)

    def add_affinity_header(self, value: str, config: TurnConfig) -> None:
        turn = self._exchange.turn
        if not config.policy.rules.shadow:
            self._headers[config.repairs.affinity_header] = value
        if turn.repair_action != "rejected" and "affinity_header" not in turn.repairs:
            self._note_repairs(["affinity_header"], config)

    async def open_if_safe(self, prompt: Prompt | None) -> None:
        """Let the request go unless a limit or a rule could refuse it. Without `prompt`, upper bounds are used."""
        if self._reading and self._may_be_refused(self._reading, prompt):
            self._unchecked = prompt
        else:
            await self.decide()

    def apply(self, ruling: Ruling) -> None:
        """Take the limits' ruling. Its findings are reported here only if they refuse the request."""
        self._unchecked = None
        if ruling.refuses and not self.decided:
            self._overflow = ruling.overflow
            self.report(ruling.findings)

    def report(self, findings: Iterable[Finding]) -> None:
        """Add findings to the turn. A refusal stands whatever follows, and a request that has left is only warned."""
        turn = self._exchange.turn
        if self.forwarded:
            findings = [replace(new, action="warned") if new.action == "refused" else new for new in findings]
        if any(finding.action == "truncated" for finding in turn.findings):  # Only the worst item is reported.
            findings = [new for new in findings if new.rule != "large_item"]
        if not turn.refusal:
            self._exchange.turn = replace(turn, findings=[*turn.findings, *findings])

    def report_unchecked_budget(self, config: TurnConfig) -> None:
        turn = self._exchange.turn
        if not (turn.refusal or any(finding.rule == "unchecked_budget" for finding in turn.findings)):
            self._services.count_unchecked_budget()
            self.report(config.policy.unchecked_budget_findings())

    async def ask(self, question: Awaitable[T]) -> T:
        """Await the store. If it falls silent while the request waits, decide without it, and then wait on."""
        wait = self._exchange.store_wait
        try:
            if wait.is_limited and not self.decided:
                question = asyncio.ensure_future(question)
                if not await wait.before_forwarding(question):
                    await self.decide_without_verdict()
            return await question
        except StoreAway:
            self._services.health.store_errors += 1
            raise

    async def wait_for_writes(self, *writes: Awaitable[object]) -> None:
        """Wait for writes that are on their way. The turn goes on without those that fail."""
        with suppress(StoreAway):
            for write in writes:
                await self.ask(write)

    async def decide_without_verdict(self) -> None:
        """Decide although the store is silent or judging has failed. The window is then held to an estimate."""
        if self._reading:
            config = self._reading.config
            if self._unchecked:
                match = Match(Query(self._unchecked, self._caller), "unknown")
                size = size_of(match, config, self._services.learning.ratio(self._unchecked.envelope.model))
                self.apply(apply_limits(config.policy, self._client, match, size))
            if config.policy.enforces_budget:
                self.report_unchecked_budget(config)
        await self.decide()

    async def decide(self) -> None:
        """Refuse the request if a finding so far does, and otherwise let it go. Only the first call counts."""
        if self.decided:
            return
        exchange, reading, self._reading, self._unchecked = self._exchange, self._reading, None, None
        self._services.health.overhead.observe(time.perf_counter() - self._arrived)
        decision = replace(reading.decision() if reading else Decision(), headers=self._headers)
        try:
            if finding := exchange.turn.refusal:
                decision = replace(decision, refusal=(refusal := self._refusal(finding)))
                exchange.turn = replace(exchange.turn, status=refusal.status, repairs=(), repair_action=None)
            elif reading and reading.config.repairs.warm_first_seconds and exchange.turn.repair_action != "rejected":
                await self._wait_for_warm_cache(reading)
        finally:
            self.decided = True
            if not exchange.ending.done():  # Otherwise the client has left.
                self.forwarded = not decision.refusal
                exchange.decisions.put_nowait(decision)
        for _ in range(_HANDOVER_STEPS):
            await asyncio.sleep(0)

    def _may_be_refused(self, reading: Reading, prompt: Prompt | None) -> bool:
        services, policy, draft = self._services, reading.config.policy, reading.draft
        if prompt and breaks_an_item_limit(policy, prompt):
            return True
        envelope, window = draft.body.envelope, reading.config.window
        if (
            not (prompt or policy.limits.window_tokens)
            and reading.is_slow_to_count
            and services.backlogs.slow.is_behind
        ):
            window = None  # The provider enforces its model's own window too, so that is not worth queueing for.
        o200k_tokens = prompt.o200k_tokens if prompt else draft.extent.o200k_tokens
        return needs_verdict(
            policy, window, services.learning.ratio(envelope.model), o200k_tokens, follows_unseen=self._follows_unseen
        )

    def _refusal(self, finding: Finding) -> Refusal:
        may_retry = finding.rule == "unchecked_budget"
        status = 503 if may_retry else 400 if self._overflow else self._client.final_status
        error = self._dialect.error(status, f"prefixwatch: {finding.message}", self._overflow)
        return Refusal(status, error, may_retry)

    async def _wait_for_warm_cache(self, reading: Reading) -> None:
        warming, config, body = self._services.warming, reading.config, reading.draft.body
        scope = self._caller.scope + self._caller.routing(body.envelope.cache_key, self._client.affinity)
        prefixes, now = long_prefixes(body, config.profile, scope), self._exchange.turn.time
        if warming.request_ahead(prefixes, now):
            self._note_repairs(["warm_first"], config)
            if not config.policy.rules.shadow:
                await warming.wait(prefixes, now, config.repairs.warm_first_seconds)
        lifetime = body.envelope.lifetime or config.profile.lifetime or _ASSUMED_LIFETIME
        warming.note_sent(prefixes, now + lifetime, self._exchange.response)

    def _note_repairs(self, names: Sequence[RepairName], config: TurnConfig) -> None:
        turn, shadow = self._exchange.turn, config.policy.rules.shadow
        repairs = [*turn.repairs, *names]
        self._exchange.turn = replace(turn, repairs=repairs, repair_action="would_apply" if shadow else "applied")
