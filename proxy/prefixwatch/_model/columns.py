"""What is asked of every item on every turn, laid out so that C does the looping.

Columns concatenate, so a stretch of history that was seen before brings its own.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import compress, count, starmap
from typing import TypeVar

from prefixwatch._model.items import MESSAGE_TOKENS, Item

T = TypeVar("T")

# One letter for each item.
CALL, MODEL, RESULT, FRAGMENT, SYSTEM, USER = b"c", b"m", b"r", b"f", b"s", b"u"
_REPLY = re.compile(b"[%b]+" % (CALL + MODEL))


def _letter(item: Item) -> bytes:
    if item.role == "model":
        return CALL if item.kind == "call" else MODEL
    if item.kind == "result":
        return RESULT
    if item.kind == "text" and item.name:
        return FRAGMENT
    return SYSTEM if item.role == "system" else USER


@cache
def _mask(letters: bytes) -> bytes:
    return bytes(byte in letters for byte in range(256))


class Columns:
    def __init__(self, items: Iterable[Item] = ()) -> None:
        self.sizes: list[int] = []
        self.digests = bytearray()
        self.letters = bytearray()
        self.weight = 0
        for item in items:
            self.add(item)

    def add(self, item: Item) -> None:
        self.sizes.append(item.tokens)
        self.digests += item.digest
        self.letters += _letter(item)
        self.weight += item.tokens + MESSAGE_TOKENS * item.first

    def extend(self, other: "Columns") -> None:
        self.sizes += other.sizes
        self.digests += other.digests
        self.letters += other.letters
        self.weight += other.weight

    def where(self, letters: bytes, values: Iterable[T]) -> Iterator[T]:
        """Of values that run parallel to the items, those of the items with one of these letters."""
        return compress(values, self.letters.translate(_mask(letters)))

    def above(self, tokens: int) -> Sequence[int]:
        if max(self.sizes, default=0) <= tokens:
            return ()
        return list(compress(count(), map(tokens.__lt__, self.sizes)))

    def replies(self) -> list[range]:
        """Each run of items that the model wrote."""
        return list(starmap(range, map(re.Match.span, _REPLY.finditer(self.letters))))
