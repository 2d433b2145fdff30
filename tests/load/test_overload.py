"""Too much traffic costs verdicts before it costs requests, and no client or upstream can shut the others out."""

import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager

import pytest
from yarl import URL

from prefixwatch._engine.workers import BacklogFull, Worker
from prefixwatch._wire.reader import PromptReader
from tests.faults.test_connections import BODY, TURN, falls_silent
from tests.support.agent import Agent, picked, prose, rules_of
from tests.support.delivery import Engine, post, until
from tests.support.programs import PATIENCE_SECONDS
from tests.support.site import PATIENT_STORE, Site
from tests.support.wires import ANTHROPIC, CHAT, Said, User

LARGE = 12_000  # tokens, enough to be counted in a thread
ROOM = {"max_bytes_in_flight": 400_000, "max_body_bytes": 400_000, "drain_seconds": 0}  # to judge one such prompt


def new_prompt(tokens=LARGE, **options):
    agent = Agent(CHAT, None, instruction_tokens=100, **options)
    agent.history.append(User(prose(tokens)))
    return agent.exchange(Said("Done."))


@pytest.fixture
def counting(monkeypatch):
    """Counting in a thread stalls until this event is set."""
    go_on, finish = threading.Event(), PromptReader.finish

    def stalls(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            go_on.wait(PATIENCE_SECONDS)
        return finish(*arguments, **options)

    monkeypatch.setattr(PromptReader, "finish", stalls)
    yield go_on
    go_on.set()


async def test_a_turn_that_is_passed_over_is_forwarded_priced_and_counted(start_proxy, provider, counting):
    site = Site(provider, proxy := await start_proxy(network=ROOM))
    first = asyncio.create_task(post(provider, proxy, new_prompt()))
    await until(lambda: provider.received)

    passed_over = await site.deliver(sent := new_prompt())
    assert picked(passed_over, "status", "verdict", "notes", "body") == (200, "unknown", ["passed_over"], sent.reply)
    assert passed_over["tokens"]["input"] > LARGE
    assert passed_over["cost_usd"] > 0
    assert (await site.deliver(new_prompt(20)))["verdict"] == "new"
    assert [await site.metric(name) for name in ("passed_over_total", "shed_total", "buffered_bytes")] == [1, 0, 0]

    counting.set()
    await first
    await proxy.engine.idle()
    assert (await site.deliver(new_prompt()))["verdict"] == "new"


@asynccontextmanager
async def busy_event_loop():
    async def work():
        while True:
            time.sleep(0.005)
            await asyncio.sleep(0)

    working = asyncio.create_task(work())
    yield
    working.cancel()


@pytest.mark.parametrize("tokens", [LARGE, 20])
async def test_judging_waits_while_relaying_needs_the_processor(start_proxy, provider, monkeypatch, tokens):
    monkeypatch.setattr("prefixwatch._engine.workers._BURST_SECONDS", 0)
    monkeypatch.setattr("prefixwatch._engine.workers._LONGEST_YIELD_SECONDS", PATIENCE_SECONDS)
    proxy, finished = await start_proxy(network=ROOM), []
    proxy.engine.sinks.add(finished.append)
    async with busy_event_loop():
        assert [(await post(provider, proxy, new_prompt(tokens))).status for _ in range(3)] == [200] * 3
        await until(lambda: len(finished) == 2)
        assert [turn.notes for turn in finished] == [["passed_over"]] * 2
    await proxy.engine.idle()
    assert finished[-1].verdict == "new"


@pytest.mark.parametrize("wire", [CHAT, ANTHROPIC], ids=["chat", "anthropic"])
async def test_a_conversation_goes_on_unharmed_after_a_turn_that_is_passed_over(engine, monkeypatch, wire):
    async def no_room(*_):
        raise BacklogFull

    agent = Agent(wire, engine)
    first = await agent.ask()
    with monkeypatch.context() as overloaded:
        overloaded.setattr(Worker, "count_for_verdict", no_room)
        assert (await agent.ask())["notes"] == ["passed_over"]
    later = await agent.ask()
    assert picked(later, "conversation", "verdict", "outcome", "lost_usd") == (
        first["conversation"],
        "append",
        "hit",
        0,
    )


async def test_a_burst_costs_a_small_turn_no_verdict(start_proxy, provider, monkeypatch):
    monkeypatch.setattr("prefixwatch._engine.workers._LONGEST_YIELD_SECONDS", PATIENCE_SECONDS)
    site = Site(provider, await start_proxy(network=ROOM))
    async with busy_event_loop():
        assert [(await site.deliver(new_prompt(20)))["verdict"] for _ in range(3)] == ["new"] * 3


async def test_an_event_loop_that_is_never_idle_still_judges_some_turns(start_proxy, provider, monkeypatch):
    monkeypatch.setattr("prefixwatch._engine.workers._LONGEST_YIELD_SECONDS", 0.05)
    proxy, finished = await start_proxy(), []
    proxy.engine.sinks.add(finished.append)
    async with busy_event_loop():
        await post(provider, proxy, new_prompt())
        await until(lambda: finished)
    assert finished[0].verdict == "new"


async def test_a_turn_that_is_passed_over_is_charged_to_a_budget_that_warns(start_proxy, provider, counting):
    proxy = await start_proxy(network=ROOM, limits={"budget_tokens": LARGE, "budget_action": "warn"})
    site, job = Site(provider, proxy), {"x-prefixwatch-conversation": "job"}
    first = asyncio.create_task(post(provider, proxy, new_prompt()))
    await until(lambda: provider.received)
    assert (await site.deliver(new_prompt(headers=job)))["notes"] == ["passed_over"]
    assert rules_of(await site.deliver(new_prompt(20, headers=job))) == {"budget": "warned"}
    counting.set()
    await first


@pytest.mark.parametrize(
    "limits",
    [{"window_tokens": 5000}, {"budget_tokens": 5000}, {"item_max_tokens": 5000}],
    ids=lambda table: min(table),
)
async def test_the_limits_hold_while_judging_is_behind(start_proxy, provider, counting, limits):
    proxy = await start_proxy(network=ROOM, overrides=[{"agent": "limited", "limits": limits}])
    first = asyncio.create_task(post(provider, proxy, new_prompt()))
    await until(lambda: provider.received)
    limited = asyncio.create_task(post(provider, proxy, new_prompt(headers={"x-prefixwatch-agent": "limited"})))
    await until(lambda: limited.done() or proxy.engine.health.buffered_bytes > LARGE)
    await asyncio.sleep(0.05)
    counting.set()
    assert [(await reply).status for reply in (first, limited)] == [200, 400]
    assert len(provider.received) == 1


async def test_a_request_that_is_queued_for_counting_is_dropped_when_its_client_leaves(counting):
    async with Engine(limits={"budget_tokens": 1_000_000}) as engine:
        waiting = [asyncio.create_task(engine.begin(new_prompt())) for _ in range(8)]
        await asyncio.sleep(0.05)
        waiting.pop().cancel()
        await until(lambda: engine.finished)
        assert [(turn.verdict, turn.status, turn.failed) for turn in engine.finished] == [("unknown", None, False)]
        counting.set()
        assert {exchange.turn.verdict for exchange in await asyncio.gather(*waiting)} == {"new"}


async def stalled_upload(proxy, size):
    _, writer = await asyncio.open_connection("127.0.0.1", URL(proxy.url).port)
    writer.write(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % (TURN.encode(), size) + bytes(size - 1))
    return writer


async def test_stalled_uploads_leave_room_for_others(start_proxy, provider):
    proxy, writers = await start_proxy(network=ROOM), []
    health = proxy.engine.health
    for _ in range(4):
        writers.append(await stalled_upload(proxy, 100_000))
        await until(lambda: health.shed or health.buffered_bytes == 99_999 * len(writers))
    assert health.shed == 1
    assert (await post(provider, proxy, new_prompt(20))).status == 200
    for writer in writers:
        writer.close()


async def test_a_hung_upstream_leaves_room_for_the_others(start_proxy, provider, client):
    hung = []
    server = await asyncio.start_server(lambda _, writer: hung.append(writer), "127.0.0.1", 0)
    urls = dict.fromkeys(("openai", "gemini"), provider.url)
    urls["anthropic"] = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"  # its handshake never ends
    proxy = await start_proxy(upstream=None, upstreams={name: {"url": url} for name, url in urls.items()}, network=ROOM)
    body, health = BODY | {"padding": "x" * 19_900}, proxy.engine.health

    stuck = [asyncio.ensure_future(client.post(f"{proxy.url}/anthropic{TURN}", json=body)) for _ in range(25)]
    await until(lambda: len(hung) + health.shed == len(stuck))
    assert health.shed
    assert (await client.post(f"{proxy.url}/openai{TURN}", json=body)).status == 200
    for request in stuck:
        request.cancel()
    for closable in (*hung, server):
        closable.close()


async def test_bodies_that_wait_on_disk_are_recorded_whole_and_without_credentials(start_proxy, provider, tmp_path):
    file, key = tmp_path / "turns.jsonl", "dummy-key-0123456789"
    proxy = await start_proxy(network=ROOM | {"max_bytes_in_flight": 1 << 20}, record=file)
    requests = [new_prompt(headers={"authorization": f"Bearer {key}"}) for _ in range(5)]
    with provider.holding_replies():
        sending = [
            post(provider, proxy, sent._replace(body=sent.body.replace(b"{", b'{"api_key":"%b",' % key.encode(), 1)))
            for sent in requests
        ]
        replies = asyncio.gather(*sending)
        await until(lambda: len(provider.received) == len(requests))
    await replies
    await until(lambda: file.read_text().count("\n") == len(requests))
    recorded = [json.loads(line)["body"]["messages"] for line in file.read_text().splitlines()]
    assert sorted(map(str, recorded)) == sorted(str(json.loads(sent.body)["messages"]) for sent in requests)
    assert key not in file.read_text()


async def test_a_full_batch_of_totals_is_written_without_waiting(redis_server, monkeypatch):
    monkeypatch.setattr("prefixwatch._store.rollups._BATCH_SECONDS", 3600)
    async with Engine(redis=redis_server.url, store=PATIENT_STORE) as engine:
        engine.now = time.time()
        for _ in range(10):
            await engine.deliver(new_prompt(20))
        await until(lambda: redis_server.client.keys("pw1:h:*"))


async def test_a_client_that_hangs_up_is_not_the_upstreams_failure(start_proxy, provider, client):
    provider.answer, proxy, finished = falls_silent, await start_proxy(), []
    proxy.engine.sinks.add(finished.append)
    reply = await client.post(proxy.url + TURN, json=BODY)
    await reply.content.readany()
    reply.close()
    await until(lambda: finished)
    assert (finished[0].status, finished[0].failed) == (200, False)
    assert proxy.engine.health.upstream_errors.total() == 0
