"""Put figures to a judgement: the prompt's size, what its breaks lose, and what the cache should read."""

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache import outcome
from prefixwatch._cache.loss import Scale
from prefixwatch._cache.outcome import Forecast, Shared
from prefixwatch._cache.sizes import Ratios
from prefixwatch._engine.catalog import Terms
from prefixwatch._engine.judge import Judgement
from prefixwatch._lineage import streaks
from prefixwatch._lineage.search import Search
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.turn import Cached, Compaction, Trace, Turn
from prefixwatch._policy.ledger import draw_up

_SMALLEST_WORTH_CACHING = 1024


class Expectation(Struct, frozen=True):
    """All that is kept of a request while its reply streams, beside the turn and its trace."""

    forecast: Forecast
    if_processed: Cached  # what the provider will then hold
    anchor: Trace | None  # the turn that the size estimate was built on
    falls_back: bool  # whether a break sends the provider back to an earlier breakpoint


def assess(
    turn: Turn, prompt: Prompt, search: Search, judgement: Judgement, terms: Terms, ratios: Ratios, routing: bytes
) -> tuple[Trace, Scale, Expectation]:
    """Fills in the turn as far as it can be known before forwarding."""
    parent, profile = judgement.parent, terms.profile
    weight = prompt.columns.weight
    comparable = parent and parent.turn.model == turn.model and turn.verdict != "compaction"
    anchor = parent.trace if parent and comparable and parent.trace.anchored else None
    size = turn.tokens.estimated = ratios.estimate(turn.model or "", weight, anchor)
    envelope = prompt.envelope
    whole = not envelope.hidden and (not envelope.previous or (parent.trace.whole if parent else turn.verdict == "new"))
    known = parent.trace if parent else None
    scale = Scale(
        prompt,
        profile,
        known.size / max(1, known.weight) if known else size / max(1, weight),
        known.size if known else size,
        size,
    )

    turn.ledger = draw_up(prompt, whole=whole)
    if terms.window:
        turn.ledger.limit, turn.ledger.fill = terms.window, round(size / terms.window, 4) if whole or anchor else None
    if turn.verdict in ("bust", "compaction"):
        listed = (found for found in judgement.breaks if turn.verdict == "bust" or found.section != "messages")
        turn.changes = [scale.change(found) for found in listed]
    if turn.verdict == "compaction":
        turn.compaction = _compaction(prompt, judgement.old, known, size)
    head = search.digest(prompt.messages_at)[:4]
    if parent:
        turn.pattern, turn.hit_streak = streaks.pattern_of(turn, head, parent), parent.turn.hit_streak
    turn.stable_streak = streaks.stable_streak(turn, parent)

    ends = outcome.breakpoints(prompt, profile)
    if profile.breakpoints == "explicit" and not ends and size >= (profile.minimum or _SMALLEST_WORTH_CACHING):
        turn.notes.append("no_cache_control")
    forecast, held, shared = _forecast(turn, judgement, scale, routing)
    entries = outcome.entries_after(held, shared, ends)
    if_processed = Cached(len(prompt.items), size, turn.time, outcome.lifetime(prompt, profile), routing, entries)
    trace = Trace(
        prompt=search.ending.prompt,
        length=len(prompt.items),
        replies=len(search.replies),
        weight=weight,
        size=size,
        anchored=anchor is not None,
        thread=search.keys.thread,
        whole=whole,
        cached=held,
        seam=search.ending.seam,
        twins=judgement.twins,
    )
    streaks.carry_on(trace, turn, head, parent)
    return trace, scale, Expectation(forecast, if_processed, anchor, bool(ends and held and held.entries))


def _forecast(turn: Turn, judgement: Judgement, scale: Scale, routing: bytes) -> tuple[Forecast, Cached | None, Shared]:
    """Also returns what the provider holds for this line if the turn fails, and the start shared with that."""
    cached = judgement.parent.trace.cached if judgement.parent else None
    if cached is None:
        return Forecast(scale.profile), None, Shared(0, 0)

    def size_of(items: int) -> int:
        return (
            cached.size if items >= cached.length and not cached.broken_by else min(cached.size, scale.size_of(items))
        )

    shared = min(
        [Shared(cached.length, size_of(cached.length)), *map(scale.before, judgement.breaks)],
        key=lambda one: one.tokens,
    )
    held = cached
    if turn.verdict == "bust" or turn.verdict == "compaction":
        held = replace(cached, length=min(shared.items, cached.length), broken_by=turn.verdict)
    owed = shared.tokens if turn.verdict == "fork" else cached.size
    forecast = outcome.forecast(
        scale.prompt, scale.profile, held, shared, owed=owed, size_of=size_of, routing=routing, now=turn.time
    )
    turn.tokens.shared, turn.tokens.predicted_read = shared.tokens, forecast.read
    return forecast, held, shared


def _compaction(prompt: Prompt, old: Layout | None, before: Trace | None, size: int) -> Compaction:
    earlier = {item.digest for item in (*old.section("messages"), *before.reply)} if old and before else set()
    kept = [item for item in prompt.section("messages") if item.digest in earlier]
    return Compaction(before.size if before else None, size, len(kept), sum(item.tokens for item in kept))
