"""What the provider should read from its cache for a turn, and what to make of what it did read."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache import simulator
from prefixwatch._cache.loss import Scale
from prefixwatch._cache.profiles import Profile
from prefixwatch._cache.simulator import Sent, Shared
from prefixwatch._lineage.match import Match
from prefixwatch._model.trace import CacheState
from prefixwatch._model.turn import Change, Outcome, Reason, Verdict

_SMALLEST_WORTH_CACHING = 1024


class Forecast(Struct, frozen=True):
    profile: Profile
    reusable: int | None  # what a hit reads; None when the provider holds nothing of this line
    shared: int  # the tokens before the first break
    read: int  # what this cache should read, with the obstacle considered
    obstacle: Reason | None
    if_processed: CacheState
    if_failed: CacheState | None
    falls_back: bool  # whether a break sends the provider back to an earlier breakpoint
    unmarked: bool  # whether the prompt is worth caching, and lacks the markers that this provider needs


def forecast(match: Match, scale: Scale, routing: bytes, now: float) -> Forecast:
    prompt, profile, verdict = scale.prompt, scale.profile, match.verdict
    before = state = match.parent.trace.cache if match.parent else None

    def size_of(items: int) -> int:
        if before is None:
            return 0
        whole = items >= before.length and not before.broken_by
        return before.size if whole else min(before.size, scale.size_of(items))

    shared, reusable = Shared(), None
    if before:
        intact = Shared(before.length, size_of(before.length))
        shared = min([intact, *map(scale.before, match.breaks)], key=lambda one: one.tokens)
        reusable = shared.tokens if verdict == "fork" else before.size
        if verdict == "bust" or verdict == "compaction":
            state = replace(before, length=min(shared.items, before.length), broken_by=verdict)
    step = simulator.step(profile, state, Sent(prompt, scale.new_size, now, routing, shared, reusable or 0, size_of))
    marked = bool(simulator.breakpoints(prompt, profile))
    worth_caching = scale.new_size >= (profile.minimum or _SMALLEST_WORTH_CACHING)
    return Forecast(
        profile=profile,
        reusable=reusable,
        shared=shared.tokens,
        read=step.read,
        obstacle=step.obstacle,
        if_processed=step.state,
        if_failed=state,
        falls_back=bool(marked and state and state.entries),
        unmarked=profile.breakpoints == "explicit" and worth_caching and not marked,
    )


def judge_outcome(expected: Forecast, cache_read: int | None) -> tuple[Outcome, Reason | None]:
    if cache_read is None:
        return "unknown", None
    profile, reusable = expected.profile, expected.reusable
    if not reusable or reusable < profile.minimum:
        return "cold", None
    if cache_read and reusable - cache_read <= simulator.tolerance(profile, reusable):
        return "hit", None
    if profile.minimum and reusable < profile.granularity:
        return "cold", None  # the prompt passes this model's minimum, but does not fill one step of its cache
    return "miss", expected.obstacle or "provider"


def lost_tokens(
    expected: Forecast, verdict: Verdict, changes: Sequence[Change], outcome: Outcome, cache_read: int | None
) -> int | None:
    """A bust is charged with what it explains, and with no more than the provider really failed to read."""
    reusable = expected.reusable
    shortfall = None if cache_read is None or reusable is None else max(0, reusable - cache_read)
    if verdict != "bust":
        rebuilds = outcome == "miss" and expected.obstacle == "compaction"
        return None if rebuilds else {"hit": 0, "miss": shortfall}.get(outcome)
    behind = max(change.lost_tokens for change in changes)
    if shortfall is None or outcome == "cold":
        return behind
    if expected.falls_back and reusable:
        saved = sum(change.saved_tokens or 0 for change in changes)
        behind = max(behind, reusable - expected.read - saved)
    return min(behind, shortfall)
