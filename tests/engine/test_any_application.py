"""For applications that are drawn at random, the dollars and the advice hold against a simulated provider's bill.

`SEEDS=300 pytest tests/engine/test_any_application.py` draws more of them.
"""

import os
from itertools import product

import pytest

from prefixwatch._model.turn import NANO
from tests.support.advice import bill_with, checked, fixes_in, following, start_of
from tests.support.applications import RARE, SLOW, Application, draw
from tests.support.delivery import Replicas
from tests.support.simulator import MODELS
from tests.support.site import PATIENT_STORE, Site

SEEDS = range(int(os.environ.get("SEEDS", "24")))
TOLERANCE = 0.05  # of the input bill


def lowest_bill(application):
    """Return the bill with the fixed text in front, and the markers and the lifetime that cost least."""
    tidy = following(application, ["Move the text that varies. Sort the tools. Send one request first."])
    tidy, cache = tidy._replace(top_level_instructions=False), MODELS[tidy.model].cache
    if cache == "prefix":
        return tidy.bill()
    markers = [(False, False), (True, False), (True, True)]
    lifetimes = [False] if application.dialect == "chat" else [False, True]
    return min(
        tidy._replace(
            marks_rules=rules, marks_newest=newest, explicit=cache == "breakpoints" and not newest, long=long
        ).bill()
        for (rules, newest), long in product(markers, lifetimes)
    )


@pytest.mark.parametrize("seed", SEEDS)
async def test_the_reported_waste_is_what_the_fix_saves(seed, tmp_path):
    application = draw(seed)
    summary, _ = await checked(application, tmp_path)
    bill, waste = application.bill(), summary.totals.lost_usd

    assert summary.totals.input_bill / NANO == pytest.approx(bill, rel=0.001)
    assert waste == pytest.approx(bill - following(application, fixes_in(summary)).bill(), abs=TOLERANCE * bill)
    assert summary.is_too_early or waste >= bill - lowest_bill(application) - TOLERANCE * bill


@pytest.mark.parametrize(("model", "dialect"), [("gpt-4.1", "chat"), ("gemini-2.5-flash", "gemini")])
@pytest.mark.parametrize("profile", ["first", "last"])
async def test_a_users_own_text_in_front_is_priced_again_after_each_expiry(model, dialect, profile, tmp_path):
    application = Application(model, dialect, users=6, turns=6, pauses=SLOW, profile=profile)
    summary, _ = await checked(application, tmp_path)
    bill = application.bill()
    saved = bill - application._replace(profile="last").bill()

    assert (saved > 0.3 * bill) == (profile == "first")
    assert summary.totals.lost_usd == pytest.approx(saved, abs=TOLERANCE * bill)


@pytest.mark.parametrize(
    "traffic",
    [
        {"users": 20, "turns": 1, "at_once": 5, "arrivals": (50_000,)},
        {"users": 3, "turns": 4, "customers": 3, "long": True, "pauses": RARE},
    ],
    ids=["bursts", "each customer writes them first"],
)
async def test_late_instructions_are_priced_at_what_their_whole_fix_saves(traffic, tmp_path):
    application = Application("gpt-6.2-sol", "responses", rules=5000, top_level_instructions=True, **traffic)
    summary, _ = await checked(application, tmp_path)
    bill = application.bill()
    saved = bill - following(application, fixes_in(summary)).bill()

    assert saved > 0.25 * bill
    assert summary.totals.lost_usd == pytest.approx(saved, abs=TOLERANCE * bill)


@pytest.mark.parametrize("seed", SEEDS)
async def test_advised_settings_save_what_they_promise_and_never_raise_the_bill(seed, tmp_path):
    application = draw(seed)
    _, advice = await checked(application, tmp_path)
    bill = application.bill()
    saved = bill - await bill_with(advice.repairs, application)

    assert saved >= 0
    assert advice.saving == pytest.approx(saved, abs=TOLERANCE * bill)


@pytest.mark.parametrize("count", [1, 2], ids=["one replica", "two on Redis"])
@pytest.mark.parametrize("seed", SEEDS[::4])
async def test_the_live_totals_are_those_of_check(seed, count, request, provider, start_proxy, tmp_path):
    application = draw(seed)
    expected = (await checked(application, tmp_path))[0].totals
    redis = {"redis": request.getfixturevalue("redis_server").url} if count > 1 else {}
    proxies = [await start_proxy(store=PATIENT_STORE, **redis) for _ in range(count)]
    await application.play(Replicas.of(proxies), start_of(application))
    await proxies[-1].engine.store.rollups.flush()

    site = Site(provider, *proxies)
    for (shown,) in (await site.api("report?by=agent"))["rows"], await site.releases():
        assert shown["turns"] == expected.turns
        assert (shown["lost_usd"], shown["waste_share"]) == pytest.approx(
            (expected.lost_usd, expected.waste_share), abs=1e-6
        )
