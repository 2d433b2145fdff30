"""Items as a replica keeps them between turns: packed, and unpacked only when one is asked for."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple, overload

import msgspec
from msgspec import Struct

from prefixwatch._model.columns import Columns
from prefixwatch._model.items import Item, Section

Breakpoint = tuple[int, int]  # how many items a cache marker covers, and the lifetime in seconds that it asks for

_RUN_BYTES, _ENTRY_BYTES, _ITEM_BYTES = 800, 84, 24
_FEW_ITEMS = 16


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
    """One or more neighbouring elements of one field of the body."""

    section: Section
    field: str  # a JSON Pointer
    index: int | None  # of the first element, when the field is a list
    entries: tuple[bytes, ...]  # each a packed `Entry`
    ends: tuple[int, ...]  # how many items the run has at the end of each
    columns: Columns
    breakpoints: tuple[Breakpoint, ...]
    footprint: int  # about how many bytes it keeps in memory

    @classmethod
    def of(cls, section: Section, field: str, index: int | None, entries: Sequence[tuple[Entry, bytes]]) -> "Run":
        """`entries` has each entry beside its packed form."""
        items: list[Item] = []
        breakpoints: list[Breakpoint] = []
        ends = []
        for entry, _ in entries:
            if entry.breakpoints:
                breakpoints += [(len(items) + end, lifetime) for end, lifetime in entry.breakpoints]
            items += entry.items
            ends.append(len(items))
        packed = tuple(map(itemgetter(1), entries))
        footprint = _RUN_BYTES + _ENTRY_BYTES * len(packed) + _ITEM_BYTES * len(items) + sum(map(len, packed))
        return cls(section, field, index, packed, tuple(ends), Columns.of(items), tuple(breakpoints), footprint)

    def followed_by(self, other: "Run") -> "Run":
        shift = self.ends[-1]
        return Run(
            self.section,
            self.field,
            self.index,
            self.entries + other.entries,
            self.ends + tuple(map(shift.__add__, other.ends)),
            Columns.join((self.columns, other.columns)),
            self.breakpoints + tuple([(shift + end, lifetime) for end, lifetime in other.breakpoints]),
            self.footprint + other.footprint - _RUN_BYTES,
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
        self.starts = list(accumulate([run.ends[-1] for run in runs], initial=0))  # of each run, then the end
        self._places = range(self.starts[-1])
        self._unpacked: dict[int, Item] = {}
        self._entries: dict[int, Entry] = {}  # by the position of their first item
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
        if not isinstance(at, slice):
            return self._unpacked.get(at) or self._unpack(self._places[at])
        places = self._places[at]
        if len(places) > _FEW_ITEMS + len(self._places) // 4:
            return list(self)[at]
        return [self._unpacked.get(place) or self._unpack(place) for place in places]

    def origin(self, at: int) -> Origin:
        run, number, start = self._locate(at)
        entry, element = (
            self._entries.get(start) or self._entry(run, number, start),
            None if run.index is None else run.index + number,
        )
        return Origin(
            run.field, element, entry.offsets[at - start] if entry.offsets else None, entry.pointers[at - start]
        )

    def _unpack(self, at: int) -> Item:
        run, number, start = self._locate(at)
        self._unpacked.update(enumerate(self._entry(run, number, start).items, start))
        return self._unpacked[at]

    def _entry(self, run: Run, number: int, start: int) -> Entry:
        entry = self._entries[start] = unpack(run.entries[number])
        return entry

    def _locate(self, at: int) -> tuple[Run, int, int]:
        """An item's run, the number of its entry in the run, and the position of that entry's first item."""
        which = bisect_right(self.starts, at) - 1
        run, start = self._runs[which], self.starts[which]
        number = bisect_right(run.ends, at - start)
        return run, number, start + run.ends[number - 1] if number else start
