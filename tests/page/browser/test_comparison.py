"""What the page says of two releases. Amounts are held against the simulated provider's bill."""

import json
import re
from statistics import mean

import pytest
from playwright.async_api import expect

from prefixwatch._report.wording import dollars
from tests.page.deploys import HAIKU, OPUS, SONNET, TOOLS, clock, deploy, remarked, template
from tests.support.agent import prose
from tests.support.site import HANDBOOK

pytestmark = pytest.mark.asyncio(loop_scope="module")
INPUT_PRICES = {OPUS: 15e-6, SONNET: 3e-6, HAIKU: 1e-6}
PLAIN = template()


def billed(chats, model):
    """The provider's bill for an average turn. The release's first request, which warms the cache, is left out."""
    weights = {
        "input_tokens": 1,
        "cache_read_input_tokens": 0.1,
        "cache_creation_input_tokens": 1.25,
        "output_tokens": 5,
    }
    usages = [json.loads(turn["body"])["usage"] for chat in chats for turn in chat][1:]
    return INPUT_PRICES[model] * mean(sum(usage[name] * weight for name, weight in weights.items()) for usage in usages)


async def opened(page, site):
    await page.goto(f"{site.url}/?agent=helpdesk&release=2")
    return page.locator("#revisions")


async def test_settings_markers_models_and_templates_are_named_with_their_values(page, site):
    triage, title = f"You sort tickets. {prose(50)}", template("Write a title.", tools=[], model=HAIKU)
    await deploy(site, "1", PLAIN, template(triage, model=HAIKU), title)
    main = template(tool_choice={"type": "any"}, rewrite=remarked({"type": "ephemeral", "ttl": "1h"}))
    await deploy(site, "2", template(triage, model="claude-haiku-45", status=404), main)

    await expect((await opened(page, site)).locator(".template, .difference")).to_contain_text(
        [
            "“You sort tickets",
            "The model, from claude-haiku-4-5 to claude-haiku-45",
            "“Look the order up",
            "The setting tool_choice, from the default to any",
            "The cache markers in the instructions, from 5 minutes to 1 hour",
            "The cache markers in the messages, from 5 minutes to 1 hour",
            "“Write a title.”",
            "removed This template, which this release has not sent",
        ]
    )
    await page.goto(site.url)
    await expect(page.locator("#releases")).to_contain_text("changed model, settings, markers, templates")


async def test_only_the_real_edit_is_marked_among_clocks_names_and_templates(page, site):
    others = [template(prose(200)) for _ in range(2)]

    def refunds(limit):
        return template(lambda: f"{clock()} The user is {prose(5)}. Refund up to {limit} dollars. {HANDBOOK}")

    await deploy(site, "1", refunds(50), *others, turns=3)
    await deploy(site, "2", *others[::-1], refunds(500), turns=3)
    changes = await opened(page, site)

    await expect(changes.locator(".tag")).to_have_text(["edited"])
    await expect(changes.locator(".diff")).to_have_count(1)
    await expect(changes.locator(".before")).to_contain_text("up to 50 dollars")
    await expect(changes.locator("ins")).to_have_text(re.compile(r"^(50)?0$"))


async def test_the_same_clock_and_shuffle_are_no_change(page, site):
    tools = list(TOOLS)
    careless = template(lambda: f"{clock()} {HANDBOOK}", tools=lambda: tools.append(tools.pop(0)) or tools)
    for release in "12":
        await deploy(site, release, careless, chats=2, turns=3)
    changes = await opened(page, site)

    await expect(changes).to_contain_text("No change to the models, settings, markers, tools or instructions")
    await expect(changes.locator(".difference, b")).to_have_count(0)


async def test_an_edit_in_the_only_conversation_may_vary_between_conversations(page, site):
    for release, user in (("1", "Ada"), ("2", "Grace")):
        await deploy(site, release, template(f"The user is {user}. {HANDBOOK}"))

    await expect((await opened(page, site)).locator(".difference")).to_contain_text("may vary between conversations")


async def test_where_the_traffic_cannot_tell_the_page_says_so(page, site):
    for release in "12":
        await deploy(site, release, template(lambda: f"The user is {prose(5)}. {HANDBOOK}"), chats=3)
    changes = await opened(page, site)

    await expect(changes).to_contain_text("The traffic cannot tell")
    await expect(changes.locator(".difference")).to_have_count(0)
    await expect(page.locator("#doubts .tag")).to_have_text(["varied"])


async def test_a_model_that_doubled_is_not_hidden_by_a_move_to_a_cheaper_one(page, site):
    before = billed(await deploy(site, "1", template(model=OPUS), chats=3, turns=3), OPUS)
    await deploy(site, "1", cheap := template(prose(2000), model=HAIKU), chats=2, turns=3)
    after = billed(await deploy(site, "2", template(HANDBOOK * 4, model=OPUS), chats=3, turns=3), OPUS)
    await deploy(site, "2", cheap, chats=12, turns=3)
    changes = await opened(page, site)

    assert after > 2 * before
    await expect(changes.locator(".like-cost", has_text=OPUS)).to_contain_text(
        f"a turn costs {after / before:.1f} times as much: {dollars(after)} against {dollars(before)}"
    )
    await expect(changes.locator(".like-cost", has_text=HAIKU)).to_contain_text("no change")
    await expect(changes).not_to_contain_text("less")


async def test_an_identical_release_that_has_sent_one_turn_costs_no_more(page, site):
    await deploy(site, "1", PLAIN, chats=3, turns=6)
    site.provider.forget()
    await deploy(site, "2", PLAIN, turns=1)
    changes = await opened(page, site)

    await expect(changes).to_contain_text("cannot be compared yet")
    await expect(changes.locator(".difference, b")).to_have_count(0)


@pytest.mark.parametrize("chats", [1, 4])
async def test_a_true_fifth_more_is_stated(page, site, chats):
    before = billed(await deploy(site, "1", PLAIN, chats=chats, turns=4), SONNET)
    after = billed(await deploy(site, "2", template(HANDBOOK + HANDBOOK[:2800]), chats=chats, turns=4), SONNET)
    changes = await opened(page, site)

    assert 1.15 < after / before < 1.25
    await expect(changes.locator(".like-cost")).to_have_text(
        f"On {SONNET}, a turn costs {after / before - 1:.0%} more: "
        f"{dollars(after)} against {dollars(before)}, over {4 * chats - 1} like turns."
    )


async def test_a_template_that_moved_to_a_dearer_model_is_set_beside_its_old_one(page, site):
    before = billed(await deploy(site, "1", template(HANDBOOK * 3, model=HAIKU), chats=3), HAIKU)
    after = billed(await deploy(site, "2", template(HANDBOOK * 3, model=OPUS), chats=3), OPUS)

    await expect((await opened(page, site)).locator(".like-cost")).to_contain_text(
        f"On {OPUS}, a turn costs 15 times as much: {dollars(after)} against {dollars(before)} on {HAIKU}"
    )
