"""Stretches of history that need not even be scanned again.

Most of a request is the previous one's messages, byte for byte. From the start of a message, the next 32 kB decide
which whole messages lie in them, so a hash of those bytes finds the same messages ready-made, and says where the next
stretch starts. The messages after the last such stretch form an open one, which grows from turn to turn until it is
full. Only what follows that goes to the JSON parser.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Raw, Struct
from xxhash import xxh3_128_intdigest

from prefixwatch._model.runs import Run
from prefixwatch._wire.memo import Memo

_SPAN_BYTES = 32_768
_GROWTH = 4  # of the span, for a message that does not end within it
_OPEN_KEY_BYTES = 1024  # an open stretch is found by its first bytes, and then checked whole
_UNSETTLED = 3  # the last messages are apt to change, as cache markers move through them
_SEPARATOR = re.compile(rb"[\s,]*")


class Stretch(Struct, frozen=True, gc=False):
    runs: tuple[Run, ...]
    messages: int = 0
    length: int = 0  # in bytes, up to the start of the next message
    span: int = _SPAN_BYTES  # it takes in the messages that end within this many bytes
    open_hash: int | None = None  # of its bytes, while it is open

    def footprint(self) -> int:
        return sum([800 + 72 * len(run.entries) + 24 * len(run) + sum(map(len, run.entries)) for run in self.runs])


class Cut(NamedTuple):
    """Some of the messages that were parsed, and the stretch that they will form."""

    messages: range  # positions among the parsed messages
    key: int | None  # None for messages that are not worth remembering together
    stretch: Stretch  # its runs are those of the open stretch that these messages extend, if any


class Stretches:
    """The stretches of one body. `seed` sets apart the dialects and upstreams that read the same bytes differently."""

    def __init__(self, memo: Memo[Stretch], seed: int, text: bytes) -> None:
        self._memo, self._seed, self._text = memo, seed, memoryview(text)

    def _hash(self, at: int, length: int, index: int) -> int:
        return xxh3_128_intdigest(self._text[at : at + length], self._seed + index)

    def recall(self, at: int) -> list[Stretch]:
        """The known stretches that follow one another from `at`, where the first message starts."""
        text, get, seed = self._text, self._memo.get, self._seed
        found: list[Stretch] = []
        index, span = 0, _SPAN_BYTES
        while at + span <= len(text):
            if stretch := get(xxh3_128_intdigest(text[at : at + span], seed + index)):
                found.append(stretch)
                at, index, span = at + stretch.length, index + stretch.messages, _SPAN_BYTES
            else:
                span *= _GROWTH
        last = get(self._hash(at, _OPEN_KEY_BYTES, index))
        return [*found, last] if last and last.open_hash == self._hash(at, last.length, index) else found

    def cut(self, known: Sequence[Stretch], at: int, messages: Sequence[Raw]) -> Iterator[Cut]:
        """Divide the messages that follow the `known` stretches, and start at the byte `at`."""
        base = known[-1] if known and known[-1].open_hash is not None else Stretch(())
        start, index = at - base.length, sum([one.messages for one in known]) - base.messages
        first, span, settled = 0, base.span, max(0, len(messages) - _UNSETTLED)
        for number in range(settled):
            separator = _SEPARATOR.match(self._text, at + len(messages[number]))
            assert separator
            if at > start and separator.end() >= start + span:
                full = Stretch(base.runs, base.messages + number - first, at - start, span)
                yield Cut(range(first, number), self._hash(start, span, index), full)
                base, start, index, first, span = Stretch(()), at, index + full.messages, number, _SPAN_BYTES
            at = separator.end()
            while at >= start + span:
                span *= _GROWTH
        length = at - start
        if length >= _OPEN_KEY_BYTES:
            grown = Stretch(base.runs, base.messages + settled - first, length, span, self._hash(start, length, index))
            yield Cut(range(first, settled), self._hash(start, _OPEN_KEY_BYTES, index), grown)
            first = settled
        yield Cut(range(first, len(messages)), None, Stretch(()))
