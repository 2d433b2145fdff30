"""Figures and turns in words, the same on the terminal and on the page."""

from prefixwatch._model.turn import NANO, UNNAMED, Change, Note, RepairAction, Turn, Verdict
from prefixwatch._report.fixes import place
from prefixwatch._report.periods import DAY, HOUR, MINUTE
from prefixwatch._report.totals import Totals

UNKNOWN = "unknown"
VERDICT_STYLES: dict[Verdict, str] = {
    "new": "cyan",
    "append": "green",
    "retry": "green",
    "fork": "green",
    "compaction": "magenta",
    "bust": "bold red",
    "unknown": "yellow",
}

_SPANS = ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"))
REPAIR_ACTIONS: dict[RepairAction, str] = {
    "applied": "repaired",
    "would_apply": "would be repaired",
    "rejected": "sent again as it came, after a 400 for the repairs",
}
VERDICT_MEANINGS: dict[Verdict, str] = {
    "new": "It opens a conversation: no earlier turn leads up to it.",
    "append": "It continues its parent, with the whole prefix intact.",
    "retry": "It sends the same prompt as an earlier turn.",
    "fork": "It goes on differently from an earlier point.",
    "compaction": "It opens a new window, in which a summary stands in for the history.",
    "bust": "It continues its parent, but changes something that the parent sent.",
    "unknown": "It could not be judged.",
}
NOTES: dict[Note, str] = {
    "unreadable_body": "The body could not be read, and was not judged.",
    "hidden_history": "The provider holds history that the proxy never saw.",
    "unseen_turns": "Turns in between were not recorded, so a change may have come with one of them.",
    "store_away": "The store did not answer in time.",
    "passed_over": "The proxy was too busy to judge this turn. Its usage and cost are still counted.",
    "analysis_error": "A fault in prefixwatch cost this verdict.",
    "no_cache_control": "The request has no cache marker, so this provider caches none of it.",
    "previous_end_unmarked": "In explicit mode, history is read only with a marker where the previous prompt ended.",
    "call_id_invented": "A replayed tool call has an id that the model did not give it.",
    "reasoning_dropped": "The model's reasoning was left out when its reply was replayed.",
    "reply_reformatted": "The replayed reply differs from the original in white space or key order.",
    "reply_edited": "The replayed reply is not what the model wrote.",
    "context_edited": "The provider cleared part of the prompt, as the request lets it.",
    "reasoning_stripped": "The server left old reasoning out of the prompt, which changes all that follows it.",
    "prompt_cut": "The server counted far fewer tokens than were sent, so the model did not see the whole prompt.",
    "large_cache_blocks": "The server seems to cache in large blocks. [[models]] cache.granularity gives their size.",
    "transcript": "The conversation is kept in one text, which changes on each turn.",
    "trim_pays": "Old messages were trimmed, which saves more than the rebuild cost.",
    "cheaper_model": "The conversation moved to a cheaper model, which saves more than the rebuild cost.",
    "usage_not_requested": "The stream has no usage. Set stream_options.include_usage to true to see the cost.",
    "repair_failed": "The repairs could not be made, so the request went out as it came.",
    "repair_switched": "A repair changed this request and not its parent, or the other way round.",
    "simulated_usage": "The provider got this request repaired, so its cache figures are simulated for the original.",
}


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    if 0 < amount < 0.0001:
        return "<$0.0001"
    rounded = float(f"{amount:.2g}")  # $0.0999 is shown as $0.10, like any amount that rounds to it
    places = 2 if rounded >= 0.1 or not rounded else 3 if rounded >= 0.01 else 4
    return f"${amount:,.{places}f}"


def percent(share: float | None) -> str:
    """Format a share. One just below 1 is never shown as 100%, so that a rare bust stays visible."""
    if share is None:
        return UNKNOWN
    return f"{min(share, 0.999) if share < 1 else share:.1%}".replace(".0%", "%")


def number(count: int | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def ago(seconds: float) -> str:
    return next((f"{plural(int(seconds // unit), noun)} ago" for unit, noun in _SPANS if seconds >= unit), "just now")


def sender(turn: Turn) -> str:
    """The agent and its release, as far as they are known."""
    return " ".join(name for name in (turn.agent, turn.release) if name != UNNAMED)


def payback(change: Change, turn: Turn) -> str:
    if not change.saved_tokens:
        return ""
    pays = "" if change.pays_after_turns is None else f", which pays after {plural(change.pays_after_turns, 'turn')}"
    lost = max(change.lost_tokens, turn.tokens.lost or 0)
    return f"Saves {change.saved_tokens:,} tokens a turn against {lost:,} lost{pays}."


def turn_summary(turn: Turn) -> str:
    tokens, parts = turn.tokens, []
    if change := turn.first_break:
        parts.append(f"{change.cause} at {place(change.path, change.line)}")
    if change := turn.volatile_opening:
        parts.append(f"opening not shared: {change.cause} at {place(change.path, change.line)}")
    if waste := turn.waste:
        parts.append(f"{waste.kind} at {place(waste.path, waste.line)}" if waste.path else waste.kind)
    if turn.compaction:
        parts.append(f"{number(turn.compaction.tokens_before)} to {turn.compaction.tokens_after:,} tokens")
    if turn.outcome != "unknown":
        because = f" ({turn.reason})" if turn.reason else ""
        parts.append(f"{turn.outcome}{because}, read {number(tokens.cache_read)} of {number(tokens.input)}")
    elif not turn.refusal:
        parts.append(f"status {turn.status}" if (turn.status or 0) >= 300 else "no cache figures")
    if tokens.lost:
        parts.append(f"lost {tokens.lost:,}" + ("" if turn.lost_usd is None else f" ({dollars(turn.lost_usd)})"))
    elif turn.lost_usd:
        parts.append(f"lost {dollars(turn.lost_usd)}")
    if turn.repair_action:
        parts.append(f"{REPAIR_ACTIONS[turn.repair_action]}: {', '.join(turn.repairs)}")
    shown = [finding for finding in turn.findings if not finding.restates_bust]
    parts += [f"{finding.action.replace('_', ' ')}: {finding.message}" for finding in shown]
    return "; ".join(parts + list(turn.notes))


def repair_saving(totals: Totals) -> str:
    """Return what the turns that were sent with repairs cost, against the same turns without them."""
    turns, paid, unrepaired = plural(totals.compared, "turn"), totals.with_repairs, totals.without_repairs
    if totals.compared_unpriced:
        return f"With the repairs, {turns} cost {paid / max(1, unrepaired):.0%} of what they would have without them."
    return (
        f"With the repairs, {turns} cost {dollars(paid / NANO)}. "
        f"Without them, the same would have cost {dollars(unrepaired / NANO)}."
    )
