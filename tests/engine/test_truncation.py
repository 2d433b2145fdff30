"""Truncation is never silent, and never busts."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixwatch._text.tokens import count_tokens
from prefixwatch._text.truncate import MINIMUM_CAP, truncate
from tests.support.agent import Agent, picked, prose, rules_of
from tests.support.delivery import Engine
from tests.support.wires import ANTHROPIC, CHAT, RESPONSES, Result, Said, User, call

LIMITS = {"item_max_tokens": 3000, "item_action": "truncate"}
LOG = "".join(f"line {number}: naïve 世界 🙂\n" for number in range(1000))
CUT = re.compile(rb'"Warning: truncated output(?:[^"\\]|\\.)*"')


@settings(max_examples=40)
@given(st.text(min_size=1, max_size=40), st.integers(MINIMUM_CAP, 400))
def test_a_cut_fits_its_cap_and_keeps_both_ends(piece, cap):
    text = f"{piece} " * 500
    head, tail = re.split(r"\n\[… \d+ characters truncated …\]\n", truncate(text, cap).partition("\n")[2])
    assert count_tokens(truncate(text, cap)) <= cap
    assert text.startswith(head)
    assert text.endswith(tail)


def test_the_wording_of_a_cut_is_fixed_because_live_prompts_hold_it():
    assert truncate("one two three\n" * 100, 64) == (
        "Warning: truncated output (original: 400 tokens, 100 lines)\n"
        + ("one two three\n" * 100)[:69]
        + "\n[… 1262 characters truncated …]\n"
        + ("one two three\n" * 100)[-69:]
    )


async def test_only_the_result_changes_and_the_same_way_on_every_turn(wire):
    async with Engine(limits=LIMITS) as engine:
        agent = Agent(wire, engine)
        turn = await agent.read(LOG)
        (cut,) = CUT.findall(engine.forwarded)
        assert engine.forwarded.replace(cut, json.dumps(LOG).encode()) == agent.last.body
        text = json.loads(cut)
        assert text.startswith(f"Warning: truncated output (original: {count_tokens(LOG)} tokens, 1000 lines)\nline 0:")
        assert text.endswith("line 999: naïve 世界 🙂\n")
        assert 2900 < turn["ledger"]["tool_results"] == count_tokens(text) <= 3000
        assert rules_of(turn)["item"] == "truncated"

        for _ in range(3):
            assert picked(await agent.read(prose(2500)), "verdict", "status") == ("append", 200)
            assert CUT.findall(engine.forwarded) == [cut]
    async with Engine(limits=LIMITS) as replica:
        await replica.deliver(agent.last)
        assert CUT.findall(replica.forwarded) == [cut]


async def test_equal_results_in_a_body_with_odd_spacing_are_each_cut():
    async with Engine(limits=LIMITS) as engine:
        agent = Agent(CHAT, engine)
        asked = call()
        agent.history += [User("half \ud83d"), asked, Result(asked, LOG), asked, Result(asked, LOG)]
        sent = agent.exchange(Said("Done."))
        body = json.dumps(json.loads(sent.body), indent=3, separators=(" ,", " :  ")).encode()
        await engine.deliver(sent._replace(body=body))
        first, second = CUT.findall(engine.forwarded)
        assert first == second
        assert engine.forwarded.replace(first, json.dumps(LOG).encode()) == body


async def test_an_image_in_a_cut_result_stays():
    image = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}

    def in_blocks(body):
        if (block := body["messages"][-1]["content"][0])["type"] == "tool_result":
            block["content"] = [{"type": "text", "text": LOG}, image, {"type": "text", "text": "the end"}]

    async with Engine(limits=LIMITS) as engine:
        agent = Agent(ANTHROPIC, engine)
        agent.rewrite = in_blocks
        assert (await agent.read())["ledger"]["tool_results"] <= 3000
        text, kept = json.loads(engine.forwarded)["messages"][-1]["content"][0]["content"]
        assert text["text"].endswith("the end")
        assert kept == image


@pytest.mark.parametrize(("shadow", "action"), [(False, "refused"), (True, "would_refuse")])
async def test_other_items_are_never_cut(shadow, action):
    async with Engine(limits=LIMITS, rules={"shadow": shadow}) as engine:
        assert rules_of(await Agent(CHAT, engine).ask(LOG)) == {"item": action}


@pytest.mark.parametrize(
    "blocks",
    [
        [{"type": "text", "text": LOG}, {"type": "tool_reference", "tool_name": "search"}],
        [{"type": "document", "source": {"type": "text", "data": prose(1000)}}, {"type": "text", "text": LOG}],
        [{"type": "text", "text": "Found:"}, {"type": "document", "source": {"type": "text", "data": LOG}}],
    ],
    ids=["reference", "short document", "long document"],
)
async def test_only_text_is_cut_and_the_whole_fits(blocks):
    async with Engine(limits=LIMITS) as engine:
        agent = Agent(ANTHROPIC, engine)
        agent.history += [User("Go."), asked := call(), Result(asked, "")]
        agent.rewrite = lambda body: body["messages"][-1]["content"][0].update(content=blocks)
        turn = await agent.turn()
        assert (turn["status"], rules_of(turn)["item"]) == (200, "truncated")


async def test_a_result_with_no_text_of_its_own_is_refused():
    async with Engine(limits=LIMITS) as engine:
        agent = Agent(RESPONSES, engine)
        found = {"type": "tool_search_output", "call_id": "c", "tools": [{"name": "a", "description": LOG}]}
        agent.rewrite = lambda body: body["input"].append(found)
        assert picked(await agent.ask(), "verdict", "status") == ("new", 400)


async def test_in_shadow_nothing_is_cut():
    async with Engine(limits=LIMITS, rules={"shadow": True}) as engine:
        agent = Agent(CHAT, engine)
        assert rules_of(await agent.read(LOG))["item"] == "would_truncate"
        assert engine.forwarded == agent.last.body
