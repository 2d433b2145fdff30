"""The last stage of a turn: what its reply says that the cache did, what that cost, and how much of it is waste."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache import waste
from prefixwatch._cache.counterfactual import Counterfactual
from prefixwatch._cache.outcome import Judgement, common_step, judge_outcome, lost_tokens, past_turns
from prefixwatch._cache.prices import Bill, bill_for
from prefixwatch._cache.restating import as_if_unrepaired, without_moved_lines
from prefixwatch._cache.sizes import covers
from prefixwatch._engine.assess import Assessment
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.explain import Explanation
from prefixwatch._engine.openings import FiledTurn
from prefixwatch._lineage.streaks import hit_streak
from prefixwatch._model.items import Item
from prefixwatch._model.reply import Reply, Usage
from prefixwatch._model.trace import CacheState, PastTurn, Trace
from prefixwatch._model.turn import NANO, Change, Compaction, Note, Turn
from prefixwatch._report.problems import Problem
from prefixwatch._text.strings import label


class Judged(Struct, frozen=True):
    """What is kept of a request while its reply streams. It holds neither the body nor the prompt."""

    assessment: Assessment
    explanation: Explanation
    config: TurnConfig
    moved_o200k_tokens: int  # of the lines that a repair moved to the end
    was_repaired_earlier: bool  # by the proxy that recorded it, so the recorded usage is that of another body
    counterfactual: Counterfactual | None
    filed: FiledTurn | None  # under its release's opening

    def bill(self, reply: Reply, time: float, model: str = "") -> Bill:
        pricing = self.assessment.pricing
        return bill_for(replace(pricing, model=model or pricing.model), reply, self.config.price_list, time)


class Settlement(Struct, frozen=True):
    turn: Turn
    size: int | None  # of the prompt, where the reply gives a credible one
    cache: CacheState  # what the turn leaves in the provider's cache, if its reply is complete
    moved_tokens: int  # of moved lines, which are in the usage and not in the size
    is_unpriced: bool  # it was billed, and no price is known for its model


def settle(turn: Turn, judged: Judged, whole_reply: Reply, recent: Sequence[PastTurn], *, refused: bool) -> Settlement:
    """Work out a turn's outcome, cost and loss. `recent` has the agent's latest turns, and `refused` is by the proxy.

    A turn is judged without the lines that a repair moved to its end, because the next turn does not repeat them.
    """
    assessment, expected, size = judged.assessment, judged.assessment.forecast, judged.assessment.size
    if judged.was_repaired_earlier:
        unrepaired = as_if_unrepaired(whole_reply.usage, expected, size.o200k_tokens, judged.explanation.sharing)
        whole_reply = replace(whole_reply, usage=unrepaired)
    own_usage = without_moved_lines(whole_reply.usage, expected.cache, size.o200k_tokens, judged.moved_o200k_tokens)
    reply, usage = replace(whole_reply, usage=own_usage), own_usage.first_pass
    judgement = judge_outcome(expected, reply, recent)

    is_credible = usage.input is not None and covers(usage.input, size.min_o200k_tokens)
    is_baseline = reply.complete and is_credible and judgement.note != "prompt_cut"
    measured = (own_usage.prompt_size or None) if is_baseline else None
    read = usage.cache_read if is_credible or assessment.verdict != "bust" else None
    ratio = (measured or 0) / max(1, size.o200k_tokens)
    billed = waste.Billed(
        expected=expected,
        usage=own_usage,
        bill=judged.bill(reply, turn.time),
        reason=judgement.reason,
        is_comparable=measured == own_usage.input and read is not None and assessment.verdict != "unknown",
        ratio=ratio,
        head=(size.ledger.tools + size.ledger.instructions) * ratio,
        opening=judged.explanation.opening_reuse,
        sharing=judged.explanation.sharing,
    )
    failed = (turn.status or 0) >= 300 or (reply.error and usage.input is None)  # Its loss falls on the retry.
    lost = None if refused else 0 if failed else _lost_tokens(assessment, turn.changes, judgement, usage, read)
    turn = _with_priced_changes(turn, assessment, billed, lost or 0)

    in_opening, saving_note = turn.volatile_opening.lost_tokens if turn.volatile_opening else 0, None
    missed = None
    if billed.sharing and billed.is_comparable:
        missed = waste.missed_of_others(billed, billed.sharing, opening_varies=bool(in_opening))
    if not missed or (assessment.parent and not missed.waste):
        missed = waste.missed_of_parent(expected, lost, assessment.gone, read)
        if lost or usage.input:  # A turn that was not billed neither loses nor saves.
            missed, saving_note = _less_what_it_saves(missed, turn, judged, billed)
    loss = waste.loss_of(billed, missed, in_opening)

    whole_bill = judged.bill(whole_reply, turn.time) if judged.moved_o200k_tokens else billed.bill
    on_server, compaction = _compaction_on_server(assessment, reply), assessment.compaction
    turn = replace(
        with_bill(with_usage(turn, whole_reply), whole_bill),
        outcome=judgement.outcome,
        reason=judgement.reason,
        cache_block=judgement.cache_block,
        evidence=judgement.evidence,
        hit_streak=hit_streak(judgement.outcome, assessment.streaks.hit),
        repair_saving=_repair_saving(turn, judged.counterfactual, whole_reply.usage, whole_bill),
        notes=[*turn.notes, *_notes(turn, judged, reply, judgement, saving_note)],
        compaction=replace(compaction, tokens_after=measured or compaction.tokens_after) if compaction else on_server,
        marker=expected.marker if judgement.reason or loss.waste else None,
    )

    moved_tokens = (whole_reply.usage.input or 0) - (own_usage.input or 0)
    prompt_size = own_usage.prompt_size or size.provider_tokens
    cache = replace(
        expected.if_processed,
        provider_tokens=reply.compacted_to or prompt_size - loss.late_tokens,
        broken_by="compaction" if on_server else None,
        cached=min(_cached_tokens(whole_reply.usage), prompt_size) if measured else 0,
        host=reply.host,
        fixed=loss.fixed_tokens,
        step=common_step(expected, usage.cache_read),
        past=past_turns(expected, judgement, whole_reply.usage.first_pass),
    )
    is_unpriced = bool(usage.input) and billed.bill.prices.input is None and not reply.server
    return Settlement(_with_loss(turn, loss), measured, cache, moved_tokens, is_unpriced)


def trace_with_reply(
    trace: Trace, assessment: Assessment, reply: Reply, items: tuple[Item, ...], settled: Settlement, wait: float | None
) -> Trace:
    """Return a turn's trace with its reply, which began after `wait` seconds.

    A turn that failed leaves the cache as it found it, and is never the baseline for the next one.
    """
    size, options, wait_ms = settled.size, trace.cache_options, None if wait is None else max(0, round(1000 * wait))
    return replace(
        trace,
        in_flight=False,
        answered=reply.complete,
        reply=items,
        cache=settled.cache if reply.complete else trace.cache,
        provider_tokens=size or trace.provider_tokens,
        measured=trace.measured or size is not None,
        surplus=size - assessment.size.min_o200k_tokens if size else trace.surplus,
        cache_options=options and replace(options, moved_tokens=settled.moved_tokens, wait_ms=wait_ms),
    )


def with_usage(turn: Turn, reply: Reply) -> Turn:
    """Return the turn with its reply's usage, which is known whether or not it was judged."""
    usage = reply.usage
    tokens = replace(
        turn.tokens, input=usage.input, cache_read=usage.cache_read, cache_write=usage.cache_write, output=usage.output
    )
    return replace(turn, tokens=tokens, stream_error=reply.error, response_id=label(reply.id, 200) or None)


def with_bill(turn: Turn, bill: Bill) -> Turn:
    input_bill, read_cost = round(bill.nominal_input_usd * NANO), round(bill.read_usd * NANO)
    return replace(turn, cost_usd=bill.cost_usd, input_bill=input_bill, read_cost=read_cost)


def _with_loss(turn: Turn, loss: waste.Loss) -> Turn:
    return replace(
        turn,
        tokens=replace(turn.tokens, lost=loss.tokens),
        lost_usd=loss.usd,
        wasted=loss.wasted,
        waste=loss.waste,
        plan=loss.plan,
        plan_totals=loss.plan_totals,
    )


def _lost_tokens(
    assessment: Assessment, changes: Sequence[Change], judgement: Judgement, usage: Usage, read: int | None
) -> int | None:
    expected = assessment.forecast
    lost = lost_tokens(expected, assessment.verdict, changes, judgement.outcome, read)
    if assessment.verdict == "compaction" and assessment.streaks.pattern == "repeated" and read is not None:
        lost = max(0, (expected.reusable or 0) - assessment.gone - read)  # what it kept, and paid for again
    return min(lost, max(0, usage.input - read)) if lost and usage.input is not None and read is not None else lost


def _with_priced_changes(turn: Turn, assessment: Assessment, billed: waste.Billed, lost: int) -> Turn:
    """Price the turn's changes. That of its opening first loses the tokens that the reply shows to have been read.

    An agent with many processes, each with its own start time, looks volatile and is still read from the cache.
    """
    opening, size, usage = turn.opening, assessment.size, billed.usage.first_pass
    if opening and (change := opening.change):
        if usage.input and usage.cache_read:
            head = usage.input * (size.ledger.tools + size.ledger.instructions) // size.o200k_tokens
            change = replace(change, lost_tokens=min(change.lost_tokens, max(0, head - usage.cache_read)))
        opening = replace(opening, change=waste.priced(change, billed, 0))
    return replace(turn, changes=[waste.priced(change, billed, lost) for change in turn.changes], opening=opening)


def _less_what_it_saves(
    missed: waste.Missed, turn: Turn, judged: Judged, billed: waste.Billed
) -> tuple[waste.Missed, Note | None]:
    """Set against a bust's loss what it saves on the turns to come, by a shorter prompt or a cheaper model.

    A conversation is expected to go on for as long again as it has so far. What a history that is trimmed again and
    again saves is counted only until the next trim, because trimming it more rarely would save as much.
    """
    assessment, parent, first = judged.assessment, judged.assessment.parent, turn.first_break
    if not (first and parent):
        return missed, None
    usage, read_price = billed.usage, billed.bill.nominal.cache_read or 0
    note: Note
    if parent.model and parent.model != assessment.pricing.model:
        before = judged.bill(Reply(usage=usage), turn.time, parent.model).prices.cache_read
        is_known = before is not None and billed.bill.prices.cache_read is not None
        note, saved_each_turn = "cheaper_model", (usage.input or 0) * ((before or 0) - read_price) * is_known
    else:
        note, saved_each_turn = "trim_pays", (first.saved_tokens or 0) * read_price * (len(turn.changes) == 1)
    turns = parent.stable_streak + 1 if first.cause in ("slid", "pruned") else assessment.replies + 2
    loss_price = billed.nominal_loss(1_000_000)
    if saved_each_turn <= 0 or not loss_price:
        return missed, None
    left = max(0, missed.tokens - round(turns * saved_each_turn / loss_price))
    return missed._replace(tokens=left), None if left else note


def _notes(turn: Turn, judged: Judged, reply: Reply, judgement: Judgement, saving_note: Note | None) -> list[Note]:
    expected, usage = judged.assessment.forecast, reply.usage.first_pass
    is_unmarked = expected.unmarked and not usage.cache_read  # A gateway may add markers.
    is_on_purpose = turn.has_chosen_markers and not judged.was_repaired_earlier
    notes = ["no_cache_control" if is_unmarked and not is_on_purpose else None, judgement.note, saving_note]
    if judged.assessment.streams_without_usage and reply.complete and usage.input is None:
        notes.append("usage_not_requested")
    if expected.skips_history and expected.marks_the_end and judgement.outcome == "miss":
        notes.append("previous_end_unmarked")
    if not judged.was_repaired_earlier and _is_broken_by_a_switch(turn, judged.assessment.parent):
        notes.append("repair_switched")
    return [note for note in notes if note]


def _is_broken_by_a_switch(turn: Turn, parent: Turn | None) -> bool:
    """Whether a bust is where a repair makes its edits, and only one of the two turns had that repair."""
    if not (parent and (change := turn.first_break)):
        return False
    now, before = ({*version.repairs} if version.repaired else set() for version in (turn, parent))
    if change.section == "instructions":
        return bool((now ^ before) & {"move_lines", "instructions_first"})
    return Problem("bust", change.section, change.cause).row.repair in now ^ before


def _repair_saving(turn: Turn, counterfactual: Counterfactual | None, usage: Usage, bill: Bill) -> int | None:
    """Return what the repairs saved, if the reply has the cache figures of one pass over the prompt."""
    if not (counterfactual and usage.input == usage.prompt_size and usage.input) or usage.cache_read is None:
        return None
    return round(counterfactual.saving(usage, bill.rates, was_held="warm_first" in turn.repairs) * NANO)


def _cached_tokens(usage: Usage) -> int:
    """Return how much of the prompt the provider says that it now holds, or 0 if it does not report its writes."""
    return 0 if usage.cache_write is None else (usage.cache_read or 0) + usage.cache_write


def _compaction_on_server(assessment: Assessment, reply: Reply) -> Compaction | None:
    """Return the compaction that the server made of its own accord, if any.

    A request that asks for the summary is judged like any other. Its compaction is the turn that uses it.
    """
    if assessment.asks_for_summary or not any(block.trait == "restart" for block in reply.blocks):
        return None
    ledger = assessment.size.ledger
    after = reply.compacted_to or ledger.tools + ledger.instructions + (reply.usage.output or 0)
    return Compaction(reply.usage.first_pass.input or assessment.size.provider_tokens, after, 0, 0)
