"""The last stage: what the reply says that the cache did, and what that cost."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.bill import Bill
from prefixwatch._cache.loss import priced
from prefixwatch._cache.outcome import Judgement, common_step, judge_outcome, lost_tokens
from prefixwatch._cache.sizes import covers
from prefixwatch._engine.assess import Assessment
from prefixwatch._engine.explain import Explanation
from prefixwatch._model.items import Item
from prefixwatch._model.reply import Reply, Usage
from prefixwatch._model.trace import Trace
from prefixwatch._model.turn import NANO, Change, Compaction, Ledger, Note, Opening


class Settlement(Struct, frozen=True):
    usage: Usage = Usage()
    cost_usd: float | None = None
    judgement: Judgement = Judgement()
    notes: Sequence[Note] = ()
    lost_tokens: int | None = None
    lost_usd: float | None = None
    changes: list[Change] | None = None  # with their prices
    opening: Opening | None = None
    size: int | None = None  # of the prompt, where the reply gives a credible one
    compaction: Compaction | None = None  # one that the server made of its own accord
    input_bill: int = 0
    wasted: int = 0


def settle(
    assessment: Assessment, explanation: Explanation, reply: Reply, bill: Bill, *, refused: bool, failed: bool
) -> Settlement:
    """`refused` is by the proxy, and `failed` at the provider."""
    usage, expected, verdict, size = reply.usage.first_pass, assessment.forecast, assessment.verdict, assessment.size
    judgement, prices = judge_outcome(expected, reply), bill.prices
    unmarked = expected.unmarked and not usage.cache_read  # a gateway may add markers
    written = not expected.unmarked if usage.cache_write is None else bool(usage.cache_write)
    changes = [priced(one, prices, written=written) for one in explanation.changes or assessment.changes]
    opening = explanation.opening
    if opening and opening.change:
        change = _less_what_was_read(opening.change, size.ledger, size.weight, usage)
        opening = replace(opening, change=priced(change, prices, written=written))

    credible = usage.input is not None and covers(usage.input, size.least_weight)
    read = usage.cache_read if credible or verdict != "bust" else None
    lost = None if refused else lost_tokens(expected, verdict, changes, judgement.outcome, read)
    if lost and usage.input is not None and read is not None:
        lost = min(lost, max(0, usage.input - read))
    lost_usd = prices.loss(lost, written=written)
    if not refused and (failed or (reply.error and usage.input is None)):
        lost, lost_usd = 0, 0.0  # nothing was billed; the loss falls on the retry
    in_opening = opening.change.lost_tokens if opening and opening.change else 0
    wasted = bill.nominal.loss(in_opening if lost is None else lost, written=written) or 0
    notes: tuple[Note | None, ...] = ("no_cache_control" if unmarked else None, judgement.note)
    is_baseline = reply.complete and credible and judgement.note != "prompt_cut"
    return Settlement(
        usage=reply.usage,
        cost_usd=bill.cost_usd,
        judgement=judgement,
        notes=[note for note in notes if note],
        lost_tokens=lost,
        lost_usd=lost_usd,
        changes=changes,
        opening=opening,
        size=(reply.usage.prompt_size or None) if is_baseline else None,
        compaction=_compaction_on_server(assessment, reply),
        input_bill=round(bill.nominal_input_usd * NANO),
        wasted=round(min(wasted, bill.nominal_input_usd) * NANO),
    )


def _compaction_on_server(assessment: Assessment, reply: Reply) -> Compaction | None:
    """A request that asks for the summary is judged like any other. Its compaction is the turn that uses it."""
    if assessment.asks_for_summary or not any(block.trait == "restart" for block in reply.blocks):
        return None
    ledger = assessment.size.ledger
    after = reply.compacted_to or ledger.tools + ledger.instructions + (reply.usage.output or 0)
    return Compaction(reply.usage.first_pass.input or assessment.size.tokens, after, 0, 0)


def completed(
    trace: Trace, assessment: Assessment, reply: Reply, items: tuple[Item, ...], settlement: Settlement
) -> Trace:
    """A turn that failed leaves the cache as it found it, and is never the baseline for the next one."""
    expected, usage, size = assessment.forecast, reply.usage, settlement.size
    processed = replace(
        expected.if_processed,
        size=reply.compacted_to or usage.prompt_size or trace.size,
        broken_by="compaction" if settlement.compaction else None,
        cached=(usage.cache_read or 0) + usage.cache_write if size and usage.cache_write is not None else 0,
        host=reply.host,
        step=common_step(expected, usage.first_pass.cache_read),
    )
    return replace(
        trace,
        in_flight=False,
        answered=reply.complete,
        reply=items,
        cache=processed if reply.complete else trace.cache,
        size=size or trace.size,
        measured=trace.measured or size is not None,
        surplus=size - assessment.size.least_weight if size else trace.surplus,
    )


def _less_what_was_read(change: Change, ledger: Ledger, weight: int, usage: Usage) -> Change:
    """An agent with many processes, each with its own start time, looks volatile and is still read from the cache."""
    if not (usage.input and usage.cache_read):
        return change
    opening = usage.input * (ledger.tools + ledger.instructions) // weight
    return replace(change, lost_tokens=min(change.lost_tokens, max(0, opening - usage.cache_read)))
