"""Works out what the repairs saved on a turn, by following its request through the cache with and without them.

Each request leaves a footprint of both of its versions. The next request's two versions are looked up in the footprints
before it, and the reply then scales the result. So where the versions read alike, nothing is saved, whatever the
provider did and however far off the estimates of their sizes are.
"""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct, field
from xxhash import xxh3_64, xxh3_64_intdigest

from prefixwatch._cache.caches import Cache, CacheRequest, Held, MarkedCache, trusted
from prefixwatch._cache.prices import Prices
from prefixwatch._model.items import CHUNK_CHARS, CHUNK_DIGEST_BYTES, DIGEST_BYTES
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.reply import Usage
from prefixwatch._text.excerpt import common_start

_ENTRIES = 12  # that a conversation carries along
# Where a cache reads any shared start, prompts are compared at these numbers of characters, which lie 2% apart.
_CHECKPOINTS = [round(1024 * 1.02**step) for step in range(450)]
_CHECKSUM_BYTES = 2


class Cached(Struct, frozen=True, array_like=True):
    """What one version of a request leaves in the provider's cache. This is stored."""

    expires: float
    checksums: bytes = b""  # of the prompt up to each checkpoint, on a cache that needs no markers
    entries: dict[int, tuple[float, int]] = field(default_factory=dict)  # when each prefix expires, and its lifetime


class Footprint(Struct, frozen=True, array_like=True):
    began: float  # when the reply did, and so when other requests could first read it
    unrepaired: Cached
    repaired: Cached


_NO_FOOTPRINT = Footprint(0, Cached(0), Cached(0))


class Version(NamedTuple):
    """How one version of a request fares in the cache. Sizes are in o200k tokens."""

    o200k_tokens: int
    found: float
    marked: list[tuple[int, int]]  # what each breakpoint covers, and its lifetime
    leaves: Cached


class Counterfactual(NamedTuple):
    cache: Cache
    unrepaired: Version
    repaired: Version
    opening: list[bytes]  # in each version, the routing and the digests of the tools and instructions

    @classmethod
    def of(
        cls, cache: Cache, versions: Sequence[tuple[Prompt, bytes]], earlier: Sequence[Footprint | None], now: float
    ) -> "Counterfactual":
        """`versions` has the unrepaired prompt and then the repaired one, each with its routing.

        `earlier` begins with the footprint of the turn's own conversation, and the others are its agent's.
        """
        ready = [footprint if footprint and footprint.began <= now else _NO_FOOTPRINT for footprint in earlier]
        unrepaired, repaired = versions
        return cls(
            cache,
            _follow(cache, *unrepaired, [footprint.unrepaired for footprint in ready], now),
            _follow(cache, *repaired, [footprint.repaired for footprint in ready], now),
            [routing + prompt.columns.digests[: prompt.messages_at * DIGEST_BYTES] for prompt, routing in versions],
        )

    def footprint(self, began: float) -> Footprint:
        return Footprint(began, self.unrepaired.leaves, self.repaired.leaves)

    def saving(self, usage: Usage, rates: Prices, *, was_held: bool) -> float:
        """Return the dollars saved on a turn with this usage. `was_held` is for one that waited for a warm cache."""
        cache, unrepaired, repaired, _ = self
        size, read = usage.input or 0, usage.cache_read or 0
        ratio = size / max(1, unrepaired.o200k_tokens)
        if was_held or not (repaired.found or read):
            would_read = cache.cacheable(unrepaired.found * ratio)
        elif repaired.found and unrepaired.found != repaired.found:
            would_read = cache.cacheable(read * unrepaired.found / repaired.found)
        else:
            would_read = read  # This includes a read that no footprint explains, so it is not put down to the repairs.
        cached = read + (usage.cache_write or 0)
        known = {repaired.marked[-1][0]: cached} if repaired.marked and usage.cache_write is not None and cached else {}

        def cost(version: Version, tokens_read: int) -> float:
            marked = [(known.get(covered, covered * ratio), lifetime) for covered, lifetime in version.marked]
            return rates.input_cost_of(cache.usage(size, tokens_read, marked))

        return cost(unrepaired, would_read) - cost(repaired, read)


def _follow(cache: Cache, prompt: Prompt, routing: bytes, earlier: Sequence[Cached], now: float) -> Version:
    request = CacheRequest.of(prompt)
    expires = now + trusted(cache.lifetime(request))
    if not isinstance(cache, MarkedCache):
        checkpoints = list(_checkpoints(prompt, routing))
        own = b"".join(checksum for checksum, _ in checkpoints)
        alike = max((common_start(own, other.checksums) for other in earlier if other.expires >= now), default=0)
        shared = checkpoints[alike // _CHECKSUM_BYTES - 1][1] if alike >= _CHECKSUM_BYTES else 0
        reached = cache.reach(request, Held(lambda _: False, shared))
        return Version(prompt.o200k_tokens, reached, [], Cached(expires, own))

    def key_of(end: int) -> int:
        return xxh3_64_intdigest(routing + prompt.columns.digests[: end * DIGEST_BYTES])

    by_expiry = sorted((pair for other in earlier for pair in other.entries.items()), key=itemgetter(1))
    alive = {key: entry for key, entry in by_expiry if entry[0] >= now}
    found, breakpoints = cache.found(request, Held(lambda end: key_of(end) in alive, 0)), cache.breakpoints(request)
    written = {}
    for end, lifetime in [(found, alive[key_of(found)][1]), *breakpoints] if found else breakpoints:
        held_until, _ = alive.get(key_of(end), (now, 0))
        kept_for = lifetime if end > found else cache.renewal(lifetime)
        written[key_of(end)] = max(held_until, now + kept_for), lifetime
    entries = dict(list(earlier[0].entries.items())[len(written) - _ENTRIES :]) | written
    marked = [(prompt.o200k_tokens_of(end), lifetime) for end, lifetime in breakpoints]
    return Version(prompt.o200k_tokens, prompt.o200k_tokens_of(found), marked, Cached(expires, entries=entries))


def _checkpoints(prompt: Prompt, routing: bytes) -> Iterator[tuple[bytes, float]]:
    """Yield a checksum of the prompt up to each checkpoint that it reaches, and the o200k tokens up to there."""
    before, chars, o200k_tokens, reached = xxh3_64(routing), 0, 0, 0
    for item, size in zip(prompt.items, prompt.sizes, strict=True):
        while reached < len(_CHECKPOINTS) and (within := _CHECKPOINTS[reached] - chars) < item.chars:
            chunks = item.chunks[: within // CHUNK_CHARS * CHUNK_DIGEST_BYTES]
            checksum = xxh3_64(before.digest() + chunks).digest()[:_CHECKSUM_BYTES]
            yield checksum, o200k_tokens + size * within / item.chars
            reached += 1
        before.update(item.digest)
        chars, o200k_tokens = chars + item.chars, o200k_tokens + size
