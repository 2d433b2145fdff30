"""/api/report, teams, and the buckets of time behind them."""

import csv
import hashlib
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bench.week import simulate_week
from prefixwatch._report.periods import DAY, HOUR, KEPT, MINUTE, Period, cover
from tests.page.dated import Backdated
from tests.page.habits import tick
from tests.store.released import FIRST_RELEASE, restore
from tests.support.agent import Exchange, picked
from tests.support.delivery import Engine, until
from tests.support.site import PATIENT_STORE, Site

NOW = 1_800_000_123.4


async def rows_of(site, query="", *fields):
    return [picked(row, *fields) for row in (await site.api(f"report?{query}"))["rows"]]


def iso(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat()


async def test_a_weeks_report_equals_the_sum_of_its_turns_on_two_replicas(provider, redis_server, start_proxy):
    turns = await simulate_week(redis_server.url, conversations=400)
    sites = [Site(provider, await start_proxy(redis=redis_server.url, store=PATIENT_STORE)) for _ in range(2)]
    keys = {
        "agent": lambda turn: turn.agent,
        "team": lambda turn: turn.team,
        "release": lambda turn: turn.release,
        "model": lambda turn: turn.model,
        "day": lambda turn: iso(turn.time)[:10],
        "problem": lambda turn: turn.first_break and f"bust {turn.first_break.section} {turn.first_break.cause}",
    }
    since, until = (time.time() // HOUR * HOUR - hours * HOUR for hours in (121, 29))
    ranges = {
        "since=7d": turns,
        f"since={iso(since)}&until={iso(until)}": [one for one in turns if since <= one.time < until],
    }
    assert (len({one.agent for one in turns}), len({(one.agent, one.release) for one in turns})) == (20, 200)

    for site, (query, within) in zip(sites, ranges.items(), strict=True):
        for by, key in keys.items():
            expected, reported = Counter(), Counter()
            for turn in within:
                figures = {"turns": 1, "cost_usd": turn.cost_usd or 0, "lost_usd": turn.lost_usd or 0}
                name = key(turn) if by != "problem" or turn.verdict == "bust" else None
                expected.update({(name, figure): value for figure, value in figures.items()})
            for row in (await site.api(f"report?{query}&by={by}"))["rows"]:
                name = row[by] if by != "problem" or (row[by] or "").startswith("bust") else None
                reported.update({(name, figure): row[figure] or 0 for figure in ("turns", "cost_usd", "lost_usd")})
            if by == "problem":  # an opening that a clock spoils is one problem with its busts
                expected, reported = (_by_figure(one) for one in (expected, reported))
            assert reported == pytest.approx(expected, abs=1e-6), by


def _by_figure(sums):
    return {figure: sum(value for (_, own), value in sums.items() if own == figure) for _, figure in sums}


@given(st.floats(0, 120 * DAY), st.none() | st.floats(-DAY, 120 * DAY), st.sampled_from([None, DAY]))
def test_any_range_is_covered_once_by_few_buckets_that_are_still_kept(first_ago, last_ago, step):
    first_ago, last_ago = (
        (first_ago, last_ago) if last_ago is None else (max(first_ago, last_ago) + 1, min(first_ago, last_ago))
    )
    period = Period(NOW - first_ago, None if last_ago is None else NOW - last_ago)

    covered = cover(period, NOW, step)

    buckets = covered.buckets
    assert all(one.start + one.width == later.start for one, later in pairwise(buckets))
    assert all(one.expires > NOW and one.start // covered.step * covered.step in covered.steps for one in buckets)
    assert len(buckets) < 200 and 0 < len(covered.steps) < 100
    if buckets:
        assert (buckets[0].start, sum(buckets[-1])) == (covered.start, covered.end)
    assert covered.is_cut == (period.since < NOW // DAY * DAY - KEPT[DAY])
    if 1e-3 < first_ago < KEPT[DAY]:
        assert 0 <= period.since - covered.start < _precision(first_ago)
        assert covered.end > min(NOW, period.until or NOW) - _precision(last_ago or 0)


def _precision(ago):
    return MINUTE if ago < 3 * HOUR else HOUR if ago < 35 * DAY else DAY


async def test_ranges_that_meet_count_each_turn_once(site):
    day = time.time() // DAY * DAY - 2 * DAY
    for hour in (9.2, 9.8, 23.9):
        await Backdated(site, time.time() - day - hour * HOUR).agent().step()
    date = iso(day)[:10]

    parts = (f"since={date}&until={date}T09:30", f"since={date}T09:30&until={date}T23:59")

    assert [await rows_of(site, part, "agent", "turns") for part in parts] == [[], [("helpdesk", 3)]]
    assert (await site.api(f"report?{parts[1]}"))["since"] == f"{date}T09:00:00Z"
    assert (await site.api("report?since=200d"))["since"][:10] == iso(time.time() - KEPT[DAY])[:10]


async def test_replies_with_no_usage_lose_an_unknown_amount(site):
    asked = b'{"model": "claude-sonnet-4-6", "messages": [{"role": "user", "content": "Hello?"}]}'
    await Engine.deliver(Backdated(site, 0), Exchange("/v1/messages", {}, asked, 200, "application/json", b"{}"))
    assert await rows_of(site, "", "turns", "cost_usd", "lost_usd", "waste_share") == [(1, None, None, None)]


async def test_an_error_within_a_stream_is_a_failure(site):
    asked = b'{"model": "claude-sonnet-4-6", "messages": [{"role": "user", "content": "Hello?"}]}'
    error = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
    await Engine.deliver(Backdated(site, 0), Exchange("/v1/messages", {}, asked, 200, "text/event-stream", error))
    assert await rows_of(site, "by=problem", "title", "failures") == [("The provider's reply ends in an error", 1)]


async def test_totals_are_kept_for_more_than_35_days_and_every_key_expires(provider, redis_server, start_proxy):
    site = Site(provider, await start_proxy(redis=redis_server.url, store=PATIENT_STORE))
    for days in (100, 80, 35, 0):
        await Backdated(site, days * DAY + 60).agent(f"{days} days ago").step()

    assert await rows_of(site, "until=1d", "agent", "turns") == [("35 days ago", 1), ("80 days ago", 1)]
    assert await rows_of(site, "since=36d&until=34d", "agent", "turns") == [("35 days ago", 1)]
    assert all(0 < redis_server.client.ttl(key) <= 94 * DAY + 1 for key in redis_server.client.scan_iter())


async def test_a_busy_day_does_not_evict_the_embedded_stores_totals(provider, start_proxy):
    site = Site(provider, await start_proxy(store={"memory_bytes": 1 << 20}))
    await Backdated(site, 3 * DAY).agent("earlier").step()
    await site.releases()
    for number in range(30):
        await site.agent().ask(f"{number} " + "word " * 9000)

    assert await rows_of(site, "until=1d", "agent", "turns") == [("earlier", 1)]


async def test_a_flood_of_names_is_bounded_and_loses_no_money(site):
    chat = site.agent()
    await chat.step()
    rollups, turn = site.proxy.engine.store.rollups, await site.proxy.engine.turn(chat.turn_id)
    for number in range(3000):
        rollups.add(replace(turn, agent=f"agent {number}", release=str(number)))

    rows = (await site.api("report?by=release"))["rows"]

    assert len(rows) <= 2501
    assert sum(row["cost_usd"] for row in rows) == pytest.approx(3001 * turn.cost_usd)


async def test_a_release_that_spans_the_upgrade_counts_each_turn_once(provider, redis_server, start_proxy):
    restore(FIRST_RELEASE, redis_server)
    site = Site(provider, await start_proxy(redis=redis_server.url, store=PATIENT_STORE))
    (before,) = await site.releases()

    await tick(site.agent(before["agent"], before["release"]), 3)

    (after,) = await site.releases()
    assert after["turns"] == before["turns"] + 3
    assert await rows_of(site, "", "turns", "busts", "lost_usd") == [picked(after, "turns", "busts", "lost_usd")]
    assert dict(await rows_of(site, "by=model", "model", "turns")) == {None: before["turns"], "claude-sonnet-4-6": 3}


async def test_what_is_not_known_is_null_and_not_zero(site):
    await tick(site.agent(model="an-unlisted-model"), 2)
    assert await rows_of(site, "", "cost_usd", "lost_usd", "unpriced_turns") == [(None, None, 2)]


@pytest.mark.parametrize(
    "query",
    [
        *("since=yesterday", "since=", "since=7", "since=-1d", "since=1.5h", "until=2027-13-01", "since=1h&until=2h"),
        *("by=colour", "by=", "format=xml", "sinse=7d", "by=agent&by=day", "release=1"),
    ],
)
async def test_a_bad_parameter_is_a_400_that_names_it(site, query):
    reply = await site.get(f"/api/report?{query}")
    assert reply.status == 400
    assert f"`{query.partition('=')[0]}`" in (await reply.json())["error"]


@pytest.mark.parametrize(
    "since", ["0001-01-01", "2020-01-01T10:00:00.5+01:00", "2020-01-01 10:00Z", "999999999w", "90m"]
)
async def test_a_time_is_read_as_people_write_it(site, since):
    await site.agent().step()
    assert await rows_of(site, f"since={since}&until=9999-12-31", "agent", "turns") == [("helpdesk", 1)]
    assert (await site.get(f"/?since={since}&until=9999-12-31T23:59-23:00")).status == 200
    assert (await site.get("/?since=9999-12-31T23:59-12:00")).status == 200


async def test_names_stay_text_in_a_spreadsheet(site):
    names = ['=HYPERLINK("http://127.0.0.1")', "+1", "-1", "@SUM(A1)", 'café, "bar"']
    for name in names:
        await site.agent(name).step()

    reply = await site.get("/api/report?format=csv")

    rows = list(csv.DictReader((await reply.text()).splitlines()))
    assert {row["agent"] for row in rows} == {*(f"'{name}" for name in names[:4]), names[4]}
    assert sum(float(row["cost_usd"]) for row in rows) > 0


async def test_a_team_comes_from_the_header_or_from_the_name_of_a_keys_digest(provider, start_proxy, tmp_path):
    ada, token = (hashlib.sha256(one).hexdigest() for one in (b"ada's-dummy-key", b"a-token"))
    teams, recording = {"payments": [ada], "growth": [token[:12]]}, tmp_path / "turns.jsonl"
    site = Site(provider, await start_proxy(teams=teams, record=recording))
    senders = [
        ({"x_api_key": "ada's-dummy-key"}, "payments"),
        ({"authorization": "Bearer ada's-dummy-key"}, "payments"),
        ({"x_api_key": "ada's-dummy-key", "x_prefixwatch_team": "research"}, "research"),
        ({"authorization": "bearer a-gateways-key", "x_api_key": "ada's-dummy-key"}, "payments"),
        ({"x_prefixwatch_token": "a-token"}, "growth"),
        ({}, None),
    ]

    turns = [await site.agent().fork(**headers).step() for headers, _ in senders]

    assert [turn["team"] for turn in turns] == [team for _, team in senders]
    assert dict(await rows_of(site, "by=team", "team", "turns")) == Counter(team for _, team in senders)
    assert await site.counts("turns_total", "team", verdict="new", team="payments") == {"payments": 3}
    assert ada[:12] in await (await site.get(f"/turns/{turns[0]['id']}")).text()
    assert token[:12] not in await (await site.get(f"/turns/{turns[4]['id']}")).text()
    assert not any("x-prefixwatch-team" in one.headers for one in provider.received)
    await until(lambda: recording.read_text().count('"x-prefixwatch-team": "payments"') == 3)


async def test_teams_from_headers_are_bounded_and_the_operators_own_always_have_a_place(provider, start_proxy):
    site = Site(provider, await start_proxy(metrics={"max_teams": 2}, teams={"payments": []}))
    teams = [
        (await site.agent().fork(x_prefixwatch_team=one).step())["team"] for one in ("a", "b", "c", "a", "payments")
    ]
    assert teams == ["a", "b", "other", "a", "payments"]


async def test_text_can_be_kept_for_one_agent(provider, redis_server, start_proxy):
    overrides = [{"agent": "debugged", "store": {"keep_text": True}}]
    site = Site(provider, await start_proxy(redis=redis_server.url, store=PATIENT_STORE, overrides=overrides))

    async def excerpt_of(name):
        chat = site.agent(name)
        await tick(chat, 2)
        return (await site.api(f"turns/{chat.turn_id}"))["changes"][0]["after"]

    assert await excerpt_of("private") is None
    assert redis_server.client.keys("pw1:x:*") == []
    assert "The time is 09:01" in await excerpt_of("debugged")
