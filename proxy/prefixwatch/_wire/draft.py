"""A prompt whose new text has been parsed, but not yet counted or fingerprinted."""

from collections.abc import Sequence

from msgspec import Struct

from prefixwatch._model.items import MESSAGE_TOKENS, Block, Section, weigh
from prefixwatch._model.prompt import Extent
from prefixwatch._model.runs import Entry
from prefixwatch._text.strings import utf8
from prefixwatch._wire import bounds
from prefixwatch._wire.body import Body
from prefixwatch._wire.phrases import fragment_kind
from prefixwatch._wire.stretches import Stretch

Known = tuple[Entry, bytes]  # an element that was read before, and its packed form


class New(Struct, frozen=True):
    """An element that was not read before."""

    key: int
    blocks: Sequence[Block]
    rendered: Sequence[int]  # the offsets of the blocks that reach the prompt


class Part(Struct, frozen=True):
    """Neighbouring elements of one field: those that `stretch` holds ready-made, and then `elements`."""

    section: Section
    stretch: Stretch
    field: str = ""
    start: int | None = None  # the index of the first of `elements`, when the field is a list
    elements: Sequence[Known | New] = ()
    key: int | None = None  # under which to remember the whole part


class Draft(Struct, frozen=True):
    body: Body
    settings: Sequence[str]
    parts: Sequence[Part]
    extent: Extent
    work: int  # what finishing it takes, as if it were all bytes of new text


def extent_of(parts: Sequence[Part]) -> Extent:
    """Raises `OutOfBounds` for too many items."""
    ready = [run.columns for part in parts for run in part.stretch.runs]
    items, weight = sum([len(one.letters) for one in ready]), sum([one.weight for one in ready])
    sizes, results, fragments = (
        [0, *[one.largest for one in ready]],
        [0, *[one.largest_result for one in ready]],
        [0, *[one.largest_fragment for one in ready]],
    )
    for element in [element for part in parts for element in part.elements]:
        if isinstance(element, New):
            blocks = [element.blocks[at] for at in element.rendered]
            found = [(_most_tokens(one), one.kind, one.kind == "text" and fragment_kind(one.text)) for one in blocks]
            weight += MESSAGE_TOKENS + sum([tokens for tokens, _, _ in found])
        else:
            found = [(one.tokens, one.kind, one.kind == "text" and one.name) for one in element[0].items]
            weight += weigh(element[0].items)
        items += len(found)
        for tokens, kind, fragment in found:
            sizes.append(tokens)
            if kind == "result" or fragment:
                (fragments if fragment else results).append(tokens)
    bounds.check_items(items)
    return Extent(weight, max(sizes), max(results), max(fragments))


def _most_tokens(block: Block) -> int:
    """A token is at least one byte. A call is counted with its tool's name and a space."""
    text = len(block.text) if block.text.isascii() else len(utf8(block.text))
    return text + len(utf8(block.name)) + 1 + block.opaque_tokens
