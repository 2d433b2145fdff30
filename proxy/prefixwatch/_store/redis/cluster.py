"""A cluster, through redis-py's client.

One pipeline is in flight at a time, and round trips that start meanwhile share the next. That keeps them in order,
and needs only one connection to each node under any load.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from redis.asyncio import RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from prefixwatch._store.redis.errors import ErrorReply
from prefixwatch._store.redis.link import Link, Trip
from prefixwatch._store.redis.silence import unless_silent

_TRIPS_IN_A_PIPELINE = 64


class Cluster(Link):
    sharded = True

    def __init__(self, url: str) -> None:
        super().__init__()
        self._client = RedisCluster.from_url(
            url, protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=None, socket_connect_timeout=None
        )
        self._waiting: deque[Trip] = deque()
        self._has_work = asyncio.Event()
        self._pipelines = 0
        self._sender = asyncio.create_task(self._send_all())

    async def one_for_each_node(self, keys: Iterable[bytes]) -> list[bytes]:
        """Learn the cluster's layout, and pick one of these keys for each node that owns any."""
        await self._client.initialize()
        nodes = self._client.nodes_manager
        return list({nodes.get_node_from_slot(self._client.keyslot(key)).name: key for key in keys}.values())

    def is_open(self) -> bool:
        return not self.ended.done()

    def send(self, trip: Trip) -> None:
        self._waiting.append(trip)
        self._has_work.set()

    def progress(self) -> object:
        return self._pipelines if self._waiting else None

    async def close(self) -> None:
        self._sender.cancel()
        await asyncio.wait([self._sender])
        with suppress(RedisError, OSError):  # a frozen node does not answer the closing of TLS
            await unless_silent(self._client.aclose())

    async def _send_all(self) -> None:
        try:
            while await self._has_work.wait():
                await self._send_pipeline(list(islice(self._waiting, _TRIPS_IN_A_PIPELINE)))
                if not self._waiting:
                    self._has_work.clear()
        except Exception as failure:
            self.end(failure)
        finally:
            self.end(None)
            while self._waiting:
                trip = self._waiting.popleft()
                trip.deliver(trip, None)

    async def _send_pipeline(self, trips: list[Trip]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for trip in trips:
            for command in trip.commands:
                pipeline.execute_command(*command)
        replies = iter([_as_reply(result) for result in await pipeline.execute(raise_on_error=False)])
        self._pipelines += 1
        for trip in trips:
            self._waiting.popleft()
            trip.deliver(trip, list(islice(replies, len(trip.commands))))


def _as_reply(result: Any) -> Any:
    """The client puts failures of a connection among the results, beside Redis' own error replies."""
    if isinstance(result, ResponseError):
        return ErrorReply(result.status_code or "ERR")
    if isinstance(result, Exception):
        raise result
    return result
