"""The side that faces clients."""

from collections.abc import Mapping

from aiohttp import ClientResponse, web
from aiohttp.http_exceptions import HttpProcessingError

MalformedRequest = HttpProcessingError


def is_client_slow(request: web.BaseRequest) -> bool:
    """Whether writing to the client is paused until it has read what was already sent."""
    return request.protocol.writing_paused


async def send_continue(request: web.BaseRequest) -> None:
    """Answer `Expect: 100-continue`, which only aiohttp's router does by itself."""
    await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    request.writer.output_size = 0


class RelayedResponse(web.StreamResponse):
    """A reply to which aiohttp adds no `Content-Type` or `Server` header of its own."""

    def __init__(self, upstream: ClientResponse, headers: Mapping[str, str], *, arrived: bool) -> None:
        """The headers of a reply that has `arrived` whole are sent with its body, in one write."""
        super().__init__(status=upstream.status, reason=upstream.reason, headers=headers)
        self._absent = [name for name in ("content-type", "server") if name not in headers]
        self._send_headers_immediately = not arrived

    async def _write_headers(self) -> None:
        for name in self._absent:
            self.headers.popall(name, None)
        await super()._write_headers()
