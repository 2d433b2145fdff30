"""boto3 and AnthropicBedrock, through a running proxy."""

import asyncio
import json
from contextlib import closing

import anthropic
import boto3
import botocore
import pytest
from aiohttp import web
from botocore.config import Config

from tests.support import amazon
from tests.support.agent import prose
from tests.support.delivery import until
from tests.support.wires import ANTHROPIC, Said, Usage

MODEL = "us.anthropic.claude-sonnet-4-6"
ANSWER = "Twelve, naïvely. 🙂"
BEARER = "dummy-bedrock-api-key"
RULES = prose(1500)
MARKER = {"cachePoint": {"type": "default"}}


def runtime(url):
    """botocore sends a bearer key only over TLS, so the client is left unsigned and given the header."""
    config = Config(signature_version=botocore.UNSIGNED, retries={"total_max_attempts": 1})
    client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config)
    client.meta.events.register(
        "before-send", lambda request, **_: request.headers.update(authorization=f"Bearer {BEARER}")
    )
    return closing(client)


def messages_of(texts, **part):
    return [
        {"role": ("user", "assistant")[at % 2], "content": [{"text": text, **part}]} for at, text in enumerate(texts)
    ]


def with_converse(url, rules, texts, stream):
    request = {"modelId": MODEL, "system": [{"text": rules}, MARKER], "messages": messages_of(texts)}
    with runtime(url) as sdk:
        if stream:
            events = sdk.converse_stream(**request)["stream"]
            return "".join(one["contentBlockDelta"]["delta"]["text"] for one in events if "contentBlockDelta" in one)
        return sdk.converse(**request)["output"]["message"]["content"][0]["text"]


def native(rules, texts):
    system = [{"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}}]
    return {"max_tokens": 100, "system": system, "messages": messages_of(texts, type="text")}


def with_invoke(url, rules, texts, stream):
    request = {"modelId": MODEL, "body": json.dumps(native(rules, texts) | {"anthropic_version": "bedrock-2023-05-31"})}
    with runtime(url) as sdk:
        if stream:
            events = [
                json.loads(one["chunk"]["bytes"]) for one in sdk.invoke_model_with_response_stream(**request)["body"]
            ]
            return "".join(one.get("delta", {}).get("text", "") for one in events)
        return json.load(sdk.invoke_model(**request)["body"])["content"][0]["text"]


def with_anthropic(url, rules, texts, stream):
    with anthropic.AnthropicBedrock(base_url=url, api_key=BEARER, aws_region="us-east-1", max_retries=0) as sdk:
        if stream:
            with sdk.messages.stream(model=MODEL, **native(rules, texts)) as events:
                return events.get_final_text()
        return sdk.messages.create(model=MODEL, **native(rules, texts)).content[0].text


async def bedrock(request):
    usage, operation = amazon.converse_usage(20, read=1500), request.path.rpartition("/")[2]
    if operation == "converse":
        return web.json_response(amazon.converse_reply(ANSWER, usage))
    if operation == "invoke":
        return web.json_response(ANTHROPIC.reply(Said(ANSWER), Usage(1520, 1500)))
    frames = amazon.converse_stream(ANSWER, usage)
    if operation != "converse-stream":
        frames = amazon.invoke_stream(ANTHROPIC.stream(Said(ANSWER), Usage(1520, 1500)))
    response = web.StreamResponse(headers={"content-type": amazon.CONTENT_TYPE})
    await response.prepare(request)
    for start in range(0, len(frames), 37):
        await response.write(frames[start : start + 37])
    return response


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("with_sdk", [with_converse, with_invoke, with_anthropic])
async def test_an_sdk_converses_is_judged_and_raises_its_ordinary_error(
    start_proxy, provider, check, tmp_path, with_sdk, stream
):
    provider.answer, turns = bedrock, []
    proxy = await start_proxy(limits={"window_tokens": 4000}, record=(recording := tmp_path / "turns.jsonl"))
    proxy.engine.sinks.add(turns.append)

    def ask(rules, *texts):
        return asyncio.to_thread(with_sdk, proxy.url, rules, texts, stream)

    history = [prose(30), ANSWER, "Sure?", ANSWER, "Really?"]
    assert await ask(RULES, *history[:1]) == await ask(RULES, *history[:3]) == ANSWER
    assert await ask(f"{RULES} Be brief.", *history) == ANSWER
    with pytest.raises(Exception, match="Input is too long") as raised:
        await ask(RULES, prose(3000))
    assert raised.typename in ("ValidationException", "BadRequestError")

    await proxy.engine.idle()
    expected = [("new", 1500), ("append", 1500), ("bust", 1500), ("new", None)]
    assert [(turn.verdict, turn.tokens.cache_read) for turn in turns] == expected
    assert (turns[1].outcome, turns[1].tokens.input, turns[2].changes[0].path) == ("hit", 1520, "/system/0/text")
    assert turns[1].model == MODEL
    assert turns[1].cost_usd > 0
    assert [one.headers["authorization"] for one in provider.received] == [f"Bearer {BEARER}"] * 3

    await until(lambda: recording.read_bytes().count(b"\n") == len(expected))
    _, printed, _ = await asyncio.to_thread(check, "--json", recording)
    checked = map(json.loads, printed.splitlines())
    assert [(turn["verdict"], turn["tokens"]["cache_read"]) for turn in checked] == expected
    assert BEARER not in recording.read_text()


async def test_signed_requests_of_one_key_are_one_conversation(start_proxy, provider):
    """Their signatures differ with each request."""
    provider.answer, turns = bedrock, []
    proxy = await start_proxy()
    proxy.engine.sinks.add(turns.append)
    keys = {"aws_access_key_id": "AKIDDUMMY", "aws_secret_access_key": "dummy"}
    with closing(boto3.client("bedrock-runtime", "us-east-1", endpoint_url=proxy.url, **keys)) as sdk:
        for texts in ([RULES], [RULES, ANSWER, "Sure?"]):
            await asyncio.to_thread(sdk.converse, modelId=MODEL, messages=messages_of(texts))
    await proxy.engine.idle()
    assert [turn.verdict for turn in turns] == ["new", "append"]


async def test_an_exception_in_a_stream_reaches_the_client_and_loses_nothing(start_proxy, provider):
    async def throttled(_):
        frames = amazon.frame("throttlingException", {"message": "Slow down."}, "exception")
        return web.Response(body=frames, content_type=amazon.CONTENT_TYPE)

    provider.answer, turns = throttled, []
    proxy = await start_proxy()
    proxy.engine.sinks.add(turns.append)
    with pytest.raises(botocore.exceptions.EventStreamError, match="Slow down"):
        await asyncio.to_thread(with_converse, proxy.url, RULES, ["How many?"], True)
    await proxy.engine.idle()
    assert [(turn.outcome, turn.lost_usd) for turn in turns] == [("unknown", 0)]
