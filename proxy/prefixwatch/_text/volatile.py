"""Masking what changes by itself: times, dates, generated ids and counters.

Each pattern starts with a literal or a small class, which the regex engine can skip ahead to. One pattern with word
boundaries and look-aheads takes longer than tokenising does.
"""

import re

_DAYS = "|".join(f"{day}(?:day)?" for day in ("Mon", "Tues?", "Wed(?:nes)?", "Thu(?:rs)?", "Fri", "Sat(?:ur)?", "Sun"))
_MONTHS = (
    "Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    "|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?"
)
_FORWARD = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"-(?:[0-9a-fA-F]{4}-){3}[0-9a-fA-F]{12}",  # the rest of a UUID, which then joins its first group
        rf"(?:{_DAYS}|{_MONTHS})\b",
        r"tmp[./]?\w{6,}",
        r"[0-9]\w*(?:[.,:][0-9]\w*)*(?: [AaPp][Mm]\b)?",  # from a digit to the end of its word, number or clock
    )
)
_BACKWARD = re.compile(r"0\w+", re.ASCII)


def masked(text: str) -> str:
    """The text with "0" for each word that holds a digit, and for the names of days and months."""
    for pattern in _FORWARD:
        text = pattern.sub("0", text)
    return _BACKWARD.sub("0", text[::-1])[::-1] if "0" in text else text
