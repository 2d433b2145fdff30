"""What the provider should read from its cache, and what to make of what it did read."""

from collections.abc import Callable
from itertools import groupby

from msgspec import Struct

from prefixwatch._cache.profiles import Profile
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Cached, Outcome, Reason

_TOLERANCE = 0.05
_ENTRIES_KEPT = 12


class Shared(Struct, frozen=True):
    """The start that a request has in common with what the provider holds."""

    items: int
    tokens: int  # the provider's; includes the unchanged start of the first item that differs


class Forecast(Struct, frozen=True):
    profile: Profile
    owed: int | None = None  # what a hit reads; None when there is no parent
    read: int = 0  # what this cache should read, the obstacle considered
    obstacle: Reason | None = None

    def slack(self) -> float:
        return max(_TOLERANCE * (self.owed or 0), self.profile.granularity)


def breakpoints(prompt: Prompt, profile: Profile) -> list[int]:
    """How many items each of this request's breakpoints covers."""
    ends = {end for end, _ in prompt.breakpoints}
    if profile.breakpoints == "implicit" and not prompt.envelope.explicit:
        ends |= {prompt.messages_at, len(prompt.items)}
    return sorted(ends) if profile.breakpoints != "none" else []


def lifetime(prompt: Prompt, profile: Profile) -> int | None:
    """Of the entry that reaches furthest. A plain marker asks for 1 second, which leaves it to the profile."""
    if profile.lifetime is None:
        return None
    marked = prompt.breakpoints[-1][1] if prompt.breakpoints else 0
    return prompt.envelope.lifetime or max(marked, profile.lifetime)


def entries_after(cached: Cached | None, shared: Shared, ends: list[int]) -> list[int]:
    """The entries that lie on this line once the request has written its own. The first two cover the head."""
    entries = sorted({*ends, *(end for end in (cached.entries if cached else ()) if end <= shared.items)})
    return entries[:2] + entries[2:][-_ENTRIES_KEPT:]


def forecast(
    prompt: Prompt,
    profile: Profile,
    cached: Cached,
    shared: Shared,
    *,
    owed: int,
    size_of: Callable[[int], int],
    routing: bytes,
    now: float,
) -> Forecast:
    """`size_of` gives the provider's tokens in the first so many items."""
    marked = read = shared.tokens - shared.tokens % profile.granularity
    if profile.breakpoints != "none":
        ends = breakpoints(prompt, profile)
        usable = [entry for entry in cached.entries if entry <= shared.items and ends and entry <= ends[-1]]
        reachable = (entry for entry in reversed(usable) if _within_lookback(prompt.items, entry, ends, profile))
        marked, read = size_of(usable[-1]) if usable else 0, size_of(next(reachable, 0))
    slack = Forecast(profile, owed).slack()
    rerouted = routing != cached.routing
    expired = cached.lifetime is not None and now - cached.time > cached.lifetime
    obstacles: tuple[tuple[Reason | None, bool], ...] = (
        (cached.broken_by, cached.broken_by is not None),
        ("no_breakpoint", profile.breakpoints != "none" and shared.tokens - marked > slack),
        ("routing", rerouted),
        ("expired", expired),
        ("lookback", marked - read > slack),
    )
    nothing = rerouted or expired or read < profile.minimum
    return Forecast(profile, owed, 0 if nothing else read, next((why for why, holds in obstacles if holds), None))


def _within_lookback(items: list[Item], entry: int, ends: list[int], profile: Profile) -> bool:
    between = items[entry : next(end for end in ends if end >= entry)]
    if profile.breakpoints == "implicit":  # a position is the end of a run of input
        positions = sum(not by_model for by_model, _ in groupby(between, lambda item: item.role == "model"))
    else:  # a position is a block, a run of calls or a run of results
        runs = groupby(between, lambda item: item.kind)
        positions = sum(1 if kind in ("call", "result") else len(list(run)) for kind, run in runs)
    return positions <= profile.lookback


def judge_outcome(expected: Forecast, cache_read: int | None) -> tuple[Outcome, Reason | None]:
    if cache_read is None:
        return "unknown", None
    profile = expected.profile
    if not expected.owed or expected.owed < profile.minimum:
        return "cold", None
    if cache_read and expected.owed - cache_read <= expected.slack():
        return "hit", None
    if profile.minimum and expected.owed < profile.granularity:
        return "cold", None  # the first step of this model's cache lies beyond its minimum
    return "miss", expected.obstacle or "provider"
