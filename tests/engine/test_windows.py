"""History that the body does not hold, compaction, and openings across conversations."""

import json
import uuid

import pytest

from tests.support.agent import Agent, picked, prose, rules_of
from tests.support.delivery import Engine
from tests.support.wires import ANTHROPIC, CHAT, GEMINI, RESPONSES, Said, User


def chained(agent):
    """Send only the newest message, after the id of the last reply."""
    previous = json.loads(agent.last.reply)["id"]
    agent.rewrite = lambda body: body.update(previous_response_id=previous, input=body["input"][-1:])
    return agent


async def test_a_response_chain_is_followed_for_verdicts_and_for_the_window(engine):
    agent = Agent(RESPONSES, engine)
    await agent.ask(prose(2000))
    for streak in (1, 2):
        turn = await chained(agent).ask(prose(500))
        assert picked(turn, "verdict", "outcome", "stable_streak") == ("append", "hit", streak)
        assert turn["tokens"]["estimated"] == pytest.approx(turn["tokens"]["input"], rel=0.01)
    agent.instructions += " Be brief."
    assert picked(await chained(agent).ask(), "verdict", "path") == ("bust", "/instructions")


@pytest.mark.parametrize(
    ("wire", "hidden"),
    [
        (RESPONSES, {"previous_response_id": "resp_never_seen"}),
        (RESPONSES, {"conversation": "conv_1"}),
        (ANTHROPIC, {"thread": {"type": "continue"}}),
        (GEMINI, {"cachedContent": "cachedContents/1"}),
    ],
)
async def test_hidden_history_is_unknown_and_its_items_are_still_checked(wire, hidden):
    async with Engine(limits={"item_max_tokens": 3000}) as engine:
        agent = Agent(wire, engine)
        agent.extra = hidden
        turn = await agent.ask()
        assert picked(turn, "verdict", "notes", "status") == ("unknown", ["hidden_history"], 200)
        assert turn["ledger"]["fill"] is None
        assert rules_of(await agent.ask(prose(3001))) == {"item": "refused"}


async def compact(agent, keep=0):
    """As a client that nobody has heard of does it."""
    summary, kept = prose(120), agent.history[len(agent.history) - keep :]
    asked = await agent.ask("Write down what matters.", Said(summary))
    agent.history[:] = [User(f"Notes:\n{summary}"), *kept]
    return asked, await agent.ask(read=0)


@pytest.mark.parametrize("keep", [0, 4])
async def test_compaction_is_known_by_its_shape_and_leaves_a_record(engine, wire, keep):
    agent = Agent(wire, engine)
    await agent.warm_up(4)
    asked, turn = await compact(agent, keep)
    assert asked["verdict"] == "append"
    assert picked(turn, "verdict", "reason", "stable_streak") == ("compaction", "compaction", 0)
    assert picked(turn, "conversation", "pattern", "findings") == (asked["conversation"], "once", [])
    sizes = asked["tokens"]["input"], turn["tokens"]["input"]
    assert picked(turn["compaction"], "tokens_before", "tokens_after", "kept_items") == (*sizes, keep)
    assert (await agent.ask())["verdict"] == "append"


async def test_a_known_clients_signal_is_enough(engine):
    agent = Agent(RESPONSES, engine, headers={"session-id": "s", "x-codex-window-id": "s:0"})
    await agent.warm_up()
    agent = agent.fork(x_codex_window_id="s:1")
    agent.history.clear()
    agent.instructions += " Be brief."
    assert picked(await agent.ask(), "verdict", "changed") == ("compaction", ["instructions"])


async def test_compaction_turn_after_turn_is_marked(engine):
    agent = Agent(CHAT, engine)
    await agent.warm_up()
    assert [(await compact(agent))[1]["pattern"] for _ in range(3)] == ["once", "repeated", "repeated"]


async def test_a_stock_acknowledgement_does_not_hide_the_next_compaction(engine):
    agent = Agent(CHAT, engine)
    for _ in range(2):
        await agent.warm_up()
        await agent.ask("Write down what matters.", summary := Said(prose(120)))
        agent.history[:] = [User(summary.text), Said("Noted.")]
        assert (await agent.ask())["verdict"] == "compaction"


async def openings(engine, varying, read=0):
    template, turns = Agent(CHAT, engine), []
    for _ in range(4):
        agent = template.fork()
        agent.instructions = f"Your folder is {varying()}. {template.instructions}"
        turns.append(await agent.ask(read=read))
    assert {turn["verdict"] for turn in turns} == {"new"}
    return [turn["opening"] for turn in turns[1:]]


async def test_openings_that_differ_by_a_generated_value_are_reported_with_the_spot(engine):
    second, third, _ = await openings(engine, lambda: f"/tmp/{uuid.uuid4()}")
    assert second == {"shared": False, "change": None}  # one difference could be a date rolling over
    assert picked(third["change"], "section", "cause", "path") == ("instructions", "volatile", "/messages/0/content")
    assert third["change"]["after"].startswith("Your folder is /tmp/")


@pytest.mark.parametrize(("read", "lost"), [(0, 2500), (2816, 0)])
async def test_an_opening_loses_no_more_than_the_provider_failed_to_read(engine, read, lost):
    *_, last = await openings(engine, uuid.uuid4, read)
    assert last["change"]["lost_tokens"] == pytest.approx(lost, abs=50)


async def test_equal_openings_are_shared(engine):
    assert await openings(engine, lambda: "/work") == [{"shared": True, "change": None}] * 3


async def test_openings_that_really_differ_are_left_alone(engine):
    assert await openings(engine, lambda: prose(6)) == [None] * 3
