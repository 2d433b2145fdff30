"""No credential reaches Redis, a log, a metric, a recording or the API."""

import asyncio
import json

from tests.support.agent import Agent
from tests.support.delivery import Remote
from tests.support.programs import eventually
from tests.support.wires import RESPONSES, Said

SECRET = "dummy-secret-0123456789"
HEADERS = ("x-api-key", "x-goog-api-key", "api-key", "cookie", "proxy-authorization", "x-some-gateways-token")


async def test_from_any_header_the_query_or_an_mcp_tool(start_proxy, provider, redis_server, client, tmp_path):
    recording = tmp_path / "turns.jsonl"
    store = {"keep_text": True, "wait_ms": 5000}
    proxy = await start_proxy(process=True, redis=redis_server.url, record=recording, store=store)
    headers = {name: f"{SECRET}-{name}" for name in HEADERS} | {"authorization": f"Bearer {SECRET}-bearer"}
    remote = Remote(provider, proxy)
    agent = Agent(RESPONSES, remote, headers=headers)
    mcp = {
        "type": "mcp",
        "server_url": f"https://u:{SECRET}@mcp.example/?t={SECRET}-url",
        "authorization": f"{SECRET}-mcp",
    }
    agent.rewrite = lambda body: body["tools"].append(mcp | {"headers": {"x-token": f"Bearer {SECRET}-inner"}})
    await agent.ask()
    agent.tools.reverse()
    turn = await agent.ask()
    assert turn["verdict"] == "bust"

    sent = agent.exchange(Said("No."))
    rejection = json.dumps(
        {"error": {"message": f"Incorrect keys: {headers}", "tools": agent.body()["tools"]}}
    ).encode()
    await remote.deliver(sent._replace(path=f"{sent.path}?key={SECRET}-query", status=401, reply=rejection))
    provider.answer = lambda request: request.transport.close() or asyncio.sleep(60)
    unreachable = await client.post(f"{proxy.url}{sent.path}?key={SECRET}", data=sent.body, headers=headers)
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST /?key=%b HTTP/1.1\r\nx-api-key: %b\x00\r\n\r\n" % (SECRET.encode(), SECRET.encode()))
    assert b" 400 " in await reader.readline()
    writer.close()

    proxy.logged(4)
    eventually(lambda: recording.read_text().count("\n") == 4 and proxy.api("releases")["releases"])
    paths = ("/", "/metrics", "/api/releases", f"/api/conversations/{turn['conversation']}", f"/turns/{turn['id']}")
    places = {path: proxy.get(path) for path in paths} | {
        "redis": redis_server.contents().decode("latin-1"),
        "log": proxy.output,
        "recording": recording.read_text(),
        "our error": await unreachable.text(),
    }
    assert [place for place, text in places.items() if SECRET in text] == []
