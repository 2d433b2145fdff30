"""What the overview says of a problem's course: that it has stopped, or is breaking an agent now."""

import re

import pytest
from playwright.async_api import expect

from prefixwatch._report.periods import DAY, HOUR, MINUTE
from tests.page.browser.test_repairs import MOVE_CLOCK, converse
from tests.page.browser.test_views import CLOCK
from tests.page.dated import Backdated
from tests.page.deploys import remarked
from tests.page.habits import tick
from tests.support.agent import Exchange, prose
from tests.support.delivery import post
from tests.support.proxies import Proxies
from tests.support.site import PATIENT_STORE, Site

pytestmark = pytest.mark.asyncio(loop_scope="module")
HAIKU, TOKEN = "claude-haiku-4-5", "a-token-that-is-long-enough"


async def fail(agent, status, count=1):
    for _ in range(count):
        await agent.fork().ask(status=status)


async def test_turns_that_could_not_have_had_a_problem_do_not_stop_it(page, site):
    await tick(Backdated(site, 12 * MINUTE).agent(), 4)
    later = Backdated(site, MINUTE)
    await fail(later.agent(), 429, 4)
    await later.agent(model=HAIKU).steps(5)
    await later.agent().fork(x_prefixwatch_team="growth").steps(5)
    for _ in range(4):
        await later.agent().step()
    await page.goto(site.url)
    problem = page.locator(".problems li", has_text=CLOCK)
    await expect(problem).to_contain_text("last seen 1")

    await later.agent().steps(4)

    for since in ("1h", "30d"):
        await page.goto(f"{site.url}/?since={since}")
        await expect(problem.locator(".good")).to_contain_text("stopped 1")
        await expect(problem).to_contain_text("3 like turns since without it")
        await expect(problem).not_to_contain_text("in release")


async def test_a_problem_that_stopped_in_another_release_says_so_on_its_own_releases_page_too(page, site):
    await tick(Backdated(site, 3 * HOUR + 300).agent(release="1"), 4)
    await site.agent(release="2").steps(4)
    problem = page.locator(".problems li", has_text=CLOCK)

    for query in ("agent=helpdesk&release=1", ""):
        await page.goto(f"{site.url}/?{query}")
        await expect(problem).to_contain_text("stopped 3 hours ago, in release 2")

    trend, bars = [await problem.locator(part).bounding_box() for part in (".trend", ".trend path")]
    assert 0.75 < (bars["x"] - trend["x"]) / trend["width"] < 0.92  # three hours from the end of a day


async def test_a_one_off_stops(page, site):
    await fail(Backdated(site, 12 * MINUTE).agent(), 529)
    await site.agent().steps(5)
    await page.goto(site.url)
    await expect(page.locator(".problems li", has_text="(529)")).to_contain_text("stopped 1")


async def test_a_rare_problem_needs_a_longer_run_without_it(page, site):
    past = Backdated(site, 30 * MINUTE)
    for _ in range(3):
        await past.agent().steps(5)
        await fail(past.agent(), 529)
    later = Backdated(site, 5 * MINUTE)
    await later.agent().steps(6)
    await page.goto(site.url)
    problem = page.locator(".problems li", has_text="(529)")
    await expect(problem).to_contain_text("last seen")

    await later.agent().steps(14)
    await page.reload()
    await expect(problem).to_contain_text("stopped")


async def test_a_problem_on_two_models_stops_only_on_both(page, site):
    past = Backdated(site, 12 * MINUTE)
    for agent in (past.agent(), past.agent(model=HAIKU)):
        await tick(agent, 4)
    await site.agent(model=HAIKU).steps(4)
    await page.goto(site.url)
    await expect(page.locator(".problems li", has_text=CLOCK)).to_contain_text("last seen")


async def test_an_earlier_bust_hides_whether_a_later_one_has_stopped(page, site):
    await tick(Backdated(site, 12 * MINUTE).agent(), 4)
    chat = site.agent()
    for _ in range(6):
        chat.tools.reverse()
        await tick(chat, 1)
    await page.goto(site.url)
    await expect(page.locator(".problems li", has_text=CLOCK)).to_contain_text("last seen")


@pytest.mark.parametrize("status", [401, 502])
async def test_an_agent_that_gets_only_errors_stands_above_the_money(page, site, status):
    for number in range(5):
        await tick(site.agent(f"agent-{number}"), 2)
    await Backdated(site, 5 * MINUTE).agent("billing").steps(8)
    await fail(site.agent("billing"), status, 3)
    await page.goto(f"{site.url}/?since=7d")

    first = page.locator(".problems li").first
    for text in (f"({status})", "billing", "3 of 3 latest turns"):
        await expect(first).to_contain_text(text)
    await expect(first).to_be_in_viewport(ratio=1)
    await expect(page.locator("#problems li")).to_have_count(5)


async def test_a_few_errors_among_healthy_turns_or_old_ones_are_not_an_outage(page, site):
    await fail(Backdated(site, 2 * DAY).agent("retired"), 401, 3)
    await site.agent().steps(6)
    await fail(site.agent(), 529)
    await page.goto(site.url)
    await expect(page.locator("#problems li")).to_have_count(2)
    await expect(page.locator("#broken")).to_have_count(0)


async def test_a_broken_release_is_not_hidden_by_a_healthy_one(page, site):
    for _ in range(2):
        await site.agent(release="1").steps(2)
        await fail(site.agent(release="2"), 400)
    await page.goto(site.url)
    await expect(page.locator("#broken li")).to_contain_text("helpdesk 2")


async def knock(site, name, count=1):
    sent = Exchange("/v1/messages", {"x-prefixwatch-agent": name}, b"{}", 200, "application/json", b"{}")
    for _ in range(count):
        assert (await post(site.provider, site.proxy, sent)).status == 401
    await site.api("report")  # This replica writes what it has counted.


async def test_an_agent_that_is_locked_out_is_shown_until_it_is_let_in(page, provider, start_proxy):
    site = Site(provider, await start_proxy(client_tokens=[TOKEN]))
    await knock(site, "billing")
    await page.goto(site.url)
    await expect(page.locator("#broken li")).to_contain_text(re.compile(r"client tokens \(401\).*billing", re.DOTALL))
    await expect(page.locator("main")).not_to_contain_text("No turns yet")

    await site.agent("billing").fork(x_prefixwatch_token=TOKEN).steps(5)
    await page.reload()
    await expect(page.locator("#money")).to_contain_text("on 5 turns")
    await expect(page.locator("#broken")).to_have_count(0)


async def test_a_stranger_gets_one_row_and_cannot_crowd_out_a_known_agent(page, provider, redis_server, start_proxy):
    settings = {"redis": redis_server.url, "store": PATIENT_STORE}
    open_site = Site(provider, await start_proxy(**settings))
    await open_site.agent("billing").step()
    await open_site.api("report")
    locked = Site(provider, await start_proxy(**settings, client_tokens=[TOKEN]))
    for number in range(40):
        await knock(locked, f"stranger-{number}")
    await knock(locked, "billing", 2)

    await page.goto(open_site.url)

    rows = page.locator("#broken li")
    await expect(rows).to_contain_text([re.compile(r"billing\s+2 calls"), "40 calls"])
    await expect(rows).to_have_count(2)
    assert len(set(re.findall(r"stranger-\d+", await page.content()))) == 3
    stored = b"".join(b"".join(redis_server.client.hvals(key)) for key in redis_server.client.keys("pw1:j:*"))
    assert len(set(re.findall(rb"stranger-\d+", stored))) == 10
    assert [row["agent"] for row in (await open_site.api("report"))["rows"]] == ["billing"]


async def test_an_agent_whose_turns_are_all_refused_is_broken(page, provider, start_proxy):
    site = Site(provider, await start_proxy(limits={"item_max_tokens": 4000, "item_action": "refuse"}))
    await tick(site.agent(), 3)
    await site.agent("billing").ask("word " * 8000)
    await page.goto(site.url)
    await expect(page.locator("#broken li")).to_contain_text(re.compile(r"\(refused\)\s+billing"))


@pytest.mark.parametrize(("minutes", "since"), [(2, "1h"), (300, "1d"), (300, "30d")])
async def test_an_agent_that_recovered_is_not_broken_in_any_range(page, site, minutes, since):
    past = Backdated(site, 0)
    past.now = (past.now - minutes * MINUTE) // MINUTE * MINUTE  # all in one bucket
    await past.agent().steps(2)
    await fail(past.agent(), 502, 12)
    await past.agent().steps(6)
    await page.goto(f"{site.url}/?since={since}")
    await expect(page.locator("#problems li")).to_contain_text("(502)")
    await expect(page.locator("#broken")).to_have_count(0)


async def test_only_the_release_that_gets_the_errors_is_broken(page, site):
    past = Backdated(site, 20 * MINUTE)
    await fail(past.agent(release="1"), 429, 5)
    for _ in range(3):
        await site.agent(release="1").steps(4)
        await fail(site.agent(release="2"), 429)
    await page.goto(site.url)
    await expect(page.locator("#broken .facts")).to_contain_text(
        re.compile(r"^\s*helpdesk 2\s+3 turns\s+claude-sonnet")
    )
    await expect(page.locator("#broken")).to_contain_text("3 of 3 latest turns")

    await page.goto(f"{site.url}/?agent=helpdesk&release=1")
    await expect(page.locator("#problems li")).to_contain_text("(429)")
    await expect(page.locator("#broken")).to_have_count(0)


async def test_a_release_that_ran_all_along_shows_a_rollback_only_after_ten_minutes(page, site):
    past = Backdated(site, 12 * MINUTE)
    await past.agent(release="1").steps(4)
    await tick(past.agent(release="2"), 4)
    await fail(past.agent(release="2"), 400, 3)
    await Backdated(site, 10 * MINUTE).agent(release="1").steps(12)
    await page.goto(site.url)
    await expect(page.locator("#broken li")).to_contain_text("helpdesk 2")
    await expect(page.locator(".problems .good")).to_have_count(0)

    await site.agent(release="1").steps(2)
    await page.reload()
    await expect(page.locator(".problems .good")).to_contain_text(["in release 1"] * 2)


async def test_a_problem_that_came_back_needs_a_longer_run_than_the_one_that_it_ended(page, site):
    for minutes in (50, 35):
        await tick(Backdated(site, minutes * MINUTE).agent(), 12)
        await Backdated(site, (minutes - 12) * MINUTE).agent().steps(8)
    await page.goto(site.url)
    problem = page.locator(".problems li", has_text=CLOCK)
    await expect(problem).to_contain_text("last seen")

    await site.agent().steps(9)
    await page.reload()
    await expect(problem).to_contain_text("stopped")


async def test_one_teams_key_says_nothing_of_anothers(page, site):
    past = Backdated(site, 12 * MINUTE)
    for team in ("payments", "growth"):
        await fail(past.agent().fork(x_prefixwatch_team=team), 401, 3)
    await site.agent().fork(x_prefixwatch_team="growth").steps(6)
    await page.goto(site.url)
    await expect(page.locator("#broken li")).to_contain_text("team payments")
    await expect(page.locator("#broken li")).not_to_contain_text("growth")


async def test_a_wrong_model_name_stops_once_another_model_takes_its_place(page, site):
    past = Backdated(site, 12 * MINUTE)
    await fail(past.agent("typo", model="claude-sonet"), 404, 3)
    for _ in range(3):
        await past.agent("titles").step()
        await fail(past.agent("titles", model="claude-haiko"), 404)
    await site.agent("typo").steps(6)
    await site.agent("titles", release="2").steps(20)
    await page.goto(site.url)
    await expect(page.locator("#problems li", has_text="typo")).to_contain_text("stopped")
    await expect(page.locator("#broken li")).to_contain_text(re.compile(r"titles 1\s+3 turns\s+claude-haiko"))


async def test_brisk_turns_do_not_show_that_the_cache_no_longer_expires(page, site):
    async def slow_chat(minutes_ago, **settings):
        past = Backdated(site, minutes_ago * MINUTE)
        chat = past.agent()
        vars(chat).update(settings)
        for _ in range(5):
            if not settings:
                past.forget()
            await chat.step()
            past.now += 8 * MINUTE

    await slow_chat(300)
    await Backdated(site, 200 * MINUTE).agent().steps(8)
    await page.goto(site.url)
    problem = page.locator(".problems li", has_text="expired during a pause")
    await expect(problem).to_contain_text("last seen")

    await slow_chat(100, rewrite=remarked({"type": "ephemeral", "ttl": "1h"}))
    await page.reload()
    await expect(problem).to_contain_text("stopped")


async def test_short_conversations_do_not_show_that_long_ones_no_longer_slide(page, site):
    chat = Backdated(site, 30 * MINUTE).agent()
    for turn in range(12):
        del chat.history[: 2 * (turn >= 8)]
        await chat.ask(prose(400))
    for _ in range(3):
        await site.agent().steps(4)
    await page.goto(site.url)
    problem = page.locator(".problems li", has_text="slide out")
    await expect(problem).to_contain_text("last seen")

    await Backdated(site, 2 * MINUTE).agent().steps(24)
    await page.reload()
    await expect(problem).to_contain_text("stopped")


async def test_a_lockout_follows_its_agent_into_a_team_and_a_release(page, provider, start_proxy):
    site = Site(provider, await start_proxy(client_tokens=[TOKEN], store=PATIENT_STORE))
    billing = site.agent("billing").fork(x_prefixwatch_token=TOKEN, x_prefixwatch_team="payments")
    await site.agent().fork(x_prefixwatch_token=TOKEN).step()
    await billing.step()
    await knock(site, "billing", 3)
    for query, rows in (("team=payments", 1), ("agent=billing&release=1", 1), ("team=(none)", 0)):
        await page.goto(f"{site.url}/?{query}")
        await expect(page.locator("#broken li")).to_have_count(rows)


async def test_one_denied_call_does_not_make_a_busy_agent_broken(page, provider, start_proxy):
    site = Site(provider, await start_proxy(client_tokens=[TOKEN], store=PATIENT_STORE))
    for number in range(5):
        await tick(site.agent(f"agent-{number}").fork(x_prefixwatch_token=TOKEN), 2)
    await site.agent("billing").fork(x_prefixwatch_token=TOKEN).steps(6)
    await knock(site, "billing")
    await page.goto(site.url)
    await expect(page.locator("#broken")).to_have_count(0)
    await expect(page.locator("#problems .more")).to_contain_text("1 call denied")


async def test_a_restart_of_the_embedded_store_keeps_what_is_broken_and_what_is_repaired(page, provider, tmp_path):
    def start(**settings):
        return proxies.start(store=PATIENT_STORE | {"path": f"{tmp_path}/store.db"}, **settings)

    async with Proxies(provider, tmp_path) as proxies:
        site = Site(provider, await start())
        await converse(site.agent(), 9)
        await site.agent("billing").step()
        await fail(site.agent("search"), 502, 3)
    async with Proxies(provider, tmp_path) as proxies:
        site = Site(provider, await start(client_tokens=[TOKEN], repair=MOVE_CLOCK))
        await converse(site.agent().fork(x_prefixwatch_token=TOKEN), 10)
        await knock(site, "billing", 3)
        await page.goto(site.url)

        await expect(page.locator("#broken .facts a")).to_have_text(["search 1", "billing"])
        await expect(page.locator(".repaired")).to_contain_text("6 turns")
