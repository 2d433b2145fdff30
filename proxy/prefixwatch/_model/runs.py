"""Items as a replica keeps them between turns: packed, and unpacked only when one is asked for."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, overload

import msgspec
from msgspec import Struct

from prefixwatch._model.columns import Columns
from prefixwatch._model.items import Item, Section

Breakpoint = tuple[int, int]  # how many items a cache marker covers, and the lifetime in seconds that it asks for


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """The items of one element of a list in the body: one message, or one tool."""

    section: Section  # where a message belongs if no ordinary message comes before it
    items: tuple[Item, ...]
    pointers: tuple[str, ...]  # from the element to each item
    offsets: tuple[int, ...]  # of each item among the element's blocks; empty if the body does not hold them
    breakpoints: tuple[Breakpoint, ...] = ()


pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(Entry).decode


class Run(Struct, frozen=True, gc=False):
    """Neighbouring elements of one field of the body."""

    section: Section
    field: str  # a JSON Pointer
    index: int | None  # of the first element, when the field is a list
    entries: tuple[bytes, ...]  # each a packed `Entry`
    counts: tuple[int, ...]  # of the items in each
    columns: Columns
    breakpoints: tuple[Breakpoint, ...]

    @classmethod
    def of(cls, section: Section, field: str, index: int | None, entries: Sequence[tuple[Entry, bytes]]) -> "Run":
        """`entries` has each entry beside its packed form."""
        items: list[Item] = []
        breakpoints: list[Breakpoint] = []
        for entry, _ in entries:
            if entry.breakpoints:
                breakpoints += [(len(items) + end, lifetime) for end, lifetime in entry.breakpoints]
            items += entry.items
        packed, counts = tuple([one for _, one in entries]), tuple([len(entry.items) for entry, _ in entries])
        return cls(section, field, index, packed, counts, Columns.of(items), tuple(breakpoints))

    def __len__(self) -> int:
        return len(self.columns.letters)

    def followed_by(self, other: "Run") -> "Run":
        return Run(
            self.section,
            self.field,
            self.index,
            self.entries + other.entries,
            self.counts + other.counts,
            Columns.join((self.columns, other.columns)),
            self.breakpoints + tuple([(len(self) + end, lifetime) for end, lifetime in other.breakpoints]),
        )


class Origin(NamedTuple):
    """Where an item stands in the body."""

    field: str
    element: int | None  # its index, when the field is a list
    block: int | None  # among the element's blocks; None for history that the provider holds
    pointer: str  # from the element to the item

    @property
    def element_path(self) -> str:
        return self.field if self.element is None else f"{self.field}/{self.element}"


class Items(Sequence[Item]):
    """The items of several runs, as one sequence. A healthy turn looks at only a few of them."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = runs
        self.starts = [0, *accumulate([len(run.columns.letters) for run in runs])]  # of each run, then the end
        self._found: dict[int, tuple[Run, int, Entry, int]] = {}
        self._all: list[Item] | None = None

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[Item]:
        if self._all is None:
            self._all = [item for run in self._runs for entry in run.entries for item in unpack(entry).items]
        return iter(self._all)

    @overload
    def __getitem__(self, at: int) -> Item: ...
    @overload
    def __getitem__(self, at: slice) -> list[Item]: ...
    def __getitem__(self, at: int | slice) -> Item | list[Item]:
        if self._all is not None:
            return self._all[at]
        if isinstance(at, slice):
            places = range(len(self))[at]
            return list(self)[at] if len(places) > 16 + len(self) // 4 else [self[place] for place in places]
        _, _, entry, offset = self._found.get(at) or self._find(at)
        return entry.items[offset]

    def origin(self, at: int) -> Origin:
        run, number, entry, offset = self._found.get(at) or self._find(at)
        element = None if run.index is None else run.index + number
        return Origin(run.field, element, entry.offsets[offset] if entry.offsets else None, entry.pointers[offset])

    def _find(self, at: int) -> tuple[Run, int, Entry, int]:
        """An item's run, the number of its entry in the run, that entry, and its own offset in the entry."""
        at = range(self.starts[-1])[at]
        which = bisect_right(self.starts, at) - 1
        run = self._runs[which]
        starts = list(accumulate(run.counts, initial=self.starts[which]))
        number = bisect_right(starts, at) - 1
        entry = unpack(run.entries[number])
        for offset in range(len(entry.items)):
            self._found[starts[number] + offset] = (run, number, entry, offset)
        return self._found[at]
