"""Time: added to a turn, to other streams, and for each event."""

import asyncio
from collections import Counter
from itertools import pairwise
from statistics import median, quantiles

import aiohttp

from bench.measuring import send, table
from bench.targets import Lab, Target
from bench.work import Conversation

_ROUNDS = {1000: 10, 100_000: 10, 1_000_000: 3}
_TURNS = 10
_WARM_UP = 2  # the first turn of a conversation is all new text, which `stalls` measures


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
    """Streams with many events, less the same streams with none."""

    async def cpu_seconds(target: Target, events: int) -> float:
        bodies = [Conversation(1000).next_body(stream=True, events=events, pace_ms=10) for _ in range(streams)]
        before = target.cpu_seconds()
        await asyncio.gather(*(send(http, target, body) for body in bodies))
        await asyncio.sleep(0.3)
        return target.cpu_seconds() - before

    streams, each, rounds = 50, 500, 5
    upstream = lab.upstream()
    targets = (lab.bare_relay(upstream), lab.prefixwatch(upstream, lab.redis()))
    spent = dict.fromkeys(targets, 0.0)
    for target in targets * rounds:
        await send(http, target, Conversation(1000).next_body())
        spent[target] += await cpu_seconds(target, each) - await cpu_seconds(target, 0)
    rows = [(one.name, 1e6 * cpu / (streams * each * rounds), cpu / spent[targets[0]]) for one, cpu in spent.items()]
    table("CPU for each streamed event", ("", "microseconds", "against the bare relay"), rows)
