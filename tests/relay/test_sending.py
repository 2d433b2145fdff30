"""How a request leaves, seen from the upstream's socket."""

import asyncio
import base64
import json
import re
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest

from tests.support.programs import PATIENCE_SECONDS

TURN, OTHER = "/v1/chat/completions", "/v1/files"
PATIENCE = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
TOO_LARGE = b"HTTP/1.1 413 Content Too Large\r\nContent-Length: 2\r\n\r\n{}"


def body_of(size):
    return json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hello."}], "x": "x" * size}).encode()


async def read_body(reader, head):
    return await reader.readexactly(int(re.search(rb"content-length: (\d+)", head.lower())[1]))


@asynccontextmanager
async def listening(answer):
    """Yields a server's address, and for each of its connections the heads of the requests that came on it."""
    connections, tasks = [], []

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        connections.append(heads := [])
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                await answer(reader, writer, heads[-1])
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}", connections
    server.close()
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks)


async def accept(reader, writer, head):
    await read_body(reader, head)
    writer.write(OK)


async def test_bodies_of_any_size_and_other_requests_share_one_connection(start_proxy, client):
    async with listening(accept) as (address, connections):
        proxy = await start_proxy(upstream=f"http://{address}")
        for path, size in ((TURN, 0), (TURN, 5 << 20), (OTHER, 0), (TURN, 500_000)):
            async with client.post(proxy.url + path, data=body_of(size)) as reply:
                assert (reply.status, await reply.read()) == (200, b"{}")
    assert list(map(len, connections)) == [4]


async def test_a_connection_is_not_used_again_after_a_reply_that_came_in_mid_upload(start_proxy, client):
    async def refuse_large_bodies(reader, writer, head):
        if b"x-large" in head:
            writer.write(TOO_LARGE)
            await asyncio.Event().wait()
        await accept(reader, writer, head)

    async with listening(refuse_large_bodies) as (address, connections):
        proxy = await start_proxy(upstream=f"http://{address}")
        async with client.post(proxy.url + TURN, data=body_of(24 << 20), headers={"x-large": "1"}) as reply:
            assert (reply.status, await reply.read()) == (413, b"{}")
        assert (await client.post(proxy.url + TURN, data=body_of(0))).status == 200
    assert list(map(len, connections)) == [1, 1]


@pytest.mark.parametrize("path", [TURN, OTHER])
async def test_http_proxy_gets_the_whole_url_and_its_own_credentials(start_proxy, provider, client, monkeypatch, path):
    async with listening(accept) as (address, connections):
        monkeypatch.setenv("HTTP_PROXY", f"http://ada:dummy@{address}")
        proxy = await start_proxy()
        for _ in range(2):
            assert (await client.post(f"{proxy.url}{path}?a=1", data=body_of(0))).status == 200

    heads = [head for connection in connections for head in connection]
    assert (len(heads), provider.received) == (2, [])
    for head in heads:
        assert head.startswith(
            f"POST {provider.url}{path}?a=1 HTTP/1.1\r\nHost: 127.0.0.1:{provider.port}\r\n".encode()
        )
        assert head.count(b"Proxy-Authorization: Basic " + base64.b64encode(b"ada:dummy")) == 1


async def test_nor_after_a_reply_that_came_before_the_upload_began(start_proxy, client):
    writers = []

    async def note_the_writer(reader, writer, head):
        writers.append(writer)
        await accept(reader, writer, head)

    async with listening(note_the_writer) as (address, connections):
        proxy = await start_proxy(upstream=f"http://{address}")
        await (await client.post(proxy.url + TURN, data=body_of(0))).read()
        writers[0].write(TOO_LARGE)
        for size in (3 << 20, 0):
            reply = await client.post(proxy.url + TURN, data=body_of(size), timeout=PATIENCE)
            await reply.read()
    assert (reply.status, len(connections)) == (200, 2)


async def test_downloads_leave_no_timer_behind_for_the_next_turns(start_proxy, client):
    """Whether aiohttp starts one depends on how a reply's last bytes arrive, so there are many sizes."""
    sizes = range(500_000, 2_000_000, 50_000)

    async def answer(reader, writer, head):
        if asked := re.search(rb"size=(\d+)", head):
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %b\r\n\r\n" % asked[1] + bytes(int(asked[1])))
        else:
            await accept(reader, writer, head)

    async def download_then_ask(size):
        assert len(await (await client.get(f"{proxy.url}{OTHER}?size={size}")).read()) == size
        await asyncio.sleep(2.1)
        return (await client.post(proxy.url + TURN, data=body_of(0))).status

    async with listening(answer) as (address, _):
        proxy = await start_proxy(process=True, upstream=f"http://{address}", network={"idle_seconds": 2})
        assert set(await asyncio.gather(*map(download_then_ask, sizes))) == {200}
