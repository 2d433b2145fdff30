"""Finding the records of Bedrock's invocation log, in S3's files and in CloudWatch's exports, and ordering them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from prefixwatch._logs.entry import Place, seconds_of
from prefixwatch._logs.files import BAD_VALUE, DamagedRecording, Progress, WrongFormat, read_text
from prefixwatch._wire.values import Json, count, obj, objects, string

_PROMPT_COUNTS = ("inputTokenCount", "cacheReadInputTokenCount", "cacheWriteInputTokenCount")
_DECODER = json.JSONDecoder()


class Invocation(NamedTuple):
    place: Place
    time: float
    record: Json


def read_invocations(file: Path) -> Iterator[Invocation]:
    """Yield a file's records, skipping CloudWatch's times, Bedrock's notices and an array's commas.

    A damaged record is an error, which is not raised until the rest has been read.
    """
    text, first_problem = read_text(file) + "\n", None
    line, start, end = 1, 0, 0
    while (found := text.find("{", end)) >= 0:
        line, start = line + text.count("\n", start, found), found
        place = Place(file, line)
        try:
            value, end = _DECODER.raw_decode(text, start)
            yield from _unwrapped(value, place)
        except BAD_VALUE as error:
            first_problem = first_problem or _problem(place, error)
            end = max(end, text.index("\n", start))
    if first_problem:
        raise first_problem


def _problem(place: Place, error: Exception) -> DamagedRecording:
    if isinstance(error, json.JSONDecodeError):
        return DamagedRecording(f"{place}: not valid JSON: {error.msg}")
    return WrongFormat(f"{place}: {error}")


def _unwrapped(value: Json, place: Place) -> Iterator[Invocation]:
    if "modelId" in value:
        yield Invocation(place, seconds_of(value, "timestamp"), value)
    elif isinstance(events := value.get("events", value.get("logEvents")), list):
        for at, event in objects(events):
            yield from _unwrapped(event, Place(place.file, at + 1, "event"))
    elif isinstance(message := value.get("message", value.get("@message")), dict):
        yield from _unwrapped(message, place)
    elif not isinstance(message, str):
        raise ValueError("expected a record of Bedrock's invocation log, with `modelId` and `timestamp`")
    elif message.startswith("{"):
        yield from _unwrapped(json.loads(message), place)


def in_order(invocations: Iterable[Invocation], progress: Progress) -> Iterator[Invocation]:
    """Each request once, by its time. The records wait on disk, since a log can be larger than the memory.

    Times are whole seconds. Within one the shorter prompt comes first, because a conversation grows.
    """
    with TemporaryFile() as spool:
        index: dict[str | int, tuple[float, int, int, Place]] = {}
        for place, time, record in invocations:
            tokens = sum(count(obj(record.get("input")).get(name)) or 0 for name in _PROMPT_COUNTS)
            offset = spool.tell()
            spool.write(json.dumps(record).encode() + b"\n")
            index.setdefault(string(record.get("requestId")) or offset, (time, tokens, offset, place))
        for done, (time, _, offset, place) in enumerate(sorted(index.values())):
            progress("Judging", done, len(index))
            spool.seek(offset)
            yield Invocation(place, time, json.loads(spool.readline()))
