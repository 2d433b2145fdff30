"""What the overview says of repairs, held against the bills of a simulated provider."""

import asyncio
import json
import re
import threading
import time
import tomllib
from copy import deepcopy

import pytest
from aiohttp import web
from playwright.async_api import expect

from prefixwatch._demo.provider import PromptCache
from prefixwatch._report.periods import HOUR
from tests.page.browser.test_use import refresh
from tests.page.browser.test_views import CLOCK
from tests.page.dated import Backdated
from tests.support.advice import start_of
from tests.support.agent import prose, tool
from tests.support.applications import RARE, Application
from tests.support.delivery import Replicas, until
from tests.support.programs import PATIENCE_SECONDS
from tests.support.site import HANDBOOK, PATIENT_STORE, Site

pytestmark = pytest.mark.asyncio(loop_scope="module")
OPUS, HAIKU = "claude-opus-4-1", "claude-haiku-4-5"
MOVE_CLOCK = {"move_lines": ["^The time is "]}


@pytest.fixture
def deploy(provider, redis_server, start_proxy):
    """Starts replicas with these repairs. All that a test starts share one store."""

    async def start(replicas=1, **repair):
        settings = {"redis": redis_server.url, "store": PATIENT_STORE | {"keep_text": True}, "repair": repair}
        return Site(provider, *[await start_proxy(**settings) for _ in range(replicas)])

    return start


def bill(turns):
    return sum(turn["cost_usd"] for turn in turns)


async def converse(chat, hour, turns=6, text=HANDBOOK * 2):
    """A chat with a clock. It is as long in every hour, so its bill is the same."""
    sent = []
    for minute in range(turns):
        chat.instructions = f"The time is {hour:02}:{minute:02}.\n{text}"
        sent.append(await chat.ask())
    if isinstance(chat.via, Site):
        for proxy in chat.via.proxies:
            await proxy.engine.store.rollups.flush()
    return sent


async def amounts(locator):
    await expect(locator).to_be_visible()
    return [float(amount) for amount in re.findall(r"\$(\d+\.\d+)", await locator.text_content())]


async def offered(page, site, query="", problems=1):
    """The advice is worked out in the background, and shows in one of the next updates."""
    await site.api("advice")
    await page.goto(f"{site.url}/?{query}")
    lines, deadline = page.locator(".settings"), time.monotonic() + PATIENCE_SECONDS
    while await lines.count() < problems:
        assert time.monotonic() < deadline, await page.locator("#problems").inner_text()
        await refresh(page)
    return tomllib.loads(await lines.last.text_content())["overrides"]


async def test_the_same_turns_are_compared_in_the_chosen_team_beside_a_healthy_model(page, deploy):
    plain = await deploy()
    before = await converse(plain.agent(model=OPUS).fork(x_prefixwatch_team="growth"), 9)
    await plain.agent(model=HAIKU).steps(10)
    (lines,) = await offered(page, plain)
    assert (lines["model"], lines["repair"]) == (OPUS, MOVE_CLOCK)

    site = await deploy(replicas=2, **MOVE_CLOCK)
    after = await converse(site.agent(release="2", model=OPUS).fork(x_prefixwatch_team="growth"), 10)
    await converse(site.agent(release="2", model=OPUS).fork(x_prefixwatch_team="payments"), 11)
    await site.agent(release="2", model=HAIKU).steps(4)

    for query in ("team=growth", "team=growth&agent=helpdesk&release=1"):
        await page.goto(f"{site.url}/?{query}")
        assert await amounts(page.locator(".repaired")) == pytest.approx([bill(after), bill(before)], rel=0.04)
        await expect(page.locator(".repaired")).to_contain_text("6 turns")
        await expect(page.locator(".settings")).to_have_count(0)
    assert bill(after) < bill(before) / 2


async def test_a_range_without_the_problem_still_says_what_was_saved_in_it(page, deploy):
    site = await deploy(**MOVE_CLOCK)
    past = Backdated(site, 3 * HOUR)
    await converse(past.agent(), 9)
    after = await converse(site.agent(), 10, turns=3, text=prose(3000))
    await page.goto(f"{site.url}/?since=1h")

    await expect(page.locator("#saved")).to_contain_text("3 turns")
    assert (await amounts(page.locator("#saved")))[0] == pytest.approx(bill(after), rel=0.04)


async def test_the_request_that_warms_the_cache_counts_among_the_repaired_turns(page, provider, deploy):
    cache, answering, scripted = PromptCache(), threading.Event(), provider.answer

    async def answer(request):
        """What a request writes can be read only by those that arrive after its reply has begun."""
        body = await request.json()
        usage = deepcopy(cache).process(body) | {"output_tokens": 10}
        await until(answering.is_set)
        cache.process(body)
        return web.json_response(json.loads((await scripted(request)).body) | {"usage": usage})

    async def batch(site, *, arrivals):
        chats, text = [site.agent(model=OPUS) for _ in range(5)], prose(6000)
        for chat in chats:
            chat.instructions = text
        provider.received.clear()
        answering.clear()
        sending = asyncio.gather(*(chat.ask() for chat in chats))
        await until(lambda: site.proxy.engine.health.open_requests == 5 and len(provider.received) == arrivals)
        await site.api("report")  # By the time that it answers, every request has been read.
        answering.set()
        turns = await sending
        await site.api("report")
        return turns

    provider.answer = answer
    before = await batch(await deploy(), arrivals=5)
    site = await deploy(warm_first_seconds=60)
    after = await batch(site, arrivals=1)
    await page.goto(site.url)

    assert await amounts(page.locator(".repaired")) == pytest.approx([bill(after), bill(before)], rel=0.04)
    assert bill(after) < bill(before) / 2


async def test_another_repair_does_not_count_as_this_problems(page, deploy):
    await converse((await deploy()).agent(), 9)
    site = await deploy(sort_tools=True)
    await converse(site.agent(), 10)
    assert [lines["repair"] for lines in await offered(page, site)] == [MOVE_CLOCK]

    await expect(page.locator(".repaired")).to_have_count(0)
    paid, unrepaired = await amounts(page.locator("#saved"))
    assert paid == unrepaired


async def test_a_repair_that_was_taken_out_is_offered_again(page, deploy):
    await converse((await deploy()).agent(), 9)
    await converse((await deploy(**MOVE_CLOCK)).agent(), 10)
    site = await deploy()
    await converse(site.agent(), 11)

    assert [lines["repair"] for lines in await offered(page, site)] == [MOVE_CLOCK]
    await expect(page.locator(".repaired")).to_have_count(0)
    await expect(page.locator(".problems li", has_text=CLOCK)).to_contain_text("last seen")


async def test_lines_are_offered_for_every_model_that_still_has_the_problem(
    page, provider, redis_server, start_proxy, deploy
):
    site = await deploy()
    for model in (OPUS, HAIKU):
        await converse(site.agent(model=model), 9, text=HANDBOOK * 4)
    lines = await offered(page, site)
    assert {own["model"] for own in lines} == {OPUS, HAIKU}

    overrides = [own for own in lines if own["model"] == OPUS]
    site = Site(
        provider,
        await start_proxy(redis=redis_server.url, store=PATIENT_STORE | {"keep_text": True}, overrides=overrides),
    )
    await converse(site.agent(model=OPUS), 10, text=HANDBOOK * 4)

    assert [own["model"] for own in await offered(page, site)] == [HAIKU]
    await expect(page.locator(".repaired")).to_contain_text(f"Repaired on {OPUS}")


async def test_problems_after_the_fifth_get_their_lines(page, deploy):
    site = await deploy()
    for number in range(6):
        await converse(site.agent(f"agent-{number}"), 9, turns=4, text=prose(2000))
    assert [lines["repair"] for lines in await offered(page, site, "more=1", problems=6)] == [MOVE_CLOCK]


async def test_a_repair_that_was_taken_out_beside_one_that_stays_is_not_at_work(page, deploy):
    await converse((await deploy()).agent(), 9)
    await converse((await deploy(**MOVE_CLOCK, sort_tools=True)).agent(), 10)
    site = await deploy(sort_tools=True)
    chat = site.agent()
    chat.instructions = f"The time is 11:00.\n{prose(2000)}"  # it has yet to tick
    await chat.steps(5)
    await page.goto(site.url)

    await expect(page.locator(".problems li", has_text=CLOCK)).to_be_visible()
    await expect(page.locator(".repaired")).to_have_count(0)


async def test_lines_are_not_said_to_mend_a_problem_that_they_do_not_touch(page, deploy):
    site = await deploy()
    await converse(site.agent(), 9, turns=30, text=HANDBOOK * 10)
    chat = site.agent()
    chat.instructions = ""
    chat.tools = [tool(name, prose(600)) for name in ("one", "two")]
    for _ in range(2):
        chat.tools.reverse()
        await chat.ask()
    assert [lines["repair"] for lines in await offered(page, site)] == [MOVE_CLOCK]

    await expect(page.locator(".problems li", has_text="Reordered tools")).not_to_contain_text("lines")


@pytest.mark.parametrize(
    ("application", "title", "fix"),
    [
        (
            Application("gpt-6.2-sol", "responses", top_level_instructions=True),
            "Fixed instructions",
            "developer message",
        ),
        (Application(marks_newest=True, users=20, turns=1, arrivals=RARE), "Cache writes", "Send no cache markers"),
    ],
)
async def test_waste_that_only_hindsight_finds_has_a_title_and_a_fix_that_agree(page, site, application, title, fix):
    await application.play(Replicas.of(site.proxies), start_of(application))
    await page.goto(site.url)

    await expect(page.locator("#problems h3")).to_have_text([re.compile(title)])
    await expect(page.locator("#problems .fix").first).to_contain_text(fix)
    await expect(page.locator("#problems .good")).to_have_count(0)
