"""A request as the provider renders it: items in cache order, and the way back from each to the body."""

from collections.abc import Callable, Container
from itertools import groupby

from msgspec import Struct

from prefixwatch._model.columns import Columns
from prefixwatch._model.items import SECTIONS, Block, Item, Section


class Layout(Struct, array_like=True):
    """Items in cache order. This is all that is known of an earlier turn's prompt."""

    items: list[Item]
    starts: tuple[int, int, int]  # of tools, instructions and messages

    @property
    def messages_at(self) -> int:
        return self.starts[2]

    @property
    def head(self) -> list[Item]:
        """Settings, tools and instructions."""
        return self.items[: self.messages_at]

    def span(self, section: Section) -> tuple[int, int]:
        edges = (0, *self.starts, len(self.items))
        number = SECTIONS.index(section)
        return edges[number], edges[number + 1]

    def section(self, section: Section) -> list[Item]:
        return self.items[slice(*self.span(section))]


class Entry(Struct, frozen=True, gc=False):
    """The items of one element of a list in the body: one message, or one tool. Memoised by its bytes."""

    items: tuple[Item, ...]
    pointers: tuple[str, ...]
    breakpoints: tuple[tuple[int, int], ...]  # offset among the items, lifetime in seconds
    exempt: tuple[int, ...]  # offsets


class Origin(Struct, frozen=True, gc=False):
    """Where an entry stands in this body."""

    field: str  # a JSON Pointer
    index: int | None  # in that field, when it is a list
    entry: Entry  # empty for history that the body does not hold

    @property
    def pointer(self) -> str:
        return self.field if self.index is None else f"{self.field}/{self.index}"


class Envelope(Struct):
    """What a body says beside its items."""

    model: str = ""
    previous: str = ""  # the reply whose history this request continues without repeating it
    hidden: bool = False  # part of the prompt is kept by the provider, where it cannot be followed
    stored: bool = False  # a later request may name this one's reply as its `previous`
    makes_room: bool = False  # the provider shortens a prompt that is too long
    compacting: bool = False
    cache_key: str = ""
    breakpoint: int = 0  # a marker on the request as a whole: the lifetime it asks for
    explicit: bool = False  # only markers cause caching, whatever the provider's habit
    lifetime: int = 0  # seconds, where the request chooses


class Prompt(Layout):
    columns: Columns
    origins: list[Origin]  # one for each item
    offsets: list[int]  # of each item in its entry
    homes: dict[Section, str]  # where each section is, or would be, in the body
    breakpoints: list[tuple[int, int]]  # how many items each marker covers, and its lifetime
    envelope: Envelope
    blocks: Callable[[Origin], list[Block]]  # reads an entry from the body again

    def path(self, at: int) -> str:
        origin = self.origins[at]
        return origin.pointer + (origin.entry.pointers[self.offsets[at]] if origin.entry.items else "")

    def text(self, at: int) -> str | None:
        """Read an item's text from the body again: it is not kept in the memo."""
        origin = self.origins[at]
        return self.blocks(origin)[self.offsets[at]].text if origin.entry.items else None

    def texts(self, digests: Container[bytes]) -> dict[bytes, str]:
        """The texts of several items, reading each message once."""
        places = [at for at, item in enumerate(self.items) if item.digest in digests]
        found = {}
        for _, group in groupby(places, lambda at: id(self.origins[at])):
            same = list(group)
            origin = self.origins[same[0]]
            if origin.entry.items:
                blocks = self.blocks(origin)
                found.update({self.items[at].digest: blocks[self.offsets[at]].text for at in same})
        return found

    def newest(self) -> list[Item]:
        """The message items after the model's last reply."""
        start = len(self.items)
        while start > self.messages_at and self.items[start - 1].role != "model":
            start -= 1
        return self.items[start:]

    def continuing(self, earlier: Layout, reply: tuple[Item, ...], field: str) -> "Prompt":
        """This prompt with the history that the provider puts before it, which `field` names."""
        nowhere = Origin(field, None, Entry((), (), (), ()))
        slots: list[tuple[Item, Origin, int]] = []
        edges = []
        for section in SECTIONS:
            inherited = [item for item in earlier.section(section) if item.listed]
            if section == "messages":
                inherited += reply
            edges.append(len(slots))
            own = [(self.items[at], self.origins[at], self.offsets[at]) for at in range(*self.span(section))]
            history = [(item, nowhere, 0) for item in inherited]
            slots += history + own if section == "messages" else own + history
        added = len(slots) - len(self.items)
        return Prompt(
            items=[slot[0] for slot in slots],
            starts=(edges[1], edges[2], edges[3]),
            columns=Columns(slot[0] for slot in slots),
            origins=[slot[1] for slot in slots],
            offsets=[slot[2] for slot in slots],
            homes=self.homes,
            breakpoints=[(end + added, lifetime) for end, lifetime in self.breakpoints],
            envelope=self.envelope,
            blocks=self.blocks,
        )
