"""Conversations with the simulated provider, whose releases differ in one habit each."""

from datetime import datetime, timedelta
from itertools import count
from typing import NamedTuple

MODEL = "claude-sonnet-4-6"
_HANDBOOK = "".join(f"Rule {number}: look the order up before you promise a date.\n" for number in range(150))
_SCANS = "Scanned at the depot, on schedule. " * 80  # two of these make a bust heavy, and one needs no review
_MARKER = {"cache_control": {"type": "ephemeral"}}
_ticks = count()


def now():
    """Different at every call."""
    return (datetime(2026, 3, 1) + timedelta(seconds=next(_ticks))).isoformat()


class Build(NamedTuple):
    """A release of an agent. `greeting` opens its instructions, and may hold {now} and {started}."""

    agent: str
    release: str
    greeting: str = "You answer for a shop."
    markers: bool = True
    tools: tuple[str, ...] = ("track_parcel",)
    model: str = MODEL
    reminder: str = ""  # follows the last message, and is not kept

    def then(self, release, **changes):
        return self._replace(release=release, **changes)

    @property
    def headers(self):
        names = {"x-prefixwatch-agent": self.agent, "x-prefixwatch-release": self.release}
        return {name: value for name, value in names.items() if value}


HEALTHY = Build("shop", "1")
CLOCK = "You answer for a shop. It is {now}."
REWORDED = "You speak for a shop, and keep it short."


class Chat:
    """Each turn may go to another replica of the proxy, and come from another build of the agent."""

    def __init__(self, http, *proxies):
        self._http, self._proxies = http, proxies
        self._messages, self._started, self.turns = [], now(), 0

    async def talk(self, *builds):
        for build in builds:
            await self.say(build)

    async def say(self, build, text=None, *, result=_SCANS, headers=None):
        """Answers the model's call if there is one, or else asks a question. Returns the reply's headers."""
        last = self._messages[-1]["content"][-1] if self._messages else {}
        if last.get("type") == "tool_use" and not text:
            block = {"type": "tool_result", "tool_use_id": last["id"], "content": result}
        else:
            block = _text(text or f"Where is order {next(_ticks)}?")
        url = f"{self._proxies[self.turns % len(self._proxies)]}/v1/messages"
        headers = {"x-api-key": "dummy"} | build.headers | (headers or {})
        self.turns += 1
        async with self._http.post(url, json=self._request(build, block), headers=headers) as reply:
            answer = await reply.json()
        if reply.ok:
            self._messages += [_message("user", block), _message("assistant", *answer["content"])]
        return reply.headers

    async def compact(self, build):
        await self.say(build, "Summarise this conversation.")
        summary = self._messages[-1]["content"][0]["text"]
        recap = f"So far:{' and so on,' * self.turns}\n{summary}"  # the provider's summaries differ only in an id
        self._messages = [_message("user", _text(recap)), _message("assistant", _text("Noted."))]
        await self.say(build)

    def _request(self, build, block):
        marker = _MARKER if build.markers else {}
        greeting = build.greeting.format(now=now(), started=self._started)
        reminders = [_text(build.reminder)] if build.reminder else []
        return {
            "model": build.model,
            "max_tokens": 100,
            "tools": [{"name": name, "input_schema": {"type": "object"}} for name in build.tools],
            "system": [_text(f"{greeting}\n{_HANDBOOK}") | marker],
            "messages": [*self._messages, _message("user", block | marker, *reminders)],
        }


def _text(text):
    return {"type": "text", "text": text}


def _message(role, *blocks):
    return {"role": role, "content": list(blocks)}
