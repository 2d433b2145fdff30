"""A budget follows its own conversation and that one's sub-agents, and never a conversation that only looks alike."""

import asyncio

import pytest

from tests.support.agent import prose
from tests.support.budgets import budget_for, is_over_budget, spender
from tests.support.chance import chance
from tests.support.wires import Said, User

CUSTOMERS, TURNS = 12, 4
ANSWERS = ("yes", "no", "where is my order?")
SHORT_REPLIES = ("Hello! How can I help?", "What is your order number?", "Anything else?")
LONG_REPLIES = tuple(prose(40) for _ in SHORT_REPLIES)


@pytest.mark.parametrize("clock", [False, True], ids=["fixed prompt", "clock in the prompt"])
@pytest.mark.parametrize("together", [False, True], ids=["in turn", "together"])
@pytest.mark.parametrize("stock", [SHORT_REPLIES, LONG_REPLIES], ids=["short replies", "long replies"])
async def test_look_alikes_are_not_refused_on_each_others_budget(deployment, stock, together, clock):
    """Each customer uses the whole of a budget, so a single turn charged to the wrong one causes a refusal."""
    async with deployment(limits=budget_for(TURNS)) as replicas:
        bot = spender(replicas)

        async def customer(answers, replies, start):
            agent, statuses = bot.fork(), []
            for number, (answer, reply) in enumerate(zip(answers, replies, strict=True)):
                if clock:
                    agent.instructions = f"It is 2026-03-01 12:{start + number:02}:00.\n{bot.instructions}"
                statuses.append((await agent.ask(answer, Said(reply)))["status"])
            return statuses

        scripts = [
            (["Hi", *chance.choices(ANSWERS, k=TURNS - 1)], [stock[0], *chance.choices(stock[1:], k=TURNS - 1)], n // 3)
            for n in range(CUSTOMERS)
        ]
        if together:
            statuses = await asyncio.gather(*[customer(*script) for script in scripts])
        else:
            statuses = [await customer(*script) for script in scripts]
        assert statuses == [[200] * TURNS] * CUSTOMERS


async def appends(agent):
    return [await agent.ask()]


async def retries_after_a_failure(agent):
    await agent.ask(status=529)
    return [await agent.turn()]


async def regenerates(agent):
    agent.history.pop()
    return [await agent.turn()]


async def changes_its_instructions(agent):
    agent.instructions += " Be brief."
    return [await agent.ask()]


async def edits_its_history(agent):
    agent.edit(0, prose(20))
    return [await agent.ask()]


async def compacts(agent):
    asked = await agent.ask("Summarise this conversation.", summary := Said(prose(30)))
    agent.history[:] = [User(f"What happened so far:\n{summary.text}"), Said("Noted.")]
    return [asked, await agent.ask()]


@pytest.mark.parametrize(
    ("move", "verdict"),
    [
        (appends, "append"),
        (retries_after_a_failure, "retry"),
        (regenerates, "retry"),
        (changes_its_instructions, "bust"),
        (edits_its_history, "bust"),
        (compacts, "compaction"),
    ],
)
@pytest.mark.parametrize("calls_tools", [False, True], ids=["chat", "tool loop"])
async def test_a_conversation_without_an_id_is_held_to_its_budget(deployment, calls_tools, move, verdict):
    async with deployment(limits=budget_for(7)) as replicas:
        agent = spender(replicas)
        turns = await agent.steps(4) if calls_tools else [await agent.ask() for _ in range(4)]
        turns += await move(agent)
        assert turns[-1]["verdict"] == verdict
        turns += [await agent.ask() for _ in range(7 - len(turns))]
        assert [turn["status"] for turn in turns] == [200] * 7
        assert is_over_budget(await agent.ask())


@pytest.mark.parametrize("named", [{}, {"x-prefixwatch-conversation": "job"}], ids=["opencode's ids", "and our own"])
async def test_sub_agents_of_any_depth_share_the_budget(deployment, named):
    """In opencode each sub-agent has a session of its own, and names only the session that started it."""
    async with deployment(limits=budget_for(4)) as replicas:

        def session(own, parent=None):
            ids = {"x-opencode-session-id": own} | ({"x-opencode-parent-session-id": parent} if parent else {})
            return spender(replicas, named | ids)

        line = [
            session("main"),
            session("child", "main"),
            session("grandchild", "child"),
            session("last", "grandchild"),
        ]
        turns = [await agent.ask() for agent in line]
        assert {(turn["status"], turn["family"]) for turn in turns} == {(200, turns[0]["family"])}
        assert [is_over_budget(await agent.ask()) for agent in line] == [True] * 4
        assert (await spender(replicas, {"x-opencode-session-id": "stranger"}).ask())["status"] == 200
