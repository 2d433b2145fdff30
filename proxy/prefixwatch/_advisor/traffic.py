"""A stored turn, and what the repairs would have made of its fingerprints."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import CacheRequest
from prefixwatch._cache.prices import TYPICAL, Prices
from prefixwatch._cache.profiles import BlockKind, Profile
from prefixwatch._cache.repairs import Blocks, Marking, chosen_lifetime, key_basis, place_markers, tool_rank
from prefixwatch._model.items import CHUNK_CHARS, CHUNK_DIGEST_BYTES, MESSAGE_TOKENS, Item, o200k_tokens_in
from prefixwatch._model.prompt import Layout
from prefixwatch._model.trace import CacheOptions, CacheState
from prefixwatch._model.turn import Turn
from prefixwatch._policy.settings import Repairs

WithoutLines = Callable[[tuple[str, ...], Sequence[Item]], Sequence[Item]]  # takes patterns and instructions


class Observed(Struct, frozen=True):
    """A turn that the provider processed."""

    turn: Turn
    layout: Layout
    size: int
    cache: CacheState
    cache_options: CacheOptions
    profile: Profile
    rates: Prices  # typical ones, for a model that has none

    @property
    def began(self) -> float:
        """When the reply began. If a recording does not say, no other request is taken to have overlapped it."""
        return self.turn.time + (self.cache_options.wait_ms or 0) / 1000

    @property
    def priced(self) -> bool:
        return self.rates is not TYPICAL

    @property
    def has_replaceable_key(self) -> bool:
        """Whether a repair may replace its cache key. 0.2.0 stored that as true of every key."""
        return bool(self.cache_options.routing_without_key) and not self.profile.keys_isolate

    @property
    def markers_among_tools(self) -> list[int]:
        """How many items each covers. One on the last tool is not among them."""
        start, stop = self.layout.span("tools")
        return [end for end, _ in self.cache_options.markers if start <= end < stop]


class Rendered(Struct, frozen=True):
    """A repaired prompt as a cache sees it. Entry number n of each array is about its first n items."""

    layout: Layout
    markers: dict[int, int]  # the request's own, with their lifetimes
    keys: Sequence[int]
    tokens: Sequence[float]  # the provider's


def render(observed: Observed, repairs: Repairs, without_lines: WithoutLines) -> Rendered:
    """Return a turn's prompt after the repairs that edit its items. Lines that move are still paid for in its size."""
    options, items, markers = observed.cache_options, list(observed.layout.items), dict(observed.cache_options.markers)
    ratio = observed.size / max(1, o200k_tokens_in(items) + o200k_tokens_in(options.late_instructions))
    tools_at, instructions_at, messages_at = observed.layout.starts
    if repairs.sort_keys:
        items = [with_sorted_keys(item) if item.kind in ("tool", "call") else item for item in items]
    if repairs.sort_tools and options.can_sort_tools:
        ends = observed.markers_among_tools
        ranks = {
            at: (tool_rank(items[at].name, bisect_right(ends, at), repairs.markers), items[at].normalized)
            for at in range(tools_at, instructions_at)
        }
        items[tools_at:instructions_at] = [items[at] for at in sorted(ranks, key=ranks.__getitem__)]
    if options.can_move_lines:
        items[instructions_at:messages_at] = without_lines(repairs.move_lines, items[instructions_at:messages_at])
    if repairs.instructions_first and options.can_move_instructions:
        fixed = without_lines(repairs.move_lines, options.late_instructions)
        first = [replace(item, listed=True) for item in fixed if item.chars]
        items[instructions_at:instructions_at] = first
        markers = {end + len(first) * (end > instructions_at): lifetime for end, lifetime in markers.items()}
        messages_at += len(first)
    layout = Layout(items, (tools_at, instructions_at, messages_at))
    digests = _digests(layout, observed.profile)
    keys = accumulate(digests, lambda key, digest: hash((key, digest)) if digest else key, initial=0)
    tokens = accumulate([ratio * (item.tokens + MESSAGE_TOKENS * item.first) for item in items], initial=0.0)
    return Rendered(layout, markers, array("q", keys), array("f", tokens))


def with_sorted_keys(item: Item) -> Item:
    """Return the item as `sort_keys` would leave it.

    The normalized digest also ignores white space and call ids, which the repair leaves as they are.
    """
    return replace(item, digest=b"%b%b%d" % (item.normalized, item.call, item.chars), chunks=b"")


def _digests(layout: Layout, profile: Profile) -> list[bytes]:
    """Return the items' digests. A setting that loses only a later section is part of that section's first item."""
    digests = [item.digest for item in layout.items]
    for at, setting in enumerate(layout.section("settings")):
        section = profile.section_lost_by(setting.name)
        if section != "settings" and (start := layout.span(section)[0]) < len(digests):
            digests[at], digests[start] = b"", digests[start] + setting.digest
    return digests


def routing_of(observed: Observed, prompt: Rendered, repairs: Repairs) -> tuple[object, ...]:
    """Return what requests must have in common to read each other's entries."""
    layout, options, for_conversation = prompt.layout, observed.cache_options, repairs.cache_key == "conversation"
    is_replaced = options.takes_conversation_key if for_conversation else repairs.cache_key != "keep"
    if not (is_replaced and observed.has_replaceable_key):
        return observed.turn.upstream, observed.cache.routing
    names, chars = key_basis((tool.name, tool.chars) for tool in layout.section("tools"))
    chunks = b"".join(item.chunks for item in layout.section("instructions"))
    start = chunks[: chars // CHUNK_CHARS * CHUNK_DIGEST_BYTES]
    first = _texts_of_first_message(layout) if for_conversation else ()
    return observed.turn.upstream, options.routing_without_key, *names, start, *first


def _texts_of_first_message(layout: Layout) -> Iterator[bytes]:
    for at, item in enumerate(layout.section("messages")):
        if at and item.first:
            return
        if item.kind == "text":
            yield item.digest


def request_of(observed: Observed, prompt: Rendered, repairs: Repairs) -> CacheRequest:
    """Return the request with the markers and the lifetime that the repairs give it."""
    items, messages_at, profile = prompt.layout.items, prompt.layout.messages_at, observed.profile

    def blocks(start: int, stop: int) -> Iterator[tuple[int, BlockKind]]:
        return ((end, _kind_of(items[end - 1])) for end in range(stop, start, -1))

    own = Marking(prompt.markers, observed.cache_options.explicit)
    everywhere = Blocks(blocks(prompt.layout.starts[0], messages_at), blocks(messages_at, len(items)), len(items))
    marking, chosen = (
        place_markers(own, everywhere, repairs.markers, profile),
        chosen_lifetime(repairs.marker_lifetime, profile),
    )
    markers = [(end, chosen or lifetime) for end, lifetime in marking.lifetimes.items()]
    lifetime = chosen or observed.cache.lifetime or 0
    return CacheRequest(items, messages_at, prompt.tokens.__getitem__, markers, marking.explicit, lifetime)


def _kind_of(item: Item) -> BlockKind:
    if item.role == "model":
        return "reply"
    if item.kind == "text" and item.chars and item.trait != "transient":
        return "text" if item.listed else "field"
    return "tool" if item.kind == "tool" else "attachment" if item.kind in ("result", "media") else "other"
