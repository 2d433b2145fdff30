"""What each view shows."""

import re
from itertools import pairwise
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from prefixwatch._demo.provider import PromptCache
from tests.page.habits import tick
from tests.support.agent import tool
from tests.support.site import HANDBOOK, PATIENT_STORE, Site
from tests.support.wires import drop_markers

pytestmark = pytest.mark.asyncio(loop_scope="module")
LOG = "\n".join(f"Scan {number} is on schedule." for number in range(60))
CLOCK = "A clock, id or counter in the instructions"


def tile(page, name):
    return page.locator(".headline > div", has=page.get_by_text(name, exact=True)).locator("dd").first


async def bars_of(page):
    """For each turn of the prefix map, the width in pixels of each part of its bar."""
    return await page.locator(".map .bar").evaluate_all(
        """bars => bars.map(bar => Object.fromEntries(
            [...bar.children].map(part => [part.classList[0], part.getBoundingClientRect().width])))"""
    )


async def test_two_clicks_lead_from_the_overview_to_the_changed_characters(page, site):
    chat = site.agent()
    await tick(chat, 4)
    await page.goto(site.url)

    await page.get_by_role("link", name=chat.conversation).click()
    await page.get_by_role("link", name="bust").first.click()

    await expect(page.locator("del")).to_have_text("0")
    await expect(page.locator("ins")).to_have_text("1")
    await expect(page.locator("ins")).to_be_in_viewport()
    await expect(page.locator(".after")).to_contain_text("The time is 09:01. Look the order up")


async def test_one_clock_is_one_problem_and_one_click_from_its_diff(page, site):
    for release in ("1", "2"):
        for number in range(3):
            chat = site.agent(release=release)
            for minute in range(2):
                chat.instructions = f"The time is {release}{number}:0{minute}. {HANDBOOK}"
                await chat.step()
    cheap = site.agent("other")
    await cheap.step()
    cheap.tools.reverse()
    await cheap.step()
    await page.goto(site.url)

    await expect(page.locator(".problems h3")).to_have_text([CLOCK, "Reordered tools"])
    clock = page.locator(".problems li").first
    await expect(clock).to_contain_text(re.compile("helpdesk [12] and 1 other release"))
    await expect(clock).to_contain_text("10 turns")  # six busts, and each release's later two openings
    await expect(clock).to_contain_text("Fix Move the clock")
    await page.get_by_role("link", name=CLOCK).click()
    await expect(page.locator(".after")).to_contain_text(re.compile("The time is [12]2:01."))


async def test_an_alerts_link_lands_on_its_release_beside_the_one_before(page, site):
    agent = "shop & co/eu"
    await site.agent(agent, "1.0+a").steps(2)
    await tick(site.agent(agent, "1.1+b"), 2)
    await site.agent(agent, "1.2").steps(2)
    await site.agent("other", "1.1+b").steps(2)

    await page.goto(f"{site.url}/?{urlencode({'agent': agent, 'release': '1.1+b'})}")

    await expect(page.locator("h1")).to_have_text(f"{agent} 1.1+b")
    await expect(tile(page, "Prefix stability")).to_have_text("0%")
    await expect(page.locator("#releases .release")).to_have_text([f"{agent} 1.1+b", f"{agent} 1.0+a"])
    await expect(page.locator("#revisions ins")).to_have_text("The time is 09:00.")
    await expect(page.locator("#conversations tbody tr")).to_have_count(1)

    await page.goto(f"{site.url}/?agent=other&release=9")
    await expect(page.locator("main")).to_contain_text("No turns of this release are on record")
    await expect(page.locator(".headline")).to_have_count(0)


async def test_a_healthy_conversation_is_a_staircase_and_a_bust_is_hatched(page, provider, start_proxy):
    site = Site(provider, await start_proxy(store=PATIENT_STORE, limits={"item_action": "refuse"}))
    chat = site.agent()
    for _ in range(4):
        await chat.ask(LOG)
    await tick(chat, 1)
    await chat.step("word " * 40_000)  # refused, and far longer than the rest
    await page.goto(f"{site.url}/conversations/{chat.conversation}")

    *healthy, bust, refused = await bars_of(page)
    for earlier, later in pairwise(healthy):
        assert later["reused"] == pytest.approx(sum(earlier.values()), abs=1)
        assert later["new"] > 20
        assert "lost" not in later
    assert bust["lost"] == pytest.approx(sum(healthy[-1].values()), abs=1)
    assert sum(bust.values()) == pytest.approx(refused["unanswered"], abs=1)
    await expect(page.locator(".map rect.lost")).to_have_css("fill", 'url("#hatch")')
    await expect(page.locator(".map .verdict")).to_have_text(["new", *["append"] * 3, "bust", "refused"])
    await expect(page.locator(".why").first).to_contain_text("edited instructions $0.0")


async def test_the_map_marks_sub_agents_forks_and_compactions(page, site):
    chat = site.agent().fork(x_claude_code_session_id="main")
    first, second = [turn["id"] for turn in await chat.steps(2, LOG)]
    searcher = chat.fork(x_claude_code_agent_id="searcher")
    searcher.instructions, searcher.tools, searcher.history = "Search the code.", [tool("grep")], []
    await searcher.step()
    *_, fourth = [turn["id"] for turn in await chat.steps(2, LOG)]
    branch = chat.fork(x_claude_code_session_id="branch")
    await branch.ask("And in a session of its own?")
    del chat.history[4:]
    rollback, _ = [turn["id"] for turn in await chat.steps(2)]
    compaction = (await chat.compact())["id"]

    await page.goto(f"{site.url}/conversations/{chat.conversation}")

    await expect(page.locator(f"#turn-{first} p")).to_have_count(0)
    await expect(page.locator(f"#turn-{second}")).to_contain_text(f"Sub-agent {searcher.conversation}")
    await expect(page.locator(f"#turn-{fourth}")).to_contain_text(f"Fork {branch.conversation}")
    await expect(page.locator(f"#turn-{rollback}")).to_contain_text("Back to turn 2")
    await expect(page.locator(f"#turn-{compaction}")).to_contain_text("Compacted from")
    await page.locator(".map").get_by_role("link", name="Fork " + branch.conversation).click()
    await expect(page.locator(".facts")).to_contain_text(f"forked from {fourth}")


async def test_a_long_conversation_shows_an_early_bust_in_its_outline(page, site):
    chat = site.agent()
    await chat.steps(2)
    await tick(chat, 1)
    bust = chat.turn_id
    await chat.steps(102)
    await page.goto(f"{site.url}/conversations/{chat.conversation}")
    await expect(page.locator(".pager")).to_contain_text("Turns 6 to 105 of 105")

    await page.get_by_role("link", name="Loss at turn 3").locator("circle").click()

    await expect(page.locator(f"#turn-{bust}")).to_be_in_viewport()
    await page.get_by_role("link", name="Later").click()
    await expect(page.locator(".map li")).to_have_count(5)


async def test_a_turn_sets_the_prediction_beside_the_report_and_shows_its_window(page, site):
    chat = site.agent()
    chat.rewrite = drop_markers
    await chat.step()
    await chat.step(LOG)
    turn = await site.api(f"turns/{chat.turn_id}")
    tokens = turn["tokens"]

    await page.goto(f"{site.url}/turns/{chat.turn_id}")

    await expect(page.locator(".alarm h2")).to_have_text("No marker asks for caching")
    await expect(page.locator(".fix")).to_have_text(f"Fix {turn['fix']}")
    await expect(page.locator(".cost")).to_contain_text(f"{tokens['lost']:,} tokens missed")
    await expect(page.locator(".cost")).not_to_contain_text("$")
    prompt = page.locator("#cache tr", has_text="Prompt").locator("td")
    await expect(prompt).to_have_text([f"{tokens['estimated']:,}", f"{tokens['input']:,}"])
    results = page.locator("#window tr", has_text="Tool results").locator("td").first
    await expect(results).to_have_text(f"{turn['ledger']['tool_results']:,}")
    await expect(page.locator("#largest")).to_contain_text("/messages/2/content/0 result track_parcel")


async def test_what_is_not_known_is_not_shown_as_zero(page, site):
    unreadable = (await site.send_unreadable())["id"]
    await page.goto(f"{site.url}/conversations/{unreadable.partition('-')[0]}")
    await expect(page.locator(".headline dt + dd")).to_have_text(["unknown"] * 3)
    await expect(page.locator(".map li")).to_contain_text("unknown unknown")

    await tick(site.agent("homemade", model="an-unlisted-model"), 2)
    await page.goto(f"{site.url}/?agent=homemade")
    await expect(tile(page, "Waste")).to_have_text("unknown")
    await expect(page.locator(".problems .cost")).to_contain_text("tokens lost, price unknown")
    await expect(page.locator("main")).not_to_contain_text("$")


async def test_without_cache_figures_nothing_is_drawn_as_reused_or_lost(page, site, monkeypatch):
    process = PromptCache.process
    monkeypatch.setattr(PromptCache, "process", lambda *call: {"input_tokens": sum(process(*call).values())})
    chat = site.agent()
    chat.rewrite = drop_markers
    await chat.steps(3, LOG)
    await page.goto(site.url)
    await expect(page.locator("#problems")).to_contain_text("a miss would not show")

    await page.goto(f"{site.url}/conversations/{chat.conversation}")

    assert [list(bar) for bar in await bars_of(page)] == [["new"], ["unreported", "new"], ["unreported", "new"]]
    await expect(page.locator(".legend")).to_contain_text("unreported")
    await expect(tile(page, "Cache read ratio")).to_have_text("unknown")
