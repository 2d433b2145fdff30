"""A Bedrock upstream for which the proxy signs, against an endpoint that checks each signature by AWS's rules."""

import asyncio
import hashlib
import hmac
import re
from contextlib import closing
from functools import reduce
from urllib.parse import quote

import boto3
import pytest
from aiohttp import web
from botocore.config import Config

from prefixwatch._config import SetupError
from tests.relay.test_bedrock import ANSWER, MARKER, MODEL, RULES, bedrock, messages_of

OURS = {"AWS_ACCESS_KEY_ID": "AKIDPROXY", "AWS_SECRET_ACCESS_KEY": "dummy-secret", "AWS_SESSION_TOKEN": "dummy-session"}
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"
_AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=AKIDPROXY/(\S+), SignedHeaders=(\S+), Signature=(\w+)")


async def is_signed_by_us(request):
    """Signature Version 4, written from its specification."""
    (authorization,) = request.headers.getall("authorization")
    scope, names, signature = _AUTHORIZATION.fullmatch(authorization).groups()
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    path, _, query = request.raw_path.partition("?")
    body = hashlib.sha256(await request.read()).hexdigest()
    canonical = "\n".join((request.method, quote(path), "&".join(sorted(query.split("&"))), headers, names, body))
    signed = ("AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, hashlib.sha256(canonical.encode()).hexdigest())
    parts = (*scope.split("/"), "\n".join(signed))
    expected = reduce(lambda key, part: hmac.digest(key, part.encode(), "sha256"), parts, b"AWS4dummy-secret")
    must_be_signed = {"host", *(name for name in map(str.lower, request.headers) if name.startswith("x-amz-"))}
    return (
        signature == expected.hex()
        and scope.endswith("/eu-west-1/bedrock/aws4_request")
        and must_be_signed <= set(names.split(";"))
        and request.headers.getall("x-amz-security-token") == [OURS["AWS_SESSION_TOKEN"]]
    )


async def verifying(request):
    if not await is_signed_by_us(request):
        return web.json_response({"message": "The signature does not match."}, status=403)
    is_turn = request.path.endswith(("converse", "converse-stream"))
    return await bedrock(request) if is_turn else web.json_response({"inputTokens": 7, "asyncInvokeSummaries": []})


@pytest.fixture
def start_signing(start_proxy, provider, monkeypatch):
    """Returns the proxy, and the list that its turns are added to."""
    provider.answer = verifying
    for name, value in OURS.items():
        monkeypatch.setenv(name, value)

    async def start(**settings):
        proxy, turns = await start_proxy(aws_region="eu-west-1", **settings), []
        proxy.engine.sinks.add(turns.append)
        return proxy, turns

    return start


async def call(proxy, use, key="AKIDCLIENT", token=None):
    def with_sdk():
        own = {"aws_access_key_id": key, "aws_secret_access_key": "dummy", "aws_session_token": "the client's"}
        config = Config(retries={"total_max_attempts": 1})
        with closing(boto3.client("bedrock-runtime", "us-east-1", endpoint_url=proxy.url, config=config, **own)) as sdk:
            if token:
                sdk.meta.events.register(
                    "before-send", lambda request, **_: request.headers.update({"x-prefixwatch-token": token})
                )
            return use(sdk)

    answer = await asyncio.to_thread(with_sdk)
    await proxy.engine.idle()
    return answer


def converse(*texts, model=MODEL, stream=False, rules=RULES):
    def use(sdk):
        request = {"modelId": model, "system": [{"text": rules}, MARKER], "messages": messages_of(texts)}
        if stream:
            events = sdk.converse_stream(**request)["stream"]
            return "".join(one["contentBlockDelta"]["delta"]["text"] for one in events if "contentBlockDelta" in one)
        return sdk.converse(**request)["output"]["message"]["content"][0]["text"]

    return use


async def test_the_handshake_of_a_websocket_is_signed(start_signing, provider, client):
    async def tells_if_signed(request):
        is_signed, socket = await is_signed_by_us(request), web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json(is_signed)
        return socket

    provider.answer = tells_if_signed
    proxy, _ = await start_signing()
    async with client.ws_connect(f"{proxy.url}/openai/v1/responses?a=b", headers={"authorization": "dummy"}) as socket:
        assert await socket.receive_json() is True


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("model", [MODEL, ARN], ids=["id", "arn"])
async def test_boto3_converses_with_a_dummy_key(start_signing, provider, model, stream):
    proxy, turns = await start_signing()

    for texts in (["Hello?"], ["Hello?", ANSWER, "Sure?"]):
        assert await call(proxy, converse(*texts, model=model, stream=stream)) == ANSWER

    assert [turn.verdict for turn in turns] == ["new", "append"]
    assert "client" not in str([one.headers for one in provider.received]).lower().replace("botocore", "")


async def test_calls_that_are_no_turns_are_signed_too(start_signing):
    proxy, turns = await start_signing()
    counted = {"converse": {"messages": messages_of(["Hello?"])}}

    assert (await call(proxy, lambda sdk: sdk.count_tokens(modelId=MODEL, input=counted)))["inputTokens"] == 7
    listed = await call(proxy, lambda sdk: sdk.list_async_invokes(maxResults=5, nextToken="a/b+c="))
    assert (listed["asyncInvokeSummaries"], turns) == ([], [])


async def test_the_signature_covers_the_body_as_repaired(start_signing):
    proxy, turns = await start_signing(repair={"move_lines": ["^It is "]})
    assert await call(proxy, converse("Hello?", rules=f"It is 09:00.\n{RULES}")) == ANSWER
    assert turns[0].repaired


async def test_a_conversation_belongs_to_its_token_whatever_key_the_client_signs_with(start_signing):
    proxy, turns = await start_signing(client_tokens=["ada", "bo"])
    later = converse("Hello?", ANSWER, "Sure?")

    await call(proxy, converse("Hello?"), key="AKIDFIRST", token="ada")
    await call(proxy, later, key="AKIDFIRST", token="bo")
    await call(proxy, later, key="AKIDRENEWED", token="ada")

    assert [turn.verdict for turn in turns] == ["new", "new", "append"]


@pytest.mark.parametrize("tokens", [["ada"], ["ada", "other"]])
async def test_a_tokens_digest_is_not_kept_as_the_callers_key(start_signing, client, tokens):
    proxy, turns = await start_signing(client_tokens=["ada"])
    headers = [("x-prefixwatch-token", token) for token in tokens]
    await client.post(f"{proxy.url}/model/{MODEL}/converse", json={"messages": messages_of(["Hi"])}, headers=headers)
    await proxy.engine.idle()
    assert [turn.key_digest for turn in turns] == [""]


@pytest.mark.parametrize("header", [{"origin": "https://site.example"}, {"host": "site.example"}])
async def test_without_tokens_a_web_page_cannot_spend_the_credentials(start_signing, provider, client, header):
    proxy, _ = await start_signing()
    reply = await client.post(f"{proxy.url}/model/{MODEL}/converse", data=b"{}", headers=header)
    assert (reply.status, provider.received) == (403, [])


async def test_credentials_that_cannot_be_renewed_give_an_error_that_names_them(start_signing, client, monkeypatch):
    proxy, _ = await start_signing()

    def expired(_):
        raise RuntimeError("Credentials were refreshed, but the refreshed credentials are still expired.")

    monkeypatch.setattr("botocore.credentials.Credentials.get_frozen_credentials", expired)
    reply = await client.post(f"{proxy.url}/model/{MODEL}/converse", json={"messages": messages_of(["Hello?"])})
    assert reply.status == 502
    assert "NoAwsCredentials" in await reply.text()


async def test_without_credentials_the_start_stops(start_proxy):
    with pytest.raises(SetupError, match="aws_region: no AWS credentials were found"):
        await start_proxy(aws_region="eu-west-1")
