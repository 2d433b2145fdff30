"""From an HTTP exchange that another program captured, with all its headers, to a turn with no credentials."""

from contextlib import suppress
from typing import NamedTuple
from urllib.parse import SplitResult, parse_qsl, urlsplit

from prefixwatch._logs.entry import Endpoint, Entry, LoggedCall, Place, Skipped, endpoint_of, fields_of
from prefixwatch._sinks.recording import Recorded
from prefixwatch._sinks.redaction import Redactor
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.clients import RELEVANT_HEADERS
from prefixwatch._wire.codings import Decoder
from prefixwatch._wire.skipped import WEBSOCKET, SkippedCall
from prefixwatch._wire.values import Json

_MAX_DECODED_BYTES = 64 << 20
_SWITCHING_PROTOCOLS = 101
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_AMAZON_EVENTS = "application/vnd.amazon.eventstream"
_NO_REQUEST = "The request's body is missing or cut short, so the turn is not judged."
_NO_REPLY = "The reply's body is missing, so what the cache did and what it cost are unknown."
_NO_FRAMES = "The log does not hold the frames of this WebSocket, so its turns are not judged."


class Message(NamedTuple):
    headers: dict[str, str]  # with lower-case names
    body: bytes

    @property
    def content_type(self) -> str:
        return self.headers.get("content-type", "")

    def decoded(self) -> bytes:
        """Return the body without its content coding.

        Most programs decode a body and keep its Content-Encoding header, so that counts only for a binary one. Where
        the header was filtered out, the coding is taken to be gzip.
        """
        if not _is_text(self.body):
            with suppress(Unreadable, OutOfBounds):
                return Decoder(self.headers.get("content-encoding", "gzip"), _MAX_DECODED_BYTES).decode(self.body)
        return self.body


class Capture(NamedTuple):
    url: str
    request: Message
    status: object  # A request that got no reply has 0, -1 or none.
    reply: Message


def call_at(method: str, url: str, status: object, body: bytes) -> Endpoint | SkippedCall | None:
    """Return the model's API that a request goes to, or None for other traffic."""
    with suppress(ValueError):
        method = WEBSOCKET if status == _SWITCHING_PROTOCOLS else method.strip().upper() or "POST"
        return endpoint_of(method, urlsplit(url).path, body)
    return None


def entry_of(
    capture: Capture, endpoint: Endpoint | SkippedCall, place: Place, time: float, began: float, redactor: Redactor
) -> LoggedCall | None:
    """Return the call, or None if the body shows that it is none. Many sites have a /messages of their own."""
    if isinstance(endpoint, SkippedCall):
        return Skipped(place, time, endpoint)
    url, request, body = urlsplit(capture.url), capture.request, capture.request.decoded()
    fields = fields_of(body)
    if fields is None and "form" in request.content_type:
        return None
    if fields is not None and not _is_prompt(fields, endpoint):
        return None

    reply = capture.reply.decoded()
    content_type = capture.reply.content_type or (_AMAZON_EVENTS if b":event-type" in reply[:256] else "")
    named_values = [*request.headers.items(), *parse_qsl(url.query)]
    body, reply = redactor.redact(named_values, body if fields else b"", reply, content_type)
    status = _status_of(capture)
    lacks_reply = status is not None and status < 300 and not reply
    recorded = Recorded(
        time,
        "POST",
        url.path,
        {name: value for name, value in request.headers.items() if name in RELEVANT_HEADERS},
        body,
        None if lacks_reply else status,
        content_type,
        reply,
        began=began,
    )
    return Entry(
        place,
        time,
        endpoint,
        recorded,
        url=_as_an_upstream(url),
        gap="" if fields else _NO_FRAMES if capture.status == _SWITCHING_PROTOCOLS else _NO_REQUEST,
        caveat=_NO_REPLY if lacks_reply else "",
    )


def _as_an_upstream(url: SplitResult) -> str:
    """The URL as a configuration would spell it, without credentials. It is empty if the log names no host."""
    scheme = url.scheme.replace("ws", "http")
    host = url.netloc.rpartition("@")[2].removesuffix(_DEFAULT_PORTS.get(scheme, ""))
    return f"{scheme}://{host}{url.path}" if host else ""


def _status_of(capture: Capture) -> int | None:
    status = int(capture.status) if isinstance(capture.status, str) and capture.status.isdecimal() else capture.status
    if not isinstance(status, int | float | None):
        raise ValueError("the reply's status must be a number")
    return int(status) if status and 200 <= status < 600 else None


def _is_prompt(fields: Json, endpoint: Endpoint) -> bool:
    return "model" in fields or any(source.field in fields for source in endpoint.dialect.sources)


def _is_text(body: bytes) -> bool:
    try:
        body.decode()
    except UnicodeError:
        return False
    return True
