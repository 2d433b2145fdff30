"""One connection that every turn shares. Commands are written at once, and Redis answers them in order."""

import asyncio
from collections import deque
from typing import Any, cast

import hiredis

from prefixwatch._store.redis.errors import ErrorReply
from prefixwatch._store.redis.link import Link, Trip

_INCOMPLETE = object()


class Connection(Link, asyncio.Protocol):
    sharded = False
    _transport: asyncio.Transport

    def __init__(self) -> None:
        super().__init__()
        self._reader = hiredis.Reader(replyError=cast(Any, ErrorReply), notEnoughData=_INCOMPLETE)
        self._waiting: deque[Trip] = deque()
        self._replies: list[Any] = []  # those that have come for round trips still waiting
        self._reads = 0

    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, trip: Trip) -> None:
        self._waiting.append(trip)
        self._transport.write(trip.packed)

    def progress(self) -> object:
        if not self._waiting:
            return None
        # Redis cannot answer a round trip that is still leaving our buffer, so sending it counts as progress too.
        behind_the_oldest = sum(len(trip.packed) for trip in self._waiting) - len(self._waiting[0].packed)
        return self._reads, max(0, self._transport.get_write_buffer_size() - behind_the_oldest)

    async def close(self) -> None:
        self._transport.abort()
        self.connection_lost(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        self._reader.feed(data)
        try:
            self._replies += iter(self._reader.gets, _INCOMPLETE)
        except hiredis.ProtocolError:
            self.end(ConnectionError("the server does not speak Redis' protocol"))
            self._transport.abort()
        while self._waiting and len(self._replies) >= (count := len(self._waiting[0].commands)):
            trip, replies = self._waiting.popleft(), self._replies[:count]
            del self._replies[:count]
            trip.deliver(trip, replies)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end((exc or ConnectionError("the server closed the connection")) if self._waiting else None)
        while self._waiting:
            trip = self._waiting.popleft()
            trip.deliver(trip, None)
