"""One set of tests for every backend: embedded, Redis, Redis with TLS and a password, and a cluster."""

import asyncio
from contextlib import ExitStack

import pytest
import trustme

from prefixwatch._store import operations as op
from prefixwatch._store.memory import MemoryBackend
from prefixwatch._store.redis import RedisBackend
from tests.support.agent import Agent, picked
from tests.support.delivery import Engine
from tests.support.programs import eventually, free_port
from tests.support.servers import RedisServer
from tests.support.wires import ANTHROPIC


def plain(stack, folder):
    return stack.enter_context(RedisServer(folder)).start().url


def secured(stack, folder):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own := folder / "own.pem")
    tls = ("--tls-port", port, "--tls-cert-file", own, "--tls-key-file", own, "--tls-auth-clients", "no")
    stack.enter_context(RedisServer(folder, *tls, "--requirepass", "dummy")).start()
    return f"rediss://:dummy@127.0.0.1:{port}?ssl_ca_certs={folder / 'ca.pem'}"


def cluster(stack, folder):
    buses, nodes = [free_port() for _ in range(3)], []
    for number, bus in enumerate(buses):
        flags = ("--cluster-enabled", "yes", "--cluster-port", bus, "--cluster-config-file", f"node{number}.conf")
        nodes.append(node := stack.enter_context(RedisServer(folder, *flags)).start())
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 16_384 * number // 3, 16_384 * (number + 1) // 3 - 1)
        node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, buses[0])
    eventually(lambda: all(b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in nodes))
    return nodes[0].url


@pytest.fixture(scope="module", params=[None, plain, secured, cluster], ids=["embedded", "redis", "tls", "cluster"])
def url(request, tmp_path_factory):
    with ExitStack() as stack:
        yield request.param and request.param(stack, tmp_path_factory.mktemp("redis"))


@pytest.fixture
async def run(url):
    backend = RedisBackend(url) if url else MemoryBackend(1 << 20)
    await backend.open()

    async def last_result(*operations):
        return (await backend.run(*operations))[-1]

    yield last_result
    await backend.close()


async def test_values(run):
    assert await run(op.Put(b"a", b"\xff1", 60), op.Swap(b"b", b"2", 60)) is None
    assert await run(op.Swap(b"b", b"3", 60)) == b"2"
    assert await run(op.Get([b"a", b"none", b"b"])) == [b"\xff1", None, b"3"]
    assert await run(op.Get([])) == []


async def test_tables(run):
    await run(op.PutFields(b"t", {b"x": b"1", b"y": b""}, 60), op.PutFields(b"t", {b"x": b"2", b"z": b"3"}, 60, False))
    assert await run(op.GetFields(b"t", [b"x", b"none", b"y"])) == [b"1", None, b""]
    assert await run(op.AddFields(b"t", {b"x": 4, b"n": -1}, 60), op.GetTable(b"t")) == {
        b"x": b"5",
        b"y": b"",
        b"z": b"3",
        b"n": b"-1",
    }
    assert await run(op.GetTable(b"none")) == {}


async def test_rankings_keep_their_highest(run):
    await run(op.Rank(b"r", {b"a": 1, b"b": 2, b"c": 3}, 3, 60), op.Rank(b"r", {b"a": 9, b"d": 4}, 3, 60))
    assert await run(op.Top(b"r", 0, 9)) == [b"a", b"d", b"c"]
    assert await run(op.Top(b"r", 1, 1)) == [b"d"]


async def test_holds_are_atomic_and_settle(run):
    results = await asyncio.gather(*(run(op.Hold(b"h", b"%d" % number, 30, 100, False, 60)) for number in range(20)))
    holders = [b"%d" % number for number, (_, granted) in enumerate(results) if granted]
    assert len(holders) == 3
    assert await run(op.Hold(b"h", holders[0], 5, 0, True, 60)) == (60, True)
    assert await run(op.Hold(b"h", b"late", 36, 100, False, 60)) == (65, False)


async def test_everything_expires(run):
    await run(op.Put(b"e1", b"1", 1), op.PutFields(b"e2", {b"x": b"1"}, 1), op.Rank(b"e3", {b"x": 1}, 9, 1))
    await asyncio.sleep(1.1)
    reads = (op.Get([b"e1"]), op.GetTable(b"e2"), op.Top(b"e3", 0, 9))
    assert [await run(read) for read in reads] == [[None], {}, []]


async def test_replicas_carry_one_anothers_turns_on_and_explain_their_busts(url):
    settings = {"redis": url, "store": {"keep_text": True, "wait_ms": 10_000}}
    async with Engine(**settings) as one, Engine(**settings) as other:
        agent, replicas = Agent(ANTHROPIC, one), (one, other if url else one)
        for number in range(6):
            agent.via = replicas[number % 2]
            turn = await agent.ask()
        assert picked(turn, "verdict", "stable_streak", "hit_streak") == ("append", 5, 5)
        agent.via, agent.instructions = one, agent.instructions.replace("library", "garden")
        (change,) = (await agent.ask())["changes"]
        assert (change["offset"], change["before"][:22]) == (15, "You maintain a library")


async def test_the_embedded_store_drops_the_least_recently_used_to_stay_within_its_bytes():
    backend = MemoryBackend(100_000)
    for number in range(100):
        await backend.run(op.Put(b"%d" % number, bytes(10_000), 60), op.Get([b"0"]))
    (found,) = await backend.run(op.Get([b"%d" % number for number in range(100)]))
    assert [number for number, value in enumerate(found) if value] == [0, *range(92, 100)]
