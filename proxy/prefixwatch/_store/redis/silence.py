"""A timeout that counts only the time for which Redis keeps us waiting."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.25
_IDLE_TICK_SECONDS = 1.0  # waking up costs as much CPU as a round trip does
_LATE_SECONDS = 0.05
_SILENT_TICKS = 4


async def unless_silent(work: Awaitable[T], progress: Callable[[], object] = lambda: 0) -> T:
    """Wait for `work`, but cancel it and raise `TimeoutError` once `progress()` has stood still for a second.

    A progress of None means that nothing is expected of Redis. A tick that comes late is not counted, because our own
    process was busy or stopped during it.
    """
    task = asyncio.ensure_future(work)
    silent_ticks, before = 0, progress()
    try:
        while silent_ticks < _SILENT_TICKS:
            tick = _IDLE_TICK_SECONDS if before is None else _TICK_SECONDS
            due = time.monotonic() + tick
            await asyncio.wait([task], timeout=tick)
            if task.done():
                return task.result()
            now = progress()
            if now is None or now != before:
                silent_ticks, before = 0, now
            elif time.monotonic() < due + _LATE_SECONDS:
                silent_ticks += 1
        raise TimeoutError("no answer for a second")
    finally:
        task.cancel()
