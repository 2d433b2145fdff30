from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from prefixwatch._config import ANY_PORT, Config
from prefixwatch._demo.provider import simulated_provider
from prefixwatch._engine.patience import background_done
from prefixwatch._proxy import running
from tests.monitoring.chats import Chat


class Watched:
    """A proxy in the test's own process, as its agents and its operator see it."""

    def __init__(self, http, proxy):
        self._http, self.url, self._admin_url = http, proxy.url, proxy.admin_url

    def chat(self):
        return Chat(self._http, self.url)

    async def families(self, *, as_prometheus=False):
        await background_done()
        headers = {"x-prometheus-scrape-timeout-seconds": "10"} if as_prometheus else {}
        async with self._http.get(f"{self._admin_url}/metrics", headers=headers, raise_for_status=True) as reply:
            return list(text_string_to_metric_families(await reply.text()))

    async def counts(self, name, by, *, as_prometheus=False, **labels):
        """The metric's series that have `labels`, summed by the labels named in `by`."""
        summed = Counter()
        for family in await self.families(as_prometheus=as_prometheus):
            for sample in family.samples:
                if sample.name == f"prefixwatch_{name}" and labels.items() <= sample.labels.items():
                    summed[" ".join(sample.labels[one] for one in by.split()).strip()] += sample.value
        return dict(summed)

    async def releases(self, query=""):
        await background_done()
        async with self._http.get(f"{self._admin_url}/api/releases{query}", raise_for_status=True) as reply:
            return (await reply.json())["releases"]


@pytest.fixture
async def start_watched():
    async with simulated_provider() as provider, AsyncExitStack() as stack, aiohttp.ClientSession() as http:

        async def start(**settings):
            config = Config.model_validate({"upstream": provider, "listen": ANY_PORT, "admin": ANY_PORT, **settings})
            return Watched(http, await stack.enter_async_context(running(config)))

        yield start


@pytest.fixture
async def watched(start_watched):
    return await start_watched()
