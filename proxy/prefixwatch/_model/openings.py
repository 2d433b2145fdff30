"""What a release has put in front of its conversations, and what their turns cost. Releases are compared by this."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct, field

from prefixwatch._model.items import Item
from prefixwatch._text.segments import key_of, keys_of

MODEL, MARKERS = "model", "markers in the "  # the name of one setting, and how the names of three others begin


class OpeningPart(Struct, frozen=True, array_like=True, gc=False):
    """A tool or a block of instructions. This is stored."""

    item: Item
    clauses: bytes  # see `_text/clauses.py`
    exact: bytes = b""  # the same with each time, date and id as it was sent. Empty if the text has none


@dataclass(eq=False)
class Sample:
    """The tools and instructions of a request, and how often exactly these were sent."""

    tools: Sequence[OpeningPart]
    instructions: Sequence[OpeningPart]
    turns: int = 1
    conversations: int = 1  # that began with them

    @property
    def clauses(self) -> Sequence[int]:
        """The key of each clause of the instructions."""
        return keys_of(b"".join([block.clauses for block in self.instructions]))

    @cached_property
    def tool_keys(self) -> frozenset[int]:
        """One key for each tool, which ignores its numbers."""
        return frozenset(key_of(tool.item.name, int.from_bytes(tool.item.masked)) for tool in self.tools)

    @cached_property
    def keys(self) -> frozenset[int]:
        return self.tool_keys.union(self.clauses)


class Costs(NamedTuple):
    """The costs of like turns, as the sums from which their mean and their spread follow."""

    turns: int = 0
    total: int = 0  # in millionths of a dollar
    squares: int = 0
    own_tokens: int = 0  # in their messages and replies, which the template does not decide


class SentOpening(Struct):
    """The requests of a release that have the same settings, and the same tools and instructions apart from numbers."""

    samples: list[Sample]  # they differ in their numbers, or in the order of their tools
    settings: Mapping[str, str] | None  # those that are not at their defaults. None where 0.2.0 or earlier stored it
    turns: int = 0
    conversations: int = 0
    stands_in: int = 0  # how many of the turns had a similar opening, for which there was no room
    costs: dict[int, Costs] = field(default_factory=dict)  # by the number of replies before the turn


class SentOpenings(NamedTuple):
    """All that is on record for one release."""

    known: Sequence[SentOpening] = ()
    has_gaps: bool = False  # whether it may have sent others

    @property
    def has_settings(self) -> bool:
        """False if nothing is on record, or if 0.2.0 or earlier stored a part of it."""
        return bool(self.known) and all(opening.settings is not None for opening in self.known)


def whole_text_key(item: Item) -> bytes:
    """Return what stands in for the clauses of a text that is not at hand: one key, which ignores its numbers."""
    return array("I", [key_of(item.masked.hex().ljust(min(item.chars, 1024)), 0)]).tobytes()
