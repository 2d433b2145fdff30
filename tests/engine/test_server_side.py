"""What the provider does on its own side: it edits, compacts, routes, holds history and has defaults."""

import json

import pytest
from aiohttp import web

from tests.support import raw
from tests.support.agent import Agent, picked, prose
from tests.support.raw import MARKED, assistant, chat_reply, chat_usage, claude_reply, claude_usage, exchange, user
from tests.support.wires import ANTHROPIC, CHAT, GEMINI, RESPONSES, Call, Result


class Talk:
    """A conversation whose replies a test writes itself. It opens with 4,000 tokens."""

    def __init__(self, engine, path, model, **fields):
        self.engine, self.path, self.fields, self.messages = (
            engine,
            path,
            {"model": model} | fields,
            [user(prose(4000))],
        )

    async def turn(self, reply, said=None, then=None):
        turn = await self.engine.deliver(exchange(self.path, self.fields | {"messages": self.messages}, reply))
        said = said or (reply["choices"][0]["message"] if "choices" in reply else assistant(*reply["content"]))
        self.messages += [said, then or user(prose(20))]
        return turn


async def test_context_editing_is_a_server_edit(engine):
    talk = Talk(engine, raw.MESSAGES_PATH, raw.CLAUDE, **MARKED)
    await talk.turn(claude_reply(claude_usage(0, written=4000), prose(30)))
    edits = {"applied_edits": [{"type": "clear_tool_uses_20250919", "cleared_input_tokens": 1000}]}
    turn = await talk.turn(claude_reply(claude_usage(0, written=3000), "Done.", context_management=edits))
    assert picked(turn, "verdict", "reason", "notes") == ("append", "server_edit", ["context_edited"])
    assert "clear_at_least" in turn["fix"]


async def test_a_template_that_drops_old_reasoning_is_a_server_edit(engine):
    talk, call = (
        Talk(engine, raw.CHAT_PATH, "house-7b"),
        {"id": "call_1", "function": {"name": "ls", "arguments": "{}"}},
    )
    thinking = {"role": "assistant", "reasoning_content": prose(1500), "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "call_1", "content": prose(1000)}
    await talk.turn({"choices": [{"message": thinking}], "usage": chat_usage(4000)}, then=result)
    await talk.turn(chat_reply(chat_usage(6520, 4000), prose(30)))
    turn = await talk.turn(chat_reply(chat_usage(5080, 4000)))
    assert picked(turn, "verdict", "reason", "notes") == ("append", "server_edit", ["reasoning_stripped"])
    assert "chat template" in turn["fix"]


async def test_a_server_that_silently_cuts_the_prompt_is_a_server_edit(engine):
    talk = Talk(engine, raw.CHAT_PATH, "house-7b")
    await talk.turn(chat_reply(chat_usage(4000), prose(30)), then=user(prose(2000)))
    turn = await talk.turn(chat_reply(chat_usage(4096, 4)))
    assert picked(turn, "reason", "notes") == ("server_edit", ["prompt_cut"])
    assert "num_ctx" in turn["fix"]


async def test_compaction_on_the_server_loses_nothing(engine):
    talk = Talk(
        engine, raw.MESSAGES_PATH, raw.CLAUDE, context_management={"edits": [{"type": "compact_20260112"}]}, **MARKED
    )
    await talk.turn(claude_reply(claude_usage(0, written=4000), prose(30)))
    passes = [claude_usage(50, read=4000, type="compaction"), claude_usage(0, written=300, type="message")]
    summary = {"type": "compaction", "content": prose(250)}
    compacting = await talk.turn(claude_reply(claude_usage(0, written=300, iterations=passes), summary, prose(30)))
    after = await talk.turn(claude_reply(claude_usage(0, read=300, written=60), "Done."))
    assert picked(compacting["compaction"], "tokens_before", "tokens_after") == (4050, 300)
    assert not any(turn["lost_usd"] or turn["verdict"] == "bust" for turn in (compacting, after))


@pytest.mark.parametrize(("host", "reason"), [("Together", "routing"), ("Fireworks", "provider")])
async def test_another_host_behind_an_aggregator_is_routing(engine, host, reason):
    talk = Talk(engine, raw.CHAT_PATH, "vendor/house-7b")
    await talk.turn(chat_reply(chat_usage(4000), prose(30), provider="Fireworks"))
    assert (await talk.turn(chat_reply(chat_usage(4060), provider=host)))["reason"] == reason


async def test_xais_affinity_header_is_routing(engine):
    agent = Agent(CHAT, engine, headers={"x-grok-conv-id": "one"})
    await agent.warm_up()
    assert (await agent.fork(x_grok_conv_id="two").ask(read=0))["reason"] == "routing"


@pytest.mark.parametrize(("model", "reason"), [("qwen3-max", "no_breakpoint"), ("qwen3-32b", "provider")])
async def test_alibabas_own_models_need_markers(engine, model, reason):
    agent = Agent(CHAT, engine)
    agent.model = model
    await agent.warm_up()
    assert (await agent.ask(read=0))["reason"] == reason


async def test_a_url_that_is_signed_again_is_volatile_and_its_signature_is_not_shown(engine):
    def image(signature):
        url = f"https://files.example.com/scan.png?X-Amz-Expires=900&X-Amz-Signature={signature}"
        return {"type": "image_url", "image_url": {"url": url}}

    talk = Talk(engine, raw.CHAT_PATH, "gpt-4.1")
    talk.messages[0]["content"].insert(0, image("abcdefabcdef"))
    await talk.turn(chat_reply(chat_usage(4800), prose(30)))
    talk.messages[0]["content"][0] = image("fedcbafedcba")
    turn = await talk.turn(chat_reply(chat_usage(4860)))
    assert picked(turn, "cause", "path") == ("volatile", "/messages/0/content/0")
    assert "X-Amz-Signature=" in turn["changes"][0]["after"]
    assert "fedcba" not in json.dumps(turn)


@pytest.mark.parametrize(
    ("wire", "model", "setting", "verdict"),
    [
        (RESPONSES, "gpt-5", {"reasoning": {"effort": "medium"}}, "append"),
        (RESPONSES, "gpt-5.2", {"reasoning": {"effort": "medium"}}, "bust"),
        (RESPONSES, "gpt-5.5", {"image": {"context_compression": "auto"}}, "append"),
        (CHAT, "gpt-oss-120b", {"reasoning_effort": "medium"}, "append"),
        (ANTHROPIC, raw.CLAUDE, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": False}}, "append"),
        (CHAT, "gpt-5.2", {"reasoning_effort": "none"}, "append"),
        (ANTHROPIC, "claude-opus-4-8", {"output_config": {"effort": "high"}}, "append"),
        (ANTHROPIC, "claude-opus-5-5", {"output_config": {"effort": "high"}}, "bust"),
        (ANTHROPIC, "claude-opus-5-5", {"output_config": {"effort": "medium"}}, "append"),
        (ANTHROPIC, "claude-sonnet-5", {"thinking": {"type": "adaptive"}}, "append"),
        (ANTHROPIC, "claude-sonnet-5", {"thinking": {"type": "disabled"}}, "bust"),
        (ANTHROPIC, raw.CLAUDE, {"output_config": {"format": {"type": "json_schema", "schema": {}}}}, "bust"),
    ],
)
async def test_stating_a_default_is_no_bust_and_leaving_it_is_one(engine, wire, model, setting, verdict):
    agent = Agent(wire, engine)
    agent.model = model
    await agent.warm_up()
    agent.extra = setting
    stated = await agent.ask()
    agent.extra = {}
    assert (stated["verdict"], (await agent.ask())["verdict"]) == (verdict, verdict)


@pytest.mark.parametrize(
    ("setting", "verdict"),
    [({"toolConfig": {"toolChoice": {"auto": {}}}}, "append"), ({"outputConfig": {"effort": "low"}}, "bust")],
)
async def test_converse_has_its_own_names_for_the_settings(engine, setting, verdict):
    first, *later = [user({"text": prose(2000)}), assistant({"text": prose(40)}), user({"text": "And?"})]
    await engine.deliver(exchange(raw.CONVERSE_PATH, {"messages": [first]}, {"output": {"message": later[0]}}))
    turn = await engine.deliver(exchange(raw.CONVERSE_PATH, {"messages": [first, *later]} | setting))
    assert turn["verdict"] == verdict


async def test_turning_citations_on_loses_the_instructions(engine):
    talk = Talk(engine, raw.MESSAGES_PATH, raw.CLAUDE, **MARKED)
    document = {"type": "document", "source": {"type": "text", "data": "A page."}, "citations": {"enabled": True}}
    await talk.turn(claude_reply(claude_usage(0, written=4000), prose(30)), then=user(document))
    turn = await talk.turn(claude_reply(claude_usage(0, written=4100), "Done."))
    assert picked(turn, "verdict", "changed", "path") == ("bust", ["settings"], "/messages/2/content/0")


async def test_a_call_that_the_model_gave_no_id_may_get_one(engine):
    agent = Agent(GEMINI, engine)
    await agent.ask(reply=Call("read_file", {"path": "a.py"}, ""))
    agent.history[-1] = named = agent.history[-1]._replace(id="made-up-by-the-client")
    agent.history.append(Result(named, "ok"))
    assert picked(await agent.turn(), "verdict", "notes") == ("append", [])


async def test_a_server_with_large_cache_blocks_is_told_its_setting(engine):
    agent, turns = Agent(CHAT, engine, instruction_tokens=4500), []
    agent.model = "house-7b"
    await agent.ask()
    for _ in range(4):
        turns.append(await agent.ask(prose(900), read=agent._cached // 2048 * 2048))
    assert picked(turns[-1], "outcome", "notes", "cache_block") == ("hit", ["large_cache_blocks"], 2048)


async def test_text_that_the_provider_adds_does_not_count_towards_gpt_5_6s_minimum(engine):
    talk = Talk(engine, raw.CHAT_PATH, "gpt-5.6-sol")
    talk.messages = [user(prose(20))]
    await talk.turn(chat_reply(chat_usage(1570), prose(30)))
    assert (await talk.turn(chat_reply(chat_usage(1690))))["outcome"] == "cold"


@pytest.mark.parametrize(("short_by", "outcome"), [(850, "hit"), (1500, "miss")])
async def test_gemini_leaves_the_end_of_a_prompt_out_of_its_cache(engine, short_by, outcome):
    agent = Agent(GEMINI, engine, instruction_tokens=4500)
    size = (await agent.ask())["tokens"]["input"]
    assert (await agent.ask(read=size - short_by))["outcome"] == outcome


async def test_a_replayed_reply_is_predicted_to_be_read_where_replies_are_cached(engine):
    talk = Talk(engine, raw.CHAT_PATH, "deepseek-chat")
    await talk.turn(chat_reply(chat_usage(4000, completion_tokens=300), prose(300)))
    assert (await talk.turn(chat_reply(chat_usage(4330, 4224))))["tokens"]["predicted_read"] == 4224


async def test_an_entry_that_ends_before_the_prompt_has_the_size_that_was_reported(engine):
    talk = Talk(engine, raw.MESSAGES_PATH, raw.CLAUDE, system=[{"type": "text", "text": prose(2000), **MARKED}])
    await talk.turn(claude_reply(claude_usage(4000, written=2750), prose(30)))
    assert (await talk.turn(claude_reply(claude_usage(4060, read=2750), "Done.")))["tokens"]["predicted_read"] == 2750


async def test_a_thread_is_followed_from_reply_to_reply(engine):
    def sent(thread, reply_id, **more):
        body = {"model": raw.CLAUDE, "thread": thread, "messages": [user(prose(20))]} | more
        return exchange(raw.MESSAGES_PATH, body, claude_reply(claude_usage(3000), prose(30), id=reply_id))

    await engine.deliver(sent({"type": "create"}, "msg_1", system=prose(3000)))
    followed = await engine.deliver(sent({"type": "continue", "previous_message_id": "msg_1"}, "msg_2"))
    unseen = await engine.deliver(sent({"type": "continue", "previous_message_id": "msg_0"}, "msg_3"))
    assert (followed["verdict"], followed["ledger"]["instructions"]) == ("append", 3000)
    assert picked(unseen, "verdict", "notes") == ("unknown", ["hidden_history"])


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_interactions_are_followed_and_judged(engine, stream):
    rules, steps = prose(3000), [{"type": "model_output", "content": [{"type": "text", "text": prose(30)}]}]

    def sent(name, read, **more):
        usage = {"total_input_tokens": 3100, "total_cached_tokens": read, "total_output_tokens": 30}
        reply = {"id": name, "status": "completed", "usage": usage}
        events = [
            {"event_type": "step.start", "index": 0, "step": {"type": "model_output"}},
            {"event_type": "step.delta", "index": 0, "delta": steps[0]["content"][0]},
            {"event_type": "interaction.completed", "interaction": reply},
        ]
        body = {"model": "gemini-2.5-flash", "system_instruction": rules, "input": prose(20)} | more
        return exchange(raw.INTERACTIONS_PATH, body, events if stream else reply | {"steps": steps})

    await engine.deliver(sent("one", 0))
    second = await engine.deliver(sent("two", 3090, previous_interaction_id="one"))
    third = await engine.deliver(
        sent("three", 0, previous_interaction_id="two", system_instruction=f"{rules} Be brief.")
    )
    assert picked(second, "dialect", "verdict", "outcome") == ("interactions", "append", "hit")
    assert picked(third, "verdict", "path") == ("bust", "/system_instruction")


async def test_the_compact_endpoint_is_a_turn_and_its_result_opens_a_window(engine):
    agent = Agent(RESPONSES, engine)
    await agent.warm_up()
    summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": "ZW5jcnlwdGVk" * 20}
    reply = {"id": "resp_compact", "output": [summary], "usage": {"input_tokens": agent.size(), "output_tokens": 200}}
    asking = await engine.deliver(exchange("/v1/responses/compact", agent.body(), reply))
    agent.history.clear()
    agent.rewrite = lambda body: body["input"].insert(0, summary)
    after = await agent.ask(read=2700)
    assert (asking["verdict"], after["verdict"]) == ("append", "compaction")
    assert not after["lost_usd"]


@pytest.mark.parametrize("path", ["/chat/completion", "/v1/v1/embeddings"])
async def test_posts_that_pass_unjudged_are_counted_and_a_wrong_base_url_gets_one_hint(
    site, provider, client, caplog, path
):
    async def not_found(_):
        return web.Response(status=404)

    provider.answer = not_found
    for _ in range(2):
        assert (await client.post(site.proxy.url + path, data=b"{}")).status == 404
    assert await site.metric("unjudged_posts_total") == 2
    assert caplog.text.count("Check the agent's base URL") == 1
