"""Whatever happens to Redis, no request fails, the limits hold, no false bust follows, and it recovers by itself."""

import asyncio
import signal
from contextlib import contextmanager

import pytest

from tests.support.agent import Agent, picked, prose, rules_of
from tests.support.delivery import Engine, Remote, until
from tests.support.programs import eventually
from tests.support.servers import RedisServer
from tests.support.wires import CHAT, Said, User

# The wait is long enough that only the fault, and never a busy test machine, uses it up.
SETTINGS = {"limits": {"item_max_tokens": 5000, "window_tokens": 10_000}, "store": {"wait_ms": 400}}


@contextmanager
def killed(server):
    server.process.kill()
    server.process.wait()
    yield
    server.start()


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    yield
    server.process.send_signal(signal.SIGCONT)


@contextmanager
def slow(server):
    """Reads are answered, and writes are held back."""
    server.client.client_pause(60_000, all=False)
    yield
    server.client.client_unpause()


@contextmanager
def full(server):
    server.client.config_set("maxmemory", 1)
    yield
    server.client.config_set("maxmemory", 0)


async def recovers(agent, proxy):
    eventually(lambda: proxy.metric("store_up") == 1)
    turns = [await agent.ask() for _ in range(3)]
    assert "bust" not in [turn["verdict"] for turn in turns]
    assert picked(turns[-1], "verdict", "outcome") == ("append", "hit")


@pytest.mark.parametrize("fault", [killed, frozen, slow, full])
async def test_a_fault_costs_verdicts_only(start_proxy, provider, redis_server, fault):
    proxy = await start_proxy(process=True, redis=redis_server.url, **SETTINGS)
    agent = Agent(CHAT, Remote(provider, proxy))
    await agent.warm_up()
    with fault(redis_server):
        turns = [await agent.read() for _ in range(2)]
        assert {turn["status"] for turn in turns} == {200}
        assert {turn["verdict"] for turn in turns} <= {"unknown", "append", "fork"}
        assert rules_of(await agent.fork().ask(prose(5001)))["item"] == "refused"
        crowded = agent.fork()
        await crowded.ask(prose(4000))
        assert rules_of(await crowded.ask(prose(4000)))["window"] == "refused"
        eventually(lambda: proxy.metric("store_up") == 0)
        assert proxy.metric("store_errors_total") > 0
        assert proxy.get("/readyz") == proxy.get("/healthz") == "ok\n"
    await recovers(agent, proxy)
    assert proxy.metric("analysis_errors_total") == 0
    assert "Traceback" not in proxy.output


async def test_flushed(start_proxy, provider, redis_server):
    proxy = await start_proxy(process=True, redis=redis_server.url, **SETTINGS)
    agent = Agent(CHAT, Remote(provider, proxy))
    await agent.warm_up()
    redis_server.client.flushall()
    await recovers(agent, proxy)


async def test_absent_at_start_and_no_budget_meanwhile(start_proxy, provider, tmp_path):
    with RedisServer(tmp_path) as server:
        limits = SETTINGS["limits"] | {"budget_tokens": 8000}
        proxy = await start_proxy(process=True, redis=server.url, **SETTINGS | {"limits": limits})
        agent = Agent(CHAT, Remote(provider, proxy), headers={"x-prefixwatch-conversation": "a"})
        for _ in range(4):
            assert picked(await agent.ask(read=0), "status", "verdict", "notes") == (200, "unknown", ["store_away"])
        server.start()
        await recovers(agent, proxy)


async def test_a_damaged_record_costs_the_verdict_and_not_the_limits(redis_server):
    settings = {"redis": redis_server.url, "store": {"wait_ms": 10_000}, "limits": {"item_max_tokens": 5000}}
    async with Engine(**settings) as one, Engine(**settings) as other:
        agent = Agent(CHAT, one)
        parent = await agent.ask()
        redis_server.client.hset(f"pw1:t:{parent['conversation']}", parent["id"], "garbage")
        agent.via = other
        assert picked(await agent.ask(prose(5001)), "verdict", "status", "notes") == (
            "unknown",
            400,
            ["analysis_error"],
        )


async def test_a_client_that_leaves_while_redis_is_slow_reserves_nothing(redis_server):
    async with Engine(redis=redis_server.url, store={"wait_ms": 10_000}, limits={"budget_tokens": 4000}) as engine:
        agent = Agent(CHAT, engine, headers={"x-prefixwatch-conversation": "a"})
        agent.history.append(User("Go."))
        with slow(redis_server):
            judging = asyncio.create_task(engine.begin(agent.exchange(Said("Done."))))
            await until(lambda: redis_server.client.info("clients")["blocked_clients"])
            judging.cancel()
        await asyncio.wait([judging])
        await until(lambda: any(redis_server.client.hgetall(key) == {b"total": b"0"} for key in budgets(redis_server)))
        assert (await agent.turn())["status"] == 200


def budgets(server):
    return server.client.scan_iter("pw1:b:*")
