"""Habits of agent frameworks that make one turn look like another: stock text, reused ids and rewritten history."""

import json

import pytest

from tests.support.agent import Agent, picked, prose, tool
from tests.support.wires import ANTHROPIC, CHAT, GEMINI, RESPONSES, Call, Result, Said, User, call

AN_ID = {"x-prefixwatch-conversation": "a"}
DONE = Said("Done.")


@pytest.fixture(params=[{}, AN_ID], ids=["no id", "id"])
def agent(request, engine):
    return Agent(CHAT, engine, headers=request.param, instruction_tokens=50)


async def chat(agent, turns, reply=None):
    for _ in range(turns):
        turn = await agent.ask(reply=reply)
    return turn


async def call_with_preamble(agent):
    """A turn whose reply is the same few words as ever, then a call. Its result is added."""
    preamble, called = Said("Let me look."), call(path=prose(5))
    sent = agent.exchange(called)
    reply = json.loads(sent.reply)
    reply["choices"][0]["message"]["content"] = preamble.text
    agent.history += [preamble, called, Result(called, "ok")]
    return await agent.via.deliver(sent._replace(reply=json.dumps(reply).encode()))


# Finding the parent


async def test_a_stock_preamble_does_not_mix_conversations_up(engine):
    first = Agent(CHAT, engine)
    first.history.append(User("Fix the failing test."))
    agents = [first.fork() for _ in range(3)]
    conversations = [(await call_with_preamble(agent))["conversation"] for agent in agents]
    assert [(await call_with_preamble(agent))["conversation"] for agent in agents] == conversations


async def test_conversations_with_one_opening_and_one_answer_are_each_carried_on(engine, wire):
    first = Agent(wire, engine)
    agents = [first.fork() for _ in range(4)]
    for question, verdict in (("Hi.", "new"), ("What can you do?", "append"), (None, "append")):
        turns = [await agent.ask(question, DONE) for agent in agents]
        assert [turn["verdict"] for turn in turns] == [verdict] * 4
        assert len({turn["conversation"] for turn in turns}) == 4


async def test_a_call_id_made_of_the_tools_name_and_a_counter_proves_nothing(engine):
    first = Agent(CHAT, engine)
    await first.fork().ask(reply=Call("read_file", {"path": "a.py"}, "functions.read_file:0"))
    example = Call("read_file", {"path": "b.py"}, "functions.read_file:0")
    first.history += [User(prose(20)), example, Result(example, "ok")]
    assert (await first.ask())["verdict"] == "new"


async def test_a_first_turn_may_be_another_conversations_opening(engine, wire):
    first = Agent(wire, engine)
    first.history.append(User(prose(300)))
    second = first.fork()
    await first.turn()
    assert (await second.ask())["verdict"] == "new"


@pytest.mark.parametrize("label", ["positive", prose(40)], ids=["short", "long"])
async def test_an_answer_that_repeats_an_example_is_not_held_by_the_next_request(agent, label):
    agent.history += [User("Good film."), Said(label), User("Dull film."), Said("negative")]
    assert [(await agent.fork().ask(reply=Said(label)))["verdict"] for _ in range(3)] == ["new"] * 3


async def test_one_more_example_is_no_reply(agent):
    for label in ("yes", "no", "yes"):
        agent.history += [User(prose(20)), Said(label)]
        assert (await agent.fork().ask(reply=Said("maybe")))["verdict"] == "new"


async def test_a_parent_is_found_behind_many_canned_exchanges(agent):
    await chat(agent, 2)
    for _ in range(5):
        agent.history += [User(prose(20)), Said("Ok.")]
    assert picked(await agent.ask(), "verdict", "stable_streak") == ("append", 2)


@pytest.mark.parametrize(("added", "verdict"), [("", "append"), (" Be brief.", "bust")])
async def test_an_agent_that_is_handed_the_history_back_carries_its_own_turn_on(agent, added, verdict):
    latest = await agent.read()
    other = agent.fork()
    other.tools, other.instructions = [tool("refund")], "Billing desk: settle invoices."
    assert [(await other.ask())["verdict"] for _ in range(5)] == ["new"] + ["append"] * 4
    agent.history, agent.instructions = other.history, agent.instructions + added
    assert picked(await agent.ask(), "verdict", "conversation") == (verdict, latest["conversation"])


async def test_several_messages_may_follow_a_failed_turn(agent):
    await chat(agent, 2)
    await agent.ask(status=500)
    agent.history += [User(prose(10)) for _ in range(5)]
    assert (await agent.turn())["verdict"] == "append"


async def test_keeping_only_the_final_answer_of_a_tool_loop_is_a_bust(agent):
    await agent.read()
    del agent.history[1:3]
    assert (await agent.ask())["verdict"] == "bust"


async def test_a_side_request_may_name_a_previous_response(engine):
    main = Agent(RESPONSES, engine)
    await main.ask()
    previous = json.loads(main.last.reply)["id"]
    main.rewrite = lambda body: body.update(previous_response_id=previous, input=body["input"][-1:])
    title = main.fork()
    title.tools, title.instructions = [], "Write a title of five words for this chat."
    assert [(await one.ask())["verdict"] for one in (title, main)] == ["new", "append"]


async def test_a_template_is_known_by_its_start_when_retrieved_text_follows_on_the_same_line(agent):
    template = "Answer the question from these passages alone, and say so if they do not hold the answer:"
    agent.tools, agent.instructions = [], template + " lorem ipsum dolor sit amet" * 2
    await agent.ask()
    agent.instructions = f"{template} {prose(100)}"
    assert picked(await agent.ask(), "verdict", "changed") == ("bust", ["instructions"])


async def test_an_empty_text_block_makes_no_difference(engine):
    agent = Agent(ANTHROPIC, engine)
    await chat(agent, 2)
    agent.rewrite = lambda body: body["messages"][1]["content"].append({"type": "text", "text": ""})
    assert (await agent.ask())["verdict"] == "append"


async def test_a_first_reply_that_is_rewritten_still_leads_to_its_turn(agent):
    answer = prose(40)
    await agent.ask(reply=Said(f"<think>{prose(40)}</think>{answer}"))
    agent.edit(-1, answer)
    agent.instructions += " Be brief."
    assert picked(await agent.ask(), "verdict", "changed") == ("bust", ["instructions"])


async def test_a_long_stock_answer_in_another_history_proves_nothing(agent):
    refusal, other = Said(prose(40)), agent.fork()
    await agent.ask(reply=refusal)
    other.history += [User(prose(20)), Said(prose(30)), User(prose(20)), refusal]
    assert (await other.ask())["verdict"] == "new"


async def test_a_sub_agent_may_inherit_history_under_instructions_of_its_own(agent):
    await chat(agent, 2)
    other = agent.fork(x_prefixwatch_conversation="b")
    other.instructions += " Report back."
    assert (await other.ask())["verdict"] == "fork"


async def test_a_first_call_without_an_id_is_found_though_the_message_before_it_is_gone(engine):
    agent = Agent(GEMINI, engine)
    agent.history.append(User(prose(20)))
    await agent.ask("The page is blank.", called := Call("read_file", {"path": "a.py"}, ""))
    agent.history[1:] = [called, Result(called, "ok")]
    assert picked(await agent.ask("The page is open."), "verdict", "cause") == ("bust", "removed")


async def test_a_reply_may_be_passed_by_reference(engine):
    agent = Agent(RESPONSES, engine)
    await agent.ask()
    reference = {"type": "item_reference", "id": "msg_" + "a1" * 12}
    agent.rewrite = lambda body: body.update(input=[body["input"][0], reference, body["input"][2]])
    agent.instructions += " Be brief."
    assert (await agent.ask())["verdict"] == "bust"


# Naming the cause


@pytest.mark.parametrize(("start", "cause"), [(0, "slid"), (4, "removed")])
async def test_equal_replies_do_not_hide_what_was_dropped(agent, start, cause):
    await chat(agent, 6, DONE)
    del agent.history[start : start + 4]
    turn = await agent.ask()
    assert (turn["cause"], turn["path"].split("/")[2]) == (cause, str(start + 1))


async def test_a_window_slides_behind_the_task_though_replies_open_alike(agent):
    agent.history.append(User(prose(20)))
    for _ in range(4):
        await call_with_preamble(agent)
    del agent.history[1:4]
    assert picked(await call_with_preamble(agent), "cause", "path") == ("slid", "/messages/2")


async def test_a_window_slides_though_replies_are_rewritten(agent):
    def name_the_speaker(body):
        for message in body["messages"]:
            message["name"] = message["role"]

    agent.rewrite = name_the_speaker
    await chat(agent, 4)
    for _ in range(2):
        del agent.history[:2]
        assert picked(await agent.ask(), "verdict", "cause") == ("bust", "slid")


async def test_a_reminder_that_leaves_the_first_turn_is_removed(agent):
    agent.history.append(User(prose(20)))
    await agent.ask("Remember to be brief.")
    del agent.history[1]
    assert (await agent.ask())["cause"] == "removed"


async def test_a_placeholder_may_be_longer_than_the_result(agent):
    await agent.read("ok")
    agent.edit(2, "[old output masked]")
    assert (await agent.ask())["cause"] == "pruned"


# Telling a compaction from a sliding window

NOTICE = "[Some older messages were removed from this conversation to save space. Ask if you need one of them again.]"
LONG = prose(100)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (prose(20), NOTICE),
        (f"<memory>{prose(40)}</memory>", f"<memory>{prose(40)}</memory>"),
        (LONG, f"{LONG} Thanks."),
    ],
    ids=["notice", "same tag", "same start"],
)
async def test_not_every_text_in_the_place_of_old_messages_is_a_summary(agent, before, after):
    await agent.ask(before)
    await chat(agent, 5)
    agent.history[:5] = [User(after)]
    assert (await agent.ask())["verdict"] == "bust"


async def test_a_sliding_window_with_retrieved_text_in_the_last_question_is_no_compaction(agent):
    verdicts = []
    for _ in range(6):
        del agent.history[:-4]
        question = prose(25)
        verdicts.append((await agent.ask(f"{prose(200)} {question}"))["verdict"])
        agent.edit(-2, question)
    assert verdicts == ["new"] + ["bust"] * 5


async def test_equal_replies_do_not_hide_a_compaction(agent):
    await chat(agent, 6, DONE)
    agent.history[:8] = [User(prose(100))]
    assert (await agent.ask())["verdict"] == "compaction"


async def test_a_summary_may_be_added_to_the_instructions(agent):
    agent.instructions += prose(200)
    await chat(agent, 6)
    agent.instructions += f"\n\nSummary of the earlier conversation:\n{prose(100)}"
    del agent.history[:8]
    assert picked(await agent.ask(), "verdict", "changed") == ("compaction", ["instructions"])


async def test_a_new_task_that_asks_for_a_summary_is_not_one(agent):
    await chat(agent, 3)
    agent.history.clear()
    assert (await agent.ask("Please summarise the history of Rome."))["verdict"] == "new"


async def test_the_second_request_for_a_summary_is_a_side_request_too(agent):
    await chat(agent, 2)
    for _ in range(2):
        await chat(agent, 4)
        side = agent.fork()
        side.tools, side.instructions = [], "Condense what follows for a colleague."
        assert (await side.ask("Go."))["verdict"] == "new"
        agent.history[:] = [User(side.history[-1].text)]
        assert (await agent.ask())["verdict"] == "compaction"


async def test_a_summary_that_grows_is_a_compaction_each_time(agent):
    await chat(agent, 5)
    notes = prose(100)
    for _ in range(3):
        notes += prose(30)
        agent.history[:-6] = [User(notes)]
        assert (await agent.ask())["verdict"] == "compaction"


async def test_the_request_for_a_summary_and_its_reply_may_be_all_that_is_kept(agent):
    await chat(agent, 4)
    await agent.ask("Summarise our conversation.")
    del agent.history[:-2]
    assert (await agent.ask())["verdict"] == "compaction"


@pytest.mark.parametrize("task", ["Do this:\n{reply}", "Read the git history and return a summary of it."])
async def test_a_sub_agents_task_is_no_summary(agent, task):
    await chat(agent, 3)
    worker = agent.fork()
    worker.instructions, worker.history = "You carry out one task.", []
    assert (await worker.ask(task.format(reply=agent.history[-1].text)))["verdict"] == "new"


async def test_a_labelled_summary_opens_a_window_though_nothing_leads_to_the_old_one(agent):
    await agent.read()
    side = agent.fork()
    side.tools, side.instructions, side.history = [], "Shorten what follows for a colleague.", []
    await side.ask("The agent read a file.")
    agent.history[:] = [User(f"Summary of the conversation:\n{side.history[-1].text}")]
    assert (await agent.turn())["verdict"] == "compaction"


async def test_a_summary_may_be_added_to_the_task(agent):
    await agent.ask(LONG)
    await chat(agent, 5)
    agent.history[:5] = [User(f"{LONG}\n{prose(100)}")]
    assert (await agent.ask())["verdict"] == "compaction"
