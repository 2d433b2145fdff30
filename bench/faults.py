"""How long things take when they go wrong."""

import asyncio
import gzip
import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import aiohttp
from redis import Redis

from bench.measuring import HEADERS, PATH, send, table
from bench.targets import Lab
from bench.work import Conversation

_OUTAGE_SECONDS = 3


async def outages(http: aiohttp.ClientSession, lab: Lab) -> None:
    """One conversation goes on, a turn every 20 ms, through each fault of Redis and until it is judged again."""
    redis = lab.redis()
    target, control = lab.prefixwatch(lab.upstream(), redis), Redis(port=redis.port)
    faults: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "frozen": (redis.process.suspend, redis.process.resume),
        "holding writes back": (lambda: control.client_pause(60_000, all=False), control.client_unpause),
        "full": (lambda: control.config_set("maxmemory", 1), lambda: control.config_set("maxmemory", 0)),
        "flushed": (control.flushall, control.ping),
        "killed": (redis.process.kill, lambda: lab.redis(redis.port)),
    }

    async def turn(conversation: Conversation, verdicts: Counter[str]) -> float:
        await asyncio.sleep(0.02)
        return (await send(http, target, conversation.next_body(), verdicts))[-1]

    rows = []
    for name, (cause, mend) in faults.items():
        conversation, verdicts, times = Conversation(1000, growth_chars=100), Counter[str](), []
        usual = median([await turn(conversation, verdicts) for _ in range(20)])
        cause()
        until = time.monotonic() + _OUTAGE_SECONDS
        while time.monotonic() < until:
            times.append(await turn(conversation, verdicts))
        mend()
        mended, appends = time.monotonic(), verdicts["append"]
        while verdicts["append"] == appends:
            await turn(conversation, verdicts)
        rows.append((name, len(times), max(times) - usual, verdicts["bust"], time.monotonic() - mended))
    table("Redis is", ("", "turns", "longest extra wait, ms", "busts", "seconds to recover"), rows)


async def refusals(http: aiohttp.ClientSession, lab: Lab) -> None:
    target, rows = lab.prefixwatch(lab.upstream()), []
    await send(http, target, Conversation(1000).next_body())
    for name, body, coding in (
        ("65 MiB", bytes(65 << 20), "identity"),
        ("1 GiB, as gzip", gzip.compress(bytes(1 << 30), 1), "gzip"),
        ("a million levels", b'{"messages":%b%b}' % (b"[" * 10**6, b"]" * 10**6), "identity"),
        ("60,000 items", b'{"messages":[%b{}]}' % (b'{"content":"a"},' * 60_000), "identity"),
        ("20 million values", b'{"messages":[%b{}]}' % (b"{}," * 20_000_000), "identity"),
    ):
        started = time.perf_counter()
        async with http.post(target.url + PATH, data=body, headers=HEADERS | {"content-encoding": coding}) as reply:
            rows.append((name, reply.status, 1000 * (time.perf_counter() - started)))
    table("A body out of bounds", ("", "status", "ms"), rows)
