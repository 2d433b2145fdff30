"""The measurements. Each prints a Markdown table, and compares only figures from the same run."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median, quantiles

import aiohttp
from redis import Redis

from bench.targets import Lab, Target
from bench.work import Conversation

_HEADERS = {"content-type": "application/json", "authorization": "Bearer sk-dummy-bench"}
_ROUNDS = {1000: 10, 100_000: 10, 1_000_000: 3}
_TURNS = 10
_WARM_UP = 2  # the first turn of a conversation is all new text, which `stalls` measures


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *cells)]
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)


async def send(
    http: aiohttp.ClientSession, target: Target, body: bytes, verdicts: Counter[str] | None = None
) -> list[float]:
    """Milliseconds from the start to each chunk of the reply."""
    started = time.perf_counter()
    async with http.post(f"{target.url}/v1/chat/completions", data=body, headers=_HEADERS) as reply:
        reply.raise_for_status()
        if verdicts is not None and "x-prefixwatch-verdict" in reply.headers:
            verdicts[reply.headers["x-prefixwatch-verdict"]] += 1
        return [1000 * (time.perf_counter() - started) async for _ in reply.content.iter_any()]


async def latency(http: aiohttp.ClientSession, lab: Lab, litellm: str | None) -> None:
    """The targets take it in turns to serve the same ten requests, so that they share the machine's moods."""
    upstream = lab.upstream()
    targets = [upstream, lab.bare_relay(upstream), lab.prefixwatch(upstream)]
    targets += [lab.prefixwatch(upstream, lab.redis(), budget=budget) for budget in (False, True)]
    targets += [lab.litellm(litellm, upstream, window_check=check) for check in (False, True) if litellm]
    for tokens, rounds in _ROUNDS.items():
        for stream in (False, True):
            times: dict[Target, list[list[float]]] = {target: [] for target in targets}
            cpu = dict.fromkeys(targets, 0.0)
            verdicts: Counter[str] = Counter()
            for _ in range(rounds):
                conversation = Conversation(tokens, growth_chars=min(2000, tokens // 10))
                bodies = [conversation.next_body(stream=stream, events=5) for _ in range(_WARM_UP + _TURNS)]
                for target in targets:
                    for body in bodies[:_WARM_UP]:
                        await send(http, target, body)
                    before = target.cpu_seconds()
                    times[target] += [await send(http, target, body, verdicts) for body in bodies[_WARM_UP:]]
                    await asyncio.sleep(0.3 + tokens / 1e6)  # for work that a target does after its replies
                    cpu[target] += target.cpu_seconds() - before
            rows = [_latency_row(one, times[one], times[upstream], cpu[one]) for one in targets]
            header = ("", "round trip p50, ms", "added p50", "added p99", "added to first byte", "turns/s a core", "MB")
            table(f"{tokens:,} tokens, {'streamed' if stream else 'not streamed'} ({dict(verdicts)})", header, rows)


def _latency_row(target: Target, times: list[list[float]], direct: list[list[float]], cpu: float) -> tuple[object, ...]:
    added = [ours[-1] - theirs[-1] for ours, theirs in zip(times, direct, strict=True)]
    first = median(ours[0] - theirs[0] for ours, theirs in zip(times, direct, strict=True))
    p99 = quantiles(added, n=100, method="inclusive")[-1]
    whole = median(chunks[-1] for chunks in times)
    return target.name, whole, median(added), p99, first, round(len(times) / max(cpu, 0.01)), round(target.megabytes())


async def stalls(http: aiohttp.ClientSession, lab: Lab) -> None:
    """The longest gap in a stream that ticks every 5 ms, while something heavy goes through beside it."""
    upstream = lab.upstream()
    rows = []
    for target in (lab.bare_relay(upstream), lab.prefixwatch(upstream), lab.prefixwatch(upstream, lab.redis())):
        huge = Conversation(1_000_000)
        cold = huge.next_body()
        huge.messages = [message.replace("# call_", "#  call_") for message in huge.messages]
        gaps = []
        for body in (cold, huge.next_body()):
            ticking = asyncio.create_task(
                send(http, target, Conversation(1000).next_body(stream=True, events=900, pace_ms=5))
            )
            await asyncio.sleep(0.3)
            await send(http, target, body)
            gaps.append(max(later - earlier for earlier, later in pairwise(await ticking)) - 5)
        rows.append((target.name, *gaps))
    table("Delay to another stream's chunks, ms", ("", "cold 1,000,000 tokens", "every result changed"), rows)


async def events(http: aiohttp.ClientSession, lab: Lab) -> None:
    streams, each, rounds = 50, 500, 3
    upstream = lab.upstream()
    targets = (lab.bare_relay(upstream), lab.prefixwatch(upstream, lab.redis()))
    spent = dict.fromkeys(targets, 0.0)
    for target in targets * rounds:
        bodies = [Conversation(1000).next_body(stream=True, events=each, pace_ms=10) for _ in range(streams)]
        await send(http, target, Conversation(1000).next_body())
        before = target.cpu_seconds()
        await asyncio.gather(*(send(http, target, body) for body in bodies))
        spent[target] += target.cpu_seconds() - before
    rows = [(one.name, 1e6 * cpu / (streams * each * rounds), cpu / spent[targets[0]]) for one, cpu in spent.items()]
    table("CPU for each streamed event", ("", "microseconds", "against the bare relay"), rows)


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
        replies.append(await http.post(f"{target.url}/v1/chat/completions", data=body, headers=_HEADERS))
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
