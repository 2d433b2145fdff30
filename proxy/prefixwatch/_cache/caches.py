"""The three kinds of prompt cache. Each says what a request reads and what it writes, given what the provider holds.

They keep no state. What the provider holds is worked out from a turn's parent, from a sample of its agent's other
requests, or in a replay of all the traffic.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from math import inf
from typing import ClassVar, NamedTuple

from msgspec import Struct

from prefixwatch._cache.profiles import Profile
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.reply import Usage
from prefixwatch._model.runs import Breakpoint

MOST_MARKERS = 4
_TRUSTED_SECONDS = 3600  # how long a cache that states no lifetime is taken to keep an entry
_TOLERANCE = 0.05


class CacheRequest(Struct, frozen=True):
    """A request as a cache sees it. A position in it is a number of items from the start."""

    items: Sequence[Item]
    messages_at: int
    tokens_of: Callable[[int], float]  # the provider's tokens up to a position
    markers: Sequence[Breakpoint] = ()  # a plain marker asks for 1 second, which leaves its lifetime to the provider
    explicit: bool = False  # whether it turns off the breakpoint that the provider adds
    lifetime: int = 0  # in seconds, if the request as a whole chooses one

    @classmethod
    def of(cls, prompt: Prompt, tokens_of: Callable[[int], float] | None = None) -> "CacheRequest":
        """Return a prompt's request. Its sizes are in o200k tokens, unless `tokens_of` gives others."""
        envelope, tokens_of = prompt.envelope, tokens_of or prompt.o200k_tokens_of
        return cls(
            prompt.items, prompt.messages_at, tokens_of, prompt.breakpoints, envelope.explicit, envelope.lifetime
        )


class Held(NamedTuple):
    """What the provider holds of a request's prompt."""

    has_entry: Callable[[int], bool]  # whether it has an entry that ends at this position
    tokens: float  # of the longest start that the prompt shares with an earlier one


class Cache:
    """A cache that reads any start that a prompt shares with an earlier one, and charges nothing for writing."""

    needs_markers: ClassVar[bool] = False  # whether it keeps only the prefixes that end at a breakpoint

    def __init__(self, profile: Profile) -> None:
        self.profile = profile

    def breakpoints(self, request: CacheRequest) -> list[Breakpoint]:
        """Return the positions at which the request writes an entry, in order, each with its lifetime."""
        return []

    def writes_unmarked(self, *, explicit: bool) -> bool:
        """Whether it keeps a prompt that has no marker."""
        return not self.needs_markers

    def reach(self, request: CacheRequest, held: Held) -> float:
        """Return the size of the longest prefix that the provider finds for the request."""
        return held.tokens

    def read(self, request: CacheRequest, held: Held) -> int:
        """Return how many tokens the request reads."""
        return self.cacheable(self.reach(request, held))

    def usage(self, size: int, read: int, marked: Sequence[tuple[float, int]]) -> Usage:
        """Return what the provider reports for a prompt. `marked` has each breakpoint's tokens and lifetime."""
        return Usage(size, min(read, size))

    def lifetime(self, request: CacheRequest) -> int | None:
        """Return for how many seconds the request's longest entry is kept, if the provider says."""
        return self.profile.lifetime and (request.lifetime or self.profile.lifetime)

    def cacheable(self, tokens: float) -> int:
        """Return how much of a prefix of this size the cache can keep."""
        whole_steps = round(tokens) // self.profile.granularity * self.profile.granularity
        return whole_steps if whole_steps >= self.profile.minimum else 0

    def tolerance(self, tokens: int) -> float:
        """Return by how much a read of so many tokens may fall short and still be a hit."""
        return max(_TOLERANCE * tokens, self.profile.granularity)


class MarkedCache(Cache):
    """Anthropic's kind of cache. It writes an entry at each marker, and looks back from each for an earlier one."""

    needs_markers = True

    def breakpoints(self, request: CacheRequest) -> list[Breakpoint]:
        default = trusted(self.profile.lifetime)
        return sorted({end: max(default, lifetime) for end, lifetime in request.markers}.items())

    def lookups(self, request: CacheRequest) -> Iterator[int]:
        """Yield the positions at which the provider looks for an entry, the latest first."""
        items = request.items
        for end, _ in reversed(self.breakpoints(request)):
            positions = 0
            while end and positions < self.profile.lookback:
                yield end
                end -= 1
                positions += not (self.profile.lookback_joins_runs and _continues_a_run(items, end))

    def found(self, request: CacheRequest, held: Held) -> int:
        """Return the position of the entry that the request reads, or 0 if it finds none."""
        return next(filter(held.has_entry, self.lookups(request)), 0)

    def reach(self, request: CacheRequest, held: Held) -> float:
        return request.tokens_of(self.found(request, held))

    def usage(self, size: int, read: int, marked: Sequence[tuple[float, int]]) -> Usage:
        read, long_lifetime = min(read, size), self.profile.long_lifetime or inf
        ends = [(self.cacheable(min(tokens, size)), lifetime) for tokens, lifetime in marked]
        cached = max([read, *(tokens for tokens, _ in ends)])
        cached_for_long = max([read, *(tokens for tokens, lifetime in ends if lifetime >= long_lifetime)])
        return Usage(size, read, cached - read, long_write=cached_for_long - read)

    def lifetime(self, request: CacheRequest) -> int | None:
        breakpoints = self.breakpoints(request)
        return breakpoints[-1][1] if breakpoints and self.profile.lifetime else super().lifetime(request)

    def renewal(self, lifetime: int) -> int:
        """Return for how many seconds a read keeps alive an entry that was written with this lifetime."""
        return lifetime


class BreakpointCache(MarkedCache):
    """OpenAI's kind of cache, from GPT-5.6 on.

    In implicit mode it also writes at the end of the prompt, and looks at the ends of the latest inputs and of the
    instructions. In explicit mode it writes and looks only at the request's own markers.
    """

    def breakpoints(self, request: CacheRequest) -> list[Breakpoint]:
        default = request.lifetime or trusted(self.profile.lifetime)
        own = {end: lifetime if lifetime > 1 else default for end, lifetime in request.markers}
        automatic = {} if request.explicit else {len(request.items): default}
        return sorted((automatic | own).items())[-MOST_MARKERS:]

    def writes_unmarked(self, *, explicit: bool) -> bool:
        return not explicit

    def lookups(self, request: CacheRequest) -> Iterator[int]:
        ends = {end for end, _ in request.markers}
        if not request.explicit:
            ends |= {request.messages_at, *islice(_ends_of_inputs(request), self.profile.lookback + 1)}
        return iter(sorted(ends, reverse=True))

    def renewal(self, lifetime: int) -> int:
        return self.profile.lifetime or lifetime


def cache_for(profile: Profile) -> Cache:
    return {"none": Cache, "explicit": MarkedCache, "implicit": BreakpointCache}[profile.breakpoints](profile)


def trusted(lifetime: int | None) -> int:
    """Return for how many seconds an entry with this lifetime can be relied on."""
    return lifetime or _TRUSTED_SECONDS


def _continues_a_run(items: Sequence[Item], at: int) -> bool:
    """Whether the item is a tool call behind another call, or a result behind another result."""
    return 0 < at < len(items) and items[at].kind in ("call", "result") and items[at - 1].kind == items[at].kind


def _ends_of_inputs(request: CacheRequest) -> Iterator[int]:
    """Yield the end of the prompt, and then of each earlier user message or run of tool results."""
    items = request.items
    yield len(items)
    for end in range(len(items) - 1, request.messages_at, -1):
        if items[end].first and items[end - 1].role != "model" and not _continues_a_run(items, end):
            yield end
