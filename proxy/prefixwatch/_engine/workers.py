"""Where a turn's work runs, and how much of it may wait.

A turn works on the event loop until it meets something large, and from then on in threads, where it holds up no other
stream. Large means much text that this replica has not read before, or a very long body of any kind.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

T = TypeVar("T")

# Each of these takes a few milliseconds.
MUCH_NEW_TEXT = 32 << 10
_LONG_BODY = 1 << 20

# Counting can take seconds and every other step is short, so they queue apart. So does a count that holds a request up.
_COUNTS_AT_ONCE = 2
_STEPS = ThreadPoolExecutor(2, "steps")
_COUNTS_BEFORE_FORWARDING = ThreadPoolExecutor(3, "counting for limits")
_COUNTS_AFTER_FORWARDING = ThreadPoolExecutor(_COUNTS_AT_ONCE, "counting for verdicts")

_BEHIND = 1 / 8  # the share of the backlog's room from which a count has to queue for long
_IDLE_ROUND_SECONDS = 0.002  # a round of the event loop that is shorter than this had little to relay
_LONGEST_YIELD_SECONDS = 1.0  # so that the backlog still moves on an event loop that is never idle


class ClientLeft(Exception):
    """The client left while its request was queued for counting."""


class Backlog:
    """The bodies that wait to be counted. This bounds judging, apart from the bound on relaying.

    Judging gets only the time that relaying leaves. Otherwise the two would share the processor, and an overload would
    build up unseen as connections that the event loop has not accepted, instead of here, where it costs only verdicts.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._counts = asyncio.Semaphore(_COUNTS_AT_ONCE)

    @property
    def is_behind(self) -> bool:
        return self._bytes > _BEHIND * self._max_bytes

    def has_room_for(self, size: int) -> bool:
        """Whether a body may join the queue. One that is alone always may."""
        return not self._bytes or self._bytes + size <= self._max_bytes

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

    @asynccontextmanager
    async def after_relaying(self) -> AsyncIterator[None]:
        """Wait for the counts that are ahead, and then until the event loop has caught up with its other work."""
        async with self._counts:
            give_up_at = time.monotonic() + _LONGEST_YIELD_SECONDS
            while (began := time.monotonic()) < give_up_at:
                await asyncio.sleep(0)
                if time.monotonic() - began < _IDLE_ROUND_SECONDS:
                    break
            yield


class Worker:
    """Runs the steps of one turn."""

    def __init__(self, backlog: Backlog, ended: asyncio.Future[Any]) -> None:
        """`ended` is done once the turn's exchange has ended."""
        self.busy = False  # true while the turn waits for a thread
        self._uses_threads, self._backlog, self._ended = False, backlog, ended

    def expect(self, *, new_text: int = 0, body: int = 0) -> None:
        """Say how many bytes the next steps have to deal with."""
        self._uses_threads |= new_text > MUCH_NEW_TEXT or body > _LONG_BODY

    def start_afresh(self) -> None:
        """Return to the event loop. A large request says nothing about the size of its reply."""
        self._uses_threads = False

    async def run(self, step: Callable[..., T], *arguments: object) -> T:
        if not self._uses_threads:
            return step(*arguments)
        with self._waiting():
            return await asyncio.wrap_future(_STEPS.submit(step, *arguments))

    async def count(self, step: Callable[[], T], body_bytes: int, *, forwarded: bool) -> T:
        """Run a step that counts much new text in a body. Before forwarding, this can raise `ClientLeft`."""
        self._uses_threads = True
        with self._waiting(), self._backlog.holding(body_bytes):
            if forwarded:
                async with self._backlog.after_relaying():
                    return await asyncio.wrap_future(_COUNTS_AFTER_FORWARDING.submit(step))
            queued = [step]  # A pool keeps even cancelled work until its place comes up, and with it the body.
            work = _COUNTS_BEFORE_FORWARDING.submit(lambda: queued.pop()())
            result = asyncio.wrap_future(work)
            await asyncio.wait([result, self._ended], return_when=asyncio.FIRST_COMPLETED)
            if work.cancel():
                queued.clear()
                raise ClientLeft
            return await result

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False
