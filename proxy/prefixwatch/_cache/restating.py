"""Restates a reply's usage for the prompt that is judged, where a repair sent the provider a different one."""

from math import ceil

from msgspec.structs import replace

from prefixwatch._cache.caches import BreakpointCache, Cache
from prefixwatch._cache.forecast import Forecast
from prefixwatch._cache.sharing import Sharing
from prefixwatch._cache.sizes import LIKELY_ERROR, most_tokens
from prefixwatch._model.reply import Usage


def without_moved_lines(usage: Usage, cache: Cache, o200k_tokens: int, moved_o200k_tokens: int) -> Usage:
    """Return the usage of a prompt of so many tokens, without the lines that a repair moved to its end.

    Their size is estimated generously, since too small an estimate would make the next turn look like a miss.
    """
    first = usage.first_pass
    if not (moved_o200k_tokens and first.input):
        return usage
    written = first.cache_write or 0
    plain = max(0, first.input - (first.cache_read or 0) - written)
    share = first.input * moved_o200k_tokens / (o200k_tokens + moved_o200k_tokens)
    # They stand behind the last marker, so only a breakpoint that the provider adds can have written them.
    room = plain + written if isinstance(cache, BreakpointCache) else plain
    tokens = ceil(min(LIKELY_ERROR * share, most_tokens(moved_o200k_tokens), room))

    def less(usage: Usage) -> Usage:
        return replace(
            usage,
            input=usage.input and usage.input - tokens,
            prompt_size=usage.prompt_size and usage.prompt_size - tokens,
            cache_write=usage.cache_write and usage.cache_write - max(0, tokens - plain),
            passes=(*map(less, usage.passes[:1]), *usage.passes[1:]),
        )

    return less(usage)


def as_if_unrepaired(usage: Usage, expected: Forecast, o200k_tokens: int, sharing: Sharing | None) -> Usage:
    """Return the usage that a recorded request of so many tokens would have had without the repairs.

    A recording holds the request as the application sent it, and the usage of the request as it was repaired. A live
    turn has both versions of its request, and `counterfactual.py` compares those.
    """
    if usage.input is None or usage.cache_read is None or usage.input != usage.prompt_size:
        return replace(usage, cache_read=None, cache_write=None, long_write=None, passes=())
    ratio, read = usage.input / max(1, o200k_tokens), expected.read
    if sharing and not (sharing.obstacle and sharing.obstacle.kind in ("parallel", "scattered")):
        is_alive = sharing.pause <= (expected.if_processed.lifetime or sharing.pause)
        read = expected.cache.cacheable(sharing.in_front * ratio) if is_alive else 0
    marked = [(covered * ratio, lifetime) for covered, lifetime in expected.breakpoints]
    simulated = expected.cache.usage(usage.input, read, marked)
    written = None if usage.cache_write is None else simulated.cache_write or 0
    return replace(usage, cache_read=simulated.cache_read, cache_write=written, long_write=None)
