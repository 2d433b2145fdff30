"""Redis is slow to answer, or pauses: verdicts and budgets hold, and a budget that cannot be checked is made known."""

import pytest

from tests.support.agent import picked, prose, rules_of
from tests.support.budgets import WITH_AND_WITHOUT_ID, budget_for, is_over_budget, spender
from tests.support.delivery import Engine, until
from tests.support.programs import free_port
from tests.support.site import PATIENT_STORE, Site
from tests.support.wires import Said, User


async def test_an_edit_is_found_though_each_round_trip_takes_longer_than_the_wait(distant, headers):
    async with Engine(redis=distant.url, store={"wait_ms": 5}) as engine:
        agent = spender(engine, headers)
        await agent.warm_up(1)
        distant.seconds = 0.015
        assert (await agent.ask())["verdict"] == "append"
        agent.edit(0, prose(20))
        assert (await agent.ask())["verdict"] == "bust"


async def test_a_budget_holds_though_its_round_trips_together_take_longer_than_the_wait(distant, headers):
    settings = {"redis": distant.url, "limits": budget_for(2)}
    async with Engine(store=PATIENT_STORE, **settings) as near, Engine(store={"wait_ms": 250}, **settings) as far:
        agent = spender(near, headers)
        await agent.warm_up(1)
        agent.via, far.now, distant.seconds = far, near.now, 0.07
        agent.history.append(User("Go on."))
        exchange = await far.begin(sent := agent.exchange(Said("Done.")))
        distant.seconds = 0
        assert is_over_budget(await far.end(exchange, sent))


@pytest.mark.parametrize("pause", ["short", "until Redis is given up"])
async def test_a_paused_look_up_does_not_start_a_budget_afresh(distant, pause):
    settings = {"redis": distant.url, "limits": budget_for(3)}
    async with Engine(store=PATIENT_STORE, **settings) as steady, Engine(store={"wait_ms": 20}, **settings) as paused:
        agents = [spender(steady, headers) for headers in WITH_AND_WITHOUT_ID]
        for agent in agents:
            await agent.warm_up(1)
            agent.history.append(User(prose(20)))
        replies, paused.now = [Said(prose(30)) for _ in agents], steady.now
        requests = [agent.exchange(reply) for agent, reply in zip(agents, replies, strict=True)]
        with distant.paused():
            begun = [await paused.begin(sent) for sent in requests]
            if pause != "short":
                await until(lambda: not paused.engine.store.backend.up)
        await until(lambda: paused.engine.store.backend.up and steady.engine.store.backend.up)
        for exchange, sent in zip(begun, requests, strict=True):
            assert rules_of(await paused.end(exchange, sent)) == {"unchecked_budget": "warned"}

        steady.now = paused.now
        for agent, reply in zip(agents, replies, strict=True):
            agent.history.append(reply)
            turn = await agent.ask()
            if pause != "short" and turn["status"] == 200:  # the turn that Redis never heard of may go uncharged
                turn = await agent.ask()
            assert is_over_budget(turn)


async def test_an_unchecked_budget_is_counted_logged_and_a_finding(start_proxy, provider, headers, caplog):
    proxy = await start_proxy(redis=f"redis://127.0.0.1:{free_port()}", limits=budget_for(1))
    agent = spender(site := Site(provider, proxy), headers)
    assert await site.metric("unchecked_budgets_total") == 0
    for _ in range(3):
        turn = await agent.ask()
        assert (turn["status"], rules_of(turn)) == (200, {"unchecked_budget": "warned"})
    assert await site.metric("unchecked_budgets_total") == 3
    assert await site.metric("findings_total", rule="unchecked_budget") == 3
    assert caplog.text.count("a budget could not be checked") == 1


async def test_without_a_budget_nothing_is_unchecked(start_proxy, provider):
    limits = {"unchecked_budget_action": "refuse"}
    site = Site(provider, await start_proxy(redis=f"redis://127.0.0.1:{free_port()}", limits=limits))
    assert picked(await spender(site).ask(), "status", "findings") == (200, [])
    assert await site.metric("unchecked_budgets_total") == 0


async def test_an_unchecked_budget_may_be_refused_in_a_way_that_invites_a_retry(start_proxy, provider, wire):
    limits = budget_for(1, unchecked_budget_action="refuse")
    site = Site(provider, await start_proxy(redis=f"redis://127.0.0.1:{free_port()}", limits=limits))
    turn = await spender(site, {"user-agent": "claude-cli/2.1.0"}, wire).ask()
    assert (turn["status"], rules_of(turn)) == (503, {"unchecked_budget": "refused"})
    assert (turn["headers"]["retry-after"], turn["headers"].get("x-should-retry")) == ("1", None)
    assert b"limits.unchecked_budget_action" in turn["body"]
    assert not provider.received
    assert await site.metric("unchecked_budgets_total") == 1


async def test_a_request_refused_during_a_pause_passes_when_it_is_retried(distant, headers):
    settings = {"redis": distant.url, "limits": budget_for(2, unchecked_budget_action="refuse")}
    async with Engine(store=PATIENT_STORE, **settings) as steady, Engine(store={"wait_ms": 20}, **settings) as paused:
        agent = spender(steady, headers)
        parent = await agent.ask()
        agent.history.append(User(prose(20)))
        with distant.paused():
            exchange = await paused.begin(sent := agent.exchange(Said("Done.")))
        assert (await paused.end(exchange, sent))["status"] == 503
        assert picked(await agent.turn(), "status", "verdict", "parent") == (200, "append", parent["id"])
        assert is_over_budget(await agent.ask())
