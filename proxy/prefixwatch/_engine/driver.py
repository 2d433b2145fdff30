r"""The driver of one turn. It runs the stages in order, and is the boundary at which their faults stop.

    read -> forward -------------------------------------------------> relay the reply
        \-> match -> assess -> limits -> announce -> budget -> explain -> settle -> store -> sinks

A request that a limit or a rule could refuse is forwarded only once it has been `ruled` on. Any other leaves first, and
is judged while the provider works. Each stage returns a frozen value, which the driver adds to the turn's `Progress`.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Self

from msgspec.structs import replace

from prefixwatch._engine.assess import assess, scale_of, size_of
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.explain import Explainer
from prefixwatch._engine.filing import Filing, filing_of
from prefixwatch._engine.intake import Reading
from prefixwatch._engine.progress import Progress
from prefixwatch._engine.services import Services
from prefixwatch._engine.settle import Settlement, completed, settle
from prefixwatch._engine.waiting import Milestone
from prefixwatch._engine.workers import COPY_SPEED, ITEM_WORK, Workers
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.query import Caller, Query
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.reply import Reply
from prefixwatch._model.trace import Earlier, Record
from prefixwatch._model.turn import Finding, Turn
from prefixwatch._policy.limits import LastOverflow, Ruling, apply_limits, only_warning
from prefixwatch._store.operations import StoreAway
from prefixwatch._store.turns import Receipt
from prefixwatch._wire.tap import Tap

log = logging.getLogger(__name__)

_NEAR_SECONDS = 0.001  # for a round trip
_ANNOUNCEMENTS = 4  # a turn that is overtaken this often stops trying to be its parent's first child


class Driver:
    def __init__(self, services: Services, progress: Progress, caller: Caller, credential: str) -> None:
        self._services, self._store = services, services.store
        self.caller, self._credential = caller, credential
        self.progress, self.workers = progress, Workers()
        self.ruled, self.judged, self.replied, self.stored = Milestone(), Milestone(), Milestone(), Milestone()
        self.forwarded = False  # from then on, a limit can only warn
        self.abandoned = False  # the client left, though the provider may have charged
        self.tap: Tap | None = None
        self._filing: Filing | None = None
        self._receipt: Receipt | None = None  # once the store has taken the announcement
        self._account = ""
        self._reserved = 0
        self._store_is_near = False

    def advance(self, **results: object) -> None:
        self.progress = replace(self.progress, **results)

    def boundary(self) -> Self:
        """For a `with` block. A fault within it is logged and counted, and costs this turn's verdict at most."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, StoreAway):
            self._services.health.store_errors += 1
        elif isinstance(error, Exception):
            self.fault()
        return isinstance(error, Exception)

    def fault(self) -> None:
        log.exception("analysis failed for turn %s", self.progress.id)
        self._services.health.analysis_errors += 1
        self.advance(notes=list(dict.fromkeys([*self.progress.notes, "analysis_error"])))

    # While the provider works.

    async def judge(self, reading: Reading) -> None:
        config, prompt, match = reading.config, None, None
        with self.boundary():
            prompt = await self._services.intake.count(reading, self.workers)
            match = await self._place(Query(prompt, self.caller), config)
        if prompt and not self.progress.ruling:
            self.rule_without_verdict(prompt, config)
        if config.policy.budget and self.progress.assessment and not self.progress.refusal:
            with self.boundary():
                await self._reserve(config, self.progress.assessment.size.tokens)
        self.ruled.reach()
        self.judged.reach()
        if match and self.progress.assessment and "store_away" not in match.notes:
            if reading.prompt and not self.forwarded:
                await asyncio.sleep(0)  # the request is waiting to leave
            with self.boundary():
                scale = scale_of(match, config, self.progress.assessment.size)
                explainer = Explainer(self._store, self.workers, self._services.keeps_text, self.progress, match, scale)
                self.advance(explanation=await explainer.explain(config.policy))

    async def _place(self, query: Query, config: TurnConfig) -> Match:
        """Match, assess and announce the turn. If the announcement shows that it was overtaken, do so again."""
        matching = self._services.matching
        await matching.catch_up(self.caller, self.progress.time)
        session_family = await matching.family_of(self.caller, self.progress.client)
        match = matching.from_memory(query) or await self._from_store(query, ())
        nominees: list[str] = []
        for attempts_left in reversed(range(_ANNOUNCEMENTS + 1)):
            await self._assess(match, config, session_family)
            receipt = await self._announce(match, config)
            if not (receipt and self._filing and attempts_left and _was_overtaken(match, receipt, nominees)):
                break
            self._receipt = None
            with self.boundary():
                await self._store.turns.withdraw(self._filing.announcement, receipt)
            nominees += filter(None, (receipt.displaced, receipt.rival))
            match = await self._from_store(query, nominees) if attempts_left > 1 else match.as_later_child()
        return match

    async def _from_store(self, query: Query, nominees: Sequence[str]) -> Match:
        try:
            return await self._services.matching.from_store(query, nominees, self.workers)
        except StoreAway:
            self._services.health.store_errors += 1
            return Match(query, "unknown", notes=["store_away"])
        except Exception:  # the limits need no verdict
            self.fault()
            return Match(query, "unknown")

    async def _assess(self, match: Match, config: TurnConfig, session_family: str) -> None:
        progress, prompt, parent = self.progress, match.query.prompt, match.parent
        client, ratio = progress.client, self._services.ratio(progress.model)
        routing = self.caller.hasher.hash_if_set(
            f"{self._credential}\n{prompt.envelope.cache_key}\n{client.affinity}", 4
        )
        assessment = await self.workers.run(
            ITEM_WORK * len(prompt.items), lambda: assess(match, config, ratio, client.release, routing, progress.time)
        )
        conversation = parent.turn.conversation if parent and match.continues else progress.own_conversation
        family = session_family or (parent and parent.turn.family) or conversation
        self._account = session_family or match.account or progress.own_conversation
        self.advance(assessment=assessment, address=f"{conversation}-{progress.suffix}", family=family)

        busts = assessment.changes if match.verdict == "bust" else ()
        on_busts = (
            list(config.policy.bust_findings(busts, assessment.streaks.pattern, config.profile.name)) if busts else []
        )
        limits = partial(
            apply_limits, config.policy, client, match, assessment.size.tokens, assessment.size.ledger, on_busts
        )
        ruling = limits()
        if ruling.overflows:
            owner = f"{family} {self.caller.thread.hex()}" if self.caller.thread else conversation
            with self.boundary():
                ruling = limits(await self._store.budgets.last_overflow(owner))
                if ruling.overflow and not self.forwarded:
                    await self._store.budgets.note_overflow(owner, LastOverflow(progress.time, prompt.items[-1].digest))
        self._rule(ruling)
        if not config.policy.enforces_budget:
            self.ruled.reach()

    def rule_without_verdict(self, prompt: Prompt, config: TurnConfig) -> None:
        """The limits hold without the store. The window is then held to an estimate of the whole prompt."""
        with self.boundary():
            match = Match(Query(prompt, self.caller), "unknown")
            size = size_of(match, config, self._services.ratio(self.progress.model))
            self._rule(apply_limits(config.policy, self.progress.client, match, size.tokens, size.ledger))

    def _rule(self, ruling: Ruling) -> None:
        """A refusal stands, whatever is learned later."""
        if not self.progress.refusal:
            self.advance(ruling=ruling.after_forwarding() if self.forwarded else ruling)

    async def _announce(self, match: Match, config: TurnConfig) -> Receipt | None:
        """No model sees a refused turn, so nothing carries it on. Nor is a turn filed that has no known place."""
        progress, prompt, self._filing = self.progress, match.query.prompt, None
        if progress.refusal or "store_away" in match.notes or not (progress.assessment and progress.ruling):
            return None
        account = "" if self._account == progress.family else self._account
        make = partial(
            filing_of, match, progress.assessment, progress.address, account, compacting=progress.ruling.compacting
        )
        filing = self._filing = await self.workers.run(ITEM_WORK * (len(prompt.items) - match.unchanged), make)
        if match.old or prompt.envelope.previous:  # the next turn will probably need this one's layout too
            self._store.layouts.cached[progress.address] = Layout(list(prompt.items), prompt.starts)
        with self.boundary():
            record, started = Record(progress.turn(), filing.trace), time.perf_counter()
            self._receipt = await self._store.turns.announce(record, filing.announcement)
            self._store_is_near = time.perf_counter() - started < _NEAR_SECONDS
            self._filing = filing.having_displaced(self._receipt.displaced, match)
        return self._receipt

    async def _reserve(self, config: TurnConfig, size: int) -> None:
        """As if nothing were cached, so that parallel requests cannot overspend on input whatever the cache does."""
        policy, budget = config.policy, config.policy.budget or 0
        wanted = self._reserved = ceil(size * policy.limits.budget_weights.input)
        if self._filing is None and not self.progress.client.session:
            return self.note_unchecked_budget(config)  # without an id, only the verdict says whose budget it is
        limit = budget if policy.enforces_budget and not self.forwarded else 0
        try:
            spent, _ = await self._store.budgets.reserve(self._account, self.progress.suffix, wanted, limit)
        except StoreAway:
            self.note_unchecked_budget(config)
            raise
        if spent + wanted > budget:
            self._add_on_budget(list(policy.budget_findings(spent, wanted)))
        return None

    def note_unchecked_budget(self, config: TurnConfig) -> None:
        if not (self.progress.on_budget or self.progress.refusal):
            self._services.count_unchecked_budget()
            self._add_on_budget(list(config.policy.unchecked_budget_findings()))

    def _add_on_budget(self, findings: list[Finding]) -> None:
        if not self.progress.refusal:
            self.advance(
                on_budget=[*self.progress.on_budget, *(only_warning(findings) if self.forwarded else findings)]
            )

    # Once the reply has ended.

    async def complete(self) -> Turn:
        await self.replied.wait()
        reply, record, index = Reply(), None, dict[bytes, str]()
        with self.boundary():
            if self.tap and (self.progress.status or 0) < 300:
                reply = await self.workers.run(self.tap.pending / COPY_SPEED, self.tap.close)
            record, index = await self._settle(reply)
        record = record or Record(self.progress.turn(), None)
        with self.boundary():
            await self._file(record, index, reply)
        self.stored.reach()
        return record.turn

    async def _settle(self, reply: Reply) -> tuple[Record, dict[bytes, str]]:
        progress, filing, services = self.progress, self._filing, self._services
        config, assessment = progress.config, progress.assessment
        if not (config and assessment):
            self.advance(settlement=Settlement(reply.usage))
            return Record(self.progress.turn(), None), {}
        size, lifetime = reply.usage.input or assessment.size.tokens, assessment.forecast.if_processed.lifetime
        prices = config.prices(progress.time, size, lifetime)
        settlement = settle(assessment, progress.explanation, reply, prices, refused=not self.forwarded)
        self.advance(settlement=settlement)
        if not (filing and self.forwarded):
            return Record(self.progress.turn(), None), {}
        said = sum([len(block.text) for block in reply.blocks])
        items = await self.workers.run(said, lambda: services.fingerprinter.items(reply.blocks))
        trace = completed(filing.trace, assessment, reply, items, settlement.size)
        if settlement.size:
            ratio = services.ratio(progress.model).after(trace, assessment.size.base, progress.time)
            services.ratios.put(progress.model, ratio)
        turn = self.progress.turn()
        services.matching.remember(self.caller, Earlier(turn, trace, carried_on=False))
        return Record(turn, trace), filing.index(trace, reply, failed=(progress.status or 0) >= 300)

    async def _file(self, record: Record, index: dict[bytes, str], reply: Reply) -> None:
        """The writes are sent together and in this order, so the budget is settled before a child can find the turn."""
        turns, filing, config, writes = self._store.turns, self._filing, self.progress.config, []
        if self._reserved and config:
            spent = config.policy.limits.budget_weights.spent(reply.usage)
            if spent is None:
                spent = self._reserved if self.forwarded and (reply.complete or self.abandoned) else 0
            writes.append(self._store.budgets.settle(self._account, self.progress.suffix, spent))
        if filing and self._receipt and not record.trace:
            writes.append(turns.withdraw(filing.announcement, self._receipt, restore=True))
        missed = filing.announcement if filing and record.trace and not self._receipt else None
        writes.append(turns.complete(record, index, missed))
        if self._store_is_near and len(writes) == 1:
            self.stored.reach()  # the write has left, and will be there before the client's next request can be
        for write in writes:
            await write


def _was_overtaken(match: Match, receipt: Receipt, nominees: Sequence[str]) -> bool:
    """Whether the store holds something that the match did not see, and that may change the verdict."""
    if receipt.rival is not None or receipt.parent_gone:
        return True
    # Without an id, a turn with the same prompt and another parent belongs to another conversation.
    seen = (None, *nominees, *[one.turn.address for one in match.same_prompt])
    return bool(match.query.caller.thread) and match.verdict != "retry" and receipt.displaced not in seen
