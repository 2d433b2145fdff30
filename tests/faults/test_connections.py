"""The upstream refuses, stalls, resets or breaks off; the client leaves or reads slowly."""

import asyncio
from contextlib import nullcontext

import aiohttp
import psutil
import pytest
from aiohttp import web
from yarl import URL

from tests.support.delivery import until
from tests.support.programs import PATIENCE_SECONDS, eventually, free_port
from tests.support.wires import CHAT, Said, Usage, User

TURN = "/v1/chat/completions"
BODY = {"model": "m", "messages": [{"role": "user", "content": "Hello."}]}
EVENT = CHAT.stream(Said("Hello."), Usage(9)).partition(b"\n\n")[0] + b"\n\n"


@pytest.fixture
async def proxy(start_proxy):
    served = await start_proxy(process=True, network={"idle_seconds": 1.5})
    yield served
    eventually(lambda: served.metric("open_requests") == served.metric("buffered_bytes") == 0)
    assert "Traceback" not in served.output


async def begin_stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(EVENT)
    return response


async def silent(_):
    await asyncio.Event().wait()


async def falls_silent(request):
    await silent(await begin_stream(request))


async def hangs_up(request):
    request.transport.close()
    await silent(request)


async def breaks_off(request):
    await begin_stream(request)
    await hangs_up(request)


async def breaks_its_framing(request):
    await begin_stream(request)
    await asyncio.sleep(0.1)
    request.transport.write(b"not a chunk size\r\n")
    await silent(request)


async def test_an_upstream_that_refuses_gives_502_in_the_dialects_shape(start_proxy, client, wire):
    proxy = await start_proxy(upstream=f"http://127.0.0.1:{free_port()}")
    body = wire.body(wire.model, [], "Be brief.", [User("Hello.")], False)
    reply = await client.post(proxy.url + wire.path(wire.model, False) + "?key=dummy-key", json=body)
    error = (await reply.json())["error"]
    assert (reply.status, reply.headers["x-prefixwatch-verdict"]) == (502, "new")
    assert error["message"] == "prefixwatch: the upstream `default` could not be reached (ClientConnectorError)."
    assert error.get("type", error.get("status")) == {"anthropic": "api_error", "gemini": "UNAVAILABLE"}.get(
        wire.name, "server_error"
    )


@pytest.mark.parametrize(("handler", "status", "kind"), [(silent, 504, "timeout"), (hangs_up, 502, "unreachable")])
async def test_no_answer_is_an_error_and_the_post_is_not_replayed(proxy, provider, client, handler, status, kind):
    await client.post(proxy.url + TURN, json=BODY)  # so that the failure comes on a kept connection
    provider.answer = handler
    assert (await client.post(proxy.url + TURN, json=BODY)).status == status
    assert len(provider.received) == 2
    assert proxy.metric("upstream_errors_total", kind=kind) == 1


@pytest.mark.parametrize(("handler", "idle"), [(breaks_off, 900), (falls_silent, 1), (breaks_its_framing, 900)])
async def test_a_stream_cut_upstream_stays_visibly_cut(start_proxy, provider, handler, idle):
    provider.answer, proxy = handler, await start_proxy(process=True, network={"idle_seconds": idle})
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b'POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: 15\r\n\r\n{"messages":[]}' % TURN.encode())
    received = await asyncio.wait_for(reader.read(), PATIENCE_SECONDS)
    assert received.endswith(EVENT + b"\r\n")  # everything that came, and no final chunk
    writer.close()
    (turn,) = proxy.logged(1)
    assert (turn["outcome"], turn["tokens"]["input"]) == ("unknown", None)
    assert proxy.metric("upstream_errors_total", kind="cut") == 1


@pytest.mark.parametrize(("handler", "ending"), [(begin_stream, nullcontext()), (breaks_off, pytest.raises(OSError))])
async def test_an_http_1_0_client_can_tell_a_whole_stream_from_a_cut_one(start_proxy, provider, handler, ending):
    provider.answer = handler
    reader, writer = await asyncio.open_connection("127.0.0.1", URL((await start_proxy()).url).port)
    writer.write(b"GET /events HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    with ending:
        assert (await asyncio.wait_for(reader.read(), PATIENCE_SECONDS)).endswith(EVENT)
    writer.close()


async def test_a_live_stream_outlasts_the_idle_timeout(proxy, provider, client):
    async def pings(request):
        response = await begin_stream(request)
        for _ in range(25):
            await asyncio.sleep(0.1)
            await response.write(b": ping\n\n")
        return response

    provider.answer = pings
    assert await (await client.post(proxy.url + TURN, json=BODY)).read() == EVENT + b": ping\n\n" * 25


@pytest.mark.parametrize("handler", [silent, falls_silent], ids=["before the headers", "in mid-stream"])
async def test_a_client_that_leaves_cancels_the_upstream_call(start_proxy, provider, handler):
    provider.answer, proxy = handler, await start_proxy(process=True)
    async with aiohttp.ClientSession() as leaving:
        asking = asyncio.ensure_future(leaving.post(proxy.url + TURN, json=BODY))
        await until(lambda: provider.received and (handler is silent or asking.done()))
        asking.cancel()
    assert await asyncio.to_thread(provider.left.wait, PATIENCE_SECONDS)
    assert proxy.logged(1)[0]["verdict"] == "new"
    eventually(lambda: proxy.metric("open_requests") == proxy.metric("buffered_bytes") == 0)


async def test_a_client_that_leaves_in_mid_body_gives_its_buffer_back(proxy, provider):
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: 9000\r\n\r\n%b" % (TURN.encode(), bytes(5000)))
    await until(lambda: proxy.metric("buffered_bytes") == 5000)
    writer.close()
    await writer.wait_closed()
    assert not provider.received


async def test_a_slow_reader_holds_the_upstream_back_and_is_not_taken_for_its_silence(proxy, provider, client):
    written, chunk, chunks = [], b": " + b"x" * 2**20 + b"\n\n", 300

    async def floods(request):
        response = await begin_stream(request)
        for _ in range(chunks):
            await response.write(chunk)
            written.append(len(chunk))
        return response

    provider.answer = floods
    before = psutil.Process(proxy.process.pid).memory_info().rss
    reply = await client.post(proxy.url + TURN, json=BODY)
    await asyncio.sleep(2.5)
    assert len(written) < 50
    assert sum([len(piece) async for piece in reply.content.iter_any()]) == len(EVENT) + chunks * len(chunk)
    assert psutil.Process(proxy.process.pid).memory_info().rss - before < 30e6
