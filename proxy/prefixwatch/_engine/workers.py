"""Where work runs. Light work is done at once, and heavy work in a thread, where it holds up no other stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# Work is measured in bytes of new text, of which counting this many takes a few milliseconds.
HEAVY = 32 << 10
ITEM_WORK = 20  # comparing or copying an item takes as long as counting this many bytes
COPY_SPEED = 8  # merely parsing or comparing text is this many times faster than counting it
_HUGE = 512 << 10

_WORKERS = ThreadPoolExecutor(max_workers=2, thread_name_prefix="analysis")
_SLOW_WORKER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="slow analysis")


class Workers:
    """For one turn."""

    busy = False  # true while the turn is waiting for something other than the store

    async def pause(self, seconds: float) -> None:
        self.busy = True
        try:
            await asyncio.sleep(seconds)
        finally:
            self.busy = False

    async def run(self, size: float, work: Callable[[], T], *, counts: bool = False) -> T:
        """Work that `counts` a huge text takes seconds. It has a thread of its own, so that none queues behind it."""
        if size <= HEAVY:
            return work()
        self.busy = True
        try:
            workers = _SLOW_WORKER if counts and size > _HUGE else _WORKERS
            return await asyncio.get_running_loop().run_in_executor(workers, work)
        finally:
            self.busy = False
