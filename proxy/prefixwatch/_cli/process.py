"""What every command needs of its process."""

import asyncio
import gc
import signal
import sys
from collections.abc import Coroutine
from typing import Any

import click

from prefixwatch._config import SetupError
from prefixwatch._core.text import visible

if sys.platform == "win32":
    from asyncio import run
else:
    import resource

    from uvloop import run

_OPEN_FILES = 65_536


def run_to_end(command: Coroutine[Any, Any, int]) -> int:
    try:
        return run(command)
    except SetupError as error:
        click.echo(f"prefixwatch: {visible(str(error))}", err=True)
        return 2


def tune_for_serving() -> None:
    sys.setswitchinterval(0.0005)  # how long a worker thread may keep the event loop waiting, each time it wakes
    gc.freeze()  # the vocabulary and the price list never die, and need not be walked by each full collection
    gc.set_threshold(20_000)  # a turn makes thousands of objects, and nearly all die with it uncollected
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each stream takes two sockets
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def interrupted() -> None:
    """Wait for SIGTERM or Ctrl-C. A second one ends the process at once."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    signals = (signal.SIGTERM, signal.SIGINT)
    for number in signals:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    await stop.wait()
    for number in signals:
        signal.signal(number, signal.SIG_DFL)
