"""A repaired turn raises no alarm for what the repair did, and still raises one for what the provider did."""

import json

import pytest

from prefixwatch._policy.settings import Repairs
from prefixwatch._text.tokens import count_tokens
from tests.repair.repairing import CLOCK
from tests.support.agent import Agent, picked, prose, tool
from tests.support.delivery import Engine
from tests.support.provider import CachingProvider
from tests.support.site import HANDBOOK, PATIENT_STORE, Site
from tests.support.wires import CHAT

MEMORY = {"move_lines": ["^Memory: "]}


@pytest.fixture
def provider():
    with CachingProvider() as started:
        yield started


async def test_long_moved_lines_are_billed_and_are_no_miss_of_a_cache_with_markers(provider, start_proxy):
    site = Site(provider, await start_proxy(store=PATIENT_STORE, repair=MEMORY))
    agent, turns = site.agent(), []
    for tokens in (500, 500, 20, 550, 20):
        agent.instructions = f"Memory: {prose(tokens)}\n{HANDBOOK}"
        turns.append(await agent.ask())

    assert [picked(turn, "outcome", "lost_usd") for turn in turns[1:]] == [("hit", 0)] * 4
    counts = turns[3]["tokens"]
    assert counts["input"] - counts["cache_read"] - counts["cache_write"] > 550
    (advice,) = (await site.api("advice"))["agents"]
    assert (advice["repair"], advice["unrepaired"]) == ({}, [])
    output_usd = sum(turn["tokens"]["output"] for turn in turns) * 15e-6
    assert advice["input_bill_usd"] == pytest.approx(sum(turn["cost_usd"] for turn in turns) - output_usd)


@pytest.mark.parametrize("repair", [MEMORY, {"sort_tools": True}], ids=lambda table: min(table))
async def test_a_bust_from_turning_a_repair_on_or_off_is_not_blamed_on_the_agent(repair):
    async with Engine() as engine:
        agent, plain, turns = Agent(CHAT, engine), engine.engine.config, []
        agent.instructions = f"Memory: {prose(20)}\n{agent.instructions}"
        agent.tools = [tool("write", prose(20)), tool("read", prose(20))]
        for config in (plain, plain.model_copy(update={"repair": Repairs(**repair)}), plain):
            engine.engine.configure(config)
            turns.append(await agent.ask())
        agent.instructions = f"Be brief. {agent.instructions}"
        edited = await agent.ask()

    assert [picked(turn, "verdict", "notes") for turn in turns[1:]] == [("bust", ["repair_switched"])] * 2
    assert all(turn["fix"].startswith("Nothing in the agent") for turn in turns[1:])
    assert picked(edited, "verdict", "notes") == ("bust", [])


@pytest.mark.parametrize(("share_read", "outcome"), [(1, "hit"), (0.7, "miss")])
async def test_an_automatic_cache_is_expected_to_read_all_but_the_moved_lines(share_read, outcome):
    async with Engine(repair=MEMORY) as engine:
        agent = Agent(CHAT, engine)
        rules, memory = agent.instructions, f"Memory: {prose(550)}\n"
        agent.instructions = memory + rules
        held = (await agent.ask())["tokens"]["input"] - count_tokens(memory)
        agent.instructions = f"Memory: {prose(550)}\n{rules}"
        turn = await agent.ask(read=int(held * share_read) // 128 * 128)
    assert json.loads(engine.forwarded)["messages"][-1]["content"].startswith("Memory: ")
    assert picked(turn, "verdict", "outcome") == ("append", outcome)


async def test_the_first_repaired_conversation_is_not_held_against_the_unrepaired_ones(
    provider, redis_server, start_proxy
):
    async def first_turn(site, minute):
        agent = site.agent()
        agent.instructions = f"The time is 09:{minute:02}.\n{HANDBOOK}"
        return await agent.ask()

    settings = {"redis": redis_server.url, "store": PATIENT_STORE}
    plain = Site(provider, await start_proxy(**settings))
    unrepaired = [await first_turn(plain, minute) for minute in range(4)]
    repaired = await first_turn(Site(provider, await start_proxy(**settings, repair={"move_lines": [CLOCK]})), 5)

    assert unrepaired[-1]["lost_usd"] > 0
    assert (repaired["waste"], repaired["lost_usd"] or 0) == (None, 0)
