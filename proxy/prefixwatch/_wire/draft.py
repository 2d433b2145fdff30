"""A prompt whose new text has been parsed, but not yet counted or fingerprinted."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from prefixwatch._cache.profiles import Profile
from prefixwatch._model.items import MESSAGE_TOKENS, Block, Kind, Section
from prefixwatch._model.prompt import Extent
from prefixwatch._model.runs import Element, Origin, Run
from prefixwatch._wire import bounds
from prefixwatch._wire.body import Body
from prefixwatch._wire.measure import most_tokens_of
from prefixwatch._wire.phrases import fragment_kind
from prefixwatch._wire.stretches import Stretch

Remembered = tuple[Element, bytes]  # an element that was read before, and its packed form


class NewElement(Struct, frozen=True):
    """An element that was not read before."""

    key: int
    blocks: Sequence[Block]
    rendered: Sequence[int]  # the offsets of the blocks that reach the prompt

    @property
    def rendered_blocks(self) -> Iterator[Block]:
        return map(self.blocks.__getitem__, self.rendered)


class ElementGroup(Struct, frozen=True):
    """Neighbouring elements of one field: those that `stretch` holds ready-made, and then `elements`."""

    section: Section
    stretch: Stretch[Run]
    field: str = ""
    start: int | None = None  # the index of the first of `elements`, when the field is a list
    elements: Sequence[Remembered | NewElement] = ()
    key: int | None = None  # under which to remember the whole part


class Draft(Struct, frozen=True):
    body: Body
    profile: Profile
    parts: Sequence[ElementGroup]
    extent: Extent
    work: int  # what finishing it takes, as if it were all bytes of new text

    def parsed(self, origin: Origin) -> Sequence[Block]:
        """The blocks of an element of the last part, if it is new. Most turns ask for the last message's text."""
        part = self.parts[-1]
        at = (origin.element or 0) - (part.start or 0)
        element = part.elements[at] if origin.field == part.field and 0 <= at < len(part.elements) else None
        return element.blocks if isinstance(element, NewElement) else ()

    def skips_a_turn(self, knows: Callable[[Block], bool]) -> bool:
        """Whether a reply follows a message that this replica has not read, and so answers a turn served elsewhere.

        A message whose cache marker has moved on has new bytes, but blocks that the replica `knows`.
        """
        unread: list[Block] = []
        for element in [element for part in self.parts if part.section == "messages" for element in part.elements]:
            said = element.blocks if isinstance(element, NewElement) else element[0].items
            if said and said[0].role == "model":
                if not all(map(knows, unread)):
                    return True
                unread = []
            elif isinstance(element, NewElement):
                unread += element.blocks
        return False


def extent_of(parts: Sequence[ElementGroup]) -> Extent:
    """Work out upper bounds on the sizes of these parts. Raises `OutOfBounds` for too many items."""
    rows: list[tuple[int, ...]] = []  # a count of items, then the fields of an extent
    for part in parts:
        for run in part.stretch.runs:
            columns = run.columns
            largest = columns.largest, columns.largest_result, columns.largest_fragment
            rows.append((run.ends[-1], columns.o200k_tokens + columns.finer, *largest))
        for element in part.elements:
            if isinstance(element, NewElement):
                blocks = element.rendered_blocks
                rows += [_row(block.kind, most_tokens_of(block), fragment_kind(block.text)) for block in blocks]
            else:
                rows += [_row(item.kind, item.tokens + item.finer, item.name) for item in element[0].items]
    items, o200k_tokens, sizes, results, fragments = zip(*rows, strict=True)
    bounds.check_items(sum(items))
    return Extent(sum(o200k_tokens), max(sizes), max(results), max(fragments))


def _row(kind: Kind, tokens: int, name: str) -> tuple[int, ...]:
    result, fragment = tokens if kind == "result" else 0, tokens if kind == "text" and name else 0
    return 1, tokens + MESSAGE_TOKENS, tokens, result, fragment
