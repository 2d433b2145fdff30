"""From a URL to a link on which writes work. Only commands that the backend needs anyway are used to find that out."""

import asyncio
import random
import socket
from contextlib import AsyncExitStack
from typing import NamedTuple, cast

from redis.asyncio import Connection as TcpSettings
from redis.asyncio import Redis, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

from prefixwatch._store.keys import key
from prefixwatch._store.redis.cluster import Cluster
from prefixwatch._store.redis.commands import Command
from prefixwatch._store.redis.connection import Connection
from prefixwatch._store.redis.errors import ErrorReply, describe, rejections
from prefixwatch._store.redis.link import Link
from prefixwatch._store.redis.silence import unless_silent
from prefixwatch._store.redis.urls import SentinelUrl, connection_settings, parse_sentinel_url

PROBE_KEY = key("probe")
_READ_TWO_SLOTS = ("MGET", PROBE_KEY, key("probe", "other"))  # only a cluster rejects this as CROSSSLOT
_CLUSTER_NEEDS: list[Command] = [("CLUSTER", "SLOTS"), ("COMMAND", "COUNT")]  # redis-py does not say which is denied


class Connected(NamedTuple):
    link: Link
    allows_scripts: bool


async def connect(url: str) -> Connected:
    if sentinel := parse_sentinel_url(url):
        url = await _find_master(sentinel)
    settings = connection_settings(url)
    async with AsyncExitStack() as on_failure:
        link: Link = await unless_silent(_dial(settings))
        on_failure.push_async_callback(link.close)
        await _require(link, _log_in(settings))
        probe_keys = [PROBE_KEY]
        if await _error_of(link, _READ_TWO_SLOTS) == "CROSSSLOT":
            await _require(link, _CLUSTER_NEEDS)
            await link.close()
            link = Cluster(url)
            on_failure.push_async_callback(link.close)
            probe_keys = await unless_silent(link.one_for_each_node(key("probe", str(n)) for n in range(256)))
        # The probe is a write, because a Redis that is full or demoted still answers reads.
        await _require(link, [("SETEX", one, 1, "") for one in probe_keys])
        allows_scripts = not await _error_of(link, ("EVAL", "return 1", 1, PROBE_KEY))
        on_failure.pop_all()
    return Connected(link, allows_scripts)


async def _require(link: Link, commands: list[Command]) -> None:
    if commands and (rejected := rejections(commands, await unless_silent(link.ask(commands)))):
        raise rejected[0]


async def _error_of(link: Link, command: Command) -> str | None:
    (reply,) = await unless_silent(link.ask([command]))
    return reply.code if isinstance(reply, ErrorReply) else None


async def _find_master(url: SentinelUrl) -> str:
    """The sentinels are asked in random order, so that one with an outdated answer cannot mislead every attempt."""
    reasons = set()
    for sentinel in random.sample(url.sentinels, len(url.sentinels)):
        try:
            async with Redis.from_url(sentinel, protocol=2, decode_responses=True) as client:
                address = await unless_silent(client.sentinel_get_master_addr_by_name(url.service, True))
            if isinstance(address, tuple):
                return url.master(str(address[0]), address[1])
            reasons.add("unknown service")
        except (RedisError, OSError) as failure:
            reasons.add(describe(failure))
    raise ConnectionError(f"no sentinel names a master ({'; '.join(sorted(reasons))})")


async def _dial(settings: AbstractConnection) -> Connection:
    loop = asyncio.get_running_loop()
    if isinstance(settings, UnixDomainSocketConnection):
        return (await loop.create_unix_connection(Connection, settings.path))[1]
    assert isinstance(settings, TcpSettings)
    tls = settings.ssl_context.get() if isinstance(settings, SSLConnection) else None
    transport, connection = await loop.create_connection(Connection, settings.host, settings.port, ssl=tls)
    if settings.socket_keepalive:
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in cast(dict[int, int], settings.socket_keepalive_options).items():
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection


def _log_in(settings: AbstractConnection) -> list[Command]:
    commands: list[Command] = []
    if settings.username:
        commands.append(("AUTH", settings.username, settings.password or ""))
    elif settings.password:
        commands.append(("AUTH", settings.password))
    if settings.db:
        commands.append(("SELECT", settings.db))
    if settings.client_name:
        commands.append(("CLIENT", "SETNAME", settings.client_name))
    return commands
