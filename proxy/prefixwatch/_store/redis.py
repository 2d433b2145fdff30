"""The Redis backend, for one server or a cluster. After a failure it fails at once, until a probe gets through."""

import asyncio
import logging
from collections.abc import Callable
from itertools import chain, islice
from typing import Any, assert_never

from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException, RedisError

from prefixwatch._store import operations as op

log = logging.getLogger(__name__)

_GIVE_UP_SECONDS = 1.0  # requests stop waiting long before this; a write that is merely slow should still land
_PROBE_SECONDS = 0.5
_CONNECTIONS = 64
_FAILURES = (RedisError, RedisClusterException, OSError)

_HOLD = """
local amount, limit = tonumber(ARGV[2]), tonumber(ARGV[3])
local held = redis.call('HMGET', KEYS[1], 'total', ARGV[1])
local others = (tonumber(held[1]) or 0) - (tonumber(held[2]) or 0)
if limit > 0 and others + amount > limit then return {others, 0} end
redis.call('HINCRBY', KEYS[1], 'total', amount - (tonumber(held[2]) or 0))
if ARGV[4] == '1' then redis.call('HDEL', KEYS[1], ARGV[1]) else redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) end
redis.call('EXPIRE', KEYS[1], ARGV[5])
return {others, 1}
"""

_Command = tuple[Any, ...]
_Plan = tuple[list[_Command], Callable[[list[Any]], Any]]  # the commands, and how their replies make the result


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._url = url
        self.answers = 0
        self._client: Redis | RedisCluster | None = None
        self._recovery: asyncio.Task[None] | None = None

    @property
    def up(self) -> bool:
        return self._client is not None

    async def open(self) -> None:
        try:
            await self._connect()
        except _FAILURES as error:
            self._lost(error)

    async def close(self) -> None:
        if self._recovery:
            self._recovery.cancel()
        if client := self._client:
            self._client = None
            await client.aclose()

    async def run(self, *operations: op.Operation) -> list[Any]:
        client = self._client
        if client is None:
            raise op.StoreAway
        plans = [_plan(operation, sharded=isinstance(client, RedisCluster)) for operation in operations]
        try:
            async with asyncio.timeout(_GIVE_UP_SECONDS):
                replies = iter(await _execute(client, [command for commands, _ in plans for command in commands]))
        except _FAILURES as error:
            if client is self._client:
                self._lost(error)
            raise op.StoreAway from error
        self.answers += 1
        return [result(list(islice(replies, len(commands)))) for commands, result in plans]

    async def _connect(self) -> None:
        options: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": None, "protocol": 2}
        pool = BlockingConnectionPool.from_url(self._url, max_connections=_CONNECTIONS, timeout=None, **options)
        client: Redis | RedisCluster = Redis.from_pool(pool)
        try:
            async with asyncio.timeout(_GIVE_UP_SECONDS):
                if (await client.info("cluster")).get("cluster_enabled"):
                    await client.aclose()
                    client = RedisCluster.from_url(self._url, max_connections=1 << 14, **options)
                await client.set("prefixwatch:probe", "", ex=1)  # a full Redis still answers PING
        except BaseException:
            await client.aclose()
            raise
        self._client = client

    def _lost(self, error: Exception) -> None:
        log.warning(
            "Redis is away, so verdicts are unknown and budgets are not enforced: %s", str(error) or "timed out"
        )
        self._recovery = asyncio.create_task(self._recover(self._client))
        self._client = None

    async def _recover(self, broken: Redis | RedisCluster | None) -> None:
        while not self.up:
            try:
                if broken:
                    closing, broken = broken, None
                    await asyncio.wait_for(closing.aclose(), _PROBE_SECONDS)
                await self._connect()
            except _FAILURES:
                await asyncio.sleep(_PROBE_SECONDS)
        log.warning("Redis is back")


async def _execute(client: Redis | RedisCluster, commands: list[_Command]) -> list[Any]:
    if isinstance(client, RedisCluster):
        pipeline = client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute()
    # The client's own pipeline takes longer than Redis does.
    connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
    try:
        await connection.send_packed_command(connection.pack_commands(commands), check_health=False)
        return [await connection.read_response() for _ in commands]
    except BaseException:
        await connection.disconnect(nowait=True)  # its unread replies must reach nobody else
        raise
    finally:
        await client.connection_pool.release(connection)


def _plan(operation: op.Operation, *, sharded: bool) -> _Plan:
    match operation:
        case op.Get(keys) if sharded or not keys:
            return [("GET", key) for key in keys], list
        case op.Get(keys):
            return [("MGET", *keys)], _first
        case op.Put(key, value, ttl):
            return [("SETEX", key, ttl, value)], _first
        case op.Swap(key, value, ttl):
            return [("GETSET", key, value), ("EXPIRE", key, ttl)], _first
        case op.GetFields(key, names):
            return [("HMGET", key, *names)], _first
        case op.GetTable(key):
            return [("HGETALL", key)], _table
        case op.PutFields(key, fields, ttl, True):
            return [("HSET", key, *chain(*fields.items())), ("EXPIRE", key, ttl)], _first
        case op.PutFields(key, fields, ttl):
            return [*(("HSETNX", key, *field) for field in fields.items()), ("EXPIRE", key, ttl)], _first
        case op.Claim(key, name, value):
            return [("HSETNX", key, name, value), ("HGET", key, name)], lambda replies: replies[1]
        case op.DropFields(key, names):
            return [("HDEL", key, *names)], _first
        case op.AddFields(key, amounts, ttl):
            return [*(("HINCRBY", key, *field) for field in amounts.items()), ("EXPIRE", key, ttl)], _first
        case op.Rank(key, scores, keep, ttl):
            pairs = chain(*((score, member) for member, score in scores.items()))
            return [("ZADD", key, *pairs), ("ZREMRANGEBYRANK", key, 0, -keep - 1), ("EXPIRE", key, ttl)], _first
        case op.Top(key, skip, count):
            return [("ZREVRANGE", key, skip, skip + count - 1)], _first
        case op.Hold(key, holder, amount, limit, final, ttl):
            script = ("EVAL", _HOLD, 1, key, holder, amount, limit, int(final), ttl)
            return [script], lambda replies: (replies[0][0], bool(replies[0][1]))
    assert_never(operation)


def _first(replies: list[Any]) -> Any:
    return replies[0]


def _table(replies: list[Any]) -> Any:
    """A cluster's client makes a dict of the fields, and a bare connection gives them flat."""
    (fields,) = replies
    return fields if isinstance(fields, dict) else dict(zip(fields[::2], fields[1::2], strict=True))
