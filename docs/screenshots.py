"""Takes the manual's screenshots of the page, from a simulated week and the demo's conversation: `make screenshots`."""

import asyncio
import shutil
from pathlib import Path

import aiohttp
from playwright.async_api import Browser, async_playwright

from bench.targets import Lab
from bench.week import AGENTS, simulate_week
from prefixwatch._config import ANY_PORT, Config
from prefixwatch._demo.agent import RELEASES, ScriptedConversation
from prefixwatch._demo.provider import simulated_provider
from prefixwatch._model.turn import Turn
from prefixwatch._proxy import Proxy, running

_IMAGES = Path(__file__).parent / "images"
_AGENT = "docs-triage"  # One of its releases has a clock in its prompt.
_CONVERSATIONS = 2 * 168 * len(AGENTS)  # two an hour for each agent
_WIDTH, _MARGIN = 1180, 14


async def _a_bust(proxy: Proxy) -> Turn:
    """Hold the demo's conversation across its bad deploy, and return its last turn."""
    turns: list[Turn] = []
    proxy.engine.sinks.add(turns.append)
    async with aiohttp.ClientSession() as http:
        chat = ScriptedConversation(http, proxy.url, RELEASES[0])
        await chat.hold(5)
        chat.release = RELEASES[1]
        await chat.hold(2)
    await proxy.engine.idle()
    return turns[-1]


async def _take(browser: Browser, name: str, url: str, height: float, down_to: str = "") -> None:
    """Save the top of a page. With `down_to`, wait for that element, and end the picture below it."""
    page = await browser.new_page(viewport={"width": _WIDTH, "height": round(height)}, color_scheme="light")
    await page.goto(url)
    while down_to and not await page.locator(down_to).count():
        await asyncio.sleep(1)
        await page.reload()
    if down_to and (box := await page.locator(down_to).first.bounding_box()):
        height = box["y"] + box["height"] + _MARGIN
    file = _IMAGES / f"{name}.png"
    await page.screenshot(path=file, full_page=True, clip={"x": 0, "y": 0, "width": _WIDTH, "height": height})


async def main(redis_url: str) -> None:
    await simulate_week(redis_url, _CONVERSATIONS, only=_AGENT)
    settings = {"listen": ANY_PORT, "admin": ANY_PORT, "redis": redis_url, "store": {"keep_text": True}}
    async with (
        simulated_provider() as provider,
        running(Config.model_validate({"upstream": provider, **settings})) as proxy,
        async_playwright() as playwright,
    ):
        bust, page = await _a_bust(proxy), proxy.admin_url
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        await _take(browser, "overview", f"{page}/?agent={_AGENT}&since=7d", 1300, down_to="pre")
        await _take(browser, "prefix-map", f"{page}/conversations/{bust.conversation}", 720)
        await _take(browser, "turn", f"{page}/turns/{bust.id}", 730)
        await browser.close()


if __name__ == "__main__":
    with Lab() as lab:
        asyncio.run(main(f"redis://127.0.0.1:{lab.redis().port}"))
