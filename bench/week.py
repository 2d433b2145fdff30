"""A simulated week of traffic from 20 agents in 200 releases, run through replicas' engines on a clock of its own."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import cycle, product
from typing import Any

from prefixwatch._config import ROOT_UPSTREAM, Config
from prefixwatch._demo.provider import PromptCache
from prefixwatch._engine.engine import Engine
from prefixwatch._engine.exchange import Request, Response
from prefixwatch._model.turn import Turn
from prefixwatch._report.periods import HOUR, WEEK
from prefixwatch._wire.dialects import dialect_of
from prefixwatch._wire.tap import Tap

_PRODUCTS = ("billing", "search", "support", "docs", "onboarding")
AGENTS = [f"{name}-{role}" for name, role in product(_PRODUCTS, ("bot", "triage", "review", "writer"))]
RELEASES = 10  # of each agent
_TEAMS = ("payments", "platform", "growth", "research", "customer care")
_MODELS = ("claude-sonnet-4-6", "claude-sonnet-4-6", "claude-opus-4-1")
_HANDBOOK = "".join(f"Rule {number}: look the order up, and say what the carrier reports.\n" for number in range(300))
_MARKER = {"cache_control": {"type": "ephemeral"}}
_PATH = "/v1/messages"
_TURNS = 4  # in a conversation


async def simulate_week(redis_url: str, conversations: int, replicas: int = 2, only: str = "") -> list[Turn]:
    """Play a week that ends now, of all agents or `only` one. The replicas take the turns in rotation."""
    settings = {
        "upstream": "http://provider.invalid",
        "redis": redis_url,
        "store": {"wait_ms": 60_000, "keep_text": True},
    }
    turns: list[Turn] = []
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(Engine(Config.model_validate(settings))) for _ in range(replicas)]
        for engine in engines:
            engine.sinks.add(turns.append)
        rotation, chance, start = cycle(engines), random.Random(1), time.time() - WEEK + HOUR
        for number in range(conversations):
            agent, progress = number % len(AGENTS), number / conversations
            if only in ("", AGENTS[agent]):
                await _converse(rotation, chance, agent, progress, start + progress * (WEEK - HOUR))
    return turns


async def _converse(engines: Iterator[Engine], chance: random.Random, agent: int, progress: float, now: float) -> None:
    """Agents deploy at different times. About one release in eight has a clock in its prompt, or shuffles its tools."""
    release = min(RELEASES - 1, int(progress * RELEASES + agent / len(AGENTS) / 2))
    habit = random.Random(agent * RELEASES + release).choice(("clock", "shuffle", *[""] * 14))
    headers = {
        "x-prefixwatch-agent": AGENTS[agent],
        "x-prefixwatch-release": f"1.{release}.0",
        "x-prefixwatch-team": _TEAMS[(agent + chance.randrange(2)) % len(_TEAMS)],
    }
    tools = [{"name": f"{AGENTS[agent]}-{verb}", "input_schema": {"type": "object"}} for verb in ("get", "put", "list")]
    cache, model = PromptCache(), chance.choice(_MODELS)
    history: list[dict[str, Any]] = []
    for step in range(_TURNS):
        clock = f"The time is {time.strftime('%H:%M:%S', time.gmtime(now + step))}.\n" * (habit == "clock")
        tools = [*tools[1:], tools[0]] if habit == "shuffle" else tools
        system = [_text(f"You are {AGENTS[agent]}, version {release}.\n{clock}{_HANDBOOK}") | _MARKER]
        question = _text(f"Where is order {chance.getrandbits(40)}? " * chance.randint(10, 60))
        body = {
            "model": model,
            "tools": tools,
            "system": system,
            "messages": [*history, _said("user", question | _MARKER)],
        }
        if chance.random() < 0.005:
            await _deliver(next(engines), headers, body, now + step - 0.5, 429, {"type": "error"})
        answer = _text(f"It is at depot {chance.getrandbits(40)}, and will arrive tomorrow.")
        usage = cache.process(body) | {"output_tokens": 200}
        await _deliver(next(engines), headers, body, now + step, 200, _said("assistant", answer) | {"usage": usage})
        history += [_said("user", question), _said("assistant", answer)]


async def _deliver(
    engine: Engine, headers: dict[str, str], body: object, now: float, status: int, reply: dict[str, Any]
) -> None:
    dialect = dialect_of("POST", _PATH)
    assert dialect
    request = Request(engine.config.route(ROOT_UPSTREAM), dialect, _PATH, headers, json.dumps(body).encode(), now)
    exchange = engine.begin(request)
    await exchange.decision()
    tap = Tap(dialect, {"content-type": "application/json"})
    tap.feed(json.dumps({"type": "message"} | reply).encode())
    exchange.respond(Response(status, tap))
    await exchange.finish()
    await engine.idle()


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _said(role: str, block: dict[str, Any]) -> dict[str, Any]:
    return {"role": role, "content": [block]}
