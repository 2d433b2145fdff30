"""What the first request of a conversation has in common with its agent's recent ones, and what keeps that uncached.

A conversation whose own entries have expired is in the same position again, so its first request is compared once more.
All sizes here are in o200k tokens. Whether anything was lost is known only from the reply.
"""

from collections.abc import Sequence, Set
from itertools import compress, groupby
from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import Cache, CacheRequest, Held
from prefixwatch._cache.outline import KEY_BYTES, Outline, Piece, Sampled
from prefixwatch._lineage.similarity import segments_in
from prefixwatch._model.items import Item, o200k_tokens_in
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Waste
from prefixwatch._text import segments
from prefixwatch._text.excerpt import common_start

WORTH_MOVING = 256  # less fixed text than this, such as a closing reminder, may well stand last on purpose
_SHORTEST_RUN = 48  # a shorter run of common lines is punctuation or boilerplate within the text that varies
_MIN_MATCHING_REQUESTS = 3
_SLIGHT_VARIATION = 0.25  # two requests that differ by less than this share of their common text have one template
_NEARLY_ALL = 0.9
KEYS_THAT_SCATTER = 4  # so many cache keys for one text are taken to keep it from being shared
_LONGEST_WAIT_SECONDS = 600  # a request with no reply after this long was lost with its replica


class Sharing(Struct, frozen=True):
    fixed: float = 0  # the text that all of the like requests have, wherever it stands
    reusable: float = 0  # what a well-written request could read, if the entry is still there
    in_front: float = 0  # how much of that this cache could read as it stands
    pause: float = inf  # since a request last sent that text
    obstacle: Waste | None = None
    varies_at: int = 0  # the first item that differs from the nearest request's
    other_version: bytes = b""  # the digest of that request's item, if it is a tool or an instruction
    is_early: bool = False  # whether all of the agent's recent first requests are still waiting for their replies


class OpeningReuse(NamedTuple):
    """How a request's tools and instructions recur in its agent's traffic, in whichever conversation."""

    pause: float = inf  # since a request last sent them
    fixed_late_o200k_tokens: float = 0  # the part of the instructions behind the messages that was sent before


def opening_signature(prompt: Prompt) -> list[bytes]:
    """Return digests that two requests most likely have in common if their tools and instructions are much the same.

    Long instructions are known by one line of their longest block: the line with the lowest key. That is seldom the
    line with a clock or a user's name.
    """
    lines = max((item.segments for item in prompt.section("instructions")), key=len, default=b"")
    if not lines:
        return sorted(item.masked for item in prompt.head)
    settings_and_tools = sorted(item.masked for item in prompt.head[: prompt.starts[1]])
    return [*settings_and_tools, min(segments.keys_of(lines)).to_bytes(KEY_BYTES)]


def repeated_o200k_tokens(items: Sequence[Item], earlier: Sequence[Item]) -> float:
    """Return how much of these items' text the earlier ones hold too."""
    digests, lines = {item.digest for item in earlier}, segments_in(earlier)
    return sum(
        o200k_tokens_in([item]) * (1 if item.digest in digests else segments.share_among(item.segments, lines))
        for item in items
    )


class _Peer(NamedTuple):
    """An earlier request that has some text in common with this one."""

    outline: Outline
    began: float | None
    read_nothing: bool
    held: Set[int]  # the positions of this request's pieces that it has too
    items: int  # how many items the two prompts begin with alike
    pieces: int  # the same in pieces, which go on into the first item that differs


class SampleComparison:
    def __init__(self, prompt: Prompt, cache: Cache, pieces: Sequence[Piece], outline: Outline) -> None:
        self._prompt, self._cache, self._pieces, self._outline = prompt, cache, pieces, outline
        self._request = CacheRequest.of(prompt)
        self._lifetime = cache.lifetime(self._request) or inf

    def sharing(self, sample: Sequence[Sampled]) -> Sharing:
        now = self._outline.time
        alive = (
            other for other in sample if other.began is not None or now - other.outline.time < _LONGEST_WAIT_SECONDS
        )
        others = list(map(self._peer, alive))
        peers = [peer for peer in others if peer.held]
        return replace(self._among(peers) if peers else Sharing(), is_early=self._must_wait_for(others))

    def sharing_after_expiry(self, sample: Sequence[Sampled]) -> Sharing | None:
        """Return what a conversation that has expired could still have shared, if its own text is in the way."""
        found = self.sharing([other for other in sample if self._outline.time - other.outline.time <= self._lifetime])
        return found if found.obstacle and found.obstacle.kind == "displaced" else None

    def _among(self, peers: Sequence[_Peer]) -> Sharing:
        now = self._outline.time
        # Text that only an expired request has in front must not hide why a recent one's could not be read.
        found, recent = self._with(peers), [peer for peer in peers if now - peer.outline.time <= self._lifetime]
        if 0 < len(recent) < len(peers) and (found.obstacle is None or found.obstacle.kind == "short_lifetime"):
            lately = self._with(recent)
            if lately.obstacle and lately.reusable >= _NEARLY_ALL * found.reusable:
                return lately
        return found

    def _with(self, peers: Sequence[_Peer]) -> Sharing:
        nearest = max(peers, key=lambda peer: (peer.pieces, self._is_ready(peer), peer.outline.time))
        common = self._common_to(peers)
        places = self._in_long_runs(common, nearest.pieces)
        if nearest.outline.tool_names not in (None, self._outline.tool_names):
            # Tools come first whatever the application does, so nothing behind other tools can be shared.
            places = [place for place in places if self._pieces[place].at < self._prompt.starts[1]]
        fixed, start = self._o200k_tokens(places), self._o200k_tokens(range(nearest.pieces))
        varying = self._o200k_tokens(range(max(places, default=-1) + 1)) - fixed
        if len(peers) < _MIN_MATCHING_REQUESTS and fixed < 2 * start and varying > _SLIGHT_VARIATION * (fixed - start):
            fixed = min(fixed, start)  # two requests may have retrieved the same page by chance
        in_front = self._readable(nearest)
        displaced = fixed - start >= WORTH_MOVING
        whole_items = self._prompt.o200k_tokens_of(nearest.items)
        reusable = max(fixed, whole_items if self._cache.needs_markers else start)
        senders = [peer for peer in peers if common <= peer.held] if reusable == fixed else [nearest]
        pause = max(0.0, self._outline.time - max(peer.outline.time for peer in senders))
        obstacle = (
            self._what_varies(nearest, places) if displaced else self._why_unread(nearest, peers, reusable, pause)
        )
        if obstacle and obstacle.kind != "parallel" and self._must_wait_for(senders):
            obstacle = replace(obstacle, parallel=True)
        number = nearest.items - self._prompt.starts[0]
        other_version = b"".join(nearest.outline.head_digests[number : number + 1])
        return Sharing(fixed, reusable, in_front, pause, obstacle, nearest.items, other_version)

    def _peer(self, sampled: Sampled) -> _Peer:
        own, other, pieces = self._outline, sampled.outline, self._pieces
        # Instructions that one request quotes in a message cannot share an entry with another's own instructions.
        keys, messages_at = segments.keys_of(other.keys), self._prompt.messages_at
        in_head, in_messages = set(keys[: other.head_pieces]), set(keys[other.head_pieces :])
        found = [piece.key in (in_head if piece.at < messages_at else in_messages) for piece in pieces]
        whole = {piece.at for piece in compress(pieces, found) if piece.segment is None}
        held = {place for place, piece in enumerate(pieces) if found[place] or piece.at in whole}
        items = self._prompt.starts[0] + common_start(own.digests, other.digests) // KEY_BYTES
        alike = common_start(own.keys, other.keys) // KEY_BYTES
        # Keys ignore the order within a schema, so they count only as far as the first item that differs.
        ends = (place for place, piece in enumerate(pieces[:alike]) if piece.at >= items and piece.segment is None)
        return _Peer(other, sampled.began, sampled.read_nothing, held, items, next(ends, alike))

    def _common_to(self, peers: Sequence[_Peer]) -> Set[int]:
        """Return the positions of the pieces that belong to the request's template.

        An agent may have several templates, so a few requests are enough if no other shares anything else. Requests
        that share different things with this one have retrieved their pages from one collection.
        """
        held = sorted((set(peer.held) for peer in peers), key=self._o200k_tokens, reverse=True)
        template, in_all = set.intersection(*held[:_MIN_MATCHING_REQUESTS]), set.intersection(*held)
        alone = self._o200k_tokens(template - in_all) >= _NEARLY_ALL * self._o200k_tokens(set.union(*held) - in_all)
        return template if alone else in_all

    def _in_long_runs(self, common: Set[int], in_place: int) -> list[int]:
        runs = [list(run) for held, run in groupby(range(len(self._pieces)), common.__contains__) if held]
        return [place for run in runs if run[0] < in_place or self._o200k_tokens(run) >= _SHORTEST_RUN for place in run]

    def _readable(self, peer: _Peer) -> float:
        """Return how much of the start that the two share this cache can read."""
        entries = {end for end in peer.outline.breakpoints if end <= peer.items}
        return self._cache.reach(self._request, Held(entries.__contains__, self._o200k_tokens(range(peer.pieces))))

    def _what_varies(self, nearest: _Peer, fixed: Sequence[int]) -> Waste:
        tools = [place for place, piece in enumerate(self._pieces) if piece.at < self._prompt.starts[1]]
        if nearest.pieces < len(tools) and nearest.held >= set(tools):
            return Waste(
                "tool_order", self._prompt.path(self._pieces[nearest.pieces].at), hides=self._once_in_order(fixed)
            )
        item = self._prompt.items[self._pieces[nearest.pieces].at]
        return Waste("displaced", *self._spot(nearest.pieces), name=item.name if item.kind == "tool" else None)

    def _once_in_order(self, fixed: Sequence[int]) -> Waste | None:
        """Return what would keep these pieces uncached if the tools had one order."""
        gap = next((number for number, place in enumerate(fixed) if number != place), len(fixed))
        if self._o200k_tokens(fixed[gap:]) >= WORTH_MOVING:
            return Waste("displaced", *self._spot(gap))
        whole_items = self._pieces[gap].at if gap < len(self._pieces) else inf
        marked = max((end for end in self._outline.breakpoints if end <= whole_items), default=0)
        is_covered = self._prompt.o200k_tokens_of(marked) >= _NEARLY_ALL * self._o200k_tokens(fixed)
        return Waste("unmarked", *self._spot(gap - 1)) if self._cache.needs_markers and not is_covered else None

    def _why_unread(self, nearest: _Peer, peers: Sequence[_Peer], reusable: float, pause: float) -> Waste | None:
        """Return why shared text that stands in front was not read, if the sample shows a reason."""
        if self._readable(nearest) < _NEARLY_ALL * reusable and self._cache.needs_markers:
            return Waste("unmarked", *self._spot(nearest.pieces - 1))
        if not self._is_ready(nearest):
            return Waste("parallel")
        if pause > self._lifetime:
            return Waste("short_lifetime")
        routes = {peer.outline.routing for peer in peers}
        if len(routes) >= KEYS_THAT_SCATTER and self._outline.routing not in routes:
            return Waste("scattered")
        return Waste("never_read") if self._never_reads(nearest, peers) else None

    def _never_reads(self, nearest: _Peer, peers: Sequence[_Peer]) -> bool:
        """Whether none of the recent requests with the same start read anything, though each came after another."""
        alike = [peer for peer in peers if peer.pieces == nearest.pieces and self._is_ready(peer)]
        recent = [peer for peer in alike if self._outline.time - peer.outline.time <= self._lifetime]
        is_same_route = all(peer.outline.routing == self._outline.routing for peer in recent)
        return len(recent) > _MIN_MATCHING_REQUESTS and is_same_route and all(peer.read_nothing for peer in recent)

    def _must_wait_for(self, senders: Sequence[_Peer]) -> bool:
        """Whether the only entries that could be alive are those of requests that have no reply yet."""
        recent = [peer for peer in senders if self._outline.time - peer.outline.time <= self._lifetime]
        return bool(recent) and not any(map(self._is_ready, recent))

    def _is_ready(self, peer: _Peer) -> bool:
        return peer.began is not None and peer.began <= self._outline.time

    def _spot(self, place: int) -> tuple[str, int | None]:
        piece = self._pieces[max(0, min(place, len(self._pieces) - 1))]
        text = None if piece.segment is None else self._prompt.text(piece.at)
        line = segments.line_at(text, segments.start_of(text, piece.segment or 0)) if text else None
        return self._prompt.path(piece.at), line

    def _o200k_tokens(self, places: Set[int] | Sequence[int]) -> float:
        return sum([self._pieces[place].o200k_tokens for place in places])
