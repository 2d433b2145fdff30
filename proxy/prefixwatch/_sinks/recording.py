"""Recordings: JSON Lines, one exchange a line, with no credentials."""

import bz2
import gzip
import json
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from prefixwatch._config import SetupError
from prefixwatch._sinks.outlet import Outlet
from prefixwatch._sinks.redaction import credentials_among, redacted, without_credentials
from prefixwatch._wire.clients import TELLING_HEADERS
from prefixwatch._wire.values import obj, string

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": zstd.open}
_HARMLESS_PARAMETERS = ("alt", "beta", "api-version")
_MAX_LINE_CHARS = 256 << 20


class Recorded(NamedTuple):
    time: float | None
    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes
    status: int | None = None  # None without a response
    content_type: str = ""
    reply: bytes = b""
    upstream: str = ""


class Recorder:
    def __init__(self, path: Path, max_pending_bytes: int) -> None:
        if path.suffix in _OPENERS:
            raise SetupError(f"cannot record to {path}: a recording is written as plain text. Compress it afterwards")
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            if path.is_file():
                path.chmod(0o600)
                os.lseek(self._descriptor, max(0, path.stat().st_size - 1), os.SEEK_SET)
                if os.read(self._descriptor, 1) not in (b"", b"\n"):  # its last writer was killed in mid-line
                    os.write(self._descriptor, b"\n")
        except OSError as error:
            raise SetupError(f"cannot record to {path}: {error.strerror}") from None
        self._outlet = Outlet("the recording", self._descriptor, max_pending_bytes)

    def append(self, request: Recorded, status: int | None, content_type: str, reply: bytes) -> None:
        exchange = request._replace(status=status, content_type=content_type, reply=reply)
        self._outlet.write_later(partial(_line, exchange), len(exchange.body) + len(reply))

    def close(self) -> None:
        self._outlet.close()
        os.close(self._descriptor)


def _line(exchange: Recorded) -> bytes:
    path, _, query = exchange.path.partition("?")
    harmless = urlencode([pair for pair in parse_qsl(query) if pair[0] in _HARMLESS_PARAMETERS])
    fields: dict[str, Any] = {
        "time": exchange.time,
        "method": exchange.method,
        "path": f"{path}?{harmless}" if harmless else path,
        "upstream": exchange.upstream,
        "headers": {name: value for name, value in exchange.headers.items() if name in TELLING_HEADERS},
    }
    body, secrets = without_credentials(exchange.body)
    secrets += credentials_among([*exchange.headers.items(), *parse_qsl(query)])
    if exchange.status is not None:
        reply = exchange.reply.decode(errors="replace")
        fields["response"] = {"status": exchange.status, "content_type": exchange.content_type, "body": reply}
    body = body.translate(None, b"\r\n") or b"null"  # in valid JSON these stand only between values
    return redacted(b'%b, "body": %b}\n' % (json.dumps(fields).encode()[:-1], body), secrets)


def read_recording(path: Path) -> Iterator[tuple[int, Recorded]]:
    """Each exchange with its line number. The file's suffix says how it is compressed."""
    number = 0
    try:
        with _OPENERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARS), ""), 1):
                if line.strip():
                    yield number, _exchange(line)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON: {error.msg} (column {error.pos + 1}). Each line must be one whole object"
        raise SetupError(f"{path}:{number}: {problem}") from None
    except UnicodeError:
        raise SetupError(f"{path}:{number}: not UTF-8 text") from None
    except (ValueError, RecursionError, OverflowError) as error:
        raise SetupError(f"{path}:{number}: {error}") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        where = f"{path}: after line {number}" if number else str(path)
        raise SetupError(f"{where}: {getattr(error, 'strerror', None) or error}") from None


def _exchange(line: str) -> Recorded:
    if len(line) >= _MAX_LINE_CHARS:
        raise ValueError(f"the line is longer than {_MAX_LINE_CHARS:,} characters")
    fields = json.loads(line.encode())
    if not isinstance(fields, dict) or not isinstance(fields.get("path"), str):
        raise ValueError("expected an object with `path` and `body`")
    method = string(fields.get("method")).upper() or "POST"
    if method == "POST" and "body" not in fields:
        raise ValueError("a POST needs its `body`")
    time, response = fields.get("time"), obj(fields.get("response"))
    if time is not None and not (isinstance(time, int | float) and 0 <= time < 1e11):
        raise ValueError("`time` must be a number of seconds since 1970")
    status = response.get("status", 200) if response else None
    if status is not None and status not in range(100, 600):
        raise ValueError("`response.status` must be a number from 100 to 599")
    return Recorded(
        time,
        method,
        fields["path"],
        {
            name.lower(): string(value)
            for name, value in obj(fields.get("headers")).items()
            if name.lower() in TELLING_HEADERS
        },
        _as_bytes(fields.get("body")),
        status and int(status),
        string(response.get("content_type")),
        _as_bytes(response.get("body", "")),
        string(fields.get("upstream")),
    )


def _as_bytes(body: object) -> bytes:
    return body.encode(errors="replace") if isinstance(body, str) else json.dumps(body).encode()
