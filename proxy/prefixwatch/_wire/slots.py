"""A prompt under construction: items side by side with where each came from."""

from prefixwatch._model.columns import Columns
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Origin


class Slots:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.columns = Columns()
        self.origins: list[Origin] = []
        self.offsets: list[int] = []
        self.breakpoints: list[tuple[int, int]] = []

    def add(self, origin: Origin, *, hosted: bool) -> None:
        entry = origin.entry
        marked = dict(entry.breakpoints)
        for offset, item in enumerate(entry.items):
            # A hosted provider leaves out deferred tools, and the billing block where it comes first.
            if not (hosted and offset in entry.exempt and (item.kind == "tool" or not origin.index)):
                self.items.append(item)
                self.columns.add(item)
                self.origins.append(origin)
                self.offsets.append(offset)
            if offset in marked:
                self.breakpoints.append((len(self.items), marked[offset]))

    def extend(self, other: "Slots") -> None:
        if other.breakpoints:
            self.breakpoints += [(len(self.items) + end, lifetime) for end, lifetime in other.breakpoints]
        self.items += other.items
        self.columns.extend(other.columns)
        self.origins += other.origins
        self.offsets += other.offsets
