"""A child finds its parent, although it is sent the moment that the client has the reply's last event."""

import pytest
from redis import Redis

from prefixwatch._engine.exchange import Response
from prefixwatch._store import codec
from prefixwatch._store.keys import key
from prefixwatch._store.redis import pipelines
from prefixwatch._wire.dialects import dialect_of
from prefixwatch._wire.tap import Tap
from tests.support.agent import Agent, prose
from tests.support.delivery import Engine, Replicas
from tests.support.programs import eventually
from tests.support.site import PATIENT_STORE
from tests.support.wires import CHAT, Said, User


async def until_the_last_event(engine, agent, words=30):
    """Take a turn only as far as the relay does before it passes the last event on."""
    agent.history.append(User(prose(20)))
    exchange = await engine.begin(sent := agent.exchange(reply := Said(prose(words))))
    agent.history.append(reply)
    await engine.engine.store.turns.find([b"anything"])  # by now, the turn's earlier writes have been answered
    tap = Tap(dialect_of("POST", sent.path), {"content-type": sent.content_type})
    tap.feed(sent.reply)
    exchange.respond(Response(sent.status, tap))
    await exchange.finish()
    return exchange.turn


def is_complete(redis_server, turn):
    """This blocks the event loop, so it sees only what the proxy has sent already."""
    with Redis.from_url(redis_server.url) as redis:
        return not codec.decode_record(redis.hget(key("t", turn.conversation), turn.address)).trace.in_flight


@pytest.fixture
def nearby(monkeypatch):
    monkeypatch.setattr(pipelines, "_QUICK_SECONDS", 60)
    monkeypatch.setattr(pipelines, "_SLOW_SECONDS", 60)


async def test_a_turn_has_left_for_a_nearby_redis(redis_server, nearby):
    async with Engine(redis=redis_server.url, store=PATIENT_STORE) as engine:
        agent = Agent(CHAT, engine)
        for _ in range(5):
            turn = await until_the_last_event(engine, agent)
            eventually(lambda turn=turn: is_complete(redis_server, turn))


async def test_the_child_waits_instead_until_a_conversation_has_been_elsewhere(redis_server, nearby, headers):
    async with Replicas(2, redis=redis_server.url) as replicas:
        here, elsewhere = replicas.engines
        agent = Agent(CHAT, here, headers=headers)
        turns = [await until_the_last_event(here, agent) for _ in range(60)]
        await here.engine.idle()
        assert [turn.parent for turn in here.finished[1:]] == [turn.id for turn in turns[:-1]]
        was_settled = [turn.tokens.input is not None for turn in turns]
        assert all(was_settled[:32]) and not all(was_settled)

        assert (await until_the_last_event(elsewhere, agent)).verdict == "append"
        assert all([(await until_the_last_event(here, agent)).tokens.input for _ in range(60)])


async def test_a_turn_has_arrived_at_a_redis_that_has_become_distant(distant, redis_server):
    async with Engine(redis=distant.url, store=PATIENT_STORE) as engine:
        await (agent := Agent(CHAT, engine)).warm_up(1)
        distant.seconds = 0.02
        assert is_complete(redis_server, await until_the_last_event(engine, agent))


@pytest.mark.parametrize("words", [30, 20_000], ids=["a short reply", "a reply that is read in a thread"])
async def test_with_the_embedded_store_the_child_waits_instead(headers, words):
    async with Engine() as engine:
        agent = Agent(CHAT, engine, headers=headers)
        parent = await until_the_last_event(engine, agent, words)
        child = await agent.ask()
        assert (child["verdict"], child["parent"]) == ("append", parent.id)
        assert [turn.id for turn in engine.finished] == [parent.id, child["id"]]
