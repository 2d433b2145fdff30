"""What the repairs are said to save, against a simulated provider's bills with and without them."""

import json

import pytest

from prefixwatch._demo.provider import PromptCache
from prefixwatch._model.turn import NANO
from prefixwatch._report.totals import totals_of
from prefixwatch._text.excerpt import common_start
from tests.support.advice import start_of
from tests.support.agent import Agent, prose
from tests.support.applications import BRISK, RARE, SLOW, Application
from tests.support.delivery import Engine, Replicas
from tests.support.wires import ANTHROPIC, CHAT

TEXT = prose(4000)


class PrefixCache:
    """OpenAI's kind: it reads the longest start that it has seen under a cache key, in steps of 128 tokens."""

    def __init__(self):
        self._seen = {}

    def process(self, body):
        prompt, seen = (
            json.dumps([body["tools"], body["messages"]]),
            self._seen.setdefault(body.get("prompt_cache_key"), []),
        )
        read = max((common_start(prompt, other) for other in seen), default=0) // 6 // 128 * 128
        seen.append(prompt)
        return {"prompt_tokens": len(prompt) // 6, "prompt_tokens_details": {"cached_tokens": read * (read >= 1024)}}


class Billed(Engine):
    """Its provider bills the body that is forwarded."""

    def __init__(self, cache, **settings):
        super().__init__(**settings)
        self._cache = cache

    async def deliver(self, sent):
        exchange = await self.begin(sent)
        usage = self._cache.process(json.loads(self.forwarded)) | {"output_tokens": 1, "completion_tokens": 1}
        return await self.end(
            exchange, sent._replace(reply=json.dumps(json.loads(sent.reply) | {"usage": usage}).encode())
        )


def clock_in_front(agent, chat, turn):
    agent.instructions = f"The time is {chat:02}:{turn:02}.\n{TEXT}"


def clock_behind(agent, chat, turn):
    agent.instructions = f"{TEXT}\nThe time is {chat:02}:{turn:02}."


def clock_of_each_chat(agent, chat, _):
    clock_in_front(agent, chat, 0)


def slow_clock(agent, _, turn):
    clock_in_front(agent, 0, turn // 3)


def rotating_tools(agent, *_):
    agent.tools.append(agent.tools.pop(0))


def unsorted_tools(agent, _, turn):
    agent.tools.sort(key=lambda tool: tool["name"], reverse=True)


def no_markers(agent, *_):
    def unmark(body):
        for block in (*body["tools"], *body["system"], *body["messages"][-1]["content"]):
            block.pop("cache_control", None)

    agent.rewrite = unmark


def key_of_each_turn(agent, chat, turn):
    agent.extra = {"prompt_cache_key": f"request-{chat}-{turn}"}


MOVE_CLOCK = {"move_lines": ["^The time is "]}
CASES = [
    *(
        (wire, habit, MOVE_CLOCK)
        for wire in (ANTHROPIC, CHAT)
        for habit in (clock_in_front, clock_behind, clock_of_each_chat, slow_clock)
    ),
    *(
        (wire, habit, {"sort_tools": True})
        for wire in (ANTHROPIC, CHAT)
        for habit in (rotating_tools, unsorted_tools, clock_in_front)
    ),
    (ANTHROPIC, no_markers, {"markers": "conversation"}),
    (ANTHROPIC, no_markers, {"markers": "instructions"}),
    (ANTHROPIC, unsorted_tools, {"markers": "none"}),
    (CHAT, key_of_each_turn, {"cache_key": "instructions"}),
]


async def totals_under(wire, habit, repair):
    async with Billed(PromptCache() if wire is ANTHROPIC else PrefixCache(), repair=repair) as engine:
        first = Agent(wire, engine)
        first.instructions = TEXT
        for chat in range(3):
            agent = first.fork()
            for turn in range(6):
                habit(agent, chat, turn)
                await agent.ask(f"Chat {chat}, question {turn}. {TEXT[turn * 2000 : turn * 2000 + 1500]}")
    return totals_of(engine.finished)


@pytest.mark.parametrize(("wire", "habit", "repair"), CASES)
async def test_the_cost_without_the_repairs_is_the_bill_of_the_same_traffic_unrepaired(wire, habit, repair):
    plain, repaired = await totals_under(wire, habit, {}), await totals_under(wire, habit, repair)

    assert (plain.compared, repaired.compared) == (0, 18)
    assert repaired.with_repairs == repaired.cost
    assert repaired.without_repairs == pytest.approx(plain.cost, rel=0.05)


async def test_a_rare_template_is_not_crowded_out_by_one_whose_opening_never_repeats():
    async def totals(repair):
        async with Billed(PromptCache(), repair=repair) as engine:
            first = Agent(ANTHROPIC, engine)
            for chat in range(3):
                for text, turns in ((TEXT * 8, 1), (TEXT[:6000], 40)):
                    agent = first.fork()
                    for turn in range(turns):
                        agent.instructions = f"The time is {chat:02}:{turn:02}.\n{text}"
                        await agent.ask()
        return totals_of(engine.finished)

    assert (await totals(MOVE_CLOCK)).without_repairs == pytest.approx((await totals({})).cost, rel=0.05)


CLAUDE = Application(users=3, turns=5, marks_rules=True, marks_newest=True)
BEDROCK = CLAUDE._replace(model="us.anthropic.claude-sonnet-4-6", dialect="converse")
GPT = CLAUDE._replace(model="gpt-5.6-sol", dialect="responses")
UNMARKED = [Application(*names, users=3, turns=5) for names in (("gpt-4.1", "chat"), ("gemini-2.5-flash", "gemini"))]
LATE_INSTRUCTIONS = Application("gpt-6.2-sol", "responses", users=3, turns=5, top_level_instructions=True)
ONE_TURN_EACH = {"users": 18, "turns": 1}
APPLICATIONS = [
    *(
        (application._replace(tools=4, shuffles_keys=True), {"sort_keys": True})
        for application in (CLAUDE, BEDROCK, GPT, *UNMARKED)
    ),
    *(
        (LATE_INSTRUCTIONS._replace(**habits), {"instructions_first": True})
        for habits in ({}, {"tools": 12}, {"clock": "first"}, ONE_TURN_EACH)
    ),
    (LATE_INSTRUCTIONS._replace(clock="first"), {"instructions_first": True} | MOVE_CLOCK),
    *(
        (application._replace(long=lifetime == "default", arrivals=pace, pauses=pace), {"marker_lifetime": lifetime})
        for application, pace in (
            (CLAUDE, BRISK),
            (CLAUDE, SLOW),
            (BEDROCK, BRISK + SLOW + RARE),
            (GPT, RARE),
            (GPT._replace(**ONE_TURN_EACH), RARE),  # a read keeps an entry only for the default lifetime
            (GPT._replace(**ONE_TURN_EACH, customers=3), RARE),
        )
        for lifetime in ("long", "default")
    ),
]


@pytest.mark.parametrize(("application", "repair"), APPLICATIONS)
async def test_both_amounts_are_the_bills_of_a_provider_whose_entries_expire(application, repair):
    async with Replicas(1, repair=repair) as proxy:
        bill = await application.play(proxy, start_of(application))
    totals = totals_of(proxy.finished)

    assert bill != pytest.approx(application.bill(), rel=0.1)
    assert totals.with_repairs / NANO == pytest.approx(bill, rel=0.01)
    assert totals.without_repairs / NANO == pytest.approx(application.bill(), rel=0.05)
