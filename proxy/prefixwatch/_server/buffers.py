"""Taking request bodies into memory, within two bounds: on each, and on all of them together."""

import asyncio

from aiohttp import web

from prefixwatch._config import Network
from prefixwatch._dialects.bounds import OutOfBounds

_UPLOAD_SECONDS = 300  # a client that stalls or drips must not keep its share for ever


class Overloaded(Exception):
    pass


class Buffers:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.held = 0


class Lease:
    """One request's share of the buffers, from its first byte until it has been sent on."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._held = buffers, 0

    async def read(self, request: web.Request) -> bytes:
        self._check(request.content_length or 0)
        chunks = []
        async with asyncio.timeout(_UPLOAD_SECONDS):
            async for chunk in request.content.iter_any():
                self._check(len(chunk))
                self._held += len(chunk)
                self._buffers.held += len(chunk)
                chunks.append(chunk)
        return b"".join(chunks)

    def _check(self, more: int) -> None:
        network = self._buffers.network
        if self._held + more > network.max_body_bytes:
            raise OutOfBounds(f"the body is larger than the {network.max_body_bytes:,} bytes of network.max_body_bytes")
        if self._buffers.held + more > network.max_bytes_in_flight:
            raise Overloaded

    def close(self) -> None:
        self._buffers.held -= self._held
        self._held = 0
