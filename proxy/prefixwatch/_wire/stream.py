"""Reading a copy of a reply as it passes, in whatever pieces it comes."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from prefixwatch._model.reply import Reply
from prefixwatch._wire.dialects.base import ReplyParser
from prefixwatch._wire.values import without_lone_surrogates

MAX_PENDING_BYTES = 32 << 20  # of one event, or of a reply that is not a stream
_BATCH_BYTES = 16_384
_OVERLAP = 24  # the sign that the end is near may be split between two chunks
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)


class ReplyReader:
    """Most chunks are only searched for the end and set aside, which keeps the cost of an event near a bare relay's."""

    def __init__(self, parser: ReplyParser, content_type: str) -> None:
        self._parser = parser
        self._streamed = "event-stream" in content_type
        self._pending = bytearray()
        self._parse_at = _BATCH_BYTES
        self._near_end = False
        self._too_large = False

    @property
    def pending(self) -> int:
        return len(self._pending)

    def feed(self, chunk: bytes) -> bool:
        """Returns whether the reply's last event has now come."""
        if self._too_large:
            return False
        pending, fresh = self._pending, -len(chunk) - _OVERLAP
        pending += chunk
        if self._streamed:
            for sign in self._parser.near_end:
                if pending.find(sign, fresh) >= 0:
                    self._near_end = True
            if self._near_end or len(pending) >= self._parse_at:
                self._parse_events(fresh if self._parse_at == 0 else 0)
        if len(self._pending) > MAX_PENDING_BYTES:
            self._too_large, self._pending = True, bytearray()
        return self._parser.ended

    def _parse_events(self, searched: int) -> None:
        """Parse every event that its blank line has completed. None ends before `searched`."""
        end = max(self._pending.rfind(b"\n\n", searched), self._pending.rfind(b"\n\r\n", searched))
        if end >= 0:
            self._take(bytes(self._pending[:end]))
            del self._pending[:end]
        self._parse_at = 0 if self._near_end else 2 * len(self._pending) + _BATCH_BYTES

    def _take(self, events: bytes) -> None:
        for event in events.replace(b"\r\n", b"\n").split(b"\n\n"):
            if lines := _DATA.findall(event):
                _parse(self._parser.event, b"\n".join(lines))

    def close(self) -> Reply:
        rest = bytes(self._pending)
        self._pending = bytearray()
        if self._streamed or not rest.lstrip().startswith((b"{", b"[")):  # some servers mislabel their streams
            self._take(rest)
        else:
            _parse(lambda body: self._parser.whole(msgspec.json.decode(body)), rest)
        return self._parser.reply()


def _parse(take: Callable[[bytes], Any], document: bytes) -> None:
    """What cannot be parsed is passed over: a broken event costs only itself."""
    try:
        take(document)
    except (ValueError, RecursionError):
        with suppress(ValueError, RecursionError):
            take(without_lone_surrogates(document))
