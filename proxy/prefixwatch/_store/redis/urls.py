"""Redis URLs. redis-py reads the plain ones, and a Sentinel URL is taken apart into plain ones."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

_SENTINEL_PORT = 26_379
_SENTINEL_SCHEMES = ("redis+sentinel://", "rediss+sentinel://")


class SentinelUrl(NamedTuple):
    """`redis[s]+sentinel://[user:password@]host[:port][,host[:port]...]/service[/db][?options]`"""

    service: str
    sentinels: list[str]
    scheme: str
    master_options: dict[str, str]

    def master(self, host: str, port: int) -> str:
        return _plain_url(self.scheme, host, port, self.master_options)


def parse_sentinel_url(url: str) -> SentinelUrl | None:
    """None means that the URL is of another kind."""
    if not url.lower().startswith(_SENTINEL_SCHEMES):
        return None
    parts = urlsplit(url)
    path = re.fullmatch(r"/([^/@]+)(?:/(\d*))?", parts.path)
    hosts = [urlsplit(f"//{host}") for host in parts.netloc.rpartition("@")[2].split(",")]
    if not path or not all(host.hostname for host in hosts):
        raise ValueError("a host or the service is missing")
    scheme, options = parts.scheme.removesuffix("+sentinel"), dict(parse_qsl(parts.query))
    own = {name: options.pop(f"sentinel_{name}", "") for name in ("username", "password")} | {"db": ""}
    sentinels = [_plain_url(scheme, host.hostname or "", host.port or _SENTINEL_PORT, options | own) for host in hosts]
    master = {"username": unquote(parts.username or ""), "password": unquote(parts.password or ""), "db": path[2] or ""}
    return SentinelUrl(unquote(path[1]), sentinels, scheme, master | options)


def connection_settings(url: str) -> AbstractConnection:
    """redis-py's reading of a plain URL, as a connection that is never opened."""
    pool = ConnectionPool.from_url(url)
    return pool.connection_class(**pool.connection_kwargs)


def check_url(url: str) -> None:
    """Raise a `ValueError` that quotes no part of a bad URL. Nothing is connected to."""
    try:
        sentinel = parse_sentinel_url(url)
        for plain in [*sentinel.sentinels, sentinel.master("localhost", 6379)] if sentinel else [url]:
            connection_settings(plain)
    except (ValueError, TypeError, RedisError):  # their messages may quote the password
        example = "redis+sentinel://host:26379,host2:26379/service" if "sentinel:" in url else "redis://host:6379"
        raise ValueError(f"expected a URL such as {example}") from None


def _plain_url(scheme: str, host: str, port: int, options: dict[str, str]) -> str:
    """redis-py ignores the options that are empty."""
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}?{urlencode(options)}"
