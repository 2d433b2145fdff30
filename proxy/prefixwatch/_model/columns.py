"""What every turn asks of every item, packed into bytes.

Columns are small to keep and quick to join, and the loops over them run in C. A turn can therefore add up a long
history without making a Python object for each of its items.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from prefixwatch._model.items import MESSAGE_TOKENS, Item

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
        digests, letters, firsts, calls, results = bytearray(), bytearray(), bytearray(), bytearray(), bytearray()
        tokens, largest_result, largest_fragment = array("Q"), 0, 0
        for item in items:
            letter = _letter(item)
            digests += item.digest
            letters += letter
            firsts.append(item.first)
            tokens.append(item.tokens)
            if letter is CALL:
                calls += item.call
            elif letter is RESULT:
                results += item.call
                largest_result = max(largest_result, item.tokens)
            elif letter is FRAGMENT:
                largest_fragment = max(largest_fragment, item.tokens)
        packed = map(bytes, (digests, tokens, letters, firsts, calls, results))
        weight = sum(tokens) + MESSAGE_TOKENS * sum(firsts)
        return cls._make([*packed, weight, max(tokens, default=0), largest_result, largest_fragment])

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
