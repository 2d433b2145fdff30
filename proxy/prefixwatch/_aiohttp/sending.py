"""Sending a body that is in memory on one of a session's connections.

`ClientSession.request` would keep the body until the reply ends, write it apart from its headers, and first prepare
for redirects, cookies and tracing. That would add about 7% to the CPU time that the proxy spends on a turn.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp.connector import Connection
from aiohttp.helpers import TimerNoop
from aiohttp.http_writer import StreamWriter, _serialize_headers
from multidict import CIMultiDict
from yarl import URL

from prefixwatch._aiohttp.keepalive import KeepAliveResponse

MAX_HEADER_BYTES = 65_536
_WRITE_BYTES = 1 << 20  # TLS copies each write, and encrypts it without a pause


class SentOnce:
    """A request body that is freed as soon as it is written."""

    def __init__(self, body: bytes, released: Callable[[], None]) -> None:
        self.unsent, self._released = body, released

    def write(self, head: bytes, connection: Connection, writer: StreamWriter) -> asyncio.Task[None] | None:
        """Returns the task that goes on writing, unless the socket takes everything at once."""
        body, self.unsent = memoryview(self.unsent), b""
        if connection.closed or not writer.transport:
            raise aiohttp.ServerDisconnectedError
        writer.transport.writelines((head, body[:_WRITE_BYTES]))
        if len(body) <= _WRITE_BYTES and not writer.protocol.writing_paused:
            self._released()
            return None
        writing = asyncio.create_task(self._write_rest(body[_WRITE_BYTES:], writer))
        # If the reply ends first, the upstream would take the next request on this connection for more of the body.
        writing.add_done_callback(lambda task: connection.close() if task.cancelled() else None)
        return writing

    async def _write_rest(self, rest: memoryview, writer: StreamWriter) -> None:
        with suppress(OSError):  # whoever reads the reply is told that the connection broke
            await writer.drain()
            for start in range(0, len(rest), _WRITE_BYTES):
                await writer.write(rest[start : start + _WRITE_BYTES])
            self._released()


class Sender:
    """For one upstream."""

    def __init__(self, session: aiohttp.ClientSession, url: URL, proxy: URL | None) -> None:
        assert session.connector
        self._session, self._connector, self._loop = session, session.connector, asyncio.get_running_loop()
        # The connector reads from this where to connect, and adds a proxy's credentials to its headers.
        self._origin = aiohttp.ClientRequest(
            "GET", url, proxy=proxy, skip_auto_headers=session.skip_auto_headers, loop=self._loop, session=session
        )
        self._names_whole_url = proxy is not None and url.scheme == "http"

    async def send(
        self, method: str, url: URL, headers: CIMultiDict[str], body: SentOnce, seconds: float
    ) -> aiohttp.ClientResponse:
        """Raises `TimeoutError` if the reply has not begun so many `seconds` after connecting."""
        connection = await self._connector.connect(self._origin, [], self._session.timeout)
        protocol, writing, timer = connection.protocol, None, None
        assert protocol is not None
        try:
            writer = StreamWriter(protocol, self._loop)
            writing = body.write(self._head(method, url, headers, len(body.unsent)), connection, writer)
            timer = self._loop.call_later(seconds, protocol.set_exception, TimeoutError())
            protocol.set_response_params(
                skip_payload=method == "HEAD",
                read_until_eof=True,
                auto_decompress=False,
                max_line_size=MAX_HEADER_BYTES,
                max_field_size=MAX_HEADER_BYTES,
            )
            return await self._response(method, url, writer, writing).start(connection)
        except BaseException:
            if writing:
                writing.cancel()
            connection.close()
            raise
        finally:
            if timer:
                timer.cancel()

    def _head(self, method: str, url: URL, headers: CIMultiDict[str], size: int) -> bytes:
        lines = self._origin.headers.copy()
        lines.extend(headers)
        lines.setdefault("Content-Length", str(size))
        return _serialize_headers(f"{method} {url if self._names_whole_url else url.raw_path_qs} HTTP/1.1", lines)

    def _response(
        self, method: str, url: URL, writer: StreamWriter, writing: asyncio.Task[None] | None
    ) -> aiohttp.ClientResponse:
        return KeepAliveResponse(
            method,
            url,
            writer=writing,
            stream_writer=writer,
            continue100=None,
            timer=TimerNoop(),
            request_info=self._origin.request_info,
            traces=[],
            loop=self._loop,
            session=self._session,
        )
