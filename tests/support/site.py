"""A running proxy, as its agents and its operator see it."""

from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agent import Agent, Exchange, tool
from tests.support.delivery import Remote
from tests.support.programs import PATIENCE_SECONDS
from tests.support.servers import metric
from tests.support.wires import ANTHROPIC

HANDBOOK = "Look the order up, then tell the customer what the carrier reports. " * 100
PATIENT_STORE = {"wait_ms": PATIENCE_SECONDS * 1000}  # so that a busy machine costs no verdict


class Site(Remote):
    """Delivers as `Remote` does, and then waits for the work that follows a turn. `url` is the first admin port."""

    def __init__(self, provider, *proxies):
        super().__init__(provider, *proxies)
        self.proxy, self.url = proxies[0], proxies[0].admin_url

    def agent(self, name="helpdesk", release="1", model=ANTHROPIC.model):
        """A new conversation. All have the same instructions and tools, as those of one application do."""
        headers = {"x-api-key": "dummy", "x-prefixwatch-agent": name, "x-prefixwatch-release": release}
        agent = Agent(ANTHROPIC, self, headers=headers, instruction_tokens=1)
        agent.model, agent.instructions = model, HANDBOOK
        agent.tools = [tool(one, f"Calls {one}.") for one in ("track_parcel", "open_ticket")]
        return agent

    async def deliver(self, sent):
        turn = await super().deliver(sent)
        for proxy in self.proxies:
            if hasattr(proxy, "engine"):  # it runs in this process
                await proxy.engine.idle()
        return turn

    async def send_unreadable(self):
        return await self.deliver(Exchange("/v1/messages", {}, b"{not json", 400, "application/json", b"{}"))

    async def get(self, path, method="GET", **headers):
        async with aiohttp.ClientSession() as http:
            reply = await http.request(method, self.url + path, headers=headers)
            await reply.read()
            return reply

    async def api(self, path):
        reply = await self.get(f"/api/{path}")
        assert reply.status == 200
        return await reply.json()

    async def releases(self, query=""):
        return (await self.api(f"releases{query}"))["releases"]

    async def metric(self, name, **labels):
        return metric(await (await self.get("/metrics")).text(), name, **labels)

    async def families(self, *, as_prometheus=False):
        headers = {"x-prometheus-scrape-timeout-seconds": "10"} if as_prometheus else {}
        reply = await self.get("/metrics", **headers)
        assert reply.status == 200
        return list(text_string_to_metric_families(await reply.text()))

    async def counts(self, name, by, *, as_prometheus=False, **labels):
        """The metric's series that have `labels`, summed by the labels named in `by`."""
        summed = Counter()
        for family in await self.families(as_prometheus=as_prometheus):
            for sample in family.samples:
                if sample.name == f"prefixwatch_{name}" and labels.items() <= sample.labels.items():
                    summed[" ".join(sample.labels[one] for one in by.split()).strip()] += sample.value
        return dict(summed)
