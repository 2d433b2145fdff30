"""Where a turn's work runs, and how much of it may wait.

A turn works on the event loop until it meets something large, and from then on in threads, where it holds up no other
stream. Large means much text that this replica has not read before, or a very long body of any kind.

Once a request has left, judging it gets only the time that relaying leaves. If the two shared the processor, an
overload would build up unseen, as connections that are not accepted yet. This way it builds up in a backlog, which has
a bound, and where it costs only verdicts.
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

_TURN_BYTES = 64 << 10  # a turn takes this much of a backlog, however small its body is
_BEHIND = 1 / 8  # the share of a backlog's room from which a count has to queue for long
_IDLE_ROUND_SECONDS = 0.002  # a round of the event loop that is shorter than this had little to do
_LONGEST_YIELD_SECONDS = 1.0  # so that a backlog still moves on an event loop that is never idle
_BURST_SECONDS = 4.0  # of work without a pause, after which it is taken for an overload


class ClientLeft(Exception):
    """The client left while its request was queued for counting."""


class BacklogFull(Exception):
    """Too much is waiting to be judged."""


class Backlog:
    """Bodies that wait to be counted. This bounds judging, apart from the bound on relaying."""

    def __init__(self, max_bytes: int, at_once: int) -> None:
        self._max_bytes, self.bytes = max_bytes, 0
        self._counts = asyncio.Semaphore(at_once)

    @property
    def is_behind(self) -> bool:
        return self.bytes > _BEHIND * self._max_bytes

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.bytes += size
        try:
            yield
        finally:
            self.bytes -= size

    @asynccontextmanager
    async def after_relaying(self, size: int) -> AsyncIterator[None]:
        """Wait for the bodies ahead, and then for the event loop to be idle. A body that is alone always has room."""
        size = max(size, _TURN_BYTES)
        if self.bytes and self.bytes + size > self._max_bytes:
            raise BacklogFull
        with self.holding(size):
            async with self._counts:
                give_up_at = time.monotonic() + _LONGEST_YIELD_SECONDS
                while not await _is_idle() and time.monotonic() < give_up_at:
                    pass
                yield


class Backlogs:
    """Turns with much new text queue apart from the others, so that a flood of them costs no other turn its verdict."""

    def __init__(self, max_bytes: int) -> None:
        self.quick, self.slow = Backlog(max_bytes, 1), Backlog(max_bytes, _COUNTS_AT_ONCE)
        self._caught_up_at = time.thread_time()

    async def is_keeping_up(self) -> bool:
        """Whether the event loop has been idle lately. In a mere burst, it is best to judge a quick turn at once."""
        if await _is_idle() and not self.quick.bytes:
            self._caught_up_at = time.thread_time()
        return time.thread_time() - self._caught_up_at < _BURST_SECONDS


async def _is_idle() -> bool:
    """Let the event loop go round once, and return whether it found little to do."""
    began = time.monotonic()
    await asyncio.sleep(0)
    return time.monotonic() - began < _IDLE_ROUND_SECONDS


class Worker:
    """Runs the steps of one turn."""

    def __init__(self, backlogs: Backlogs, ended: asyncio.Future[Any]) -> None:
        """`ended` is done once the turn's exchange has ended."""
        self.busy = False  # true while the turn waits for a thread, or in a backlog
        self._uses_threads, self._backlogs, self._ended = False, backlogs, ended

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

    async def count_for_limits(self, step: Callable[[], T], new_text: int, body: int) -> T:
        """Run the step that counts a request which is being held back. Raises `ClientLeft`."""
        if new_text <= MUCH_NEW_TEXT:
            return await self.run(step)
        self._uses_threads = True
        with self._waiting(), self._backlogs.slow.holding(body):
            queued = [step]  # A pool keeps even cancelled work until its place comes up, and with it the body.
            work = _COUNTS_BEFORE_FORWARDING.submit(lambda: queued.pop()())
            result = asyncio.wrap_future(work)
            await asyncio.wait([result, self._ended], return_when=asyncio.FIRST_COMPLETED)
            if work.cancel():
                queued.clear()
                raise ClientLeft
            return await result

    async def count_for_verdict(self, step: Callable[[], T], new_text: int, body: int) -> T:
        """Run the step that counts a request which has left. Raises `BacklogFull`."""
        with self._waiting():
            if new_text > MUCH_NEW_TEXT:
                self._uses_threads = True
                async with self._backlogs.slow.after_relaying(body):
                    return await asyncio.wrap_future(_COUNTS_AFTER_FORWARDING.submit(step))
            if await self._backlogs.is_keeping_up():
                return await self.run(step)
            async with self._backlogs.quick.after_relaying(body):
                return await self.run(step)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False
