"""What every format is read into."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from prefixwatch._logs.files import BAD_VALUE
from prefixwatch._sinks.recording import Recorded
from prefixwatch._wire.dialects import dialect_of, resolved_path
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.skipped import SkippedCall, skipped_call
from prefixwatch._wire.values import Json, obj, string

TICK_SECONDS = 0.001  # between two turns whose times are unknown, so that they keep their order and nothing expires


class Place(NamedTuple):
    file: Path
    number: int  # from 1
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" if self.unit == "line" else f"{self.file}, {self.unit} {self.number}"


class Endpoint(NamedTuple):
    path: str  # see `resolved_path`
    dialect: Dialect


class Entry(NamedTuple):
    """One turn of a log."""

    place: Place
    time: float
    endpoint: Endpoint
    recorded: Recorded
    url: str = ""  # where it went, without credentials. A recording names its upstream instead.
    scope: str = ""  # Turns of different scopes are never compared.
    gap: str = ""  # If the log does not hold the request, this sentence says why.
    caveat: str = ""  # a sentence on anything else that the log leaves out


class Skipped(NamedTuple):
    """A call to a model that cannot be judged."""

    place: Place
    time: float
    call: SkippedCall


LoggedCall = Entry | Skipped


def endpoint_of(method: str, target: str, body: bytes) -> Endpoint | SkippedCall | None:
    """Return the model's API that a request goes to, or None if it is no call to a model."""
    path = resolved_path(target)
    if dialect := dialect_of(method, path):
        return Endpoint(path, dialect)
    is_left_out = body == b"null"  # The proxy does not record the body of a call that it cannot judge.
    return skipped_call(method, path, None if is_left_out else fields_of(body) or ())


def fields_of(body: bytes) -> Json | None:
    """Return a body's fields, or None if it is not JSON."""
    try:
        return obj(json.loads(body))
    except BAD_VALUE:
        return None


def as_bytes(body: object) -> bytes:
    """Return the bytes of a body, which a log holds either as text or as parsed JSON."""
    return body.encode(errors="replace") if isinstance(body, str) else json.dumps(body).encode()


def is_time(value: object) -> bool:
    """Whether it can be a number of seconds since 1970."""
    return isinstance(value, int | float) and 0 <= value < 1e11


def seconds_of(fields: Json, key: str) -> float:
    """An ISO 8601 time as seconds since 1970. Raises `ValueError`."""
    with suppress(ValueError):
        time = datetime.fromisoformat(string(fields.get(key)))
        if time.year > 1970:
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    raise ValueError(f"`{key}` must be a time such as 2026-12-25T12:00:00Z")
