"""Reading the recordings that `serve --record` writes, as lines or as one JSON array of them."""

import json
import re
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from time import time as now
from typing import Any, get_args

from prefixwatch._logs.entry import TICK_SECONDS, Entry, LoggedCall, Place, Skipped, as_bytes, endpoint_of, is_time
from prefixwatch._logs.files import (
    BAD_VALUE,
    DamagedRecording,
    Progress,
    WrongFormat,
    numbered_lines,
    read_json,
    unwatched,
)
from prefixwatch._model.turn import RepairName
from prefixwatch._sinks.recording import Recorded
from prefixwatch._wire.clients import RELEVANT_HEADERS
from prefixwatch._wire.framing import JSON_LINES
from prefixwatch._wire.skipped import WEBSOCKET, SkippedCall
from prefixwatch._wire.sockets import status_of
from prefixwatch._wire.values import obj, string

_LINE_START = re.compile(r'(?=\{"time": [^,]{1,32}, "method": ")')  # This is how the recorder begins every line.


def read_lines(file: Path, progress: Progress) -> Iterator[LoggedCall]:
    return _turns((Place(file, number), recorded) for number, recorded in read_recording(file, progress))


def read_array(file: Path) -> Iterator[LoggedCall]:
    return _turns(_elements(file))


def _turns(exchanges: Iterable[tuple[Place, Recorded]]) -> Iterator[LoggedCall]:
    time = None
    for place, recorded in exchanges:
        if endpoint := endpoint_of(recorded.method, recorded.path, recorded.body):
            time = recorded.time or (time + TICK_SECONDS if time else now())
            if isinstance(endpoint, SkippedCall):
                yield Skipped(place, time, endpoint)
            else:
                yield Entry(place, time, endpoint, _of_socket(recorded) if recorded.method == WEBSOCKET else recorded)


def _of_socket(recorded: Recorded) -> Recorded:
    """Return a socket's turn with the status from its frames, since another writer may have put the handshake's."""
    failure = recorded.status if (recorded.status or 0) >= 300 else None
    return recorded._replace(status=status_of(recorded.reply) or failure, content_type=JSON_LINES)


def _elements(file: Path) -> Iterator[tuple[Place, Recorded]]:
    for number, fields in enumerate(read_json(file), 1):
        place = Place(file, number, "entry")
        try:
            yield place, _exchange(fields)
        except BAD_VALUE as error:
            raise WrongFormat(f"{place}: {error}") from None


def read_recording(path: Path, progress: Progress = unwatched) -> Iterator[tuple[int, Recorded]]:
    """Each exchange with its line number.

    A damaged line is an error, but one that may only have been cut short is not raised until the rest has been read.
    """
    first_problem = None
    for number, line in numbered_lines(path, progress):
        try:
            yield number, _exchange(json.loads(line.encode()))
        except BAD_VALUE as error:
            first_problem = first_problem or _problem(f"{path}:{number}", line, error)
            if not line.lstrip().startswith("{"):
                break
            for piece in _LINE_START.split(line):  # A whole line may have been appended straight after a partial one.
                with suppress(*BAD_VALUE):
                    yield number, _exchange(json.loads(piece.encode()))
    if first_problem:
        raise first_problem


def _problem(place: str, line: str, error: Exception) -> DamagedRecording:
    if not isinstance(error, json.JSONDecodeError | UnicodeError):
        return WrongFormat(f"{place}: {error}")
    if _LINE_START.match(line) and (_LINE_START.search(line, 1) or not line.rstrip().endswith(("}", "},"))):
        cause = "the line was cut short, as by a full disk or a killed writer. Remove the partial line"
        return DamagedRecording(f"{place}: not valid JSON: {cause}")
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg} (column {error.pos + 1}). Each line must be one whole object"
        return (WrongFormat if line.strip() == "{" else DamagedRecording)(f"{place}: not valid JSON: {cause}")
    return DamagedRecording(f"{place}: not UTF-8 text")


def _exchange(fields: object) -> Recorded:
    if not isinstance(fields, dict) or not isinstance(fields.get("path"), str):
        raise ValueError("expected an object with `path` and `body`")
    method = string(fields.get("method")).upper() or "POST"
    if method == "POST" and "body" not in fields:
        raise ValueError("a POST needs its `body`")
    time, response, repairs = fields.get("time"), obj(fields.get("response")), fields.get("repairs")
    if time is not None and not is_time(time):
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
            if name.lower() in RELEVANT_HEADERS
        },
        as_bytes(fields.get("body")),
        status and int(status),
        string(response.get("content_type")),
        _reply_of(response),
        string(fields.get("upstream")),
        # Another writer may mean something else by any of these keys.
        response["time"] if is_time(response.get("time")) else None,
        [name for name in get_args(RepairName) if name in repairs] if isinstance(repairs, list) else (),
        response.get("abandoned") is True,
        fields.get("refused") is True,
    )


def _reply_of(response: dict[str, Any]) -> bytes:
    if response.get("body_base64") is None:
        return as_bytes(response.get("body", ""))
    try:
        return b64decode(response["body_base64"])
    except (ValueError, TypeError):
        raise ValueError("`response.body_base64` is not base64") from None
