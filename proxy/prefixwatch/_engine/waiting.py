"""How long a request waits for its turn's driver."""

import asyncio
import time

from prefixwatch._engine.workers import Workers
from prefixwatch._store.operations import Backend

_TICK_SECONDS = 0.01
_LONGEST_HOLD_SECONDS = 1.0  # a reply is not held back for longer, even when the delay is all our own


class Milestone:
    """A point that the driver passes. Unlike `asyncio.Event`, it can also wake its one waiter after a time."""

    reached = False
    _waiter: asyncio.Future[None] | None = None

    def reach(self) -> None:
        self.reached = True
        self._wake()

    async def wait(self, seconds: float | None = None) -> None:
        if self.reached:
            return
        loop = asyncio.get_running_loop()
        self._waiter = loop.create_future()
        timer = None if seconds is None else loop.call_later(seconds, self._wake)
        try:
            await self._waiter
        finally:
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Allowance:
    """One turn's `store.wait_ms`. It is None for the embedded store, which cannot be slow.

    Only the store's own time is charged. The wait is cut into ticks, and a tick is charged with the part of it in which
    this process sat idle. A busy event loop, a worker thread or a pause of the whole process then hardly counts.
    """

    def __init__(self, seconds: float | None, backend: Backend, workers: Workers) -> None:
        self._full = self._left = seconds or 0.0
        self._hold_left = max(_LONGEST_HOLD_SECONDS, self._full)
        self._unlimited, self._backend, self._workers = seconds is None, backend, workers

    @property
    def is_spent(self) -> bool:
        return not self._unlimited and self._left <= 0

    async def before_forwarding(self, milestone: Milestone) -> bool:
        """Wait for as long as the store keeps answering, so that a distant one can take several round trips."""
        if self._unlimited:
            await milestone.wait()
        while not milestone.reached and not self.is_spent:
            answers = self._backend.answers
            await self._tick(milestone)
            if milestone.reached or self._backend.answers != answers:
                self._left = self._full
        return milestone.reached

    async def before_replying(self, milestone: Milestone) -> bool:
        """The wait for the verdict and the wait for the last write share what is left of the allowance."""
        if not milestone.reached:
            await asyncio.sleep(0)  # the driver usually needs only one step, which is not worth a timer
        while not (milestone.reached or self.is_spent) and self._hold_left > 0:
            started = time.monotonic()
            await (milestone.wait(self._hold_left) if self._unlimited else self._tick(milestone))
            self._hold_left -= time.monotonic() - started
        return milestone.reached

    async def _tick(self, milestone: Milestone) -> None:
        tick, was_busy = min(_TICK_SECONDS, max(self._left, 0.001)), self._workers.busy
        started, worked = time.monotonic(), time.process_time()
        await milestone.wait(tick)
        if not (was_busy or self._workers.busy):
            idle = time.monotonic() - started - (time.process_time() - worked)
            self._left -= min(max(idle, 0), tick)
