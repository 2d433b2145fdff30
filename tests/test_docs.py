"""The manual says what the code does."""

import re
from pathlib import Path
from typing import get_args

import pytest

from prefixwatch._cache import fixes
from prefixwatch._lineage.breaks import Cause
from prefixwatch._model.turn import Outcome, Verdict
from tests.support.agent import Agent, picked, tool
from tests.support.wires import CHAT, Result, Said, User, call

ROOT = Path(__file__).parents[1]
CAUSES = (ROOT / "docs" / "causes.md").read_text()


def section_on(cause):
    return re.search(rf"### `{cause}`\n(.*?)\n#", CAUSES, re.DOTALL)[1]


@pytest.mark.parametrize("cause", get_args(Cause))
async def test_the_example_of_a_cause_has_that_cause(engine, cause):
    lines = re.findall(r"^([-+ ])(\w+): (.*)$", section_on(cause), re.MULTILINE)
    agent, asked = Agent(CHAT, engine), call()
    tools = {name: tool(name) for _, kind, name in lines if kind == "tool"}
    entries = {"user": lambda text: [User(text)], "assistant": lambda text: [Said(text)]}
    entries["result"] = lambda text: [asked, Result(asked, text)]

    def send_the_side(sign):
        side = [(kind, text) for mark, kind, text in lines if mark in (sign, " ")]
        agent.tools = [tools[text] for kind, text in side if kind == "tool"]
        agent.instructions = next((text for kind, text in side if kind == "system"), agent.instructions)
        agent.history = [entry for kind, text in side if kind in entries for entry in entries[kind](text)]

    send_the_side("-")
    await agent.turn(reply := call())
    send_the_side("+")
    agent.history += [reply, Result(reply, "ok")]
    assert picked(await agent.turn(), "verdict", "cause") == ("bust", cause)


@pytest.mark.parametrize("cause", get_args(Cause))
def test_the_fixes_of_a_cause_are_the_ones_given(cause):
    def line(section, profile, fix):
        cache = f", with the `{profile}` cache" if profile else ""
        return f"In `{section}`{cache}: {fix}" if section else fix

    given = [line(*row[1:]) for row in fixes.CAUSE_FIXES if row[0] == cause]
    assert re.findall(r"^- (.*)$", section_on(cause), re.MULTILINE) == given


def test_every_verdict_outcome_reason_and_note_has_its_row():
    sentences = dict.fromkeys((*get_args(Verdict), *get_args(Outcome)), "") | fixes.REASON_FIXES | fixes.NOTES
    assert [
        name for name, end in sentences.items() if not re.search(rf"\| `{name}` .*{re.escape(end)} \|", CAUSES)
    ] == []


async def test_every_field_of_a_turn_is_in_the_reference(engine):
    def names(value):
        if isinstance(value, dict):
            yield from value
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from names(inner)

    agent = Agent(CHAT, engine)
    await agent.warm_up()
    agent.tools.reverse()
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert {name for name in names(await agent.ask()) if f"`{name}`" not in reference} == set()


@pytest.mark.parametrize("page", [ROOT / "README.md", *(ROOT / "docs").glob("*.md")], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]


def test_every_kind_of_waste_has_its_row():
    rows = re.findall(r"^\| `(\w+)` \| .* \| (.*) \|$", (ROOT / "docs/waste.md").read_text(), re.MULTILINE)
    assert dict(rows) == {kind: fix.format(place="PLACE") for kind, fix in fixes.WASTE_FIXES.items()}
