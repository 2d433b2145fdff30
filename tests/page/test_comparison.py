"""A comparison of two releases shows every change, and no other."""

from itertools import cycle

import pytest

from prefixwatch._lineage.templates import Pair, Template
from prefixwatch._model.openings import MODEL, Costs, SentOpening
from prefixwatch._report.like_costs import like_costs
from tests.page.deploys import HAIKU, OPUS, SONNET, TOOLS, changes_in, clock, deploy, remarked, template
from tests.support.agent import Agent, prose, tool
from tests.support.chance import chance, random_id
from tests.support.provider import Provider
from tests.support.site import HANDBOOK, PATIENT_STORE, Site
from tests.support.wires import CHAT, GEMINI, RESPONSES

PLAIN = template()
TEXTS = [f"{prose(30)}.\n{prose(30)}." for _ in range(40)]
DESKS = [f"{HANDBOOK}\nYou work at the {name} desk." for name in ("billing", "shipping", "returns")]
ROLES = [f"{HANDBOOK}\n{text}" for text in TEXTS[:3]]
TITLE = template("Write a title for this conversation.", tools=[], model=HAIKU)
LONG = {"type": "ephemeral", "ttl": "1h"}
EDITED = ["instructions edited"]


def schema(field):
    return {"format": {"type": "json_schema", "schema": {"type": "object", "properties": {field: {"type": "string"}}}}}


def shuffled(tools=TOOLS):
    orders = cycle([chance.sample(tools, len(tools)) for _ in range(20)])
    return lambda: next(orders)


def numbered(text):
    return lambda: f"You have {chance.randrange(9999)} tokens left. {text}"


def personal(text, users=4):
    return [template(f"{text}\nThe user is {prose(6)}.\nBe kind.") for _ in range(users)]


def templates(texts):
    return list(map(template, texts))


def with_limit(dollars, start=str):
    return template(lambda: f"{start()} Refund up to {dollars} dollars. {HANDBOOK}")


def tier(number, dollars, start=str, **options):
    return template(lambda: f"{start()} This is tier {number}. Refund up to {dollars} dollars. {HANDBOOK}", **options)


def behind_times(dollars):
    return [template(f"{clock()} For {prose(5)}. At 23:10. Refund {dollars} dollars. {HANDBOOK}") for _ in range(3)]


def dated(date):
    return template(f"Today is {date}. {HANDBOOK}")


CHANGES = {
    "tool_choice": ([PLAIN], [template(tool_choice={"type": "any"})], ["settings added tool_choice"]),
    "thinking": (
        [template(thinking={"type": "enabled", "budget_tokens": 1024})],
        [template(thinking={"type": "enabled", "budget_tokens": 8000})],
        ["settings edited thinking.budget_tokens"],
    ),
    "the response format": (
        [template(output_config=schema("answer"))],
        [template(output_config=schema("reply"))],
        ["settings edited output_config.format"],
    ),
    "no markers": (
        [PLAIN],
        [template(rewrite=remarked(None))],
        ["markers removed instructions", "markers removed messages"],
    ),
    "another lifetime": (
        [PLAIN],
        [template(rewrite=remarked(LONG))],
        ["markers edited instructions", "markers edited messages"],
    ),
    "no system prompt": (
        [template(tools=[], rewrite=remarked(None))],
        [template(tools=[], rewrite=lambda body: (remarked(None)(body), body.update(system=[])))],
        ["instructions removed"],
    ),
    "a dropped template": ([PLAIN, TITLE], [PLAIN], ["templates removed"]),
    "a dropped template with the same preamble": (templates(ROLES), templates(ROLES[:2]), ["templates removed"]),
    "one of three short prompts": (
        templates(["Plan.", "Test.", "Fix."]),
        templates(["Fix.", "Check.", "Plan."]),
        EDITED,
    ),
    "one of two that differ only in digits": (
        [tier(1, 50), tier(2, 500)],
        [tier(1, 50), tier(2, 900)],
        EDITED,
    ),
    "the same behind a clock": (
        [tier(1, 50, clock), tier(2, 500, clock)],
        [tier(2, 900, clock), tier(1, 50, clock)],
        EDITED,
    ),
    "swapped models of two that differ only in digits": (
        [tier(1, 50, model=OPUS), tier(2, 500, model=HAIKU)],
        [tier(1, 50, model=HAIKU), tier(2, 500, model=OPUS)],
        ["model edited model"] * 2,
    ),
    "a shared passage that one template drops": (
        templates([HANDBOOK + ROLES[0][-300:], HANDBOOK + TEXTS[1], TEXTS[2]]),
        templates([ROLES[0][-300:], HANDBOOK + TEXTS[1], TEXTS[2]]),
        EDITED,
    ),
    "one of two with one preamble and many users": (
        [*personal(ROLES[0], 30), *personal(ROLES[1], 30)],
        [*personal(ROLES[0], 30), *personal(ROLES[1] + " Be brief.", 30)],
        EDITED,
    ),
    "a clock that has stopped": (
        [template(lambda: f"{clock()} {HANDBOOK}")],
        [template(f"{clock()} {HANDBOOK}")],
        ["instructions steady"],
    ),
    "two dropped templates": (templates(TEXTS[:3]), templates(TEXTS[:1] * 3), ["templates removed"] * 2),
    "a new template": ([PLAIN], [TITLE, PLAIN], ["templates added"]),
    "the last of many templates": (templates(TEXTS), templates([*TEXTS[:-1], TEXTS[-1] + " Be brief."]), EDITED),
    "one of three with the same tools": (templates(TEXTS[:3]), templates([TEXTS[2], TEXTS[1] + "!", TEXTS[0]]), EDITED),
    "one of three with the same preamble": (templates(DESKS), templates([DESKS[2], DESKS[1] + "!", DESKS[0]]), EDITED),
    "the preamble of three": (
        templates(DESKS),
        templates(f"Be brief. {desk}" for desk in DESKS),
        ["instructions edited"],
    ),
    "swapped models": (
        [template(TEXTS[0], model=OPUS), template(TEXTS[1], model=HAIKU)],
        [template(TEXTS[0], model=HAIKU), template(TEXTS[1], model=OPUS)],
        ["model edited model"] * 2,
    ),
    "a model that only gets 404": ([PLAIN], [template(model="claude-sonet", status=404)], ["model edited model"]),
    "the first tool moved last": ([PLAIN], [template(tools=[*TOOLS[1:], TOOLS[0]])], ["tools moved track_parcel"]),
    "the last tool moved first": ([PLAIN], [template(tools=[TOOLS[3], *TOOLS[:3]])], ["tools moved escalate"]),
    "a number": ([with_limit(50)], [with_limit(500)], EDITED),
    "a number beside a clock": ([with_limit(50, clock)], [with_limit(500, clock)], EDITED),
    "a number beside a counter": ([with_limit(50, numbered(""))], [with_limit(500, numbered(""))], EDITED),
    "a number and a name, each behind a time": (behind_times(50), behind_times(500), EDITED),
    "a number in a tool": (
        [template(tools=[tool("refund", "Up to 50 dollars.")])],
        [template(tools=[tool("refund", "Up to 500 dollars.")])],
        ["tools edited refund"],
    ),
    "a repeated sentence": ([PLAIN], [template(HANDBOOK * 2)], EDITED),
    "a new clock": ([PLAIN], [template(lambda: f"{clock()} {HANDBOOK}")], EDITED),
    "a new shuffle": ([PLAIN], [template(tools=shuffled())], ["tools volatile"]),
    "a shuffle that is mended": ([template(tools=shuffled())], [PLAIN], ["tools steady"]),
    "a tool added to a shuffle": (
        [template(tools=shuffled(TOOLS[1:]))],
        [template(tools=shuffled())],
        ["tools added track_parcel"],
    ),
    "an edit beside a user's name": (personal(HANDBOOK), personal(f"Be brief. {HANDBOOK}"), EDITED),
    "a template behind many users' prompts": (
        [*personal(HANDBOOK, 60), template(TEXTS[0])],
        [*personal(HANDBOOK, 60), template(TEXTS[0] + " Be brief.")],
        EDITED,
    ),
}

NO_CHANGES = {
    "a clock": [[template(lambda: f"{clock()} {HANDBOOK}")]] * 2,
    "a clock in a long line": [[template(lambda: f"{clock()[:-1]} {HANDBOOK.replace(',', '').replace('.', '')}")]] * 2,
    "a clock in a tool": [[template(tools=lambda: [tool("refund", clock())])]] * 2,
    "a counter": [[template(numbered(HANDBOOK))]] * 2,
    "a generated id": [[template(lambda: f"Session {random_id()}. {HANDBOOK}")]] * 2,
    "another day": ([dated("Wednesday, December 30, 2026")], [dated("Thursday, December 31, 2026")]),
    "shuffled tools": [[template(tools=shuffled([*TOOLS, *(tool(name) for name in "abcdef")]))]] * 2,
    "another order": (templates(TEXTS[:12]), templates(TEXTS[11::-1])),
    "another order with one preamble": (templates(DESKS), templates(DESKS[::-1])),
    "other users": (personal(HANDBOOK), personal(HANDBOOK)),
    "the first of other users": (personal(HANDBOOK), personal(HANDBOOK, 1)),
    "one user for each template": [[*personal(TEXTS[0], 1), *personal(TEXTS[1], 1)] for _ in "12"],
    "a user who is new among regular ones": (templates(DESKS[:2]), templates(DESKS[1:])),
    "an account number for each user": ([tier(1, 50), tier(2, 50)], [tier(3, 50)]),
    "retrieved text": [[template(lambda: f"Answer from these notes.\n{prose(chance.randrange(200, 900))}")]] * 2,
    "a stated default": ([PLAIN], [template(tool_choice={"type": "auto"}, temperature=0.5)]),
    "a stated lifetime": ([PLAIN], [template(rewrite=remarked(LONG | {"ttl": "5m"}))]),
    "a schema for each request": [[template(rewrite=lambda body: body.update(output_config=schema(random_id())))]] * 2,
}


@pytest.fixture
async def site(provider, start_proxy):
    return Site(provider, await start_proxy(store=PATIENT_STORE))


async def compared(site, before, after, **traffic):
    await deploy(site, "1", *before, **traffic)
    await deploy(site, "2", *after, **traffic)
    return (await site.releases())[0]


@pytest.mark.parametrize(("before", "after", "expected"), CHANGES.values(), ids=CHANGES)
async def test_a_change_is_shown_and_nothing_else(site, before, after, expected):
    turns = 3 if len(before) < 9 else 1
    assert changes_in(await compared(site, before, after, turns=turns)) == expected


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize(("before", "after"), NO_CHANGES.values(), ids=NO_CHANGES)
async def test_what_varies_anyway_is_no_change(site, before, after, turns):
    assert changes_in(await compared(site, before, after, turns=turns, chats=2 if turns == 1 else 1)) == []


async def test_a_date_that_never_varied_may_be_a_change(site):
    release = await compared(site, [dated("2026-12-30")], [dated("2026-12-31")])
    assert changes_in(release, "possible_changes") == ["instructions dated"]


async def test_a_time_that_never_varied_may_be_a_change_beside_a_clock(site):
    before, after = (template(lambda at=at: f"{clock()} We open at {at}. {HANDBOOK}") for at in ("23:15", "23:45"))
    assert changes_in(await compared(site, [before], [after]), "possible_changes") == ["instructions dated"]


@pytest.mark.parametrize("chats", [1, 2])
async def test_an_edit_may_vary_until_a_second_conversation_has_it(site, chats):
    (change,) = (await compared(site, [with_limit(50)], [with_limit(500)], chats=chats))["prompt_changes"]
    assert change["may_vary"] == (chats == 1)


async def test_three_days_of_one_release_are_no_clock(site):
    release = await compared(site, [dated("2026-12-27")], [dated(f"2026-12-{day}") for day in (28, 29, 30)], chats=3)
    assert changes_in(release) == []


async def test_a_dropped_template_that_may_be_a_user_who_stayed_away_may_be_a_change(site):
    release = await compared(site, templates(DESKS), templates(DESKS[:2]))
    assert (changes_in(release), changes_in(release, "possible_changes")) == ([], ["templates removed"])


async def test_the_first_user_of_a_release_is_no_change_however_often_she_comes(site):
    await deploy(site, "1", *personal(HANDBOOK), chats=3)
    await deploy(site, "2", *personal(HANDBOOK, 1), chats=4)
    assert changes_in((await site.releases())[0]) == []


async def test_one_long_conversation_does_not_show_that_another_template_has_gone(site):
    await deploy(site, "1", PLAIN, TITLE, chats=3)
    await deploy(site, "2", PLAIN, turns=12)
    assert changes_in((await site.releases())[0]) == []


async def test_a_template_is_not_new_if_the_earlier_release_had_no_occasion_to_send_it(site):
    await deploy(site, "1", PLAIN, turns=1)
    await deploy(site, "2", PLAIN, TITLE, chats=3)
    release, _ = await site.releases()
    assert (changes_in(release), changes_in(release, "possible_changes")) == ([], ["templates added"])


async def test_an_edit_where_the_text_varies_anyway_may_be_a_change(site):
    release = await compared(site, templates(DESKS[:2]), templates(desk.replace("desk", "bar") for desk in DESKS[:2]))
    assert (changes_in(release), changes_in(release, "possible_changes")) == ([], ["instructions varied"])


async def test_prompts_that_are_made_for_each_conversation_are_one_template(site):
    before, after = ([template(prose(40), tools=tools) for _ in range(5)] for tools in (TOOLS, TOOLS[1:]))
    assert changes_in(await compared(site, before, after)) == ["tools removed track_parcel"]


async def test_a_value_that_begins_to_tick_is_volatile(site):
    ticking = template(lambda: f"{clock()} {HANDBOOK}")
    release = await compared(site, [template(f"{clock()} {HANDBOOK}")], [ticking], turns=3)
    assert changes_in(release) == ["instructions volatile"]


async def test_a_young_release_has_not_dropped_what_it_has_not_sent_yet(site):
    await deploy(site, "1", PLAIN, template(tool_choice={"type": "any"}), TITLE, chats=2)
    await deploy(site, "2", PLAIN, turns=1)
    release, _ = await site.releases()
    assert changes_in(release) == []
    assert changes_in(release, "possible_changes") == ["settings removed tool_choice", "templates removed"]


@pytest.mark.parametrize(
    ("wire", "fields", "name"),
    [
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (GEMINI, {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}, "toolConfig.functionCallingConfig"),
        (GEMINI, {"generation_config": {"response_mime_type": "text/x.enum"}}, "generation_config.response_mime_type"),
        (RESPONSES, {"prompt_cache_retention": "24h"}, "prompt_cache_retention"),
    ],
)
async def test_settings_of_other_dialects_are_compared(start_proxy, wire, fields, name):
    with Provider() as provider:
        proxy = await start_proxy(upstream=provider.url, store=PATIENT_STORE)
        first = Agent(wire, Site(provider, proxy), headers={"x-prefixwatch-release": "1"})
        second = first.fork(x_prefixwatch_release="2")
        second.extra = fields
        for agent in (first, second):
            await agent.ask()
        assert changes_in((await first.via.releases())[0]) == [f"settings added {name}"]


async def test_replicas_tell_apart_templates_that_differ_only_in_digits(provider, start_proxy, redis_server):
    site = Site(provider, *[await start_proxy(redis=redis_server.url, store=PATIENT_STORE) for _ in range(2)])
    await deploy(site, "1", tier(1, 50, clock), tier(2, 500, clock), chats=2, turns=5)
    await deploy(site, "2", tier(2, 900, clock), tier(1, 50, clock), chats=2, turns=5)
    await Site(provider, site.proxies[1]).releases()  # a read flushes
    assert changes_in((await site.releases())[0]) == EDITED


async def test_replicas_add_up(provider, start_proxy, redis_server):
    site = Site(provider, *[await start_proxy(redis=redis_server.url, store=PATIENT_STORE) for _ in range(2)])
    await deploy(site, "1", *templates(TEXTS[:3]), turns=1)
    await deploy(site, "2", *templates([TEXTS[0], TEXTS[1] + "!", TEXTS[2]]), turns=1)
    await Site(provider, site.proxies[1]).releases()  # a read flushes
    assert changes_in((await site.releases())[0]) == EDITED


async def test_an_identical_release_costs_the_same_though_it_starts_warm_and_its_mix_differs(site):
    small = template(HANDBOOK[:200], tools=[])
    await deploy(site, "1", PLAIN, chats=6, turns=1)
    await deploy(site, "1", small, chats=3, turns=1)
    await deploy(site, "2", PLAIN, chats=3, turns=1)
    await deploy(site, "2", small, chats=12, turns=1)
    ((costs,),) = [release["like_costs"] for release in await site.releases() if release["previous"]]
    assert (costs["model"], costs["turns"], costs["ratio"]) == (SONNET, 13, None)


@pytest.mark.parametrize("questions", [{"1": (20, 900, 60, 300), "2": (40, 3000, 100)}, {"1": [20], "2": [900]}])
async def test_one_dear_conversation_is_no_change_in_cost(site, questions):
    for release, sizes in questions.items():
        for size in sizes:
            chat = site.agent(release=release)
            for _ in range(4):
                await chat.ask(prose(size))
    (costs,) = (await site.releases())[0]["like_costs"]
    assert costs["cost_after_usd"] > 1.5 * costs["cost_before_usd"]
    assert costs["ratio"] is None


async def test_a_template_with_one_conversation_is_not_passed_over_for_a_cheap_one_with_many(site):
    for release, text in (("1", HANDBOOK), ("2", HANDBOOK * 4)):
        await deploy(site, release, template(text), turns=6)
        await deploy(site, release, template("Write a title.", tools=[]), chats=3, turns=1)
    (costs,) = (await site.releases())[0]["like_costs"]
    assert costs["cost_after_usd"] > 1.3 * costs["cost_before_usd"]


def test_regular_users_with_one_conversation_each_show_a_change_in_cost():
    def stated(factor):
        pairs = [Pair(simulated_release(1), simulated_release(1, factor)) for _ in range(150)]
        for old, _ in pairs:
            old.openings[0].costs[0] = old.openings[0].costs[0]._replace(own_tokens=100)
        return like_costs(pairs)[0].ratio

    assert stated(1) is None
    assert stated(1.2) == pytest.approx(1.2, abs=0.1)


def simulated_release(conversations, factor=1):
    """Conversations whose sizes differ by about a third, with turns that differ by a tenth more."""
    sizes = [chance.lognormvariate(0, 0.3) for _ in range(conversations)]
    opening = SentOpening([], {MODEL: SONNET})
    for place in range(6):
        costs = [round(factor * size * (5000 + 900 * place) * chance.lognormvariate(0, 0.1)) for size in sizes]
        opening.costs[place] = Costs(len(costs), sum(costs), sum(cost**2 for cost in costs))
    return Template([opening])


@pytest.mark.parametrize(
    ("conversations", "factor", "least", "most"), [(2, 1, 0, 12), (10, 1, 0, 12), (100, 1.2, 180, 200)]
)
def test_chance_is_rarely_called_a_change_and_a_fifth_more_nearly_always(conversations, factor, least, most):
    pairs = (Pair(simulated_release(conversations), simulated_release(conversations, factor)) for _ in range(200))
    stated = sum(bool(like_costs([pair])[0].ratio) for pair in pairs)
    assert least <= stated <= most
