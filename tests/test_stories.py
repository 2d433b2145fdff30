"""The context rules, told as what happens to an agent behind a running proxy."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.support.agent import Agent, prose, rules_of
from tests.support.chance import chance
from tests.support.delivery import Remote
from tests.support.wires import ANTHROPIC, RESPONSES, Result, Said, User, call

STRICT = tomllib.loads((Path(__file__).parents[1] / "config" / "strict.toml").read_text())


def git_status(*changed):
    lines = "".join(f" M {path}\n" for path in changed)
    return User(f"<environment_context>\nOn branch main\n{lines}</environment_context>")


@pytest.fixture
async def coder(provider, start_proxy):
    """A coding agent, two tool calls into its task, under the strict rules."""
    agent = Agent(RESPONSES, Remote(provider, await start_proxy(**STRICT)))
    agent.history += [User(f"Project notes: indent with tabs. {prose(200)}"), git_status()]
    assert rules_of(await agent.warm_up()) == {}
    return agent


async def test_git_status_rewritten_every_turn_is_churn(coder):
    coder.instructions += "\nOn branch main\n M parser.py"
    turn = await coder.ask()
    assert rules_of(turn) == {"churn": "refused"}
    assert b"append the update as a new message" in turn["body"]


async def test_git_status_appended_passes(coder):
    for changed in (["parser.py"], ["parser.py", "lexer.py"]):
        coder.history.append(git_status(*changed))
        turn = await coder.ask()
        assert (turn["verdict"], rules_of(turn)) == ("append", {})


async def test_a_reminder_of_an_unregistered_kind_is_refused(coder):
    turn = await coder.ask("<todo_reminder>Two tasks are still open.</todo_reminder>")
    assert rules_of(turn) == {"unregistered": "refused"}
    assert b"Add it to rules.fragments" in turn["body"]


async def test_a_whole_file_injected_with_no_cap_breaks_the_item_limit(coder):
    turn = await coder.ask(f"The open file is:\n{prose(14_000)}")
    assert rules_of(turn) == {"item": "refused"}
    assert turn["headers"]["x-prefixwatch-limit"] == "item"


async def test_the_same_file_capped_passes(coder):
    turn = await coder.ask(f"<system-reminder>The open file begins:\n{prose(14_000)[:4000]}…</system-reminder>")
    assert (turn["verdict"], rules_of(turn)) == ("append", {})


async def test_an_instruction_file_edited_in_place_rewrites_history(coder):
    coder.edit(0, coder.history[0].text.replace("tabs", "spaces"))
    turn = await coder.ask()
    assert rules_of(turn) == {"rewrite": "refused"}
    assert turn["path"] == "/input/0/content/0/text"


WINDOW = 8000


@pytest.fixture
def sources():
    """Thirty texts, three of them long."""
    sizes = {number: 3000 if number in (8, 17, 26) else chance.randint(350, 700) for number in range(1, 31)}
    return [f"Source {number}. {prose(size)}" for number, size in sizes.items()]


@pytest.fixture
async def researcher(provider, start_proxy):
    agent = Agent(
        ANTHROPIC, Remote(provider, await start_proxy(limits={"window_tokens": WINDOW})), instruction_tokens=60
    )
    agent.tools = agent.tools[:1]
    await agent.ask("Read all thirty sources, then report.", call(source=1))
    return agent


async def read_source(agent, sources, number):
    agent.history.append(Result(agent.history[-1], sources[number - 1]))
    return await agent.turn(call(source=number + 1))


async def test_a_research_agent_is_refused_at_the_first_request_that_does_not_fit(researcher, sources, provider):
    for number in range(1, 31):
        turn = await read_source(researcher, sources, number)
        if turn["status"] != 200:
            break
        assert turn["tokens"]["input"] <= WINDOW
    assert researcher.size() > WINDOW
    assert len(provider.received) == number  # the question, and every source before this one
    message = json.loads(turn["body"])["error"]["message"]
    assert message.startswith("prompt is too long")
    assert "Tool results are 9" in message


async def test_with_a_compaction_step_it_reads_all_thirty_and_no_omission_goes_unmarked(researcher, sources, provider):
    verdicts = []
    for number in range(1, 31):
        turn = await read_source(researcher, sources, number)
        if turn["status"] != 200:
            pending = researcher.history[-2:]
            notes = f"Sources 1 to {number - 1} are omitted from here on. They said: {prose(150)}"
            assert (await researcher.ask("Summarise the conversation so far.", Said(notes)))["status"] == 200
            researcher.history[:] = [User(notes), *pending]
            turn = await researcher.turn(call(source=number + 1))
            assert turn["verdict"] == "compaction"
            assert turn["compaction"]["tokens_before"] > WINDOW >= turn["compaction"]["tokens_after"]
        assert turn["status"] == 200
        verdicts.append(turn["verdict"])

        seen = provider.received[-1].body.decode()
        assert sources[number - 1] in seen
        omitted = [earlier for earlier in range(1, number) if sources[earlier - 1] not in seen]
        assert not omitted or f"Sources 1 to {omitted[-1]} are omitted" in seen
    assert set(verdicts) == {"append", "compaction"}
