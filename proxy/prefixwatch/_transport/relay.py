"""The port that agents connect to. Bytes go through untouched, and the engine reads a copy."""

import asyncio
import logging
import re
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from copy import copy

import aiohttp
from aiohttp import web
from msgspec.structs import replace

from prefixwatch._config import ROOT_UPSTREAM, Route
from prefixwatch._engine.engine import Engine
from prefixwatch._engine.exchange import Request
from prefixwatch._sinks.recording import Recorded, Recorder
from prefixwatch._transport.access import Denial, denial_of
from prefixwatch._transport.attempt import Attempt, Call, Received
from prefixwatch._transport.buffers import NO_ROOM, BufferLease, Buffers, Overloaded
from prefixwatch._transport.sockets import ClientSocket, Socket, SocketTurns
from prefixwatch._transport.upstream import (
    HANDSHAKE_HEADERS,
    UPSTREAM_FAILURES,
    NotUpgraded,
    SentOnce,
    Upstreams,
    end_to_end,
)
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.clients import CREDENTIAL_HEADERS, OWN_HEADERS, TOKEN_HEADER
from prefixwatch._wire.codings import Decoder, is_encoded
from prefixwatch._wire.dialects import DIALECTS, base_url_mistake, dialect_of, resolved_path
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.skipped import WEBSOCKET, skipped_call

log = logging.getLogger(__name__)

_NOT_FORWARDED = ("host", "expect", TOKEN_HEADER, *OWN_HEADERS)
_SIGNED_BY = re.compile(r"AWS4-\S+ Credential=([^/,\s]+)")  # the rest of an AWS signature changes with each request
_ERROR_BYTES = 1 << 16  # how much of a 400 is read to learn its cause
_ABSENT_HEADERS = web.ResponseKey("absent_headers", list[str])  # that the upstream did not send, and aiohttp would add


class Relay:
    def __init__(self, engine: Engine, upstreams: Upstreams, buffers: Buffers, recorder: Recorder | None) -> None:
        self._engine, self._upstreams, self._health = engine, upstreams, engine.health
        self._buffers, self._recorder = buffers, recorder
        self._hinted = False

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_route("*", "/{path:(?s:.*)}", self._serve, expect_handler=_not_yet)
        application.on_response_prepare.append(_drop_default_headers)
        return application

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        self._health.open_requests += 1
        try:
            response = await self._handle(request)
        except ConnectionError:
            raise asyncio.CancelledError from None  # the client has left, and aiohttp has not noticed yet
        finally:
            self._health.open_requests -= 1
        if self._health.draining:
            response.force_close()
        return response

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        route, target = self._route(request.rel_url.raw_path_qs)
        path = resolved_path(request.rel_url.raw_path)
        wants_socket = request.method == "GET" and request.headers.get("upgrade", "").lower() == "websocket"
        method = WEBSOCKET if wants_socket else request.method
        dialect = dialect_of(method, path)
        skipped = None if dialect else skipped_call(method, path)
        if denial := denial_of(request, route, self._engine.config):
            self._health.denied += 1
            if dialect or skipped:
                self._engine.note_denial(_lowered(request), denial.status)
            return _error(dialect, *denial)
        if route is None:
            if dialect or skipped:
                self._engine.note_denial(_lowered(request), 404)
            mounted = "/" if self._engine.config.upstream else ", ".join(f"/{name}/" for name in self._engine.routes)
            return _error(dialect, 404, f"no upstream is mounted at this path. Begin it with one of {mounted}.")
        if ".." in path.split("/"):  # the upstream would resolve it, and might leave the path that is mounted
            return _error(dialect, 400, "a path cannot hold a `..` segment.")
        waits_to_send = request.headers.get("expect", "").lower() == "100-continue"
        if waits_to_send and request.version >= aiohttp.HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if skipped:
            self._engine.note_skipped(skipped, route, _lowered(request), _credential(request, route))
            if self._recorder:
                self._recorder.note(Recorded(time.time(), method, target, _lowered(request), b"", upstream=route.name))
        headers = end_to_end(request.headers, _NOT_FORWARDED)
        call = Call(route, method, target, headers, BufferLease(self._buffers, route.name))
        if wants_socket:
            return await self._socket(request, call, dialect)
        try:
            return await (self._turn(request, call, dialect) if dialect else self._pass_through(request, call))
        finally:
            call.lease.release()

    async def _pass_through(self, request: web.BaseRequest, call: Call) -> web.StreamResponse:
        self._health.unjudged_posts += request.method == "POST"
        body: SentOnce | aiohttp.StreamReader | None = request.content if request.body_exists else None
        if body and call.route.aws_region:  # a signature covers the whole body
            try:
                body = SentOnce(await call.lease.read(request), call.lease.release)
            except (Overloaded, TimeoutError, OutOfBounds) as error:
                return self._not_received(None, error)
        try:
            upstream = await self._upstreams.send(call.route, request.method, call.target, call.headers, body)
        except UPSTREAM_FAILURES as error:
            return self._unreachable(None, call.route, error)
        return await self._relay(request, upstream)

    async def _socket(self, request: web.BaseRequest, call: Call, dialect: Dialect | None) -> web.StreamResponse:
        """The upstream's socket is opened first, so that the client gets its headers, or its refusal."""
        # The upstream chooses the subprotocol. aiohttp would log those that are offered, and one may hold a key.
        offer = request.headers.copy()
        offer.popall("sec-websocket-protocol", None)
        handshake, most_bytes = request.clone(headers=offer), call.lease.max_body_bytes
        client = ClientSocket(max_msg_size=most_bytes + 1, autoclose=False, autoping=False, decode_text=False)
        if not client.can_prepare(handshake):
            return _error(dialect, 400, "this is not a valid WebSocket handshake.")
        headers = end_to_end(request.headers, (*_NOT_FORWARDED, *HANDSHAKE_HEADERS))
        compress = "permessage-deflate" in request.headers.get("sec-websocket-extensions", "")
        async with AsyncExitStack() as stack:
            try:
                opening = self._upstreams.socket(call.route, call.target, headers, compress=compress)
                upstream, its_headers = await stack.enter_async_context(opening)
            except NotUpgraded as refusal:
                return await self._relay(request, refusal.reply)
            except UPSTREAM_FAILURES as error:
                return self._unreachable(dialect, call.route, error)
            client.headers.extend(end_to_end(its_headers, HANDSHAKE_HEADERS))
            await client.prepare(handshake)
            turns = self._turns(request, call, dialect) if dialect else None
            await Socket(self._engine, client, upstream, turns).run(request)
        return client

    def _turns(self, request: web.BaseRequest, call: Call, dialect: Dialect) -> SocketTurns:
        def denial() -> Denial | None:
            return denial_of(request, call.route, self._engine.config)

        common = _without_body(request, call.route, dialect)
        return SocketTurns(self._engine, self._recorder, self._buffers, call, common, denial)

    def _route(self, target: str) -> tuple[Route | None, str]:
        if not target.startswith("/"):
            return None, target
        if self._engine.config.upstream:
            return self._engine.routes[ROOT_UPSTREAM], target
        name, _, rest = target[1:].partition("/")
        return self._engine.routes.get(name), f"/{rest}"

    async def _turn(self, request: web.BaseRequest, call: Call, dialect: Dialect) -> web.StreamResponse:
        try:
            attempt = await Attempt.begin(self._engine, self._recorder, call, await _received(request, call, dialect))
        except (Overloaded, TimeoutError) as error:
            response = self._not_received(dialect, error)
            self._engine.note_denial(_lowered(request), response.status)
            return response
        return await self._answer(request, attempt)

    def _not_received(self, dialect: Dialect | None, error: Exception) -> web.Response:
        if isinstance(error, OutOfBounds):
            return _error(dialect, 400, f"{error}.")
        if isinstance(error, TimeoutError):
            return _error(dialect, 408, "the request's body did not arrive in time.")
        self._health.shed += 1
        return _error(dialect, 503, NO_ROOM, {"retry-after": "1"})

    async def _answer(self, request: web.BaseRequest, attempt: Attempt) -> web.StreamResponse:
        """Refuse or forward a turn. Only `attempt` holds the body, so that it is freed long before the reply ends."""
        try:
            if refusal := attempt.refusal:
                headers = attempt.dialect.error_headers(refusal.status) | await attempt.own_headers()
                headers |= {"retry-after": "1"} if refusal.may_retry else {"x-should-retry": "false"}
                response: web.StreamResponse = web.json_response(refusal.body, status=refusal.status, headers=headers)
            else:
                response = await self._forward(request, attempt)
            await attempt.finish()
            return response
        finally:
            attempt.abandon()

    async def _forward(self, request: web.BaseRequest, attempt: Attempt) -> web.StreamResponse:
        call = attempt.call
        try:
            upstream = await self._upstreams.send(call.route, "POST", call.target, attempt.headers, attempt.body)
            head = await self._start_of(upstream) if upstream.status == 400 and attempt.next_cap else b""
        except UPSTREAM_FAILURES as error:
            response = self._unreachable(attempt.dialect, call.route, error, await attempt.own_headers())
            attempt.respond(response.status, {})
            return response
        if upstream.status == 400 and (again := attempt.retry_after_400(_decoded(head, upstream))):
            upstream.close()
            await attempt.finish("withdrawn")
            attempt = await Attempt.begin(self._engine, self._recorder, call, again)
            del again  # so that the body is freed before the reply ends
            return await self._answer(request, attempt)
        return await self._relay(request, upstream, attempt, head)

    async def _start_of(self, upstream: aiohttp.ClientResponse) -> bytes:
        """Read the first bytes of an error's body, which are nearly always all of it."""
        head = b""
        try:
            async for chunk in self._upstreams.chunks(upstream):
                if len(head := head + chunk) >= _ERROR_BYTES:
                    break
        except BaseException:
            upstream.close()
            raise
        return head

    async def _relay(
        self,
        request: web.BaseRequest,
        upstream: aiohttp.ClientResponse,
        attempt: Attempt | None = None,
        head: bytes = b"",
    ) -> web.StreamResponse:
        """Pass a reply on. `head` is the part of its body that has already been read."""
        async with upstream:  # leaving this block early closes the upstream call
            if upstream.status == 404:
                self._hint_at_base_url(upstream.url.path, request)
            headers, tap = end_to_end(upstream.headers), None
            if attempt:
                tap = attempt.respond(upstream.status, upstream.headers, time.time())
                headers.update(await attempt.own_headers())
                if upstream.content_length and upstream.content.is_eof():  # It is all here, and can go in one write.
                    tap.feed(body := head + upstream.content.read_nowait())
                    await attempt.finish()
                    return _as_upstream_sent(web.Response(body=body, headers=headers), upstream)
            response = _as_upstream_sent(web.StreamResponse(headers=headers), upstream)
            # A reply of unknown length can end only with its connection in HTTP/1.0.
            if self._health.draining or request.version < aiohttp.HttpVersion11:
                response.force_close()
            await response.prepare(request)

            chunks = self._upstreams.chunks(upstream)
            while True:
                try:
                    chunk, head = head or await anext(chunks, b""), b""
                except UPSTREAM_FAILURES:
                    break
                if not chunk:
                    return response
                # A client may send its next request to another replica the instant that it has the last event.
                if attempt and tap and (tap.feed(chunk) or upstream.content.at_eof()):
                    tap = None
                    await attempt.finish()
                await response.write(chunk)

            if attempt and tap:
                tap.broke_off = True
                await attempt.finish()
            self._health.upstream_errors["cut"] += 1
            _cut(request)
            return response

    def _hint_at_base_url(self, forwarded_path: str, request: web.BaseRequest) -> None:
        if request.method == "POST" and not self._hinted and (mistake := base_url_mistake(forwarded_path)):
            self._hinted = True
            log.warning("the upstream answered a POST with 404, and its path %s. Check the agent's base URL", mistake)

    def _unreachable(
        self, dialect: Dialect | None, route: Route, error: Exception, headers: Mapping[str, str] | None = None
    ) -> web.Response:
        """Answer for an upstream that failed. Only the error's kind is told, since its text may hold a key in a URL."""
        timed_out = isinstance(error, asyncio.TimeoutError)
        self._health.upstream_errors["timeout" if timed_out else "unreachable"] += 1
        what = "timed out" if timed_out else "could not be reached"
        message = f"the upstream `{route.name}` {what} ({type(error).__name__})."
        return _error(dialect, 504 if timed_out else 502, message, headers)


async def _not_yet(_: web.Request) -> None:
    """Leave `Expect: 100-continue` unanswered until the request has been let in."""


def _as_upstream_sent(response: web.StreamResponse, upstream: aiohttp.ClientResponse) -> web.StreamResponse:
    """Give a response the upstream's status line, and keep aiohttp from adding a `Content-Type` or `Server` header."""
    response.set_status(upstream.status, upstream.reason)
    response[_ABSENT_HEADERS] = [name for name in ("content-type", "server") if name not in response.headers]
    return response


async def _drop_default_headers(_: web.Request, response: web.StreamResponse) -> None:
    for name in response.get(_ABSENT_HEADERS, ()):
        response.headers.popall(name, None)


async def _received(request: web.BaseRequest, call: Call, dialect: Dialect) -> Received:
    """Read a turn's request, and decode its body. Raises `Overloaded` and `TimeoutError`."""
    encoded, body, error = b"", b"", None
    try:
        body = encoded = await call.lease.read(request)
        if is_encoded(coding := ", ".join(request.headers.getall("content-encoding", ()))):
            body = await asyncio.to_thread(Decoder(coding, call.lease.max_body_bytes).decode, encoded)
            call.lease.hold(len(body))
    except (Unreadable, OutOfBounds) as raised:
        body, error = b"", copy(raised)  # A copy has no traceback, which would tie the body into a cycle.
    return Received(replace(_without_body(request, call.route, dialect), body=body, error=error), encoded)


def _without_body(request: web.BaseRequest, route: Route, dialect: Dialect) -> Request:
    path = resolved_path(request.rel_url.raw_path)
    return Request(route, dialect, path, _lowered(request), b"", time.time(), _credential(request, route))


def _lowered(request: web.BaseRequest) -> dict[str, str]:
    """Return the headers with lower-case names. A header on several lines becomes one list."""
    lowered = {name.lower(): value for name, value in request.headers.items()}
    if len(lowered) < len(request.headers):
        return {name: ", ".join(dict.fromkeys(request.headers.getall(name))) for name in lowered}
    return lowered


def _credential(request: web.BaseRequest, route: Route) -> str:
    """What tells callers apart. Where the proxy signs, the client's own AWS key is a dummy, or may be renewed."""
    if route.aws_region and TOKEN_HEADER in request.headers:
        return request.headers[TOKEN_HEADER]
    found = [request.headers[name] for name in CREDENTIAL_HEADERS if name in request.headers]
    if found and (signed := _SIGNED_BY.match(found[0])):
        return signed[1]
    return " ".join([*found, *request.query.getall("key", ())] if "?" in request.raw_path else found)


def _decoded(error: bytes, upstream: aiohttp.ClientResponse) -> bytes:
    if is_encoded(coding := upstream.headers.get("content-encoding", "")):
        with suppress(Unreadable, OutOfBounds):
            return Decoder(coding, _ERROR_BYTES).decode(error)
    return error


def _cut(request: web.BaseRequest) -> None:
    """Close with no final chunk. HTTP/1.0 has no chunks, so there only a reset shows that a reply is not whole."""
    if transport := request.transport:
        if request.version < aiohttp.HttpVersion11:
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.close()


def _error(
    dialect: Dialect | None, status: int, message: str, headers: Mapping[str, str] | None = None
) -> web.Response:
    dialect = dialect or DIALECTS[0]
    headers = {**dialect.error_headers(status), **(headers or {})}
    return web.json_response(dialect.error(status, f"prefixwatch: {message}"), status=status, headers=headers)
