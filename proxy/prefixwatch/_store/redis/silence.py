"""A timeout that counts only the time for which Redis keeps us waiting."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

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
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)
    silence: asyncio.Future[Any] = loop.create_future()
    timer: asyncio.TimerHandle

    def next_tick(before: object, silent_ticks: int) -> asyncio.TimerHandle:
        seconds = _IDLE_TICK_SECONDS if before is None else _TICK_SECONDS
        return loop.call_later(seconds, tick, before, silent_ticks, time.monotonic() + seconds)

    def tick(before: object, silent_ticks: int, due: float) -> None:
        nonlocal timer
        now = progress()
        if now is None or now != before:
            silent_ticks = 0
        elif time.monotonic() < due + _LATE_SECONDS:
            silent_ticks += 1
        if silent_ticks < _SILENT_TICKS:
            timer = next_tick(now, silent_ticks)
        else:
            silence.set_result(None)

    timer = next_tick(progress(), 0)
    try:
        await asyncio.wait([task, silence], return_when=asyncio.FIRST_COMPLETED)
        if task.done():
            return task.result()
        raise TimeoutError("no answer for a second")
    finally:
        timer.cancel()
        task.cancel()
