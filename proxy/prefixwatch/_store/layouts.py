"""A turn's layout, stored as its difference from its parent's: storage grows with a conversation, not its square."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from prefixwatch._lineage.align import align
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Layout


class Delta(Struct, array_like=True):
    base: str  # a turn of the same conversation, or ""
    pieces: list[tuple[int, int, list[Item]]]  # a slice of the base's items, then new ones
    starts: tuple[int, int, int]

    @classmethod
    def extending(cls, base: str, length: int, layout: Layout) -> "Delta":
        return cls(base, [(0, length, layout.items[length:])], layout.starts)

    @classmethod
    def between(cls, base: str, old: Layout, new: Layout) -> "Delta":
        pieces, kept_from = [], 0
        for hunk in align(old.items, new.items):
            pieces.append((kept_from, hunk.old.start, new.items[hunk.new.start : hunk.new.stop]))
            kept_from = hunk.old.stop
        return cls(base, [*pieces, (kept_from, len(old.items), [])], new.starts)


_DELTA = msgspec.msgpack.Decoder(Delta)


def rebuild(turn_id: str, stored: Mapping[bytes, bytes]) -> Layout | None:
    """None when a link of the chain was never written, or has been evicted."""
    chain: list[Delta] = []
    while turn_id:
        encoded = stored.get(turn_id.encode())
        if encoded is None:
            return None
        chain.append(_DELTA.decode(encoded))
        turn_id = chain[-1].base
    items: list[Item] = []
    for delta in reversed(chain):
        if len(delta.pieces) == 1 and delta.pieces[0][:2] == (0, len(items)):
            items += delta.pieces[0][2]
            continue
        base, items = items, []
        for start, end, added in delta.pieces:
            items += base[start:end] + added
    return Layout(items, chain[0].starts)
