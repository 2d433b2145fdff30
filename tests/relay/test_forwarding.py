"""Bytes go through untouched, both ways."""

import asyncio
import gzip
import json
import ssl
import threading
import zlib

import brotli
import pytest
import trustme
from aiohttp import web
from yarl import URL

from prefixwatch._config import SetupError
from prefixwatch._logs.files import zstd
from tests.support.agent import Agent, picked, prose
from tests.support.delivery import Remote
from tests.support.provider import Provider
from tests.support.wires import CHAT, Said, Usage, User

TURN, OTHER = "/v1/chat/completions", "/v1/files"
BOTH_KINDS = pytest.mark.parametrize("path", [TURN, OTHER])
BODY = b'{ "messages" : [{"role":"user","content":"caf\\u00e9 \xc3\xa9"}],\n"model":"m", "n":1.0e0 }'
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstd.compress}


@BOTH_KINDS
async def test_a_request_arrives_as_it_was_sent_with_nothing_added(start_proxy, provider, client, path):
    target = f"{path}?beta=true&q=a%2Fb+c&q=%7e&empty"
    kept = [("Authorization", "Bearer k"), ("anthropic-beta", "one"), ("anthropic-beta", "two")]
    dropped = [("Connection", "x-hop"), ("x-hop", "1"), ("Proxy-Authorization", "p"), ("x-prefixwatch-agent", "a")]
    await client.post(URL((await start_proxy()).url + target, encoded=True), data=BODY, headers=kept + dropped)
    (received,) = provider.received
    assert (received.target, received.body) == (target, BODY)
    framing = [("Host", f"127.0.0.1:{provider.port}"), ("Content-Length", str(len(BODY)))]
    assert sorted(received.headers.items()) == sorted(kept + framing)


@BOTH_KINDS
async def test_a_reply_comes_back_as_it_was_with_no_cookie_kept_or_redirect_followed(
    start_proxy, provider, client, path
):
    async def redirect(_):
        headers = [("Location", "/elsewhere"), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Keep-Alive", "x")]
        return web.Response(status=307, reason="Over There", body=b"\xff\x00", headers=headers)

    provider.answer, proxy = redirect, await start_proxy()
    for _ in range(2):
        reply = await client.post(proxy.url + path, data=BODY, allow_redirects=False)
        assert (reply.status, reply.reason, await reply.read()) == (307, "Over There", b"\xff\x00")
        assert reply.headers.getall("Set-Cookie") == ["a=1", "b=2"]
        assert "Keep-Alive" not in reply.headers
        assert ("x-prefixwatch-verdict" in reply.headers) == (path == TURN)
    assert [(one.target, one.headers.get("Cookie")) for one in provider.received] == [(path, None)] * 2


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 200), ("DELETE", 204), ("PATCH", 304)])
async def test_any_method_goes_through(start_proxy, provider, client, method, status):
    headers = provider.script(status, "text/plain", b"hello" if status == 200 else None)
    reply = await client.request(method, (await start_proxy()).url + "/v1/models", headers=headers)
    assert (reply.status, await reply.read()) == (status, b"hello" if method == "GET" else b"")
    assert [(one.method, one.body, one.headers.get("Transfer-Encoding")) for one in provider.received] == [
        (method, b"", None)
    ]


@BOTH_KINDS
async def test_a_chunked_body_of_megabytes_goes_through(start_proxy, provider, client, path):
    body = json.dumps({"messages": [{"role": "user", "content": prose(1000)}] * 400}).encode()

    async def pieces():
        for start in range(0, len(body), 100_000):
            yield body[start : start + 100_000]

    assert (await client.post((await start_proxy()).url + path, data=pieces())).status == 200
    assert provider.received[0].body == body


@BOTH_KINDS
async def test_a_client_that_waits_to_be_asked_for_its_body_is_asked(start_proxy, provider, client, path):
    reply = await client.post((await start_proxy()).url + path, data=BODY, expect100=True)
    assert reply.status == 200
    assert [(one.body, one.headers.get("Expect")) for one in provider.received] == [(BODY, None)]


async def test_each_chunk_is_relayed_before_the_next_is_written(start_proxy, provider, client):
    stream, seen = CHAT.stream(Said("世界"), Usage(9)), threading.Semaphore(0)
    pieces = [stream[start : start + 61] for start in range(0, len(stream), 61)]

    async def in_step(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.to_thread(seen.acquire, timeout=60)
        return response

    provider.answer = in_step
    reply = await client.post((await start_proxy()).url + TURN, data=BODY)
    for piece in pieces:
        assert await reply.content.readany() == piece
        seen.release()
    assert await reply.read() == b""


@pytest.mark.parametrize("coding", CODINGS)
async def test_compressed_bodies_are_read_from_a_copy(start_proxy, provider, client, coding):
    agent, proxy = Agent(CHAT, None, stream=True), await start_proxy()
    agent.history.append(User("Hello."))
    sent = agent.exchange(Said("Hello."), read=128)
    body, answer = map(CODINGS[coding], (sent.body, sent.reply))

    async def compressed(_):
        return web.Response(body=answer, content_type=sent.content_type, headers={"content-encoding": coding})

    provider.answer = compressed
    reply = await client.post(proxy.url + TURN, data=body, headers={"content-encoding": coding})
    assert (provider.received[0].body, await reply.read()) == (body, answer)
    turn = await (await client.get(f"{proxy.admin_url}/api/turns/{reply.headers['x-prefixwatch-turn']}")).json()
    assert (turn["verdict"], turn["tokens"]["cache_read"]) == ("new", 128)


@pytest.mark.parametrize(("action", "status"), [("warn", 200), ("refuse", 400)])
@pytest.mark.parametrize("headers", [{}, {"content-encoding": "gzip"}, {"content-encoding": "compress"}])
async def test_an_unreadable_body_is_forwarded_unless_the_operator_refuses_those(
    start_proxy, provider, client, headers, action, status
):
    proxy = await start_proxy(limits={"unreadable_action": action})
    reply = await client.post(proxy.url + TURN, data=b"\x00 not json", headers=headers)
    assert (reply.status, reply.headers["x-prefixwatch-verdict"]) == (status, "unknown")
    assert [one.body for one in provider.received] == [b"\x00 not json"] * (status == 200)


async def test_a_truncated_compressed_body_goes_out_with_true_headers(start_proxy, provider, client):
    proxy = await start_proxy(limits={"item_action": "truncate", "tool_result_max_tokens": 100})
    body = json.dumps({"messages": [{"role": "tool", "content": prose(500)}]}).encode()
    reply = await client.post(proxy.url + TURN, data=gzip.compress(body), headers={"content-encoding": "gzip"})
    (received,) = provider.received
    assert json.loads(received.body)["messages"][0]["content"].startswith("Warning: truncated")
    assert ("content-encoding" in received.headers, reply.headers["x-prefixwatch-limit"]) == (False, "item")


async def test_a_fault_in_the_analysis_costs_a_verdict_and_no_request(start_proxy, provider, monkeypatch):
    proxy = await start_proxy()
    monkeypatch.setattr("prefixwatch._engine.placing.assess", lambda *_: 1 / 0)
    turn = await Agent(CHAT, Remote(provider, proxy)).ask()
    assert picked(turn, "status", "verdict", "notes") == (200, "unknown", ["analysis_error"])
    assert proxy.engine.health.analysis_errors == 1


async def test_a_busts_headers_name_it_and_hold_no_prompt_text(start_proxy, provider):
    agent = Agent(CHAT, Remote(provider, await start_proxy()))
    await agent.ask()
    agent.tools.reverse()
    agent.instructions += " Be brief."
    turn = await agent.ask()
    ours = {name: value for name, value in turn["headers"].items() if name.startswith("x-prefixwatch-")}
    assert {name.removeprefix("x-prefixwatch-"): value for name, value in ours.items()} == {
        "turn": turn["id"],
        "conversation": turn["conversation"],
        "verdict": "bust",
        "changed": "tools,instructions",
        "cause": "reordered",
        "path": "/tools/0",
    }


async def test_more_than_a_hundred_requests_can_be_open(start_proxy, provider, client):
    everyone = asyncio.Barrier(150)

    async def together(_):
        await everyone.wait()
        return web.Response()

    provider.answer, proxy = together, await start_proxy()
    replies = await asyncio.gather(*(client.post(proxy.url + TURN, data=BODY) for _ in range(150)))
    assert {reply.status for reply in replies} == {200}


async def test_named_upstreams_are_mounted_under_their_names(start_proxy, provider, client):
    proxy = await start_proxy(upstream=None, upstreams={"local": {"url": f"{provider.url}/api/"}})
    await client.get(f"{proxy.url}/local/v1/models?a=1")
    assert [one.target for one in provider.received] == ["/api/v1/models?a=1"]
    reply = await client.post(proxy.url + TURN, data=BODY)
    assert reply.status == 404
    assert "/openai/, /anthropic/, /gemini/, /local/" in (await reply.json())["error"]["message"]


@pytest.mark.parametrize("up", ["..", "%2e%2E", ".%2e", "%252e%252e", "..;a=1", "a%2f..%2f..", "a%5c..%5c.."])
async def test_no_path_leaves_the_mount(start_proxy, provider, client, up):
    proxy = await start_proxy(upstream=f"{provider.url}/team-a")
    reply = await client.get(URL(f"{proxy.url}/{up}/admin/keys", encoded=True))
    assert (reply.status, provider.received) == (400, [])
    assert "`..`" in (await reply.json())["error"]["message"]


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/chat//completions", "/v1/chat/./completions", "/v1/chat/completions/.", "/v1/chat/completions//"),
        *("/v1/chat/%2e/completions", "/v1/chat;a/completions;b", "/v1/chat%2Fcompletions", "/v1/Chat/Completions"),
    ],
)
async def test_a_turn_is_held_to_the_limits_however_its_path_is_spelt(start_proxy, provider, client, path):
    strict, plain = await start_proxy(limits={"window_tokens": 1}), await start_proxy()
    reply = await client.post(URL(strict.url + path, encoded=True), data=BODY)
    assert (reply.status, reply.headers["x-prefixwatch-limit"]) == (400, "window")
    await client.post(URL(plain.url + path, encoded=True), data=BODY)
    assert [received.target for received in provider.received] == [path]


async def test_only_the_configured_upstream_can_be_reached(start_proxy, provider, client):
    proxy = await start_proxy()
    with Provider() as other:
        host = f"127.0.0.1:{other.port}"
        await client.get(f"{proxy.url}/a", headers={"Host": host})
        await client.get(URL(f"{proxy.url}//{host}/b", encoded=True))
        await client.get(URL(f"{proxy.url}/@{host}/c", encoded=True))
        await client.get(f"{other.url}/d", proxy=proxy.url)
    assert (len(provider.received), other.received) == (4, [])


@pytest.fixture
def tls_provider(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Provider(context) as started:
        yield started


async def test_a_private_authority_is_trusted_only_when_configured(start_proxy, tls_provider, client, tmp_path):
    for network, status in (({}, 502), ({"ca_bundle": tmp_path / "ca.pem"}, 200)):
        proxy = await start_proxy(upstream=tls_provider.url, network=network)
        assert (await client.post(proxy.url + TURN, data=BODY)).status == status


async def test_https_proxy_is_honoured(start_proxy, tls_provider, client, tmp_path, monkeypatch):
    asked = []

    async def copy(source, sink):
        while chunk := await source.read(65_536):
            sink.write(chunk)
        sink.close()

    async def tunnel(reader, writer):
        asked.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", tls_provider.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

    server = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    proxy = await start_proxy(upstream=tls_provider.url, network={"ca_bundle": tmp_path / "ca.pem"})
    assert (await client.post(proxy.url + TURN, data=BODY)).status == 200
    assert asked == [[b"CONNECT", b"127.0.0.1:%d" % tls_provider.port]]
    server.close()


async def test_awkward_headers_cost_no_request(start_proxy, provider):
    async def with_a_control_character(request):
        request.transport.write(b"HTTP/1.1 200 OK\r\nx-odd: a\x01b\r\nContent-Length: 0\r\n\r\n")
        await asyncio.Event().wait()

    provider.answer = with_a_control_character
    reader, writer = await asyncio.open_connection("127.0.0.1", URL((await start_proxy()).url).port)
    writer.write(b"GET / HTTP/1.1\r\nHost: x\r\nanthropic-beta: a\r\nAnthropic-Beta: b\r\n\r\n")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    assert provider.received[0].headers.getall("anthropic-beta") == ["a", "b"]
    writer.close()


async def test_a_bad_proxy_variable_stops_the_start(start_proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://user:dummy@host:port")
    with pytest.raises(SetupError, match=r"^HTTP_PROXY: expected a URL"):
        await start_proxy()


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("zstd", zstd.compress)])
async def test_a_body_in_several_compressed_members_is_read_whole(start_proxy, provider, client, coding, compress):
    body = json.dumps({"messages": [{"role": "user", "content": prose(50)}]}).encode()
    members = compress(body[:40]) + compress(body[40:])
    reply = await client.post((await start_proxy()).url + TURN, data=members, headers={"content-encoding": coding})
    assert (reply.headers["x-prefixwatch-verdict"], provider.received[0].body) == ("new", members)
