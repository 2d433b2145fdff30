"""The third stage: the prompt's size, what its breaks lose, and what the cache should read."""

from collections.abc import Sequence

from msgspec import Struct

from prefixwatch._cache.loss import Scale
from prefixwatch._cache.outcome import Forecast, forecast
from prefixwatch._cache.sizes import Ratio
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.streaks import Streaks, streaks_of
from prefixwatch._model.client import Client
from prefixwatch._model.trace import Trace
from prefixwatch._model.turn import Change, Compaction, Ledger, Note, Turn, Verdict
from prefixwatch._policy.ledger import draw_up


class Size(Struct, frozen=True):
    """All that the limits need to know of a prompt."""

    tokens: int  # estimated, in the provider's tokens
    weight: int
    base: Trace | None  # the turn whose reported size the estimate is built on
    whole: bool  # false when the provider holds history that we never saw
    ledger: Ledger


class Assessment(Struct, frozen=True):
    """All that is kept of a judged request while its reply streams. It holds neither the body nor the prompt."""

    verdict: Verdict
    parent: Turn | None
    notes: Sequence[Note]
    size: Size
    changes: list[Change]
    compaction: Compaction | None
    streaks: Streaks
    forecast: Forecast


def size_of(match: Match, config: TurnConfig, ratio: Ratio) -> Size:
    prompt, parent = match.query.prompt, match.parent
    envelope = prompt.envelope
    comparable = parent and (parent.turn.model or "") == envelope.model and match.verdict != "compaction"
    base = parent.trace if parent and comparable and parent.trace.measured else None
    tokens = ratio.estimate(prompt.columns.weight, base)
    whole = not envelope.hidden and (
        not envelope.previous or (parent.trace.whole if parent else match.verdict == "new")
    )
    return Size(
        tokens,
        prompt.columns.weight,
        base,
        whole,
        draw_up(prompt, config.window, tokens if whole or base else None, whole=whole),
    )


def scale_of(match: Match, config: TurnConfig, size: Size) -> Scale:
    prompt, old = match.query.prompt, match.parent.trace if match.parent else None
    old_size, old_weight = (old.size, old.weight) if old else (size.tokens, prompt.columns.weight)
    return Scale(prompt, config.profile, old_size / max(1, old_weight), old_size, size.tokens)


def assess(match: Match, config: TurnConfig, ratio: Ratio, client: Client, now: float) -> Assessment:
    size = size_of(match, config, ratio)
    scale = scale_of(match, config, size)
    routing = match.query.caller.routing(match.query.prompt.envelope.cache_key, client.affinity)
    expected = forecast(match, scale, routing, now)
    return Assessment(
        verdict=match.verdict,
        parent=match.parent.turn if match.parent else None,
        notes=[*match.notes, "no_cache_control"] if expected.unmarked else match.notes,
        size=size,
        changes=[scale.change(found) for found in match.reported_breaks],
        compaction=_compaction(match, size.tokens) if match.verdict == "compaction" else None,
        streaks=streaks_of(match, client.release),
        forecast=expected,
    )


def _compaction(match: Match, size: int) -> Compaction:
    old, before = match.old, match.parent.trace if match.parent else None
    earlier = {item.digest for item in (*old.section("messages"), *before.reply)} if old and before else set()
    kept = [item for item in match.query.prompt.section("messages") if item.digest in earlier]
    return Compaction(before.size if before else None, size, len(kept), sum(item.tokens for item in kept))
