"""Whether a request may go on: the rules that need only the request, then those that need the store."""

import asyncio
from contextlib import suppress
from math import ceil

from msgspec import Struct

from prefixwatch._engine.patience import Patience, in_background
from prefixwatch._lineage.search import Known
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.reply import Usage
from prefixwatch._model.turn import Finding, Trace, Turn
from prefixwatch._policy.rules import Policy
from prefixwatch._policy.settings import Weights
from prefixwatch._store.history import History
from prefixwatch._store.operations import StoreAway
from prefixwatch._wire.clients import Client
from prefixwatch._wire.dialects.base import Overflow

_OVERFLOW_MEMORY_SECONDS = 600


class Gate(Struct):
    """For one request. It adds its findings to the turn."""

    history: History
    patience: Patience
    policy: Policy
    client: Client
    turn: Turn
    reserved: int | None = None

    async def check(self, prompt: Prompt, trace: Trace, parent: Known | None) -> Overflow | None:
        """Returns an overflow when the refusal should make the agent compact."""
        policy, turn, overflow = self.policy, self.turn, None
        assert turn.ledger
        relieved = prompt.envelope.makes_room or self.client.long_context
        overflowing = (
            [] if trace.compacting else list(policy.window_findings(trace.size, turn.ledger, relieved=relieved))
        )
        if overflowing and overflowing[0].action == "refused":
            last = await self._last_overflow(trace, parent)
            trace.compacting = last is not None and self._answers_with_a_summary(prompt, parent, last)
            overflow = self._chance_to_compact(overflowing[0], trace, again=last is not None)
        turn.findings += policy.item_findings(prompt, compacting=trace.compacting)
        if not trace.compacting:
            turn.findings += policy.fragment_findings(prompt)
            turn.findings += policy.bust_findings(turn)
            if policy.rules.review_action == "refuse":
                turn.findings += policy.review_findings(prompt, policy.unreviewed(prompt))
            turn.findings += overflowing
        if not turn.refusal:
            await self._reserve(trace.size)
        elif overflow and turn.refusal.rule == "window":
            with suppress(StoreAway):
                noted = (self._owner(trace), turn.time, prompt.items[-1].digest, _OVERFLOW_MEMORY_SECONDS)
                await self.patience.wait(self.history.note_overflow(*noted))
            return overflow
        return None

    def _owner(self, trace: Trace) -> str:
        return f"{self.turn.family} {trace.thread.hex()}" if trace.thread else self.turn.conversation

    async def _last_overflow(self, trace: Trace, parent: Known | None) -> bytes | None:
        """The last item of a prompt that lately overflowed, unless an ordinary turn has fitted since."""
        with suppress(StoreAway):
            if earlier := await self.patience.wait(self.history.last_overflow(self._owner(trace))):
                when, last_item = earlier
                return None if parent and parent.turn.time > when and not parent.trace.compacting else last_item
        return None

    def _answers_with_a_summary(self, prompt: Prompt, parent: Known | None, overflowed: bytes) -> bool:
        """Whether this is an unknown client's one attempt to compact after an overflow."""
        had_its_chance = self.turn.verdict == "compaction" or (parent and parent.trace.compacting)
        asks = any(item.hint in ("summary_like", "recap") for item in prompt.newest())
        return asks and prompt.items[-1].digest != overflowed and not had_its_chance

    def _chance_to_compact(self, finding: Finding, trace: Trace, *, again: bool) -> Overflow | None:
        """None where compacting cannot help. The finding then says why."""
        ledger = self.turn.ledger
        assert ledger and ledger.limit
        if (ledger.tools + ledger.instructions) * min(1, trace.size / trace.weight) >= ledger.limit:
            finding.message += " The tools and instructions alone do not fit, so a summary cannot help."
        elif again or self.turn.verdict == "compaction":
            finding.message += " It still does not fit after the agent's chance to shorten it, so this is final."
        else:
            return Overflow(trace.size, ledger.limit)
        return None

    async def _reserve(self, size: int) -> None:
        """As if nothing were cached: parallel requests then cannot overspend on input, whatever the cache does."""
        limits = self.policy.limits
        if not limits.budget_tokens or limits.budget_action == "off":
            return
        wanted = self.reserved = ceil(size * limits.budget_weights.input)
        enforced = limits.budget_action == "refuse" and not self.policy.rules.shadow
        reserving = in_background(self.history.reserve(self.turn, wanted, limits.budget_tokens * enforced))
        try:
            spent, granted = await self.patience.wait_for(reserving)
        except StoreAway:
            return
        except asyncio.CancelledError:  # the client has left, and the call will never be made
            reserving.add_done_callback(lambda _: in_background(self.history.settle(self.turn, 0)))
            raise
        if spent + wanted > limits.budget_tokens:
            self.turn.findings += self.policy.budget_findings(spent, wanted)
        if not granted:
            self.reserved = None


def spending(usage: Usage, weights: Weights) -> int | None:
    if usage.input is None:
        return None
    read = min(usage.input, usage.cache_read or 0)
    return round((usage.input - read) * weights.input + read * weights.cached + (usage.output or 0) * weights.output)
