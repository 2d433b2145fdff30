"""How quick the page is with 10,000 conversations and a 1,000-turn one. Not a test: filling takes a few minutes.

python -m tests.page.measure [--redis]
"""

import asyncio
import os
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import psutil

from prefixwatch._demo.provider import simulated_provider
from tests.page.traffic import HANDBOOK, Chat
from tests.support.servers import RedisServer, Served

CONVERSATIONS, TURNS, SENDERS, REPEATS = 10_000, 1000, 4, 30


async def fill(http, url):
    """Five agents in ten releases each, with a bust in every tenth conversation. Returns the long conversation."""

    async def send(numbers):
        for number in numbers:
            chat = Chat(http, url, f"agent-{number % 5}", f"1.{number * 10 // CONVERSATIONS}")
            await chat.step(f"Question {number}")
            if number % 10 == 0:
                await chat.tick(1)

    await asyncio.gather(*(send(range(first, CONVERSATIONS, SENDERS)) for first in range(SENDERS)))
    chat = Chat(http, url, "long")
    for number in range(TURNS):
        chat.system = f"Stage {number // 400}. {HANDBOOK}"
        await chat.step(f"Message {number}")
    return chat


async def milliseconds(http, url):
    started = time.perf_counter()
    async with http.get(url, raise_for_status=True) as reply:
        await reply.read()
    return 1000 * (time.perf_counter() - started)


async def longest_stall(http, served, path):
    """The slowest /healthz, which shares the relay's event loop, while `path` is being answered."""
    fetching, waits = asyncio.create_task(milliseconds(http, served.admin_url + path)), []
    while not fetching.done():
        waits.append(await milliseconds(http, f"{served.admin_url}/healthz"))
        await asyncio.sleep(0.001)
    await fetching
    return max(waits)


async def measure(http, served, path):
    url, process = served.admin_url + path, psutil.Process(served.process.pid)
    await milliseconds(http, url)
    spent = sum(process.cpu_times()[:2])
    times = [await milliseconds(http, url) for _ in range(REPEATS)]
    cpu = 1000 * (sum(process.cpu_times()[:2]) - spent) / REPEATS
    stalls = [await longest_stall(http, served, path) for _ in range(REPEATS)]
    print(f"{path:36}{median(times):8.0f}{cpu:8.0f}{median(stalls):8.0f}{max(stalls):8.0f}")


async def main():
    async with simulated_provider() as provider, aiohttp.ClientSession() as http:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            store = ("--redis", stack.enter_context(RedisServer(folder)).start().url) if "--redis" in sys.argv else ()
            served = stack.enter_context(Served(folder, "--upstream", provider, *store, store__wait_ms=2000))
            long = await fill(http, served.url)
            assert len(served.api(f"conversations?offset={CONVERSATIONS}")["conversations"]) == 1
            assert len(served.api(f"conversations/{long.conversation}")["turns"]) == TURNS
            print(f"{f'ms, at a load of {os.getloadavg()[0]:.1f}':36}  median     CPU   stall   worst")
            for path in (
                "/healthz",
                "/",
                "/?page=400",
                "/?agent=agent-0&release=1.9",
                f"/conversations/{long.conversation}",
                f"/turns/{long.turn}",
                "/api/conversations?limit=500",
                f"/api/conversations/{long.conversation}",
            ):
                await measure(http, served, path)


if __name__ == "__main__":
    asyncio.run(main())
