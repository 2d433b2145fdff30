"""What every turn asks of every item, packed into bytes.

Columns are small to keep and quick to join, and the loops over them run in C. A turn can therefore add up a long
history without making a Python object for each of its items.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from prefixwatch._model.items import Item, weigh

# One letter for each item.
CALL, MODEL, RESULT, FRAGMENT, SYSTEM, USER = b"c", b"m", b"r", b"f", b"s", b"u"


def _letter(item: Item) -> bytes:
    if item.role == "model":
        return CALL if item.kind == "call" else MODEL
    if item.kind == "result":
        return RESULT
    if item.kind == "text" and item.name:
        return FRAGMENT
    return SYSTEM if item.role == "system" else USER


@cache
def _translation(letters: bytes) -> bytes:
    return bytes(byte in letters for byte in range(256))


class Columns(NamedTuple):
    digests: bytes
    tokens: bytes  # an array of unsigned integers
    letters: bytes
    firsts: bytes  # 1 for an item that begins a message
    calls: bytes  # the `call` digest of each call
    results: bytes  # the `call` digest of each result
    weight: int
    largest: int  # the tokens of the largest item
    largest_result: int
    largest_fragment: int

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Columns":
        tokens, letters = [item.tokens for item in items], [_letter(item) for item in items]
        results = [item for item, letter in zip(items, letters, strict=True) if letter is RESULT]
        return cls(
            b"".join([item.digest for item in items]),
            array("Q", tokens).tobytes(),
            b"".join(letters),
            bytes([item.first for item in items]),
            b"".join([item.call for item, letter in zip(items, letters, strict=True) if letter is CALL]),
            b"".join([item.call for item in results]),
            weigh(items),
            max(tokens, default=0),
            max([item.tokens for item in results], default=0),
            max([size for size, letter in zip(tokens, letters, strict=True) if letter is FRAGMENT], default=0),
        )

    @classmethod
    def join(cls, parts: Sequence["Columns"]) -> "Columns":
        """The columns of several runs of items, one after another. There must be at least one."""
        *packed, weights, largest, results, fragments = zip(*parts, strict=True)
        return cls._make([*map(b"".join, packed), sum(weights), max(largest), max(results), max(fragments)])

    def sizes(self) -> list[int]:
        return array("Q", self.tokens).tolist()

    def mask(self, letters: bytes) -> bytes:
        """1 for each item that has one of these letters, and 0 for the others."""
        return self.letters.translate(_translation(letters))

    def count_replies(self, end: int | None = None) -> int:
        """How many replies begin before `end`. A reply is an unbroken run of items that the model wrote."""
        return (b"\0" + self.mask(CALL + MODEL)[:end]).count(b"\0\1")

    def replies(self) -> Iterator[range]:
        """The positions of each reply, the latest first."""
        mask, start = self.mask(CALL + MODEL), len(self.letters)
        while stop := mask.rfind(1, 0, start) + 1:
            start = mask.rfind(0, 0, stop) + 1
            yield range(start, stop)
