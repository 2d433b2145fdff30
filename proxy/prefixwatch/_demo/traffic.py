"""Steady traffic for the compose file's `demo` profile: a healthy release, then a canary with a clock in its prompt.

python -m prefixwatch._demo.traffic BASE_URL PROVIDER_PORT
"""

import asyncio
import sys
import time
from contextlib import suppress
from itertools import count

import aiohttp

from prefixwatch._demo.agent import RELEASES, Conversation
from prefixwatch._demo.provider import simulated_provider

_CANARY_AFTER_SECONDS = 120
_CANARY_ONE_IN = 20
_PAUSE_SECONDS = 2


async def send_traffic(base_url: str, provider_port: int) -> None:
    healthy, clock, *_ = RELEASES
    canary_from = time.monotonic() + _CANARY_AFTER_SECONDS
    async with simulated_provider("0.0.0.0", provider_port), aiohttp.ClientSession() as http:
        for number in count():
            canary = time.monotonic() > canary_from and number % _CANARY_ONE_IN == 0
            with suppress(aiohttp.ClientError):  # the proxy may be restarting
                await Conversation(http, base_url, clock if canary else healthy).hold()
            await asyncio.sleep(_PAUSE_SECONDS)


if __name__ == "__main__":
    asyncio.run(send_traffic(sys.argv[1], int(sys.argv[2])))
