"""What every turn asks of every item, packed into bytes.

Columns are small to keep and quick to join, and the loops over them run in C. A turn can therefore add up a long
history without making a Python object for each of its items.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import compress, count
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from prefixwatch._model.items import MESSAGE_TOKENS, Item, Trait

# One letter for each item.
CALL, MODEL, RESULT, FRAGMENT, SYSTEM, USER = b"c", b"m", b"r", b"f", b"s", b"u"
# A second letter, for the few items on which the rendering of others depends.
REASONING, CITES, RESTART, SANDBOX, HOSTED = b"t", b"c", b"r", b"s", b"h"
_MARKS: dict[Trait, bytes] = {"cites": CITES, "restart": RESTART, "sandbox": SANDBOX, "hosted": HOSTED}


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


class Columns(Struct, frozen=True, gc=False):
    """The fields of several items side by side, with their sums and maxima."""

    digests: bytes
    tokens: bytes  # an array of unsigned integers
    letters: bytes
    marks: bytes
    firsts: bytes  # 1 for an item that begins a message
    calls: bytes  # the `call` digest of each call
    results: bytes  # the `call` digest of each result
    o200k_tokens: int
    doubtful: int  # this and the next two are sums of the items' fields
    media: int
    finer: int
    largest: int  # the tokens of the largest item
    largest_result: int
    largest_fragment: int

    @classmethod
    def of(cls, items: Sequence[Item]) -> "Columns":
        digests, letters, firsts, calls, results = bytearray(), bytearray(), bytearray(), bytearray(), bytearray()
        tokens, marks = array("Q"), bytearray()
        doubtful = media = finer = largest_result = largest_fragment = 0
        for item in items:
            letter = _letter(item)
            digests += item.digest
            letters += letter
            marks += REASONING if item.kind == "reasoning" else _MARKS.get(item.trait, b" ")
            firsts.append(item.first)
            tokens.append(item.tokens)
            doubtful, media, finer = doubtful + item.doubtful, media + item.media, finer + item.finer
            if letter is CALL:
                calls += item.call
            elif letter is RESULT:
                results += item.call
                largest_result = max(largest_result, item.tokens)
            elif letter is FRAGMENT:
                largest_fragment = max(largest_fragment, item.tokens)
        packed = map(bytes, (digests, tokens, letters, marks, firsts, calls, results))
        o200k_tokens = sum(tokens) + MESSAGE_TOKENS * sum(firsts)
        largest = max(tokens, default=0)
        fields: list[Any] = [*packed, o200k_tokens, doubtful, media, finer, largest, largest_result, largest_fragment]
        return cls(*fields)

    @classmethod
    def join(cls, parts: Sequence["Columns"]) -> "Columns":
        """The columns of several runs of items, one after another. There must be at least one."""
        columns = list(zip(*map(astuple, parts), strict=True))
        packed, sums, maxima = columns[:_SUMS_AT], columns[_SUMS_AT:_MAXIMA_AT], columns[_MAXIMA_AT:]
        fields: list[Any] = [*map(b"".join, packed), *map(sum, sums), *map(max, maxima)]
        return cls(*fields)

    def sizes(self) -> list[int]:
        return array("Q", self.tokens).tolist()

    def mask(self, letters: bytes) -> bytes:
        """1 for each item that has one of these letters, and 0 for the others."""
        return self.letters.translate(_translation(letters))

    def marked(self, mark: bytes, start: int = 0, end: int | None = None) -> list[int]:
        """The positions of the items that have this mark."""
        marks = self.marks[start:end]
        return list(compress(count(start), marks.translate(_translation(mark)))) if mark in marks else []

    def count_replies(self, end: int | None = None) -> int:
        """How many replies begin before `end`. A reply is an unbroken run of items that the model wrote."""
        return (b"\0" + self.mask(CALL + MODEL)[:end]).count(b"\0\1")

    def replies(self) -> Iterator[range]:
        """The positions of each reply, the latest first."""
        mask, start = self.mask(CALL + MODEL), len(self.letters)
        while stop := mask.rfind(1, 0, start) + 1:
            start = mask.rfind(0, 0, stop) + 1
            yield range(start, stop)


_SUMS_AT, _MAXIMA_AT = map(Columns.__struct_fields__.index, ("o200k_tokens", "largest"))
