"""Whether a request may go on: the rules that need only the request, then those that need the store."""

from contextlib import suppress
from math import ceil

from msgspec import Struct

from prefixwatch._core.clients import Client
from prefixwatch._core.lineage import Known
from prefixwatch._core.policy import Weights
from prefixwatch._core.prompt import Prompt
from prefixwatch._core.reply import Usage
from prefixwatch._core.rules import Policy
from prefixwatch._core.turn import Finding, Trace, Turn
from prefixwatch._dialects.base import Overflow
from prefixwatch._engine.patience import Patience
from prefixwatch._store.history import History
from prefixwatch._store.operations import StoreAway

_OVERFLOW_MEMORY_SECONDS = 600


class Gate(Struct):
    """For one request. It adds its findings to the turn."""

    history: History
    patience: Patience
    policy: Policy
    client: Client
    turn: Turn
    overflow: Overflow | None = None  # set when the refusal should make the agent compact
    reserved: int | None = None

    async def check(self, prompt: Prompt, trace: Trace, parent: Known | None) -> None:
        policy, turn = self.policy, self.turn
        assert turn.ledger
        relieved = prompt.envelope.makes_room or self.client.long_context
        overflowing = (
            [] if trace.compacting else list(policy.window_findings(trace.size, turn.ledger, relieved=relieved))
        )
        if overflowing and overflowing[0].action == "refused":
            trace.compacting = await self._weigh_overflow(overflowing[0], prompt, trace, parent)
        turn.findings += policy.item_findings(prompt, compacting=trace.compacting)
        if not trace.compacting:
            turn.findings += policy.fragment_findings(prompt)
            turn.findings += policy.bust_findings(turn)
            if policy.rules.review_action == "refuse":
                turn.findings += policy.review_findings(prompt, policy.unreviewed(prompt))
            turn.findings += overflowing
        if not turn.refusal:
            await self._reserve(trace.size)
        elif turn.refusal.rule != "window":
            self.overflow = None
        elif self.overflow:
            with suppress(StoreAway):
                noted = (self._owner(trace), turn.time, prompt.items[-1].digest, _OVERFLOW_MEMORY_SECONDS)
                await self.patience.wait(self.history.note_overflow(*noted))

    def _owner(self, trace: Trace) -> str:
        return f"{self.turn.family} {trace.thread.hex()}" if trace.thread else self.turn.conversation

    async def _weigh_overflow(self, finding: Finding, prompt: Prompt, trace: Trace, parent: Known | None) -> bool:
        """Decide whether compacting can help. Returns true if this request is an unknown client's attempt at it."""
        ledger, earlier = self.turn.ledger, None
        assert ledger and ledger.limit
        with suppress(StoreAway):
            earlier = await self.patience.wait(self.history.last_overflow(self._owner(trace)))
        fitted_since = earlier and parent and parent.turn.time > earlier[0] and not parent.trace.compacting
        again = earlier is not None and not fitted_since
        summarised = bool(parent and parent.trace.compacting)
        asks = any(item.hint in ("summary_like", "recap") for item in prompt.newest())
        if (
            earlier
            and again
            and asks
            and not summarised
            and prompt.items[-1].digest != earlier[1]
            and self.turn.verdict != "compaction"
        ):
            return True
        if (ledger.tools + ledger.instructions) * min(1, trace.size / trace.weight) >= ledger.limit:
            finding.message += " The tools and instructions alone do not fit, so a summary cannot help."
        elif again or self.turn.verdict == "compaction":
            finding.message += " It still does not fit after the agent's chance to shorten it, so this is final."
        else:
            self.overflow = Overflow(trace.size, ledger.limit)
        return False

    async def _reserve(self, size: int) -> None:
        """As if nothing were cached: parallel requests then cannot overspend on input, whatever the cache does."""
        limits = self.policy.limits
        if not limits.budget_tokens or limits.budget_action == "off":
            return
        wanted = self.reserved = ceil(size * limits.budget_weights.input)
        enforced = limits.budget_action == "refuse" and not self.policy.rules.shadow
        with suppress(StoreAway):
            spent, granted = await self.patience.wait(
                self.history.reserve(self.turn, wanted, limits.budget_tokens * enforced)
            )
            if spent + wanted > limits.budget_tokens:
                self.turn.findings += self.policy.budget_findings(spent, wanted)
            if not granted:
                self.reserved = None


def spending(usage: Usage, weights: Weights) -> int | None:
    if usage.input is None:
        return None
    read = min(usage.input, usage.cache_read or 0)
    return round((usage.input - read) * weights.input + read * weights.cached + (usage.output or 0) * weights.output)
