"""Applications that are drawn at random, each with its own habits and its users' pauses."""

import json
import random
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from tests.support.agent import WORDS
from tests.support.raw import CHAT_PATH, MESSAGES_PATH, RESPONSES_PATH, exchange
from tests.support.simulator import MODELS, Simulator

WAIT = 2  # seconds until a reply begins
_DIALECTS = {
    "claude-sonnet-4-6": ["messages"],
    "claude-sonnet-5-5": ["messages"],
    "claude-haiku-4-5": ["messages"],
    "us.anthropic.claude-sonnet-4-6": ["converse"],
    "gpt-5.6-sol": ["responses", "chat"],
    "gpt-6.2-sol": ["responses"],
    "gpt-4.1": ["chat", "responses"],
    "gpt-5": ["chat", "responses"],
    "gemini-2.5-flash": ["gemini"],
}
BRISK, SLOW, RARE = (15, 40, 90), (450, 900, 1400), (4500, 10_000, 20_000)  # usual pauses, in seconds
_PACES = (BRISK, BRISK, SLOW, RARE, BRISK * 3 + SLOW, BRISK + SLOW + RARE)


class Application(NamedTuple):
    """The same seed gives the same texts and times, whatever the habits are."""

    model: str = "claude-sonnet-4-6"
    dialect: str = "messages"
    seed: int = 0
    # Its traffic. Sizes are in tokens.
    users: int = 4
    turns: int = 8  # of each user
    at_once: int = 1  # so many users begin at the same moment
    arrivals: tuple[int, ...] = BRISK  # the pauses between users
    pauses: tuple[int, ...] = BRISK  # between a user's turns
    rules: int = 3000
    tools: int = 0
    question: int = 100
    customers: int = 0  # each has a cache key of its own
    # Its habits.
    marks_rules: bool = False
    marks_newest: bool = False
    marks_previous: bool = False  # the end of the previous prompt
    long: bool = False
    explicit: bool = False
    clock: str | None = None  # "first" in the instructions, or "last" in each question
    profile: str | None = None  # a few lines about the user, "first" or "last" in the instructions
    shuffles_tools: bool = False
    shuffles_keys: bool = False  # of the tools' schemas
    top_level_instructions: bool = False
    warms_first: bool = False

    def requests(self):
        """Return each request as its time, its path, its body and the text of its reply, in order of time."""
        chance, start, by_time = random.Random(self.seed), 0, defaultdict(list)
        for user in range(self.users):
            start += 0 if user % self.at_once else _pause(chance, self.arrivals)
            now, history = start, []
            for turn in range(self.turns):
                clock = f"The time is {now // 3600 % 24:02}:{now // 60 % 60:02}:{now % 60:02}.{user:03}.\n"
                history.append(self._text(self.question, user, turn) + clock * (self.clock == "last"))
                order = chance.sample(range(self.tools), self.tools)
                request = self._request(user, clock, order if self.shuffles_tools else sorted(order), history)
                history.append(self._text(50, user, turn, "reply"))
                by_time[now].append((*request, history[-1]))
                now += _pause(chance, self.pauses)
        return [
            (now + (WAIT + 1) * (self.warms_first and place > 0), *request)
            for now in sorted(by_time)
            for place, request in enumerate(by_time[now])
        ]

    def bill(self):
        simulator = Simulator()
        for now, path, body, reply in self.requests():
            simulator.answer(path, body, now, reply, WAIT)
        return simulator.bill

    def record(self, file, start):
        simulator, lines = Simulator(), []
        for now, path, body, text in self.requests():
            reply = json.dumps(simulator.answer(path, body, now, text, WAIT))
            response = {"status": 200, "time": start + now + WAIT, "content_type": "application/json", "body": reply}
            lines.append(json.dumps({"time": start + now, "path": path, "body": body, "response": response}) + "\n")
        file.write_text("".join(lines))
        return file

    async def play(self, replicas, start):
        """Send the requests through the replicas, and return the bill for them as they were forwarded."""
        simulator, in_flight = Simulator(), []
        for now, path, body, text in [*self.requests(), (float("inf"), None, None, None)]:
            while in_flight and in_flight[0][0] <= now:
                await replicas.end(*in_flight.pop(0)[1:])
            if path:
                replicas.set_clock(start + now)
                turn = await replicas.begin(exchange(path, body))
                reply = simulator.answer(path, json.loads(replicas.forwarded), now, text, WAIT)
                in_flight.append((now + WAIT, turn, exchange(path, body, reply)))
        return simulator.bill

    def _text(self, tokens, *name):
        return _lines(tokens, repr((self.seed, name)))

    def _request(self, user, clock, tool_numbers, history):
        about = self._text(75, user, "profile")
        rules = clock * (self.clock == "first") + about * (self.profile == "first") + self._text(self.rules, "rules")
        instructions = [(rules, self.marks_rules), *[(about, False)] * (self.profile == "last")]
        marked = {len(history) - 1: self.marks_newest, len(history) - 3: self.marks_previous}
        messages = [(("user", "assistant")[at % 2], text, marked.get(at, False)) for at, text in enumerate(history)]
        schema = {"type": "object", "properties": {"path": {"type": "string"}}}
        if self.shuffles_keys:
            names = random.Random(clock).sample(WORDS[:6], 6)
            schema["properties"] = {name: {"type": "string"} for name in names}
        tools = [({"name": f"tool_{n:02}", "description": self._text(100, n, "tool")}, schema) for n in tool_numbers]
        path, body = getattr(self, f"_{self.dialect}")(tools, instructions, messages)
        return path, body | ({"prompt_cache_key": f"customer-{user % self.customers}"} if self.customers else {})

    @property
    def _ttl(self):
        return {"ttl": MODELS[self.model].long_ttl} if self.long else {}

    def _messages(self, tools, instructions, messages):
        def block(text, is_marked):
            marker = {"cache_control": {"type": "ephemeral"} | self._ttl}
            return {"type": "text", "text": text} | (marker if is_marked else {})

        return MESSAGES_PATH, {
            "model": self.model,
            "max_tokens": 99,
            "tools": [tool | {"input_schema": schema} for tool, schema in tools],
            "system": [block(*part) for part in instructions],
            "messages": [{"role": role, "content": [block(*part)]} for role, *part in messages],
        }

    def _converse(self, tools, instructions, messages):
        def blocks(text, is_marked):
            return [{"text": text}, *[{"cachePoint": {"type": "default"} | self._ttl}] * is_marked]

        specs = [{"toolSpec": tool | {"inputSchema": {"json": schema}}} for tool, schema in tools]
        return f"/model/{self.model}/converse", {
            **({"toolConfig": {"tools": specs}} if specs else {}),
            "system": [block for part in instructions for block in blocks(*part)],
            "messages": [{"role": role, "content": blocks(*part)} for role, *part in messages],
        }

    def _chat(self, tools, instructions, messages):
        return CHAT_PATH, self._openai_fields() | {
            "tools": [{"type": "function", "function": tool | {"parameters": schema}} for tool, schema in tools],
            "messages": [
                {"role": "developer", "content": [_openai_part("text", *part) for part in instructions]},
                *({"role": role, "content": [_openai_part("text", *part)]} for role, *part in messages),
            ],
        }

    def _responses(self, tools, instructions, messages):
        kinds = {"user": "input_text", "assistant": "output_text"}
        body = self._openai_fields() | {
            "tools": [{"type": "function", **tool, "parameters": schema} for tool, schema in tools],
            "input": [{"role": role, "content": [_openai_part(kinds[role], *part)]} for role, *part in messages],
        }
        if self.top_level_instructions:  # these cannot have a marker
            return RESPONSES_PATH, body | {"instructions": "".join(text for text, _ in instructions)}
        developer = {"role": "developer", "content": [_openai_part("input_text", *part) for part in instructions]}
        return RESPONSES_PATH, body | {"input": [developer, *body["input"]]}

    def _openai_fields(self):
        options = self._ttl | ({"mode": "explicit"} if self.explicit else {})
        return {"model": self.model} | ({"prompt_cache_options": options} if options else {})

    def _gemini(self, tools, instructions, messages):
        declarations = [tool | {"parameters": schema} for tool, schema in tools]
        return f"/v1beta/models/{self.model}:generateContent", {
            **({"tools": [{"functionDeclarations": declarations}]} if tools else {}),
            "systemInstruction": {"parts": [{"text": text} for text, _ in instructions]},
            "contents": [
                {"role": "user" if role == "user" else "model", "parts": [{"text": text}]} for role, text, _ in messages
            ],
        }


def _pause(chance, usual):
    """It is a multiple of 7, so that no request arrives just as an entry expires or a reply begins."""
    return 7 * round(chance.choice(usual) * chance.uniform(0.7, 1.3) / 7)


def _openai_part(kind, text, is_marked):
    return {"type": kind, "text": text} | ({"prompt_cache_breakpoint": {"mode": "explicit"}} if is_marked else {})


@cache
def _lines(tokens, name):
    chance = random.Random(name)
    return "".join(f"The {' '.join(chance.choices(WORDS, k=23))}\n" for _ in range(tokens // 25))


def draw(seed):
    chance = random.Random(seed)

    def sometimes(share):
        return chance.random() < share

    name = chance.choice(list(_DIALECTS))
    model, dialect = MODELS[name], chance.choice(_DIALECTS[name])
    users, turns = chance.choice([(40, 1), (40, 1), (10, 4), (4, 10), (2, 18)])
    tools = chance.choice([0, 4, 12])
    takes_markers = model.cache != "prefix"
    return Application(
        model=name,
        dialect=dialect,
        seed=seed,
        users=users,
        turns=turns,
        at_once=chance.choice([1, 1, 1, 5]),
        arrivals=chance.choice(_PACES),
        pauses=chance.choice(_PACES),
        rules=model.minimum + chance.choice([500, 2000, 4000]),
        tools=tools,
        question=chance.choice([25, 200, 800]),
        customers=3 * (model.cache == "breakpoints" and sometimes(0.2)),
        marks_rules=takes_markers and sometimes(0.6),
        marks_newest=takes_markers and sometimes(0.6),
        long=takes_markers and dialect != "chat" and sometimes(0.25),
        explicit=model.cache == "breakpoints" and sometimes(0.4),
        clock=chance.choice([None, None, "last", "first"]),
        profile=chance.choice([None, None, None, "last", "first"]),
        shuffles_tools=bool(tools) and sometimes(0.25),
        top_level_instructions=dialect == "responses" and sometimes(0.4),
    )
