"""What holds for any conversation, in every dialect."""

import asyncio
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.agent import Agent, picked, prose
from tests.support.delivery import Engine
from tests.support.wires import Call, Result, Said, User, call

# Markers and stock words are the texts most likely to be mistaken for something else.
TEXTS = st.text(min_size=1, max_size=60) | st.sampled_from(
    ["ok", "Summarise the conversation so far.", "[cleared]", "<system-reminder>x</system-reminder>", "{}", "12:00"]
)
STEPS = st.lists(st.tuples(TEXTS, st.none() | TEXTS), min_size=2, max_size=6)  # input, then an answer or a call
HEADERS = st.sampled_from([{}, {"x-prefixwatch-conversation": "a"}])


async def converse(agent, steps):
    verdicts = []
    for text, answer in steps:
        last = agent.history[-1] if agent.history else None
        agent.history.append(Result(last, text) if isinstance(last, Call) else User(text))
        verdicts.append((await agent.turn(call(query=text) if answer is None else Said(answer)))["verdict"])
    return verdicts


@settings(max_examples=40)
@given(steps=STEPS, headers=HEADERS, stream=st.booleans())
def test_an_append_is_never_a_bust(wire, steps, headers, stream):
    async def story():
        async with Engine() as engine:
            return await converse(Agent(wire, engine, headers=headers, stream=stream, instruction_tokens=20), steps)

    assert asyncio.run(story()) == ["new"] + ["append"] * (len(steps) - 1)


@settings(max_examples=60)
@given(steps=STEPS, headers=HEADERS, data=st.data())
def test_an_edit_to_any_rendered_item_is_found_at_its_own_path(wire, steps, headers, data):
    def changed(text):
        at = int(data.draw(st.floats(0, 1)) * len(text))
        return text[:at] + data.draw(st.characters(codec="utf-8")) + text[at:]

    def edit_something(agent):
        at = data.draw(st.integers(-len(agent.tools) - 1, len(agent.history) - 2))
        if at == -1:
            agent.instructions = changed(agent.instructions)
            return wire.instructions_path
        if at < 0:
            agent.tools[-at - 2]["description"] = changed(agent.tools[-at - 2]["description"])
            return wire.tool_path(-at - 2)
        entry = agent.history[at]
        if isinstance(entry, Call):
            agent.history[at] = entry._replace(arguments={"query": changed(entry.arguments["query"])})
        else:
            agent.edit(at, changed(entry.text))
        return wire.message_path(at, entry)

    async def story():
        async with Engine() as engine:
            agent = Agent(wire, engine, headers=headers, instruction_tokens=20)
            await converse(agent, [*steps, ("Go on.", prose(30))])
            path = edit_something(agent)
            assert picked(await agent.ask(), "verdict", "path") == ("bust", path)

    asyncio.run(story())


FIELDS = """
type text role content parts name id data source function tool_calls index delta usage output item response message
choices candidates cache_control image image_url tool_use tool_result function_call_output call_id additional_tools
tools namespace reasoning system assistant tool functionResponse inlineData content_block_start content_block_delta
content_block message_start response.completed input_tokens prompt_tokens
"""
WORDS = st.sampled_from(FIELDS.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


def damaged(data, value):
    """The value with one part, at any depth, replaced by arbitrary JSON."""
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JSON)
    key = data.draw(st.sampled_from(list(value)) | WORDS if isinstance(value, dict) else st.integers(0, len(value) - 1))
    value[key] = damaged(data, value.get(key) if isinstance(value, dict) else value[key])
    return value


@settings(max_examples=80)
@given(data=st.data(), stream=st.booleans())
def test_no_request_or_reply_makes_the_analysis_fail(wire, data, stream):
    def spoil(document):
        if data.draw(st.integers(0, 7)) == 7:
            at = int(data.draw(st.floats(0, 1)) * len(document))
            return document[:at] + data.draw(st.binary(max_size=8)) + document[at + data.draw(st.integers(0, 3)) :]
        return json.dumps(damaged(data, json.loads(document))).encode()

    def spoil_reply(sent):
        if not stream:
            return spoil(sent.reply)
        lines = sent.reply.split(b"\n")
        at = data.draw(st.sampled_from([at for at, line in enumerate(lines) if line.startswith(b"data: {")]))
        return b"\n".join([*lines[:at], b"data: " + spoil(lines[at][6:]), *lines[at + 1 :]])

    async def story():
        async with Engine(limits={"tool_result_max_tokens": 64, "item_action": "truncate"}) as engine:
            agent = Agent(wire, engine, stream=stream, instruction_tokens=20)
            await agent.read(prose(100))
            agent.history.append(User("Go on."))
            sent = agent.exchange(call(query="x"))
            await engine.deliver(sent._replace(body=spoil(sent.body), reply=spoil_reply(sent)))
            await engine.deliver(sent._replace(reply=spoil_reply(sent)))
            await engine.deliver(sent)
            assert engine.engine.health.analysis_errors == 0

    asyncio.run(story())
