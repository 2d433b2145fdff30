"""Fragments, the review gate, and stopping a bust."""

import pytest

from tests.support.agent import Agent, picked, prose, rules_of, tool
from tests.support.delivery import Engine
from tests.support.wires import CHAT


def fragment(tag, tokens):
    return f"<{tag}>\n{prose(tokens)}\n</{tag}>"


@pytest.mark.parametrize(
    ("registered", "text", "rules"),
    [
        ({}, fragment("note", 50), {}),
        ({"note": 100}, fragment("note", 50), {}),
        ({"note": 100}, fragment("note", 150), {"cap": "refused"}),
        ({"note": 100}, fragment("hint", 50), {"unregistered": "warned"}),
        ({"note": 100}, "Why does <hint>this</hint> not render?", {}),
    ],
)
async def test_fragments_are_registered_and_capped(registered, text, rules):
    async with Engine(rules={"fragments": registered}) as engine:
        assert rules_of(await Agent(CHAT, engine).ask(text)) == rules


async def test_each_new_kind_of_large_item_raises_one_review_finding(engine):
    def kinds(turn):
        return [finding["kind"] for finding in turn["findings"] if finding["rule"] == "review"]

    agent = Agent(CHAT, engine)
    agent.tools.append(tool("run_shell") | {"description": prose(1100)})
    assert kinds(await agent.ask()) == ["tool:run_shell"]
    assert kinds(await agent.read(prose(1000))) == []
    assert kinds(await agent.read(prose(1001))) == ["result:read_file"]
    assert kinds(await agent.ask(fragment("memory", 1100))) == ["fragment:memory"]
    assert kinds(await agent.read(prose(2000))) == []
    assert len(kinds(await agent.fork(x_prefixwatch_agent="another").ask())) == 3


@pytest.mark.parametrize(("reviewed", "status"), [([], 400), (["result:read_file"], 200)])
async def test_the_gate_stays_shut_until_a_person_lists_the_kind(reviewed, status):
    async with Engine(rules={"review_action": "refuse", "reviewed": reviewed}) as engine:
        agent = Agent(CHAT, engine)
        assert (await agent.read(prose(1001)))["status"] == status
        assert (await agent.ask())["status"] == status


async def test_a_refused_bust_has_its_diagnosis_as_the_message_and_leaves_no_mark():
    async with Engine(rules={"churn_action": "refuse"}) as engine:
        agent = Agent(CHAT, engine)
        await agent.warm_up()
        agent.tools.reverse()
        assert (await agent.ask())["status"] == (await agent.turn())["status"] == 400
        message = engine.refusal.body["error"]["message"]
        assert "changes its tools (`read_file`) at /tools/0 (reordered)" in message
        assert "Sort the tools" in message
        agent.tools.reverse()
        assert picked(await agent.turn(), "verdict", "stable_streak") == ("append", 4)


async def test_a_bust_below_the_floor_is_not_refused():
    async with Engine(rules={"rewrite_action": "refuse"}) as engine:
        agent = Agent(CHAT, engine)
        await agent.warm_up()
        agent.edit(-2, "[cleared]")
        assert picked(await agent.ask(), "verdict", "status") == ("bust", 200)
