"""Assessing a matched request: the prompt's size, what its breaks lose, and what the cache should read."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import cache_for
from prefixwatch._cache.forecast import Forecast, Scale, forecast
from prefixwatch._cache.prices import PricingOptions
from prefixwatch._cache.sizes import Ratio, Size, is_credible
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.similarity import o200k_tokens_gone
from prefixwatch._lineage.streaks import Streaks, hit_streak, streaks_of
from prefixwatch._model.rendering import reasoning_grown_old
from prefixwatch._model.trace import Trace
from prefixwatch._model.turn import Change, Client, Compaction, Note, Turn, Verdict
from prefixwatch._policy.ledger import ledger_of

_SAMPLING_SLACK = 1.1


class Assessment(Struct, frozen=True):
    """All that is kept of a judged request while its reply streams. It holds neither the body nor the prompt."""

    verdict: Verdict
    parent: Turn | None
    notes: Sequence[Note]
    size: Size
    changes: list[Change]
    gone: int  # the tokens of the parent's prompt that a bust or a compaction does not send again
    replies: int  # how many of the model's replies its parent's prompt held
    compaction: Compaction | None
    streaks: Streaks
    forecast: Forecast
    pricing: PricingOptions
    asks_for_summary: bool  # of the provider itself
    streams_without_usage: bool


def size_of(match: Match, config: TurnConfig, ratio: Ratio) -> Size:
    prompt, parent = match.query.prompt, match.parent
    envelope, rendering = prompt.envelope, prompt.rendering
    comparable = parent and (parent.turn.model or "") == envelope.model and match.verdict != "compaction"
    base = parent.trace if parent and comparable and parent.trace.measured else None
    if base and rendering.restart >= base.length:
        base = None
    tokens = ratio.estimate(rendering.o200k_tokens, rendering.media, base)
    whole = not envelope.hidden and (
        not envelope.previous or (parent.trace.whole if parent else match.verdict == "new")
    )
    holds_all = base is not None and _holds_all_of(match, base, config)
    least = rendering.min_o200k_tokens + (0 if base is None else base.surplus if holds_all else min(0, base.surplus))
    # No sample may decide a refusal, so near the limit all that the provider has not yet counted is counted here.
    own_limit = config.policy.limits.window_tokens
    if config.window and (_SAMPLING_SLACK * tokens if own_limit else least) > config.window:
        uncounted = range(base.length if base and (holds_all or own_limit) else 0, len(prompt.items))
        error = prompt.sampling_error(uncounted, 2 * config.window)
        tokens, least = ratio.estimate(rendering.o200k_tokens - error, rendering.media, base), least - error
    least = max(0, min(tokens, least))
    ledger = ledger_of(prompt, config.window, tokens if whole or base else None, whole=whole)
    return Size(tokens, least, rendering.o200k_tokens, rendering.min_o200k_tokens, rendering.media, base, whole, ledger)


def _holds_all_of(match: Match, base: Trace, config: TurnConfig) -> bool:
    """Whether all that the provider counted for the parent is sure to be counted again."""
    prompt = match.query.prompt
    overflowed = config.window and base.provider_tokens > config.window
    if match.breaks or overflowed or not (match.parent and is_credible(match.parent)):
        return False
    return prompt.envelope.old_reasoning == "kept" or reasoning_grown_old(prompt.columns, base.length) is None


def scale_of(match: Match, config: TurnConfig, size: Size) -> Scale:
    prompt, old = match.query.prompt, match.parent.trace if match.parent else None
    old_size = (old or size).provider_tokens
    ratio = old_size / max(1, (old or prompt).o200k_tokens)
    return Scale(prompt, cache_for(config.profile), ratio, old_size, size.provider_tokens)


def assess(match: Match, config: TurnConfig, ratio: Ratio, client: Client, now: float) -> Assessment:
    size = size_of(match, config, ratio)
    scale = scale_of(match, config, size)
    envelope = match.query.prompt.envelope
    expected = forecast(match, scale, size, client, now)
    is_rewritten = match.verdict in ("bust", "compaction")
    return Assessment(
        verdict=match.verdict,
        parent=match.parent.turn if match.parent else None,
        notes=match.notes,
        size=size,
        changes=[scale.change(found) for found in match.reported_breaks],
        gone=round(o200k_tokens_gone(match.old, scale.prompt) * scale.ratio) if is_rewritten and match.old else 0,
        replies=match.parent.trace.replies if match.parent else 0,
        compaction=_compaction(match, size.provider_tokens) if match.verdict == "compaction" else None,
        streaks=streaks_of(match, client.release),
        forecast=expected,
        pricing=PricingOptions.of(envelope, expected.if_processed.lifetime, size.provider_tokens),
        asks_for_summary=envelope.compacting or client.compacting,
        streams_without_usage=envelope.streams_without_usage,
    )


def _compaction(match: Match, size: int) -> Compaction:
    old, before = match.old, match.parent.trace if match.parent else None
    earlier = {item.digest for item in (*old.section("messages"), *before.reply)} if old and before else set()
    kept = [item for item in match.query.prompt.section("messages") if item.digest in earlier]
    return Compaction(before.provider_tokens if before else None, size, len(kept), sum(item.tokens for item in kept))


def with_assessment(turn: Turn, assessment: Assessment, client: Client) -> Turn:
    """Return the turn with its verdict and its forecast."""
    parent, forecast = assessment.parent, assessment.forecast
    shared, predicted = (None, None) if forecast.reusable is None else (forecast.shared, forecast.read)
    return replace(
        turn,
        cache_profile=forecast.profile.name,
        verdict=assessment.verdict,
        parent=parent.id if parent else None,
        parent_stored_as=parent.stored_as if parent else "",
        changes=assessment.changes,
        pattern=assessment.streaks.pattern,
        stable_streak=assessment.streaks.stable,
        hit_streak=hit_streak("unknown", assessment.streaks.hit),
        tokens=replace(turn.tokens, estimated=assessment.size.provider_tokens, shared=shared, predicted_read=predicted),
        ledger=assessment.size.ledger,
        notes=[*assessment.notes, *turn.notes],
        compaction=assessment.compaction,
        framework=client.framework,
    )
