"""The middle of a history, which the repairs have met before and need not parse again.

Repairs work at the two ends of the messages. Between those they only sort the arguments of calls, which comes out the
same on every turn. So a run of old messages is recognised by a hash of its bytes, cut out, and put back afterwards.
"""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_128_intdigest

from prefixwatch._repair.node import Node, Pieces
from prefixwatch._wire.body import list_opening
from prefixwatch._wire.dialects.base import MARKER_KEYS
from prefixwatch._wire.memo import Memo

_RUN_BYTES = 8 << 10  # a run is at least this long, and is found by this much of its start
_LONGEST_OPENING_BYTES = 1 << 20
_UNSETTLED_MESSAGES = 3  # at the end, where markers move and reminders pass
_MARKER = re.compile(b'"(?:%b)"' % "|".join(MARKER_KEYS).encode())
_SEPARATOR = re.compile(rb"\s*,\s*")
_DECODER = json.JSONDecoder()

PLACEHOLDER = b'"%b"' % secrets.token_hex(16).encode()

_Edit = tuple[int, int, bytes]  # within a run: from, to, and what goes there


class HistoryNeeded(Exception):
    """A repair has to see what was cut out."""


class _Run(NamedTuple):
    length: int  # up to the start of the next message
    digest: int  # of the rest
    sorting: tuple[_Edit, ...] | None  # None if it was met with that repair off


class Abridged(Struct, frozen=True):
    original: bytes
    text: bytes  # with a placeholder for the runs
    at: int | None = None  # where the first run starts, or would
    runs: Sequence[_Run] = ()

    def in_full(self) -> "Abridged":
        return Abridged(self.original, self.original, self.at)

    def check(self, messages: Node, *, sorting: bool) -> None:
        """The list that was found by its name could also be a nested one."""
        is_in_place = not self.runs or any(message.start == self.at for message in messages.elements)
        if not is_in_place or (sorting and any(run.sorting is None for run in self.runs)):
            raise HistoryNeeded

    @property
    def has_unsorted_keys(self) -> bool:
        return any(run.sorting for run in self.runs)

    def history(self, *, sorting: bool) -> Pieces:
        """What takes the placeholder's place."""
        view, start = memoryview(self.original), self.at or 0
        pieces: Pieces = []
        copied = start
        for run in self.runs:
            for begins, ends, replacement in (run.sorting or ()) if sorting else ():
                pieces += (view[copied : start + begins], replacement)
                copied = start + ends
            start += run.length
        return [*pieces, view[copied:start]]


def restored(text: bytes, history: Pieces) -> bytes:
    before, found, after = text.partition(PLACEHOLDER + b",")
    return b"".join([before, *history, after]) if found else text


class Histories:
    def __init__(self, memo_bytes: int) -> None:
        self._runs: Memo[_Run] = Memo(memo_bytes, lambda run: 200 + sum(200 + len(one[2]) for one in run.sorting or ()))
        self._seed = secrets.randbits(63)

    def abridge(self, text: bytes, field: str) -> Abridged:
        if len(text) <= _RUN_BYTES or (at := _after_first_message(text, field)) is None:
            return Abridged(text, text)
        view, runs, end, seed = memoryview(text), [], at, self._seed
        while run := self._runs.get(xxh3_128_intdigest(view[end : end + _RUN_BYTES], seed)):
            if run.digest != xxh3_128_intdigest(view[end + _RUN_BYTES : end + run.length], seed):
                break
            runs.append(run)
            end += run.length
        return Abridged(text, b"".join((view[:at], PLACEHOLDER, b",", view[end:])) if runs else text, at, runs)

    def remember(self, abridged: Abridged, messages: Node, sorted_form: Callable[[Node], bytes] | None) -> None:
        """Call it before any edit. `sorted_form` is empty for a message whose keys are in order."""
        if abridged.at is None:
            return
        view, start = memoryview(abridged.text), abridged.at + (len(PLACEHOLDER) + 1) * bool(abridged.runs)
        new = [message for message in messages.elements[:-_UNSETTLED_MESSAGES] if message.start >= start]
        run: list[Node] = []
        for message, following in pairwise(new):
            run.append(message)
            start, length = run[0].start, following.start - run[0].start
            if length >= _RUN_BYTES:
                if _MARKER.search(abridged.text, start, start + length):
                    return
                key, rest = (
                    xxh3_128_intdigest(one, self._seed)
                    for one in (view[start:][:_RUN_BYTES], view[start:][_RUN_BYTES:length])
                )
                self._runs.put(key, _Run(length, rest, _sorting(run, sorted_form) if sorted_form else None))
                run = []


def _sorting(run: Sequence[Node], sorted_form: Callable[[Node], bytes]) -> tuple[_Edit, ...]:
    start = run[0].start
    return tuple((one.start - start, one.end - start, form) for one in run if (form := sorted_form(one)))


def _after_first_message(text: bytes, field: str) -> int | None:
    """Behind any system messages, which may vary, and the first other one, from which a cache key can be derived."""
    gap, size = list_opening(field).search(text), _RUN_BYTES // 2
    while gap and size <= _LONGEST_OPENING_BYTES:
        try:
            message, length = _DECODER.raw_decode(text[gap.end() : gap.end() + size].decode("latin-1"))
        except (ValueError, RecursionError):
            size *= 4
            continue
        gap = _SEPARATOR.match(text, gap.end() + length)
        if gap and not (isinstance(message, dict) and message.get("role") in ("system", "developer")):
            return gap.end()
    return None
