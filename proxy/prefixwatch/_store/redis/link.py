"""What the backend needs from a way to Redis, whether that is one connection or a cluster's client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from hiredis import pack_command

from prefixwatch._store.redis.commands import Command

Deliver = Callable[["Trip", list[Any] | None], None]


class Trip:
    """Commands that travel together. `deliver` is called once, with their replies or with None if those are lost."""

    __slots__ = ("commands", "deliver", "packed")

    def __init__(self, commands: list[Command], deliver: Deliver) -> None:
        self.commands = commands
        self.packed = b"".join(map(pack_command, commands))
        self.deliver = deliver


class Link(ABC):
    """Sends round trips in order and delivers their replies in order. An error reply arrives as an `ErrorReply`."""

    sharded: bool

    def __init__(self) -> None:
        # The result is the failure that ended the link, or None if the server closed it while it was idle.
        self.ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()

    @abstractmethod
    def is_open(self) -> bool: ...

    @abstractmethod
    def send(self, trip: Trip) -> None: ...

    @abstractmethod
    def progress(self) -> object:
        """A value that changes as the oldest round trip advances, or None if no round trip is waiting."""

    @abstractmethod
    async def close(self) -> None:
        """Disconnect at once, and give up the round trips that are waiting."""

    def end(self, failure: Exception | None) -> None:
        """Ask the link's owner to close it. The first reason stands."""
        if not self.ended.done():
            self.ended.set_result(failure)

    async def ask(self, commands: list[Command]) -> list[Any]:
        """Make one round trip while setting the link up."""
        delivered: asyncio.Queue[list[Any] | None] = asyncio.Queue()
        if self.is_open():
            self.send(Trip(commands, lambda _, replies: delivered.put_nowait(replies)))
            if replies := await delivered.get():
                return replies
        raise await self.ended or ConnectionError("the server closed the connection")
