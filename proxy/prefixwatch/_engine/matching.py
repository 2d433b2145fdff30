"""Finding a request's parent, by answering the resolver's questions from the store, and then its family."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from cachetools import FIFOCache, LRUCache
from msgspec.structs import replace

from prefixwatch._engine.exchange import Exchange
from prefixwatch._engine.workers import Worker
from prefixwatch._lineage.match import Asking, Find, FindProven, ListLatest, Load, Match, Need
from prefixwatch._lineage.query import Caller, Query
from prefixwatch._lineage.replies import long_text_of
from prefixwatch._lineage.resolver import resolve, resolve_as_append
from prefixwatch._model.prompt import Layout
from prefixwatch._model.trace import StoredTurn, Trace
from prefixwatch._model.turn import Client, Turn
from prefixwatch._store.layouts import rebuild
from prefixwatch._store.operations import StoreAway
from prefixwatch._store.store import Store
from prefixwatch._text.strings import utf8

_LATEST_TURNS = 2048
_LATEST_REPLIES = 8192
_PARENT_WAIT_SECONDS = 1.0
# A replica takes it that children come back to it once it has served so many parents in a row itself.
_OWN_PARENTS_AT_FIRST, _OWN_PARENTS_AFTER_ANOTHER = 32, 1024


class UnstoredTurns:
    """Each caller's turns that are not stored yet.

    A reply's last event normally waits until its turn is stored, which puts every child after its parent. It does not
    where children come to this replica, the store is slow or the client has left. The child then waits here instead.
    """

    def __init__(self) -> None:
        self._by_caller: dict[bytes, set[Exchange]] = {}

    def add(self, caller: Caller, exchange: Exchange) -> None:
        """List a turn until it is stored."""
        whose = caller.scope + caller.thread
        exchanges = self._by_caller.setdefault(whose, set())

        def forget(_: object) -> None:
            exchanges.remove(exchange)
            if not exchanges:
                del self._by_caller[whose]

        if exchange not in exchanges:
            exchanges.add(exchange)
            exchange.stored.add_done_callback(forget)

    async def wait_for_possible_parents(self, caller: Caller, arrived: float) -> None:
        listed = self._by_caller.get(caller.scope + caller.thread, ())
        if ended := [other.stored for other in listed if other.ending.done() and other.turn.time < arrived]:
            await asyncio.wait(ended, timeout=_PARENT_WAIT_SECONDS)


class Matching:
    def __init__(self, store: Store) -> None:
        self._store, self.unstored = store, UnstoredTurns()
        self._latest: FIFOCache[bytes, StoredTurn] = FIFOCache(_LATEST_TURNS)
        self._replies: LRUCache[bytes, None] = LRUCache(_LATEST_REPLIES)
        self._own_parents_needed = _OWN_PARENTS_AT_FIRST

    @property
    def keeps_its_conversations(self) -> bool:
        """Whether the traffic shows that this replica is alone, or that each conversation is routed to one replica."""
        return self._own_parents_needed <= 0

    async def find(self, query: Query, arrived: float, worker: Worker) -> Match:
        """Find a request's parent. Raises `StoreAway`."""
        await self.unstored.wait_for_possible_parents(query.caller, arrived)
        if own := self._from_memory(query):
            self._own_parents_needed -= 1
            return own
        if (match := await self.from_store(query, (), worker)).parent:
            self._own_parents_needed = _OWN_PARENTS_AFTER_ANOTHER
        return match

    def remember(self, caller: Caller, turn: Turn, trace: Trace) -> Trace:
        """Keep a turn that this replica has just completed, since the next request will probably append to it.

        Returns its trace, which is marked if another turn got the same reply lately.
        """
        if text := long_text_of(trace.reply):
            trace = replace(trace, stock_reply=True) if caller.scope + text in self._replies else trace
            self._replies[caller.scope + text] = None
        self._latest[caller.scope + caller.thread + trace.prompt] = StoredTurn(turn, trace, carried_on=False)
        return trace

    def _from_memory(self, query: Query) -> Match | None:
        """An append to a turn that this replica completed. Announcing it shows whether the store agrees."""
        caller, envelope = query.caller, query.prompt.envelope
        if query.last_reply_at is None or envelope.previous or envelope.hidden or not self._store.backend.up:
            return None
        parent = self._latest.pop(caller.scope + caller.thread + query.digest(query.last_reply_at), None)
        return parent and resolve_as_append(query, parent)

    async def from_store(self, query: Query, nominees: Sequence[str], worker: Worker) -> Match:
        """Find a request's parent among the stored turns and the `nominees`. Raises `StoreAway`."""
        asking = resolve(query, nominees)
        answer: object = None
        while not isinstance(asked := await worker.run(_step, asking, answer), Match):
            if isinstance(asked, Find):
                answer = await self._store.turns.find(asked.keys)
            elif isinstance(asked, FindProven):
                answer = await self._store.turns.find_proven(asked.proofs)
            elif isinstance(asked, ListLatest):
                turns = await self._store.turns.of_conversation(asked.conversation)
                answer = [turn.address for turn in turns[-asked.count :]]
            elif isinstance(asked, Load):
                answer = await self._store.turns.load(asked.addresses)
            else:
                answer = await self._layout(asked.address, worker)
        return asked

    async def _layout(self, address: str, worker: Worker) -> Layout | None:
        layouts = self._store.layouts
        if layout := layouts.cached.get(address):
            return layout
        deltas = await layouts.deltas_around(address)
        worker.expect(new_text=sum(map(len, deltas.values())))
        if layout := await worker.run(rebuild, address, deltas):
            layouts.cached[address] = layout
        return layout

    async def family_of(self, client: Client, caller: Caller, previous: StoredTurn | None) -> str:
        """Return the family that the client's ids name, or "". `previous` is the conversation's turn before.

        Some sub-agents name only the session that started them. A conversation keeps the family that it began in. When
        it moves to another credential, its session moves with it, so that later sub-agents join the same family.
        """
        session, budgets = client.parent_session or client.session, self._store.budgets
        if not session:
            return ""
        parent = previous if caller.thread else None
        family = parent.turn.family if parent else _session_digest(caller, session)
        with suppress(StoreAway):  # the turn's other requests to the store fail too, and are counted
            if parent is None:
                family = await budgets.family_of(family)
            elif caller.differs_from_sender_of(parent.trace):
                await budgets.join(_session_digest(caller, session), family)
            if client.own_session not in ("", session):
                await budgets.join(_session_digest(caller, client.own_session), family)
        return family


def _session_digest(caller: Caller, session: str) -> str:
    return caller.key(b"family", utf8(session))[:6].hex()


def _step(asking: Asking[Match], answer: object) -> Need | Match:
    try:
        return asking.send(answer)
    except StopIteration as finished:
        match: Match = finished.value
        return match
