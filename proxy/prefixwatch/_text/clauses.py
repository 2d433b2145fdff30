"""Cutting a text into clauses, so that two versions of it can be compared place by place, whatever their clocks say."""

import re
from array import array

from prefixwatch._text import segments
from prefixwatch._text.volatile import CLOCK

_CLAUSE = re.compile(r"[^.,;\n]*[.,;\n]|[^.,;\n]+\Z")
_CHARS, _CLAUSES = 256 << 10, 8192  # what lies beyond either counts as one clause


def cut(text: str) -> list[str]:
    """Return the clauses that add up to the text. Each time, date and generated id is a clause of its own."""
    found: list[str] = []
    for number, run in enumerate(CLOCK.split(text[:_CHARS])):
        found += [run] if number % 2 else [part for clause in _CLAUSE.findall(run) for part in segments.cut(clause)]
    rest = "".join(found[_CLAUSES:]) + text[_CHARS:]
    return [*found[:_CLAUSES], rest] if rest else found


def fingerprints(text: str, seed: int) -> tuple[bytes, bytes]:
    """Return a key for each clause, in the form that segments have, and do so twice.

    In the first, all times, dates and ids get the same key. The second tells them apart, or is empty if there are none.
    """
    clauses = cut(text)
    timeless = ["00:00:00" if CLOCK.fullmatch(clause) else clause for clause in clauses]
    return _keys(timeless, seed), b"" if timeless == clauses else _keys(clauses, seed)


def _keys(clauses: list[str], seed: int) -> bytes:
    return array("I", [segments.key_of(clause, seed) for clause in clauses]).tobytes()
