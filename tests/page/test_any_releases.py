"""Whatever an agent's habits, a comparison of two of its releases invents no change and hides none."""

from typing import NamedTuple

import pytest

from prefixwatch._report.differences import differences
from tests.support.agent import Agent, prose, tool
from tests.support.chance import chance
from tests.support.delivery import Engine
from tests.support.wires import ANTHROPIC, CHAT, GEMINI, RESPONSES

FOR_EACH_TURN = ["clock", "shuffle", "counter", "turn number"]
FOR_EACH_CONVERSATION = ["user", "account"]
FROM_A_STOCK = ["regular user", "notes"]


class Kind(NamedTuple):
    """One of the agent's templates."""

    text: str
    limit: int = 50
    model: str = ""
    tool_text: str = "Refunds an order."


def sentences(count):
    return "".join(f"{prose(12)}.\n" for _ in range(count))


CHANGES = {
    "number": ("instructions edited", lambda kind: kind._replace(limit=500)),
    "word": ("instructions edited", lambda kind: kind._replace(text=kind.text.replace("politely", "briefly"))),
    "sentence": ("instructions edited", lambda kind: kind._replace(text=kind.text + "Never guess.\n")),
    "tool": ("tools edited", lambda kind: kind._replace(tool_text="Refunds a part of an order.")),
    "model": ("model edited", lambda kind: kind._replace(model="-001")),
    "dropped": ("templates removed", lambda _: None),
}


class Application:
    def __init__(self):
        self.wire = chance.choice([ANTHROPIC, CHAT, RESPONSES, GEMINI])
        self.habits = chance.sample(FOR_EACH_TURN + FOR_EACH_CONVERSATION + FROM_A_STOCK, chance.randrange(3))
        self.chats, self.turns = chance.choice([1, 3]), chance.choice([2, 3])
        self.tools = [tool(name, prose(9)) for name in "abcde"]
        self.preamble = sentences(chance.choice([0, 0, 1, 20]))
        self.users, self.notes = [prose(7) for _ in range(4)], [sentences(2) for _ in range(8)]
        count, self.by_digits = chance.choice([1, 2, 3, 6]), chance.random() < 0.2
        texts = [f"This is tier {n}.\n" if self.by_digits else sentences(chance.choice([4, 15])) for n in range(count)]
        self.kinds = [Kind(f"{text}Answer politely.\n") for text in texts]

    async def send(self, engine, release, kinds):
        for kind in chance.sample(kinds * self.chats, len(kinds) * self.chats):
            agent = Agent(self.wire, engine, headers={"x-prefixwatch-release": release}, instruction_tokens=1)
            agent.model += kind.model
            lines = {
                "user": f"The user is {prose(7)}.\n",
                "regular user": f"You talk to {chance.choice(self.users)}.\n",
                "account": f"The account is {chance.randrange(99999)}.\n",
                "notes": "".join(chance.sample(self.notes, 2)),
            }
            for turn in range(self.turns):
                lines |= {
                    "counter": f"{chance.randrange(9999)} tokens left.\n",
                    "turn number": f"This is turn {turn}.\n",
                }
                clock = f"It is {chance.randrange(24)}:{chance.randrange(60):02}.\n" * ("clock" in self.habits)
                own = "".join(lines.get(habit, "") for habit in self.habits)
                agent.instructions = f"{clock}{self.preamble}{kind.text}Refund up to {kind.limit} dollars.\n{own}"
                agent.tools = [*self.tools, tool("refund", kind.tool_text)]
                if "shuffle" in self.habits:
                    chance.shuffle(agent.tools)
                await agent.ask()


async def compared(seed):
    chance.seed(seed)
    application = Application()
    first, *others = application.kinds
    name = chance.choice([None, None, *(name for name in CHANGES if others or name != "dropped")])
    expected, change = CHANGES.get(name, (None, lambda kind: kind))
    async with Engine() as engine:
        await application.send(engine, "1", application.kinds)
        await application.send(engine, "2", list(filter(None, [change(first), *others])))
        rollups = engine.engine.store.rollups
        old, new = await rollups.details(sorted(await rollups.releases(), key=lambda release: release.release))
    return application, name, expected, differences(old.openings, new.openings)


def in_words(listed):
    return [f"{difference.revision.section} {difference.revision.how}" for difference in listed]


@pytest.mark.parametrize("seed", range(40))
async def test_a_comparison_claims_only_the_change_that_was_made_and_never_hides_it(seed):
    application, name, expected, found = await compared(seed)

    assert set(in_words(change for change in found.changes if not change.may_vary)) <= {expected}
    if expected:
        assert expected in in_words(found.changes) or found.doubts
    if set(application.habits) <= set(FOR_EACH_TURN) and name != "dropped":
        assert in_words(found.changes) == ([expected] if expected else [])
