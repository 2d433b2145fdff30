"""The page in real Chromium. Every test also fails on a script error, a CSP violation or a fetch from elsewhere."""

import asyncio
from itertools import pairwise
from urllib.parse import urlencode, urlsplit

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from prefixwatch._demo.provider import PromptCache
from tests.page.traffic import HANDBOOK, Site, tool
from tests.support.programs import PATIENCE_SECONDS, eventually, need

pytestmark = pytest.mark.asyncio(loop_scope="module")
expect.set_options(timeout=PATIENCE_SECONDS * 1000)

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
LOG = "\n".join(f"Scan {number} is on schedule." for number in range(60))
CLOCK = "A clock, id or counter in the instructions"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    chromium = need("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium, args=FLAGS) as launched,
    ):
        yield launched


@pytest_asyncio.fixture(loop_scope="module")
async def site():
    async with Site() as started:
        yield started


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


async def refresh(page):
    """Skip the wait for the next update."""
    await page.clock.fast_forward(3000)


def tile(page, name):
    return page.locator(".headline > div", has_text=name).locator("dd").first


async def bars_of(page):
    """For each turn of the prefix map, the width in pixels of each part of its bar."""
    return await page.locator(".map .bar").evaluate_all(
        """bars => bars.map(bar => Object.fromEntries(
            [...bar.children].map(part => [part.classList[0], part.getBoundingClientRect().width])))"""
    )


async def test_two_clicks_lead_from_the_overview_to_the_changed_characters(page, site):
    chat = site.chat()
    await chat.tick(4)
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
            chat = site.chat(release=release)
            for minute in range(2):
                chat.system = f"The time is {release}{number}:0{minute}. {HANDBOOK}"
                await chat.step()
    cheap = site.chat("other")
    await cheap.step()
    cheap.tools.reverse()
    await cheap.step()
    await page.goto(site.url)

    await expect(page.locator(".problems h3")).to_have_text([CLOCK, "Reordered tools"])
    clock = page.locator(".problems li").first
    await expect(clock).to_contain_text("helpdesk 2 and 1 other release")
    await expect(clock).to_contain_text("8 turns")  # six busts, and each release's third opening
    await expect(clock).to_contain_text("Fix Move the clock")
    await page.get_by_role("link", name=CLOCK).click()
    await expect(page.locator(".after")).to_contain_text("The time is 22:01.")


async def test_an_alerts_link_lands_on_its_release_beside_the_one_before(page, site):
    agent = "shop & co/eu"
    await site.chat(agent, "1.0+a").steps(2)
    await site.chat(agent, "1.1+b").tick(2)
    await site.chat(agent, "1.2").steps(2)
    await site.chat("other", "1.1+b").steps(2)

    await page.goto(f"{site.url}/?{urlencode({'agent': agent, 'release': '1.1+b'})}")

    await expect(page.locator("h1")).to_have_text(f"{agent} 1.1+b")
    await expect(tile(page, "Prefix stability")).to_have_text("0%")
    await expect(page.locator("#releases .release")).to_have_text([f"{agent} 1.1+b", f"{agent} 1.0+a"])
    await expect(page.locator("#revisions ins")).to_have_text("The time is 09:00.")
    await expect(page.locator("#conversations tbody tr")).to_have_count(1)

    await page.goto(f"{site.url}/?agent=other&release=9")
    await expect(page.locator("main")).to_contain_text("No turns of this release are on record")
    await expect(page.locator(".headline")).to_have_count(0)


async def test_a_healthy_conversation_is_a_staircase_and_a_bust_is_hatched(page, site):
    chat = site.chat()
    await chat.steps(4, LOG)
    await chat.tick(1)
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
    chat = site.chat().copy(x_claude_code_session_id="main")
    first, second = await chat.steps(2, LOG)
    searcher = chat.copy(x_claude_code_agent_id="searcher")
    searcher.system, searcher.tools, searcher.messages = "Search the code.", [tool("grep")], []
    await searcher.step()
    *_, fourth = await chat.steps(2, LOG)
    branch = chat.copy(x_claude_code_session_id="branch")
    await branch.step("And in a session of its own?")
    del chat.messages[4:]
    rollback, _ = await chat.steps(2, "Try another way.")
    compaction = await chat.compact()

    await page.goto(f"{site.url}/conversations/{chat.conversation}")

    await expect(page.locator(f"#turn-{first} p")).to_have_count(0)
    await expect(page.locator(f"#turn-{second}")).to_contain_text(f"Sub-agent {searcher.conversation}")
    await expect(page.locator(f"#turn-{fourth}")).to_contain_text(f"Fork {branch.conversation}")
    await expect(page.locator(f"#turn-{rollback}")).to_contain_text("Back to turn 2")
    await expect(page.locator(f"#turn-{compaction}")).to_contain_text("Compacted from")
    await page.locator(".map").get_by_role("link", name="Fork " + branch.conversation).click()
    await expect(page.locator(".facts")).to_contain_text(f"forked from {fourth}")


async def test_a_long_conversation_shows_an_early_bust_in_its_outline(page, site):
    chat = site.chat()
    await chat.steps(2)
    await chat.tick(1)
    bust = chat.turn
    await chat.steps(102)
    await page.goto(f"{site.url}/conversations/{chat.conversation}")
    await expect(page.locator(".pager")).to_contain_text("Turns 6 to 105 of 105")

    await page.get_by_role("link", name="Loss at turn 3").locator("circle").click()

    await expect(page.locator(f"#turn-{bust}")).to_be_in_viewport()
    await page.get_by_role("link", name="Later").click()
    await expect(page.locator(".map li")).to_have_count(5)


async def test_a_turn_sets_the_prediction_beside_the_report_and_shows_its_window(page, site):
    chat = site.chat()
    chat.marker = {}
    await chat.step()
    await chat.step(LOG)
    turn = await site.api(f"turns/{chat.turn}")
    tokens = turn["tokens"]

    await page.goto(f"{site.url}/turns/{chat.turn}")

    await expect(page.locator(".alarm h2")).to_have_text("No marker asks for caching")
    await expect(page.locator(".fix")).to_have_text(f"Fix {turn['fix']}")
    await expect(page.locator(".cost")).to_contain_text(f"${turn['lost_usd']:.4f} {tokens['lost']:,} tokens lost")
    prompt = page.locator("#cache tr", has_text="Prompt").locator("td")
    await expect(prompt).to_have_text([f"{tokens['estimated']:,}", f"{tokens['input']:,}"])
    results = page.locator("#window tr", has_text="Tool results").locator("td").first
    await expect(results).to_have_text(f"{turn['ledger']['tool_results']:,}")
    await expect(page.locator("#largest")).to_contain_text("/messages/2/content/0 result track_parcel")


async def test_what_is_not_known_is_not_shown_as_zero(page, site):
    unreadable = await site.send_unreadable()
    await page.goto(f"{site.url}/conversations/{unreadable.partition('-')[0]}")
    await expect(page.locator(".headline dt + dd")).to_have_text(["unknown"] * 3)
    await expect(page.locator(".map li")).to_contain_text("unknown unknown")

    await site.chat("homemade", model="an-unlisted-model").tick(2)
    await page.goto(f"{site.url}/?agent=homemade")
    await expect(tile(page, "Money lost")).to_have_text("unknown")
    await expect(page.locator(".problems .cost")).to_contain_text("tokens lost, price unknown")
    await expect(page.locator("main")).not_to_contain_text("$")


async def test_without_cache_figures_nothing_is_drawn_as_reused_or_lost(page, site, monkeypatch):
    process = PromptCache.process
    monkeypatch.setattr(PromptCache, "process", lambda *call: {"input_tokens": sum(process(*call).values())})
    chat = site.chat()
    chat.marker = {}
    await chat.steps(3, LOG)

    await page.goto(f"{site.url}/conversations/{chat.conversation}")

    assert [list(bar) for bar in await bars_of(page)] == [["new"], ["unreported", "new"], ["unreported", "new"]]
    await expect(page.locator(".legend")).to_contain_text("unreported")
    await expect(tile(page, "Cache read ratio")).to_have_text("unknown")


async def test_markup_in_a_prompt_a_tool_or_a_name_stays_text(page, site):
    def markup(source):
        return f"\"'`><img src=/{source} onerror=alert(1)><script>{{{{7*7}}}}"

    agent, release, name, prompt = map(markup, ("agent", "release", "tool", "prompt"))
    await site.chat(agent, "plain").step()
    chat = site.chat(agent, release, model=markup("model"))
    chat.tools.append(tool(name) | {"description": "A large tool. " * 400})
    await chat.step()
    chat.system = prompt + HANDBOOK
    chat.tools.reverse()
    await chat.step()
    views = {
        "/": [agent, release, name],
        f"/?{urlencode({'agent': agent, 'release': release})}": [agent, release, name],
        f"/?{urlencode({'agent': markup('query')})}": [markup("query")],
        f"/conversations/{chat.conversation}": [agent, markup("model")],
        f"/turns/{chat.turn}": [agent, name, prompt],
    }

    for path, texts in views.items():
        await page.goto(site.url + path)
        shown = await page.locator("body").text_content()
        for text in texts:  # in a rule's message, backticks set a name as code
            assert text.replace("`", "") in shown.replace("`", ""), path
        assert await page.locator("body script, [onerror], img:not(.brand img)").count() == 0

    await page.goto(site.url)
    await site.chat(markup("late")).step()
    await refresh(page)
    await expect(page.locator("#conversations")).to_contain_text(markup("late"))
    assert await page.locator("main img, main script").count() == 0


async def test_the_policy_would_stop_a_script_that_got_in(browser, site):
    async with await browser.new_page() as page:
        await page.goto(site.url)
        blocked = await page.evaluate(
            """() => new Promise(resolve => {
                addEventListener("securitypolicyviolation", event => resolve(event.effectiveDirective));
                window.ran = resolve;
                document.body.append(Object.assign(document.createElement("script"), {text: "ran('it ran')"}));
            })"""
        )
    assert blocked == "script-src-elem"


async def test_the_keyboard_alone_reaches_a_diff(page, site):
    await site.chat().tick(2)
    await page.goto(site.url)
    focused = page.locator(":focus")

    await page.keyboard.press("Tab")
    await expect(focused).to_have_text("Skip to content")
    await page.keyboard.press("Enter")
    for _ in ("the choice of agent", "its button", "the first problem"):
        await page.keyboard.press("Tab")
    await expect(focused).to_have_text(CLOCK)
    await expect(focused).to_have_css("outline-style", "solid")
    await page.keyboard.press("Enter")

    await expect(page.locator("ins")).to_have_text("1")


async def test_no_view_scrolls_sideways_even_with_long_names(page, site):
    async def overflow(path):
        await page.goto(site.url + path)
        spilled = {}
        for width in (320, 380, 720, 980):
            await page.set_viewport_size({"width": width, "height": 700})
            spilled[width] = await page.evaluate("document.documentElement.scrollWidth") - width
        return {width: pixels for width, pixels in spilled.items() if pixels > 0}

    assert await overflow("/") == {}
    agent, release = "W" * 80, "8" * 80
    await site.chat(agent, "0" * 80).step()
    chat = site.chat(agent, release, model="m" * 200)
    chat.tools.append(tool("t" * 200))
    await chat.tick(2)
    await chat.copy(x_claude_code_agent_id="searcher").step()
    chat.tools.reverse()
    await chat.step("word " * 40_000)
    paths = ("/", f"/?agent={agent}&release={release}", f"/conversations/{chat.conversation}", f"/turns/{chat.turn}")
    for path in (*paths, "/turns/gone"):
        assert await overflow(path) == {}, path


async def test_the_page_follows_the_readers_colour_scheme(page, site):
    await page.goto(site.url)
    brightness = {}
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        brightness[scheme] = await page.evaluate(
            r"['backgroundColor', 'color'].map(name => +getComputedStyle(document.body)[name].match(/\d+/)[0])"
        )
    assert brightness["light"][0] > 200 > 50 > brightness["light"][1]
    assert brightness["dark"][1] > 200 > 50 > brightness["dark"][0]


async def test_the_welcome_says_where_to_point_an_agent_and_gives_way_to_its_traffic(page, site):
    await page.goto(site.url)
    await expect(page.locator("pre")).to_contain_text(f"export ANTHROPIC_BASE_URL={site.proxy.url}")

    await site.chat().tick(2)
    await refresh(page)

    await expect(page.locator(".problems h3")).to_have_text(CLOCK)
    await expect(page).to_have_title("Overview · prefixwatch")


async def test_an_update_leaves_focus_and_scrolling_alone(page, site):
    chats = [site.chat() for _ in range(20)]
    for chat in chats:
        await chat.step()
    await page.goto(site.url)
    link = page.get_by_role("link", name=chats[2].conversation)
    await link.focus()
    await link.evaluate("link => link.onblur = () => { window.blurred = true }")
    top = (await link.bounding_box())["y"]
    assert await page.evaluate("scrollY") > 0

    await chats[10].tick(1)  # a problem appears above, and the rows change places
    await refresh(page)
    await expect(page.locator(".problems h3")).to_have_count(1)
    assert (await link.bounding_box())["y"] == pytest.approx(top, abs=2)

    await chats[2].step()
    await refresh(page)
    expected = [chats[2], chats[10], *(chat for chat in reversed(chats) if chat not in (chats[2], chats[10]))]
    await expect(page.locator("#conversations a.id")).to_have_text([chat.conversation for chat in expected])
    await expect(link).to_be_focused()
    assert not await page.evaluate("window.blurred")


async def test_updates_can_be_paused(page, site):
    chat = site.chat()
    await chat.step()
    await page.goto(f"{site.url}/conversations/{chat.conversation}")
    await page.get_by_role("button", name="Live").click()

    await chat.step()
    await refresh(page)
    await asyncio.sleep(0.2)
    assert await page.locator(".map li").count() == 1

    await page.get_by_role("button", name="Paused").click()
    await refresh(page)
    await expect(page.locator(".map .verdict")).to_have_text(["new", "append"])


async def test_conversations_are_paged_and_filtered(page, site):
    troubled = site.chat("billing", "2")
    await troubled.tick(2)
    await site.chat("billing", "1").step()
    for _ in range(26):
        await site.chat().step()
    rows = page.locator("#conversations tbody tr")
    await page.goto(site.url)
    await expect(rows).to_have_count(25)

    await page.get_by_role("link", name="Older").click()
    await expect(rows.locator(".release")).to_have_text(["helpdesk 1", "billing 1", "billing 2"])
    await expect(page.get_by_role("link", name="Older")).to_have_count(0)

    await page.get_by_label("Agent").select_option("billing")
    await page.get_by_role("button", name="Show").click()
    await expect(rows.locator(".release")).to_have_text(["billing 1", "billing 2"])
    await page.get_by_role("link", name="With problems").click()
    await expect(rows.locator(".id")).to_have_text([troubled.conversation])

    await page.get_by_label("Release").select_option("1")
    await page.get_by_role("button", name="Show").click()
    await expect(page.locator("#conversations")).to_contain_text("No conversation matches.")


async def test_any_replica_shows_the_whole_fleet_and_says_when_redis_is_away(page, redis_server, serve):
    reader = serve("--redis", redis_server.url)  # a process that relays nothing
    async with Site(redis=redis_server.url) as one, Site(redis=redis_server.url) as other:
        chat = one.chat()
        await chat.tick(1)
        chat.url = other.proxy.url
        await chat.tick(1)
        await other.chat("billing").steps(2)

    await page.goto(reader.admin_url)
    await expect(page.locator(".headline")).to_contain_text("1 bust in 4 turns")
    await page.get_by_role("link", name=CLOCK).click()
    await expect(page.locator(".alarm")).to_contain_text("/system/0/text")
    await expect(page.locator(".alarm")).to_contain_text("With store.keep_text on")

    redis_server.process.kill()
    await refresh(page)
    await expect(page.locator("#live")).to_have_text("Offline")
    await expect(page.locator(".alarm")).to_be_visible()
    assert (await page.goto(reader.admin_url)).status == 503
    await expect(page.locator("main")).to_contain_text("The store is out of reach.")

    redis_server.process.wait()
    redis_server.start()
    eventually(lambda: reader.api("conversations"))
    async with Site(redis=redis_server.url) as one:
        await one.chat().step()
    await refresh(page)
    await expect(page.locator(".headline")).to_contain_text("0 busts in 1 turn")
    await expect(page.locator("#live")).to_have_text("Live")
