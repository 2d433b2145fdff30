"""Many requests that arrive together, on a healthy Redis."""

import asyncio
from collections import Counter

import pytest

from tests.support.agent import Agent, prose
from tests.support.budgets import budget_for, spender
from tests.support.delivery import post, until
from tests.support.site import PATIENT_STORE, Site
from tests.support.wires import CHAT, Said, User


def first_turn(agent):
    agent = agent.fork()
    agent.history.append(User(prose(20)))
    return agent.exchange(Said("Done."))


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_burst_under_one_budget_spends_no_more_than_it(redis_server, start_proxy, provider, replicas):
    settings = {"redis": redis_server.url, "store": PATIENT_STORE, "limits": budget_for(9)}
    proxies = [await start_proxy(**settings) for _ in range(replicas)]
    agent = spender(None, {"x-prefixwatch-conversation": "job"})
    with provider.holding_replies():
        sending = [asyncio.create_task(post(provider, proxies[n % replicas], first_turn(agent))) for n in range(60)]
        await until(lambda: len(provider.received) + sum(one.done() for one in sending) == len(sending))
    assert Counter(reply.status for reply in await asyncio.gather(*sending)) == {200: 9, 400: 51}
    assert len(provider.received) == 9


async def test_a_burst_of_first_turns_is_all_judged_and_redis_stays_up(redis_server, start_proxy, provider, caplog):
    """`store.wait_ms` is as it comes, so a verdict may miss its headers on a busy machine. None may be lost."""
    proxy, agent = await start_proxy(redis=redis_server.url), Agent(CHAT, None, instruction_tokens=100)
    with provider.holding_replies():
        sending = asyncio.gather(*[post(provider, proxy, first_turn(agent)) for _ in range(150)])
        await until(lambda: len(provider.received) == 150)
    assert {reply.status for reply in await sending} == {200}
    await proxy.engine.idle()
    site = Site(provider, proxy)
    assert await site.metric("turns_total", verdict="new") == 150
    assert (await site.metric("store_up"), await site.metric("buffered_bytes")) == (1, 0)
    assert "Redis is away" not in caplog.text
