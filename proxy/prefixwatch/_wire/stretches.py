"""Stretches of history that need not even be scanned again.

Most of a request is the previous one's messages, byte for byte. From the start of a message, the next 32 kB decide
which whole messages lie in them, so a hash of those bytes finds the same messages ready-made, and says where the next
stretch starts. Only what is left after the last known stretch goes to the JSON parser.
"""

import re
import secrets
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from msgspec import Raw, Struct
from xxhash import xxh3_128_intdigest

from prefixwatch._model.prompt import Origin
from prefixwatch._wire.fingerprint import footprint
from prefixwatch._wire.memo import Memo
from prefixwatch._wire.slots import Slots

_WINDOW_BYTES = 32_768
_GROWTH = 4  # of the window, for a message that does not end within it
_UNSETTLED = 3  # the last messages are apt to change: cache markers move through them
_SEPARATOR = re.compile(rb"[\s,]*")


class Stretch(Struct, frozen=True):
    length: int  # in bytes, up to the start of the next message
    origins: list[Origin]
    slots: Slots | None  # None when they depend on the upstream


class Stretches:
    def __init__(self, memo_bytes: int) -> None:
        self._known: Memo[Stretch] = Memo(memo_bytes)
        self._seed = secrets.randbits(64)

    def _keys(self, dialect: str, text: memoryview, at: int, index: int) -> Iterator[tuple[int, tuple[object, ...]]]:
        window = _WINDOW_BYTES
        while at + window <= len(text):
            yield at + window, (dialect, index, xxh3_128_intdigest(text[at : at + window], self._seed))
            window *= _GROWTH

    def recall(self, dialect: str, text: bytes, at: int) -> list[Stretch]:
        """The known stretches that follow one another from `at`, where the first message starts."""
        view, index = memoryview(text), 0
        found: list[Stretch] = []
        while stretch := next(
            filter(None, (self._known.get(key) for _, key in self._keys(dialect, view, at, index))), None
        ):
            found.append(stretch)
            at, index = at + stretch.length, index + len(stretch.origins)
        return found

    def remember(self, dialect: str, text: bytes, at: int, messages: Sequence[Raw], origins: list[Origin]) -> None:
        """Cut the messages that start at `at` into stretches."""
        if len(text) - at < _WINDOW_BYTES:
            return
        starts = [at]
        for message in messages[:-_UNSETTLED]:
            separator = _SEPARATOR.match(text, starts[-1] + len(message))
            assert separator
            starts.append(separator.end())
        settled, first = memoryview(text)[: starts[-1]], 0
        while True:
            windows = self._keys(dialect, settled, starts[first], origins[first].index or 0)
            end, key = next(((end, key) for end, key in windows if starts[first + 1] < end), (0, ()))
            if not end:
                return
            last = bisect_left(starts, end) - 1
            self._keep(key, starts[last] - starts[first], origins[first:last])
            first = last

    def _keep(self, key: tuple[object, ...], length: int, origins: list[Origin]) -> None:
        slots = Slots()
        for origin in origins:
            slots.add(origin, hosted=False)
        stretch = Stretch(length, origins, None if any(origin.entry.exempt for origin in origins) else slots)
        self._known.put(key, stretch, 600 + 400 * len(origins) + sum(map(footprint, slots.items)))
