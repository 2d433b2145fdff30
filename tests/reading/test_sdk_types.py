"""Every kind of part that the installed SDKs can send has its text counted, and every client's result is capped.

A sample of each kind is built from the SDK's own types, so a new kind in a later SDK is tested as soon as that is
installed. If it fails here, teach the dialect, or list the field below with the reason that no model reads it.
"""

import re
import types
import typing
from collections import abc
from itertools import count

import botocore.session
import pytest
from anthropic.types.beta import BetaContentBlockParam
from google.genai import types as gemini
from google.genai._gaos.types.interactions.step import StepParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from tests.support import raw
from tests.support.agent import prose, rules_of
from tests.support.delivery import Engine

TOKENS, CAP = 2000, 500
TEXT = prose(TOKENS)
# The fields in which the SDKs keep text for the model. Any other string is a label, a reference or encoded data.
PROSE = re.compile(
    "text|content|output|result|stdout|stderr|logs|input|arguments|args|response|json|code|diff|thinking|refusal"
)
NOT_RENDERED = {
    "citations": "they point into a document that is counted already",
    "annotations": "the same",
    "logprobs": "they describe a reply",
    "image_generation_call.result": "it is an image in base64",
    "image_generation_call.error": "it is for the client",
    "thought.summary": "it is for the reader",
    "model_output.error": "it is for the client",
    "part_metadata": "it is for the client",
}
RESULTS = re.compile(
    r"(?:\w+_output|tool_result|mcp_tool_result|function_result|tool|function|function_response|toolResult)\."
)
DEPTH = 9


def alternatives(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return [one for member in arguments for one in alternatives(member)]
    if origin is typing.Annotated:
        return alternatives(arguments[0])
    return alternatives(kind.__value__) if hasattr(kind, "__value__") else [kind]


def samples(kind, field="", depth=DEPTH):
    """Each place in a type that can hold text, with a value that has `TEXT` there and nothing else but its tags."""
    for one in alternatives(kind) if depth else ():
        origin = typing.get_origin(one)
        if is_typeddict(one):
            yield from _of_fields(get_type_hints(one), depth)
        elif origin in (list, abc.Iterable, abc.Sequence):
            yield from ((place, [value]) for place, value in samples(typing.get_args(one)[0], field, depth - 1))
        elif PROSE.fullmatch(field) and (one is str or one is object or origin is dict):
            yield "", TEXT if one is str else {"value": TEXT}


def _of_fields(fields, depth):
    tags = {}
    for name in ("role", "type"):
        if values := [
            typing.get_args(one) for one in alternatives(fields.get(name)) if typing.get_origin(one) is typing.Literal
        ]:
            tags[name] = values[0][0]
    label = tags.get("type") or tags.get("role") or ""
    tags |= {name: "call_1" for name in ("id", "call_id", "tool_use_id", "tool_call_id", "name") if name in fields}
    for name, kind in fields.items():
        place = f"{label}.{name}".lstrip(".")
        if not {name, place} & NOT_RENDERED.keys():
            yield from (
                (f"{place} {inner}".strip(), tags | {name: value}) for inner, value in samples(kind, name, depth - 1)
            )


def botocore_type(shape, names=count()):  # noqa: B008
    if shape.type_name == "list":
        return list[botocore_type(shape.member)]
    if shape.type_name != "structure" or shape.is_document_type:
        return (
            object if shape.type_name == "structure" else str if shape.type_name == "string" and not shape.enum else int
        )
    return typing.TypedDict(f"Shape{next(names)}", {name: botocore_type(one) for name, one in shape.members.items()})


CONVERSE_BLOCK = botocore.session.get_session().get_service_model("bedrock-runtime").shape_for("ContentBlock")
REQUESTS = {
    "anthropic": (BetaContentBlockParam, raw.MESSAGES_PATH, lambda part: {"messages": [raw.user(part)]}),
    "responses": (ResponseInputItemParam, raw.RESPONSES_PATH, lambda item: {"input": [item]}),
    "chat": (ChatCompletionMessageParam, raw.CHAT_PATH, lambda message: {"messages": [message]}),
    "gemini": (gemini.PartDict, raw.GEMINI_PATH, lambda part: {"contents": [{"role": "user", "parts": [part]}]}),
    "interactions": (StepParam, raw.INTERACTIONS_PATH, lambda step: {"input": [step]}),
    "converse": (botocore_type(CONVERSE_BLOCK), raw.CONVERSE_PATH, lambda part: {"messages": [raw.user(part)]}),
}


def exchanges(dialect):
    kind, path, body = REQUESTS[dialect]
    return [(place, raw.exchange(path, {"model": "house-7b"} | body(value))) for place, value in samples(kind)]


@pytest.mark.parametrize("dialect", REQUESTS)
async def test_text_is_counted_wherever_the_sdk_lets_it_stand(engine, dialect):
    sizes = [(place, (await engine.deliver(sent))["tokens"]["estimated"]) for place, sent in exchanges(dialect)]
    assert len(sizes) > 5
    assert [(place, size) for place, size in sizes if not TOKENS <= size <= TOKENS + 100] == []


@pytest.mark.parametrize("dialect", REQUESTS)
async def test_every_result_that_a_client_can_send_is_capped_and_can_be_truncated(dialect):
    results = [(place, sent) for place, sent in exchanges(dialect) if RESULTS.match(place.replace(" ", ".") + ".")]
    # A program's output is the provider's own, and what a search for tools found must stay whole.
    results = [
        one for one in results if not one[0].startswith(("program_output", "model_output", "tool_search_output"))
    ]
    assert results
    for action, wanted in (("refuse", "refused"), ("truncate", "truncated")):
        async with Engine(limits={"tool_result_max_tokens": CAP, "item_action": action}) as engine:
            turns = [(place, await engine.deliver(sent)) for place, sent in results]
        assert [place for place, turn in turns if rules_of(turn).get("item") != wanted] == []
    assert [place for place, turn in turns if turn["tokens"]["estimated"] > CAP + 100] == []
