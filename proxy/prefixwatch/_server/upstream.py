"""The client side of the relay: it adds nothing to a request, and holds on to no body."""

import ssl
from collections.abc import Callable, Iterable
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from prefixwatch._config import Network, Route, SetupError

MAX_HEADER_BYTES = 65_536
_HOP_BY_HOP = (
    *("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
)
_WRITE_BYTES = 1 << 20


def end_to_end(headers: CIMultiDictProxy[str], without: Iterable[str] = ()) -> CIMultiDict[str]:
    kept = headers.copy()
    named = (name.strip() for value in headers.getall("connection", ()) for name in value.split(","))
    for name in (*_HOP_BY_HOP, *named, *without):
        kept.popall(name, None)
    return kept


class SentOnce(aiohttp.Payload):
    """A body that is let go as soon as it is written. aiohttp would keep plain bytes until the reply's end."""

    _autoclose = True

    def __init__(self, body: bytes, released: Callable[[], None]) -> None:
        super().__init__(body)
        self._size, self._released = len(body), released

    async def write(self, writer: AbstractStreamWriter) -> None:
        body, self._value = memoryview(self._value), b""
        for start in range(0, len(body), _WRITE_BYTES):
            await writer.write(body[start : start + _WRITE_BYTES])
        self._released()

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        await self.write(writer)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("the body is only ever sent")


class Upstreams:
    def __init__(self, routes: Iterable[Route], network: Network) -> None:
        # aiohttp's own `trust_env` would also add credentials from ~/.netrc, and look both up on every request.
        self._proxies = {route.name: _proxy_for(URL(route.url)) for route in routes}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_tls(network)),
            timeout=aiohttp.ClientTimeout(total=None, connect=network.connect_seconds, sock_read=network.idle_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    async def send(
        self, route: Route, method: str, target: str, headers: CIMultiDict[str], body: object
    ) -> aiohttp.ClientResponse:
        """`target` begins with a slash, so it cannot change the host."""
        url = URL(route.url + target, encoded=True)
        proxy = self._proxies[route.name]
        return await self._session.request(method, url, headers=headers, data=body, allow_redirects=False, proxy=proxy)

    async def close(self) -> None:
        await self._session.close()


def _proxy_for(url: URL) -> str | None:
    proxy = None if proxy_bypass(url.host_port_subcomponent or "") else getproxies().get(url.scheme)
    return proxy and (proxy if "://" in proxy else f"http://{proxy}")


def _tls(network: Network) -> ssl.SSLContext:
    context = ssl.create_default_context()  # honours SSL_CERT_FILE
    if network.ca_bundle:
        try:
            context.load_verify_locations(network.ca_bundle)
        except OSError:
            raise SetupError(f"network.ca_bundle: {network.ca_bundle} holds no PEM certificate") from None
    return context
