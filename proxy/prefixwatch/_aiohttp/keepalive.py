"""A connection pool that honours the `Keep-Alive: timeout=N` which a server announces."""

import math
import re
from time import monotonic
from typing import Any

import aiohttp
from aiohttp.connector import Connection

_TIMEOUT = re.compile(r'(?:^|[\s,;])timeout\s*=\s*"?([0-9]+(?:\.[0-9]+)?)', re.IGNORECASE)
_MARGIN_SECONDS = 1  # The server's timer starts before ours, and a request takes time to reach it.
_EXPIRY = "prefixwatch_expiry"  # An attribute of a pooled connection's protocol object, if its server has named a time.


class KeepAliveResponse(aiohttp.ClientResponse):
    """Notes the timeout for `KeepAliveConnector`. The session's read timeout ends with the headers."""

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        protocol = connection.protocol  # A short reply has already released its connection when `start` returns.
        await super().start(connection)
        if protocol is not None:  # aiohttp's read timer can outlive a reply, and would then fail the next request.
            protocol.read_timeout = None
            protocol.start_timeout()
        if "keep-alive" in self.headers and (announced := _TIMEOUT.search(",".join(self.headers.getall("keep-alive")))):
            seconds = float(announced[1]) - _MARGIN_SECONDS
            self.content.on_eof(lambda: setattr(protocol, _EXPIRY, monotonic() + seconds))
        return self


class KeepAliveConnector(aiohttp.TCPConnector):
    """Does not reuse a connection that its server may be closing. aiohttp has only one timeout for the whole pool."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **kwargs)
            if monotonic() < vars(connection.protocol).pop(_EXPIRY, math.inf):
                return connection
            connection.close()
