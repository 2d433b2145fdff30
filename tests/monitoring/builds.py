"""Releases of the scripted agent, which differ in one habit each."""

from datetime import datetime, timedelta
from typing import NamedTuple

from tests.support.agent import prose, tool
from tests.support.chance import chance
from tests.support.wires import ANTHROPIC, drop_markers

MODEL = ANTHROPIC.model
_HANDBOOK = "".join(f"Rule {number}: look the order up before you promise a date.\n" for number in range(150))
_SCANS = "Scanned at the depot, on schedule. " * 80  # two of these make a bust heavy, and one needs no review


def now():
    """A time that is all but certain to differ at every call."""
    return (datetime(2026, 3, 1) + timedelta(microseconds=chance.randrange(1, 86_400 * 10**6))).isoformat()


class Build(NamedTuple):
    """A release of an agent. `greeting` opens its instructions, and may hold {now} or {retrieved}."""

    agent: str
    release: str
    greeting: str = "You answer for a shop."
    markers: bool = True
    tools: tuple[str, ...] = ("track_parcel",)
    model: str = MODEL
    reminder: str = ""  # follows the last message, and is not kept

    def then(self, release, **changes):
        return self._replace(release=release, **changes)

    def deploy(self, agent):
        """Makes the agent's next turn one of this release. Its history stays."""
        names = {"x-prefixwatch-agent": self.agent, "x-prefixwatch-release": self.release}
        agent.headers = {name: value for name, value in (agent.headers | names).items() if value or name not in names}
        agent.model, agent.rewrite = self.model, self._rewrite
        agent.instructions = f"{self.greeting.format(now=now(), retrieved=prose(60))}\n{_HANDBOOK}"
        agent.tools = [tool(name, f"Calls {name}.") for name in self.tools]

    def _rewrite(self, body):
        if not self.markers:
            drop_markers(body)
        if self.reminder:
            body["messages"][-1]["content"].append({"type": "text", "text": self.reminder})


HEALTHY = Build("shop", "1")
CLOCK = "You answer for a shop. It is {now}."
RETRIEVED = "{retrieved}"
REWORDED = "You speak for a shop, and keep it short."


async def talk(agent, *builds, result=_SCANS):
    """One turn of the agent's tool loop from each build."""
    for build in builds:
        build.deploy(agent)
        await agent.step(result)
