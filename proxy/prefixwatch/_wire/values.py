"""Reading JSON that may have any shape. A value of the wrong type reads as absent."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

Json = dict[str, Any]

# An escaped backslash, a surrogate pair, or (captured) half of one.
_SURROGATE = re.compile(rb"\\(?:\\|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")


def without_lone_surrogates(document: bytes) -> bytes:
    """JavaScript clients cut emoji in half, and providers accept the result. Every byte keeps its offset."""
    return _SURROGATE.sub(lambda found: rb"\ufffd" if found[1] else found[0], document)


def obj(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 40 else None


def total_of(counts: Iterable[int | None]) -> int | None:
    """None when none of them is known."""
    known = [one for one in counts if one is not None]
    return sum(known) if known else None


def objects(value: object) -> list[tuple[int, Json]]:
    """The objects in a list, with their positions."""
    return [(at, one) for at, one in enumerate(value) if isinstance(one, dict)] if isinstance(value, list) else []


def compact(value: object) -> str:
    """As JSON, in the key order in which it came: that order reaches the prompt."""
    return msgspec.json.encode(value).decode()


def envelope(value: Mapping[str, Any], without: Collection[str] = ()) -> Json:
    """The same object with its own keys sorted, since the provider parses those. What they hold keeps its order."""
    return {key: value[key] for key in sorted(value) if key not in without and value[key] is not None}
