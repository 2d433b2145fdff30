"""Complete a turn from its reply."""

from msgspec.structs import replace

from prefixwatch._cache.loss import price
from prefixwatch._cache.outcome import judge_outcome
from prefixwatch._cache.prices import Prices
from prefixwatch._cache.sizes import Ratios, covers
from prefixwatch._engine.assess import Expectation
from prefixwatch._lineage import streaks
from prefixwatch._model.reply import Reply, Usage
from prefixwatch._model.turn import Trace, Turn


def note_usage(turn: Turn, usage: Usage, prices: Prices) -> None:
    tokens = turn.tokens
    tokens.input, tokens.output = usage.input, usage.output
    tokens.cache_read, tokens.cache_write = usage.cache_read, usage.cache_write
    turn.cost_usd = prices.cost(usage)


def settle(turn: Turn, trace: Trace, expected: Expectation, reply: Reply, prices: Prices, ratios: Ratios) -> None:
    usage = reply.usage
    turn.outcome, turn.reason = judge_outcome(expected.forecast, usage.cache_read)
    turn.hit_streak = streaks.hit_streak(turn.outcome, turn.hit_streak)
    credible = usage.input is not None and covers(usage.input, trace.weight)
    written = bool(usage.cache_write) if usage.cache_write is not None else "no_cache_control" not in turn.notes
    if turn.volatile_opening and turn.ledger and usage.input and usage.cache_read:
        # Many replicas, each with a start time of its own, look volatile and are still read from the cache.
        opening = usage.input * (turn.ledger.tools + turn.ledger.instructions) // trace.weight
        turn.volatile_opening.lost_tokens = min(turn.volatile_opening.lost_tokens, max(0, opening - usage.cache_read))
    for change in turn.diagnosed:
        price(change, prices, written=written)
    if not turn.refusal:
        turn.tokens.lost = _lost(turn, expected, usage.cache_read if credible or turn.verdict != "bust" else None)
        turn.lost_usd = prices.loss(turn.tokens.lost, written=written)

    trace.answered = reply.complete
    if not reply.complete:
        return  # a failed turn is never the baseline for the next one
    trace.cached = replace(expected.if_processed, size=usage.window or trace.size)
    if usage.window and credible:
        anchor = expected.anchor
        if trace.whole or anchor:
            ratios.learn(
                turn.model or "",
                usage.window - (anchor.size if anchor else 0),
                trace.weight - (anchor.weight if anchor else 0),
            )
        trace.size, trace.anchored = usage.window, True
        if turn.compaction:
            turn.compaction.tokens_after = usage.window


def _lost(turn: Turn, expected: Expectation, cache_read: int | None) -> int | None:
    """A bust is charged with what it explains, and with no more than the provider really failed to read."""
    forecast = expected.forecast
    shortfall = None if cache_read is None or forecast.owed is None else max(0, forecast.owed - cache_read)
    if turn.verdict != "bust":
        return {"hit": 0, "miss": shortfall}.get(turn.outcome) if turn.reason != "compaction" else None
    behind = max(change.lost_tokens for change in turn.changes)
    if shortfall is None or turn.outcome == "cold":
        return behind
    saved = sum(change.saved_tokens or 0 for change in turn.changes)
    if expected.falls_back and forecast.owed:
        behind = max(behind, forecast.owed - forecast.read - saved)
    return min(behind, shortfall)
