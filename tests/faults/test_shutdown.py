"""SIGTERM and SIGKILL."""

import asyncio
import threading

import aiohttp
import pytest

from tests.faults.test_connections import BODY, EVENT, TURN, begin_stream, falls_silent
from tests.support.agent import Agent, picked
from tests.support.delivery import Remote
from tests.support.programs import PATIENCE_SECONDS, eventually, listens
from tests.support.wires import RESPONSES


async def test_sigterm_fails_readiness_and_lets_an_open_stream_finish(start_proxy, provider, client):
    go_on = threading.Event()

    async def waits(request):
        response = await begin_stream(request)
        await asyncio.to_thread(go_on.wait, PATIENCE_SECONDS)
        await response.write(b"data: [DONE]\n\n")
        return response

    provider.answer, proxy = waits, await start_proxy(process=True)
    reply = await client.post(proxy.url + TURN, json=BODY)
    proxy.process.terminate()
    eventually(lambda: not listens(proxy.port))
    assert [(await client.get(proxy.admin_url + path)).status for path in ("/readyz", "/healthz")] == [503, 200]
    go_on.set()
    assert await reply.read() == EVENT + b"data: [DONE]\n\n"
    assert proxy.process.wait(PATIENCE_SECONDS) == 0
    assert len(proxy.logged(1)) == 1


async def test_a_stream_still_open_at_the_deadline_is_cut(start_proxy, provider, client):
    provider.answer, proxy = falls_silent, await start_proxy(process=True, network={"drain_seconds": 0.2})
    reply = await client.post(proxy.url + TURN, json=BODY)
    proxy.process.terminate()
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()
    assert proxy.process.wait(PATIENCE_SECONDS) == 0


async def test_an_idle_proxy_does_not_wait_for_the_deadline(start_proxy, provider, client):
    proxy = await start_proxy(process=True, network={"drain_seconds": 3600})
    await (await client.post(proxy.url + TURN, json=BODY)).read()  # its connection stays open
    proxy.process.terminate()
    assert proxy.process.wait(PATIENCE_SECONDS) == 0


async def test_after_a_kill_another_replica_carries_the_streaks_on(start_proxy, provider, redis_server):
    one, other = [await start_proxy(process=True, redis=redis_server.url, store={"wait_ms": 5000}) for _ in range(2)]
    agent = Agent(RESPONSES, Remote(provider, one), stream=True)
    before = await agent.warm_up()
    one.process.kill()
    agent.via = Remote(provider, other)
    assert picked(await agent.ask(), "conversation", "stable_streak", "hit_streak") == (before["conversation"], 4, 4)
