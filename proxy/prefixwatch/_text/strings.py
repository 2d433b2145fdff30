"""Helpers for users' text, which may be huge and may hold anything."""

import re
from collections.abc import Callable, Iterator
from operator import methodcaller

_SLICE = 16_384
# No token, number or id spans these points, so slices cut here add up to the same result as the whole.
_BOUNDARY = re.compile(r"(?<=\S)(?= )|(?<=\n)(?=\w)")


def slices(text: str) -> Iterator[str]:
    """Cut text into pieces small enough that no single call on one holds the interpreter for long."""
    start = 0
    while len(text) - start > 2 * _SLICE:
        boundary = _BOUNDARY.search(text, start + _SLICE, start + 2 * _SLICE)
        end = boundary.start() if boundary else start + 2 * _SLICE
        yield text[start:end]
        start = end
    yield text[start:]


utf8: Callable[[str], bytes] = methodcaller("encode", "utf-8", "surrogatepass")


def visible(text: str) -> str:
    """Spell out every character that would not show, or that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def label(text: str, limit: int = 64) -> str:
    """A name chosen by a client, made safe to store and show."""
    return visible(text[:limit])[:limit]
