"""The first request of a conversation, reduced to what is needed to compare it with its agent's other ones."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from prefixwatch._model.items import MESSAGE_TOKENS, Item
from prefixwatch._model.prompt import Prompt
from prefixwatch._text import segments
from prefixwatch._text.strings import utf8

KEY_BYTES = 4
_ITEMS, _SEGMENTS = 256, 2048


class Outline(Struct, frozen=True, array_like=True):
    """A request's fingerprint for the comparison.

    It holds no text. It is stored, so add fields at the end only, with defaults.
    """

    time: float
    routing: bytes
    digests: bytes  # the start of each item's exact digest
    keys: bytes  # of its pieces, in order
    breakpoints: list[int]  # how many items each covers
    head_pieces: int | None = None  # how many of its pieces are tools and instructions
    head_digests: Sequence[bytes] = ()  # of those items, by which their texts are found
    tool_names: int | None = None  # a digest of them, in any order


class Sampled(NamedTuple):
    """An earlier request in the sample."""

    outline: Outline
    began: float | None  # when its reply did, and its cache entries with it. None while it waits for one
    read_nothing: bool = False  # its reply says that none of it was in the cache


class Piece(NamedTuple):
    """A segment of a long text, or else the rest of an item. Every item ends with one of the second kind."""

    key: int
    o200k_tokens: float
    at: int  # the item
    segment: int | None


def pieces_of(prompt: Prompt, *, until_first_reply: bool = False) -> list[Piece]:
    pieces, room, start = list[Piece](), _SEGMENTS, prompt.starts[0]
    for at, item in enumerate(prompt.items[start : start + _ITEMS], start):
        if until_first_reply and item.role == "model":
            break
        own = _segments_of(item, at, prompt.sizes[at], room)
        rest = prompt.sizes[at] + MESSAGE_TOKENS * item.first - sum([piece.o200k_tokens for piece in own])
        pieces += [*own, Piece(int.from_bytes(item.normalized[:KEY_BYTES]), rest, at, None)]
        room -= len(own)
    return pieces


def _segments_of(item: Item, at: int, tokens: int, room: int) -> list[Piece]:
    """Return the pieces for an item's segments.

    Of too many, the first are kept, and then some that their keys pick. Each stands for those that follow it.
    """
    keys = segments.keys_of(item.segments)
    chars = [0, *accumulate(map(segments.chars_of, keys))]
    density = tokens / max(1, item.chars, chars[-1])
    first = room if len(keys) <= room else room // 4
    one_in = 1 << (len(keys) // max(1, room - first)).bit_length()
    kept = [number for number, key in enumerate(keys) if number < first or segments.is_picked(key, one_in)]
    spans = islice(pairwise([*kept, len(keys)]), room)
    return [Piece(keys[number], density * (chars[end] - chars[number]), at, number) for number, end in spans]


def outline_of(prompt: Prompt, pieces: Sequence[Piece], breakpoints: list[int], routing: bytes, now: float) -> Outline:
    digests = b"".join([prompt.items[piece.at].digest[:KEY_BYTES] for piece in pieces if piece.segment is None])
    return Outline(
        time=now,
        routing=routing,
        digests=digests,
        keys=array("I", [piece.key for piece in pieces]).tobytes(),
        breakpoints=breakpoints,
        head_pieces=sum(piece.at < prompt.messages_at for piece in pieces),
        head_digests=[item.digest for item in prompt.head[prompt.starts[0] :][:_ITEMS]],
        tool_names=crc32(utf8("\n".join(sorted(item.name for item in prompt.section("tools"))))),
    )
