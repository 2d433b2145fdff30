"""Memory: of open streams, in Redis, and through a soak."""

import asyncio
import time

import aiohttp
from redis import Redis

from bench.measuring import HEADERS, PATH, send, table
from bench.targets import Lab, Target
from bench.work import Conversation


async def streams(http: aiohttp.ClientSession, lab: Lab) -> None:
    wanted = 2000
    upstream = lab.upstream()
    target = lab.prefixwatch(upstream, lab.redis())
    conversation, replies, peak = Conversation(100_000), [], 0.0
    await send(http, target, Conversation(1000).next_body())
    idle = target.megabytes()
    for number in range(wanted):  # the histories are alike, the conversations are not
        conversation.messages[0] = f'{{"role":"user","content":"Review change {number}."}}'
        body = conversation.next_body(stream=True, events=100, pace_ms=60_000)
        del conversation.messages[-2 if number else len(conversation.messages) :]
        replies.append(await http.post(target.url + PATH, data=body, headers=HEADERS))
        peak = max(peak, target.megabytes())
    table(f"{wanted:,} open streams of 100,000-token turns", ("", "idle, MB", "peak, MB"), [(target.name, idle, peak)])
    for reply in replies:
        reply.close()


async def storage(http: aiohttp.ClientSession, lab: Lab) -> None:
    upstream, redis = lab.upstream(), lab.redis()
    target, client = lab.prefixwatch(upstream, redis), Redis(port=redis.port)
    rows = []
    for name, clock in (("healthy", False), ("a clock in the system prompt", True)):
        client.flushall()
        conversation, sizes = Conversation(1000), []
        system = conversation.system
        for turn in range(1, 401):
            conversation.system = f"It is {time.time()}. {system}" if clock else system
            await send(http, target, conversation.next_body())
            if turn % 200 == 0:
                await asyncio.sleep(0.5)
                sizes.append(sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter()) / 1000)
        rows.append((name, *sizes))
    table("Redis memory for one conversation, kB", ("", "200 turns", "400 turns"), rows)


async def soak(http: aiohttp.ClientSession, lab: Lab) -> None:
    """100,000 turns, in conversations of ten, eight at a time."""
    upstream = lab.upstream()

    async def converse(target: Target, conversations: int) -> None:
        for _ in range(conversations):
            conversation = Conversation(1000, growth_chars=400)
            for _ in range(10):
                await send(http, target, conversation.next_body())

    rows = []
    for target in (lab.prefixwatch(upstream), lab.prefixwatch(upstream, lab.redis())):
        sizes = []
        for _ in range(5):
            await asyncio.gather(*(converse(target, 250) for _ in range(8)))
            sizes.append(round(target.megabytes()))
        rows.append((target.name, *sizes))
    table("Memory through a soak, MB", ("", *(f"{turns:,}" for turns in range(20_000, 100_001, 20_000))), rows)
