"""How long one turn may wait for the store, and where heavy work runs."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prefixwatch._store.operations import StoreAway

T = TypeVar("T")

_TICK_SECONDS = 0.01
_WORKERS = ThreadPoolExecutor(max_workers=2, thread_name_prefix="analysis")
_SLOW_LANE = ThreadPoolExecutor(max_workers=1, thread_name_prefix="slow analysis")
_running: set[asyncio.Task[Any]] = set()


async def aside(heavy: bool, work: Callable[[], T]) -> T:
    """Do light work at once, and heavy work in a thread, where it holds up no other stream."""
    return await asyncio.get_running_loop().run_in_executor(_WORKERS, work) if heavy else work()


async def in_the_slow_lane(work: Callable[[], T]) -> T:
    """For work that takes seconds, which no other work should queue behind."""
    return await asyncio.get_running_loop().run_in_executor(_SLOW_LANE, work)


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task that runs to its end even if whoever started it stops waiting."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.exception()  # whoever still cares has it from the task; this only keeps asyncio from logging it


async def background_done() -> None:
    loop = asyncio.get_running_loop()
    while pending := [task for task in _running if task.get_loop() is loop]:
        await asyncio.wait(pending)
    await asyncio.sleep(0)  # for their callbacks


class Patience:
    """One allowance for all of a turn's waits. None is for a store that cannot be slow."""

    def __init__(self, seconds: float | None) -> None:
        self._left = seconds

    async def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return await (work if self._left is None else self.wait_for(in_background(work)))

    async def wait_for(self, task: asyncio.Task[T]) -> T:
        """Raises `StoreAway` when the allowance runs out. The task goes on regardless."""
        if self._left is None:
            return await asyncio.shield(task)
        # Waiting in ticks charges at most one of them for a pause of our own process, which is not the store's fault.
        while not task.done() and self._left > 0:
            tick, started = min(_TICK_SECONDS, self._left), time.monotonic()
            await asyncio.wait((task,), timeout=tick)
            self._left -= min(tick, time.monotonic() - started)
        if not task.done():
            raise StoreAway
        return task.result()
