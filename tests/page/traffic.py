"""Traffic for the page to show: proxies in this process, and an agent whose prompt a test changes between turns."""

from contextlib import AsyncExitStack
from copy import deepcopy

import aiohttp

from prefixwatch._config import ANY_PORT, Config
from prefixwatch._demo.provider import simulated_provider
from prefixwatch._engine.patience import background_done
from prefixwatch._proxy import running
from tests.support.programs import PATIENCE_SECONDS

HANDBOOK = "Look the order up, then tell the customer what the carrier reports. " * 100
_MARKER = {"cache_control": {"type": "ephemeral"}}


def tool(name):
    return {"name": name, "description": f"Calls {name}.", "input_schema": {"type": "object"}}


class Chat:
    def __init__(self, http, url, agent="helpdesk", release="1", model="claude-sonnet-4-6"):
        self._http, self.url, self.model = http, url, model
        self.headers = {"x-api-key": "dummy", "x-prefixwatch-agent": agent, "x-prefixwatch-release": release}
        self.system, self.tools, self.messages = HANDBOOK, [tool("track_parcel"), tool("open_ticket")], []
        self.marker = _MARKER
        self.turn = self.conversation = None

    def copy(self, **headers):
        twin = Chat(self._http, self.url)
        vars(twin).update({name: deepcopy(value) for name, value in vars(self).items() if name != "_http"})
        twin.headers |= {name.replace("_", "-"): value for name, value in headers.items()}
        return twin

    async def step(self, text="Where is my order?"):
        """One turn: `text` is the result of the call that is open, or else a question. Returns the turn's id."""
        last = self.messages[-1]["content"][0] if self.messages else {}
        block = (
            {"type": "tool_result", "tool_use_id": last["id"], "content": text}
            if last.get("type") == "tool_use"
            else {"type": "text", "text": text}
        )
        body = {
            "model": self.model,
            "max_tokens": 100,
            "tools": self.tools,
            "system": [{"type": "text", "text": self.system, **self.marker}],
            "messages": [*self.messages, {"role": "user", "content": [block | self.marker]}],
        }
        async with self._http.post(f"{self.url}/v1/messages", json=body, headers=self.headers) as reply:
            self.turn, self.conversation = (reply.headers[f"x-prefixwatch-{name}"] for name in ("turn", "conversation"))
            if reply.ok:
                answer = {"role": "assistant", "content": (await reply.json())["content"]}
                self.messages += [{"role": "user", "content": [block]}, answer]
        await background_done()
        return self.turn

    async def steps(self, count, text="Where is my order?"):
        return [await self.step(text) for _ in range(count)]

    async def tick(self, count):
        """Turns with a clock in their instructions."""
        for _ in range(count):
            self.system = f"The time is 09:{len(self.messages) // 2:02}. {HANDBOOK}"
            await self.step()

    async def compact(self):
        await self.step("Summarise this conversation.")
        summary = self.messages[-1]["content"][0]["text"]
        said = (("user", f"What happened so far:\n{summary}"), ("assistant", "Noted."))
        self.messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in said]
        return await self.step()


class Site(AsyncExitStack):
    """The real proxy in front of the simulated provider. `settings` are those of the configuration file."""

    def __init__(self, **settings):
        super().__init__()
        store = {"wait_ms": PATIENCE_SECONDS * 1000} | settings.pop("store", {})
        self._settings = {"listen": ANY_PORT, "admin": ANY_PORT, "store": store} | settings

    async def __aenter__(self):
        provider = await self.enter_async_context(simulated_provider())
        self.proxy = await self.enter_async_context(running(Config(**{"upstream": provider} | self._settings)))
        self.http = await self.enter_async_context(aiohttp.ClientSession())
        self.url = self.proxy.admin_url
        return self

    def chat(self, *names, **more):
        return Chat(self.http, self.proxy.url, *names, **more)

    async def send_unreadable(self):
        async with self.http.post(f"{self.proxy.url}/v1/messages", data=b"{not json") as reply:
            await background_done()
            return reply.headers["x-prefixwatch-turn"]

    async def get(self, path, method="GET", **headers):
        reply = await self.http.request(method, self.url + path, headers=headers)
        await reply.read()
        return reply

    async def api(self, path):
        reply = await self.get(f"/api/{path}")
        assert reply.status == 200
        return await reply.json()
