"""Recordings: JSON Lines, one exchange a line, with no credentials."""

import bz2
import gzip
import json
import logging
import lzma
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from prefixwatch._config import SetupError
from prefixwatch._core.clients import TELLING_HEADERS
from prefixwatch._core.text import utf8
from prefixwatch._dialects.values import obj, objects, string

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

log = logging.getLogger(__name__)

_OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open, ".zst": zstd.open}
_HARMLESS_PARAMETERS = ("alt", "beta", "api-version")
_SECRETS_OF_TOOLS = ("authorization", "authorization_token", "headers")
_SHORTEST_SECRET = 12  # a dummy key such as "k" occurs all over a prompt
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
    """Appends from a thread of its own, in order, so that a slow disk delays no request."""

    def __init__(self, path: Path) -> None:
        try:
            self._file = open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
            if path.is_file():
                path.chmod(0o600)
        except OSError as error:
            raise SetupError(f"cannot record to {path}: {error.strerror}") from None
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="recorder")

    def append(
        self, request: Recorded, secrets: list[str], status: int | None, content_type: str, reply: bytes
    ) -> None:
        self._writer.submit(
            self._write, request._replace(status=status, content_type=content_type, reply=reply), secrets
        )

    def _write(self, exchange: Recorded, secrets: list[str]) -> None:
        line = _line(exchange)
        for secret in secrets:  # a provider's error may quote the key that it turned down
            if len(secret) >= _SHORTEST_SECRET:
                line = line.replace(utf8(secret), b"[redacted]")
        try:
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            log.error("an exchange was not recorded: %s", error.strerror)

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()


def _line(exchange: Recorded) -> bytes:
    path, _, query = exchange.path.partition("?")
    query = urlencode([pair for pair in parse_qsl(query) if pair[0] in _HARMLESS_PARAMETERS])
    fields: dict[str, Any] = {
        "time": exchange.time,
        "method": exchange.method,
        "path": f"{path}?{query}" if query else path,
        "upstream": exchange.upstream,
        "headers": {name: value for name, value in exchange.headers.items() if name in TELLING_HEADERS},
    }
    if exchange.status is not None:
        reply = exchange.reply.decode(errors="replace")
        fields["response"] = {"status": exchange.status, "content_type": exchange.content_type, "body": reply}
    return b'%b, "body": %b}\n' % (json.dumps(fields).encode()[:-1], _without_secrets(exchange.body))


def _without_secrets(body: bytes) -> bytes:
    """Remote MCP tools carry their servers' credentials in the body."""
    if b'"mcp' not in body:
        return body.translate(None, b"\r\n") or b"null"  # in valid JSON these stand only between values
    parsed = json.loads(body)
    holders = (parsed, *(item for _, item in objects(parsed.get("input"))))
    for tools in (holder.get(field) for holder in holders for field in ("tools", "mcp_servers")):
        for _, tool in objects(tools):
            tool.update({key: "[redacted]" for key in _SECRETS_OF_TOOLS if key in tool})
            tool.update({key: string(tool[key]).partition("?")[0] for key in ("url", "server_url") if key in tool})
    return json.dumps(parsed).encode()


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
    time, response = fields.get("time"), obj(fields.get("response"))
    if time is not None and not (isinstance(time, int | float) and 0 <= time < 1e11):
        raise ValueError("`time` must be a number of seconds since 1970")
    status = response.get("status", 200) if response else None
    if status is not None and status not in range(100, 600):
        raise ValueError("`response.status` must be a number from 100 to 599")
    return Recorded(
        time,
        string(fields.get("method")).upper() or "POST",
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
