"""How releases are named, when they were first seen, and `/api/releases`."""

import time

import pytest

from tests.monitoring.builds import CLOCK, HEALTHY, REWORDED, talk
from tests.support.site import Site

FIRST_SEEN = ("release_first_seen_timestamp_seconds", "release")
UNNAMED = HEALTHY._replace(agent="", release="")
FLAGS = {"agent": "flagged", "release": "7"}


@pytest.mark.parametrize(
    ("build", "flags", "user_agent", "named"),
    [
        (HEALTHY, FLAGS, "helper/3.1", "shop 1"),
        (HEALTHY.then(""), FLAGS, "helper/3.1", "shop 7"),
        (UNNAMED, FLAGS, "helper/3.1", "flagged 7"),
        (UNNAMED, {}, "helper/3.1 (linux)", "helper 3.1"),
        (UNNAMED, {}, "helper", "helper unknown"),
        (UNNAMED, {}, "", "unknown unknown"),
    ],
)
async def test_names_come_from_headers_then_flags_then_the_user_agent(
    provider, start_proxy, build, flags, user_agent, named
):
    site = Site(provider, await start_proxy(**flags))
    await talk(site.agent().fork(user_agent=user_agent), build)

    assert await site.counts("turns_total", "agent release") == {named: 1}
    assert [f"{one['agent']} {one['release']}" for one in await site.releases()] == [named]


async def test_first_seen_is_the_time_of_the_first_turn(site):
    before = time.time()
    await talk(site.agent(), HEALTHY)
    between = time.time()
    await talk(site.agent(), HEALTHY.then("2"), HEALTHY)

    seen = await site.counts(*FIRST_SEEN)
    assert before <= seen["1"] <= between <= seen["2"]


async def test_a_replica_that_starts_later_reports_the_same_first_sighting(provider, start_proxy, redis_server):
    sightings = []
    for _ in range(2):
        replica = Site(provider, await start_proxy(redis=redis_server.url, store={"wait_ms": 10_000}))
        await talk(replica.agent(), HEALTHY)
        (release,) = await replica.releases()
        sightings += [release["first_seen"], (await replica.counts(*FIRST_SEEN))["1"]]

    assert len(set(sightings)) == 1


async def test_a_release_is_set_beside_the_one_before_it(site):
    await talk(site.agent(), *[HEALTHY] * 5)
    await talk(site.agent(), *[HEALTHY.then("2", greeting=CLOCK)] * 5)

    new, old = await site.releases()

    assert (new["release"], old["release"], old["previous"]) == ("2", "1", None)
    assert new["previous"].items() <= old.items()
    assert (old["prefix_stability"], new["prefix_stability"]) == (1, 0)
    assert old["cache_read_ratio"] > 0.7
    assert new["cache_read_ratio"] == 0
    assert new["cost_per_turn_usd"] > 2 * old["cost_per_turn_usd"]
    assert old["causes"] == []
    (cause,) = new["causes"]
    assert (cause["kind"], cause["section"], cause["cause"], cause["turns"]) == ("bust", "instructions", "volatile", 4)
    assert cause["lost_usd"] == new["lost_usd"] > 0


async def test_the_api_and_the_metrics_agree(site):
    await talk(site.agent(), HEALTHY, HEALTHY, *[HEALTHY._replace(greeting=CLOCK)] * 3)

    (release,) = await site.releases()

    for figure in ("turns", "busts", "lost_tokens", "lost_usd"):
        assert await site.counts(f"{figure}_total", "release") == {"1": pytest.approx(release[figure])}
    tokens = await site.counts("tokens_total", "kind")
    read_ratio = tokens["cache_read"] / (tokens["uncached"] + tokens["cache_read"] + tokens["cache_write"])
    assert release["cache_read_ratio"] == pytest.approx(read_ratio)


async def test_dropped_markers_are_the_leading_cause_of_a_stable_release(site):
    await talk(site.agent(), *[HEALTHY._replace(markers=False)] * 3)

    (release,) = await site.releases()

    assert (release["prefix_stability"], release["cache_read_ratio"]) == (1, 0)
    assert [(cause["kind"], cause["reason"]) for cause in release["causes"]] == [("miss", "no_breakpoint")]


async def test_changes_to_tools_and_instructions_are_listed(site):
    await talk(site.agent(), HEALTHY._replace(tools=("track_parcel", "cancel")))
    await talk(site.agent(), HEALTHY.then("2", tools=("track_parcel", "refund"), greeting=REWORDED))

    new, _ = await site.releases()

    assert {(one["section"], one["change"], one["name"]) for one in new["prompt_changes"]} == {
        ("tools", "removed", "cancel"),
        ("tools", "added", "refund"),
        ("instructions", "edited", None),
    }


async def test_a_new_kind_of_large_item_is_a_review_finding_of_its_release(site):
    await talk(site.agent(), HEALTHY, HEALTHY)
    chat = site.agent()
    await talk(chat, HEALTHY.then("2"))
    await talk(chat, HEALTHY.then("2"), result="Scanned at the depot. " * 500)

    new, old = await site.releases()

    assert [finding["kind"] for finding in new["review_findings"]] == ["result:track_parcel"]
    assert old["review_findings"] == new["prompt_changes"] == []


async def test_each_agent_has_its_own_line_of_releases(site):
    await talk(site.agent(), HEALTHY)
    await talk(site.agent(), HEALTHY._replace(agent="depot", release="9"))
    await talk(site.agent(), HEALTHY.then("2"))

    before = {one["release"]: one["previous"] and one["previous"]["release"] for one in await site.releases()}

    assert before == {"2": "1", "9": None, "1": None}
    assert [one["release"] for one in await site.releases("?agent=depot")] == ["9"]


async def test_an_unknown_price_is_null(site):
    await talk(site.agent(), *[HEALTHY._replace(greeting=CLOCK, model="house-model")] * 3)

    (release,) = await site.releases()

    assert release["lost_tokens"] > 0
    assert release["lost_usd"] is release["cost_per_turn_usd"] is None
