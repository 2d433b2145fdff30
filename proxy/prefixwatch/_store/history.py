"""Turns, and the index that finds them.

Turns form an append-only tree, and everything about a turn follows from its parent's record, so replicas need no
locks. A conversation's records share one key and its layouts another, and both live as long as it is in use.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from cachetools import LRUCache, TTLCache
from msgspec import Struct

from prefixwatch._lineage.openings import Family
from prefixwatch._lineage.search import Known
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Record, Turn, conversation_of
from prefixwatch._store import operations as op
from prefixwatch._store.keys import RELEASE_TTL, key
from prefixwatch._text.strings import utf8


class _TurnOnly(Struct, array_like=True):
    """A record without its trace, which the page has no use for."""

    turn: Turn


_TURN = msgspec.msgpack.Decoder(_TurnOnly)
_RECORD = msgspec.msgpack.Decoder(Record)
_FAMILY = msgspec.msgpack.Decoder(Family)
_INDEX = key("i")
_CARRIED_ON = b">"  # before a turn's id, the field that marks it as having a child
_LAYOUT_ITEMS = 40_000
_REMEMBERED = 20_000
_REWRITE_SECONDS = 600  # a text or a kind that is still in use has its lifetime renewed this often


class History:
    def __init__(self, backend: op.Backend, ttl: int) -> None:
        self.backend, self._ttl = backend, ttl
        self.layouts: LRUCache[str, Layout] = LRUCache(
            _LAYOUT_ITEMS, getsizeof=lambda one: min(len(one.items) + 1, _LAYOUT_ITEMS)
        )
        self._written: TTLCache[bytes, bool] = TTLCache(_REMEMBERED, min(_REWRITE_SECONDS, ttl / 2))

    async def find(self, index_keys: Sequence[bytes]) -> list[str | None]:
        """The id of the turn filed under each key."""
        (found,) = await self.backend.run(op.Get([_INDEX + one for one in index_keys]))
        return [one and one.decode() for one in found]

    async def known(self, turn_ids: Iterable[str], layouts_of: str = "") -> tuple[list[Known], dict[bytes, bytes]]:
        """The turns that are still stored and, in the same round trip, the layouts of one turn's conversation."""
        wanted: dict[str, list[bytes]] = {}
        for turn_id in turn_ids:
            wanted.setdefault(conversation_of(turn_id), []).extend((turn_id.encode(), _CARRIED_ON + turn_id.encode()))
        reads: list[op.Operation] = [
            op.GetFields(key("t", conversation), names) for conversation, names in wanted.items()
        ]
        if layouts_of:
            reads.append(op.GetTable(key("l", conversation_of(layouts_of))))
        results = await self.backend.run(*reads)
        layouts = results.pop() if layouts_of else {}
        known = []
        for fields in results:
            for encoded, mark in zip(fields[::2], fields[1::2], strict=True):
                if encoded and (record := _RECORD.decode(encoded)).trace:
                    known.append(Known(record.turn, record.trace, mark is not None))
        return known, layouts

    async def write(
        self, record: Record, delta: bytes | None, index: Mapping[bytes, str], carries_on: str | None
    ) -> None:
        """The index goes last, so that it never names a turn that cannot be read yet."""
        turn = record.turn
        fields = {turn.id.encode(): msgspec.msgpack.encode(record)}
        if carries_on:
            fields[_CARRIED_ON + carries_on.encode()] = b""
        writes: list[op.Operation] = [op.PutFields(key("t", turn.conversation), fields, self._ttl)]
        if delta:
            writes.append(op.PutFields(key("l", turn.conversation), {turn.id.encode(): delta}, self._ttl))
        writes += [op.Put(_INDEX + one, turn_id.encode(), self._ttl) for one, turn_id in index.items()]
        await self.backend.run(*writes)

    async def turns(self, turn_ids: Sequence[str]) -> list[Turn | None]:
        reads = (op.GetFields(key("t", conversation_of(one)), [utf8(one)]) for one in turn_ids)
        found = await self.backend.run(*reads)
        return [_TURN.decode(encoded).turn if encoded else None for (encoded,) in found]

    async def conversation(self, conversation: str) -> list[Turn]:
        (fields,) = await self.backend.run(op.GetTable(key("t", conversation)))
        turns = (_TURN.decode(encoded).turn for name, encoded in fields.items() if not name.startswith(_CARRIED_ON))
        return await asyncio.to_thread(lambda: sorted(turns, key=lambda turn: turn.time))  # there may be thousands

    def lacks_text(self, item: Item) -> bool:
        return item.chars > 0 and item.digest not in self._written

    async def keep_texts(self, texts: Mapping[bytes, str]) -> None:
        """By digest, so once, however many conversations send them."""
        await self.backend.run(*(op.Put(key("x", digest), utf8(text), self._ttl) for digest, text in texts.items()))
        self._written.update(dict.fromkeys(texts, True))

    async def text(self, item: Item | None) -> str | None:
        """Empty for no item, and None for a text that is not kept."""
        if item is None or not item.chars:
            return ""
        ((found,),) = await self.backend.run(op.Get([key("x", item.digest)]))
        if found is None:
            self._written.clear()  # it was evicted or flushed, and so may others have been
        return found.decode("utf-8", "surrogatepass") if found else None

    async def family(self, name: bytes) -> Family | None:
        ((found,),) = await self.backend.run(op.Get([key("o", name)]))
        return _FAMILY.decode(found) if found else None

    async def keep_family(self, name: bytes, family: Family) -> None:
        await self.backend.run(op.Put(key("o", name), msgspec.msgpack.encode(family), self._ttl))

    def unconfirmed(self, agent: str, kinds: Iterable[str]) -> list[str]:
        """The kinds of item that this replica has not lately seen from the agent."""
        return [kind for kind in kinds if key("k", agent, kind) not in self._written]

    async def first_sightings(self, agent: str, kinds: Sequence[str]) -> list[str]:
        """Of these kinds, the ones that no replica has seen from the agent. Each is returned once."""
        keys = [key("k", agent, kind) for kind in kinds]
        seen = await self.backend.run(*(op.Swap(one, b"1", RELEASE_TTL) for one in keys))
        self._written.update(dict.fromkeys(keys, True))
        return [kind for kind, earlier in zip(kinds, seen, strict=True) if earlier is None]

    async def last_overflow(self, owner: str) -> tuple[float, bytes] | None:
        """When a prompt of this owner was last refused as too long, and the digest of its last item."""
        ((found,),) = await self.backend.run(op.Get([key("w", owner)]))
        return msgspec.msgpack.decode(found, type=tuple[float, bytes]) if found else None

    async def note_overflow(self, owner: str, now: float, last_item: bytes, ttl: int) -> None:
        await self.backend.run(op.Put(key("w", owner), msgspec.msgpack.encode((now, last_item)), ttl))

    async def reserve(self, turn: Turn, amount: int, limit: int) -> tuple[int, bool]:
        """What the turn's family had spent or reserved, and whether this much more was granted."""
        (result,) = await self.backend.run(
            op.Hold(key("b", turn.family), turn.id.encode(), amount, limit, False, self._ttl)
        )
        return result[0], result[1]

    async def settle(self, turn: Turn, amount: int) -> None:
        await self.backend.run(op.Hold(key("b", turn.family), turn.id.encode(), amount, 0, True, self._ttl))
