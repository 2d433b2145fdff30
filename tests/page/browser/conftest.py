"""Real Chromium. A test that uses `page` also fails on a script error, a CSP violation or a fetch from elsewhere."""

from urllib.parse import urlsplit

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support.programs import PATIENCE_SECONDS, need
from tests.support.proxies import Proxies
from tests.support.site import PATIENT_STORE, Site

expect.set_options(timeout=PATIENCE_SECONDS * 1000)

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    chromium = need("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=FLAGS) as launched,
    ):
        yield launched


@pytest_asyncio.fixture(loop_scope="module")
async def start_proxy(provider, tmp_path):
    """This and `site` are the usual fixtures, on the event loop that the browser lives on."""
    async with Proxies(provider, tmp_path) as proxies:
        yield proxies.start


@pytest_asyncio.fixture(loop_scope="module")
async def site(provider, start_proxy):
    return Site(provider, await start_proxy(store=PATIENT_STORE))


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    faults, hosts = [], set()
    async with await browser.new_context(viewport={"width": 1180, "height": 700}) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        await context.clock.install()
        opened = await context.new_page()
        opened.on("pageerror", faults.append)
        opened.on("dialog", faults.append)
        opened.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        opened.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield opened
    assert faults == []
    assert hosts == {"127.0.0.1"}
