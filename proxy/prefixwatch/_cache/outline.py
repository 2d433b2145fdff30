"""The first request of a conversation, reduced to what is needed to compare it with its agent's other ones."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from prefixwatch._model.items import MESSAGE_TOKENS, Item
from prefixwatch._model.prompt import Prompt
from prefixwatch._text import segments

KEY_BYTES = 4
_ITEMS, _SEGMENTS = 256, 2048  # a longer text is compared at its two ends, and as a whole


class Outline(Struct, frozen=True, array_like=True):
    """It holds no text. It is stored, so add fields at the end only, with defaults."""

    time: float
    routing: bytes
    digests: bytes  # the start of each item's exact digest
    keys: bytes  # of its pieces, in order
    breakpoints: list[int]  # how many items each covers


class Sampled(NamedTuple):
    """An earlier request in the sample."""

    outline: Outline
    began: float | None  # when its reply did, and its cache entries with it. None while it waits for one


class Piece(NamedTuple):
    """A segment of a long text, or else the rest of an item. Every item ends with one of the second kind."""

    key: int
    weight: float
    at: int  # the item
    segment: int | None


def pieces_of(prompt: Prompt) -> list[Piece]:
    pieces, room, start = list[Piece](), _SEGMENTS, prompt.starts[0]
    for at, item in enumerate(prompt.items[start : start + _ITEMS], start):
        own = _segments_of(item, at, prompt.sizes[at], room)
        rest = prompt.sizes[at] + MESSAGE_TOKENS * item.first - sum([piece.weight for piece in own])
        pieces += [*own, Piece(int.from_bytes(item.normalized[:KEY_BYTES]), rest, at, None)]
        room -= len(own)
    return pieces


def _segments_of(item: Item, at: int, tokens: int, room: int) -> list[Piece]:
    keys = segments.keys_of(item.segments)
    density = tokens / max(1, item.chars, sum(map(segments.chars_of, keys)))
    numbers = list(range(len(keys)))
    del numbers[room // 2 : max(room // 2, len(keys) - room // 2)]
    return [Piece(keys[number], density * segments.chars_of(keys[number]), at, number) for number in numbers]


def outline_of(prompt: Prompt, pieces: Sequence[Piece], breakpoints: list[int], routing: bytes, now: float) -> Outline:
    digests = b"".join([prompt.items[piece.at].digest[:KEY_BYTES] for piece in pieces if piece.segment is None])
    return Outline(now, routing, digests, array("I", [piece.key for piece in pieces]).tobytes(), breakpoints)
