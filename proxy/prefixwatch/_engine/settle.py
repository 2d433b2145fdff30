"""The last stage: what the reply says that the cache did, and what that cost."""

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.loss import priced
from prefixwatch._cache.outcome import judge_outcome, lost_tokens
from prefixwatch._cache.prices import Prices
from prefixwatch._cache.sizes import covers
from prefixwatch._engine.assess import Assessment
from prefixwatch._engine.explain import Explanation
from prefixwatch._model.items import Item
from prefixwatch._model.reply import Reply, Usage
from prefixwatch._model.trace import Trace
from prefixwatch._model.turn import Change, Ledger, Opening, Outcome, Reason


class Settlement(Struct, frozen=True):
    usage: Usage = Usage()
    cost_usd: float | None = None
    outcome: Outcome = "unknown"
    reason: Reason | None = None
    lost_tokens: int | None = None
    lost_usd: float | None = None
    changes: list[Change] | None = None  # with their prices
    opening: Opening | None = None
    size: int | None = None  # of the prompt, where the reply gives a credible one


def settle(
    assessment: Assessment, explanation: Explanation, reply: Reply, prices: Prices, *, refused: bool
) -> Settlement:
    usage, expected, verdict = reply.usage, assessment.forecast, assessment.verdict
    weight = assessment.size.weight
    outcome, reason = judge_outcome(expected, usage.cache_read)
    credible = usage.input is not None and covers(usage.input, weight)
    written = not expected.unmarked if usage.cache_write is None else bool(usage.cache_write)
    changes = [priced(one, prices, written=written) for one in explanation.changes or assessment.changes]
    opening = explanation.opening
    if opening and opening.change:
        change = _less_what_was_read(opening.change, assessment.size.ledger, weight, usage)
        opening = replace(opening, change=priced(change, prices, written=written))
    read = usage.cache_read if credible or verdict != "bust" else None
    lost = None if refused else lost_tokens(expected, verdict, changes, outcome, read)
    size = usage.prompt_size if reply.complete and credible else None
    lost_usd = prices.loss(lost, written=written)
    return Settlement(usage, prices.cost(usage), outcome, reason, lost, lost_usd, changes, opening, size or None)


def completed(trace: Trace, assessment: Assessment, reply: Reply, items: tuple[Item, ...], size: int | None) -> Trace:
    """A turn that failed leaves the cache as it found it, and is never the baseline for the next one."""
    processed = replace(assessment.forecast.if_processed, size=reply.usage.prompt_size or trace.size)
    return replace(
        trace,
        in_flight=False,
        answered=reply.complete,
        reply=items,
        cache=processed if reply.complete else trace.cache,
        size=size or trace.size,
        measured=trace.measured or size is not None,
    )


def _less_what_was_read(change: Change, ledger: Ledger, weight: int, usage: Usage) -> Change:
    """An agent with many processes, each with its own start time, looks volatile and is still read from the cache."""
    if not (usage.input and usage.cache_read):
        return change
    opening = usage.input * (ledger.tools + ledger.instructions) // weight
    return replace(change, lost_tokens=min(change.lost_tokens, max(0, opening - usage.cache_read)))
