"""Running totals for each conversation and release, shared by all replicas.

They are added up in the process and written in batches, so a request never waits for them. Totals that are pending when
the store fails are dropped, since writing them again could count them twice. They feed only the page and the API, and
the metrics lose nothing. A release's openings are kept until they have been written.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Finding, Turn
from prefixwatch._report.totals import Problem, Totals, count, count_loss, problems_of
from prefixwatch._store import codec
from prefixwatch._store import operations as op
from prefixwatch._store.keys import RELEASE_TTL, key
from prefixwatch._text.strings import utf8

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0  # seconds between writes. It doubles while turns keep coming
_BATCH = 64  # operations; between batches the event loop serves others
_LISTED = 20_000
_RELEASES = 1000
_OPENINGS = 8  # kept for each release, by each replica
_REVIEWS = 100


class Listing(NamedTuple):
    """One list of conversations. An empty field matches all."""

    agent: str = ""
    release: str = ""
    troubled: bool = False
    family: str = ""  # or a conversation, for those that forked from it

    @property
    def key(self) -> bytes:
        return key("a", self.agent, self.release, "!" * self.troubled, self.family)


class Conversation(Struct):
    id: str
    totals: Totals
    first: str  # a turn's address
    latest: str


class Tally(Struct):
    totals: Totals
    example: str = ""  # the latest such turn


class Release(Struct):
    agent: str
    release: str
    first_seen: float
    last_seen: float
    totals: Totals
    problems: dict[Problem, Tally]


class Details(NamedTuple):
    """What is read only for the releases that are compared."""

    openings: list[Layout]
    reviews: list[Finding]


class Rollups:
    def __init__(self, backend: op.Backend, ttl: int, other_writes: Callable[[], list[op.Operation]]) -> None:
        """`other_writes` is called for each batch, for sums that are kept elsewhere and can wait as long."""
        self._backend, self._ttl, self._other_writes = backend, ttl, other_writes
        self._openings: LRUCache[tuple[str, str], set[bytes]] = LRUCache(_RELEASES)
        self.first_seen: LRUCache[tuple[str, str], float] = LRUCache(_RELEASES)
        self._turns: list[Turn] = []
        self._unwritten: list[op.Operation] = []  # openings
        self._timer: asyncio.Task[None] | None = None
        self._pause, self._flushed_at = _SHORTEST_PAUSE, -_LONGEST_PAUSE
        self._flushing = asyncio.Lock()

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._timer = self._timer or asyncio.create_task(self._flush_soon())

    def add_opening(self, agent: str, release: str, name: bytes, opening: Layout) -> None:
        kept = self._openings.setdefault((agent, release), set())
        if name not in kept and len(kept) < _OPENINGS and len(self._unwritten) < _RELEASES:
            kept.add(name)
            fields = {name: codec.encode(opening)}
            self._unwritten.append(op.PutFields(key("p", agent, release), fields, RELEASE_TTL))

    async def _flush_soon(self) -> None:
        busy = time.monotonic() - self._flushed_at < _LONGEST_PAUSE
        self._pause = min(2 * self._pause, _LONGEST_PAUSE) if busy else _SHORTEST_PAUSE
        await asyncio.sleep(self._pause)
        self._timer, self._flushed_at = None, time.monotonic()
        await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            turns, openings, self._turns = self._turns, list(self._unwritten), []
            unseen = list({(turn.agent, turn.release) for turn in turns} - self.first_seen.keys())
            with suppress(op.StoreAway):
                await self._run(
                    chain(self._other_writes(), openings, self._conversation_writes(turns), _release_writes(turns))
                )
                del self._unwritten[: len(openings)]
                found = await self._run(op.GetFields(key("r", *pair), [b"=first"]) for pair in unseen)
                self.first_seen.update(
                    {pair: float(first) for pair, (first,) in zip(unseen, found, strict=True) if first}
                )

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self.flush()

    async def _run(self, operations: Iterable[op.Operation]) -> list[Any]:
        results, waiting = [], iter(operations)
        while batch := list(islice(waiting, _BATCH)):
            results += await self._backend.run(*batch)
            if len(batch) == _BATCH:
                await asyncio.sleep(0)  # the embedded store never yields by itself
        return results

    async def _catch_up(self) -> None:
        """Before a read. A reader who hangs up must not take the pending totals along."""
        await asyncio.shield(self.flush())

    def _conversation_writes(self, turns: list[Turn]) -> Iterable[op.Operation]:
        listed: defaultdict[Listing, dict[bytes, float]] = defaultdict(dict)
        totals: defaultdict[str, Totals] = defaultdict(Counter)
        first: dict[str, bytes] = {}
        latest: dict[str, bytes] = {}
        for turn in turns:
            count(turn, totals[turn.conversation])
            latest[turn.conversation] = turn.address.encode()
            origin = turn.parent_conversation
            if origin != turn.conversation:
                first[turn.conversation] = turn.address.encode()
            troubled = (False, True) if any(problems_of(turn)) else (False,)
            names = (("", ""), (turn.agent, ""), (turn.agent, turn.release))
            listings = [Listing(agent, release, flag) for agent, release in names for flag in troubled]
            listings += [Listing(family=kin) for kin in (turn.family, origin) if kin not in ("", turn.conversation)]
            for listing in listings:
                listed[listing][turn.conversation.encode()] = turn.time
        for conversation, added in totals.items():
            yield op.AddFields(key("c", conversation), _encoded(added), self._ttl)
            ends = {b"=first": first.get(conversation), b"=latest": latest[conversation]}
            yield op.PutFields(key("c", conversation), {name: one for name, one in ends.items() if one}, self._ttl)
        for listing, scores in listed.items():
            yield op.Rank(listing.key, scores, _LISTED, self._ttl)

    async def conversations(self, listing: Listing, skip: int, limit: int) -> list[Conversation]:
        """Most recent first."""
        await self._catch_up()
        (ids,) = await self._backend.run(op.Top(listing.key, skip, limit))
        tables = await self._run(op.GetTable(key("c") + one) for one in ids)
        stored = [(one, table) for one, table in zip(ids, tables, strict=True) if b"=latest" in table]
        return await asyncio.to_thread(lambda: [_conversation(*one) for one in stored])

    async def releases(self, agent: str = "", limit: int | None = None) -> list[Release]:
        """Most recently seen first."""
        await self._catch_up()
        (names,) = await self._backend.run(op.Top(key("releases"), 0, _RELEASES))
        names = [name for name in names if not agent or name.startswith(utf8(f"{agent}\n"))][:limit]
        tables = await self._run(op.GetTable(key("r") + name) for name in names)
        stored = [(name, table) for name, table in zip(names, tables, strict=True) if b"=last" in table]
        return await asyncio.to_thread(lambda: [_release(*one) for one in stored])

    async def details(self, releases: list[Release]) -> list[Details]:
        names = [(one.agent, one.release) for one in releases]
        openings = await self._run(op.GetTable(key("p", *name)) for name in names)
        reviews = await self._run(op.Top(key("v", *name), 0, _REVIEWS) for name in names)
        return await asyncio.to_thread(lambda: list(map(_details, openings, reviews)))


def _conversation(name: bytes, table: dict[bytes, bytes]) -> Conversation:
    return Conversation(name.decode(), _totals(table), table.get(b"=first", b"").decode(), table[b"=latest"].decode())


def _details(openings: dict[bytes, bytes], reviews: list[bytes]) -> Details:
    findings = []
    for one in reviews:
        with suppress(ValueError):  # a later release's rule
            findings.append(codec.decode(one, Finding))
    layouts = [codec.decode(one, Layout) for one in openings.values()]
    return Details(layouts, list({finding.kind: finding for finding in findings}.values()))


# In a release's table, "turns" is a total, "bust tools added/turns" a problem's total, and "=last" a plain value.
# The first release fails on a problem that it does not know, and passes over plain values. So the totals of newer
# problems are named like those: "=+rule unchecked_budget warned/turns".
_NEWER = "=+"


def _release_writes(turns: list[Turn]) -> Iterable[op.Operation]:
    grouped: defaultdict[tuple[str, str], list[Turn]] = defaultdict(list)
    for turn in turns:
        grouped[turn.agent, turn.release].append(turn)
    for name, group in grouped.items():
        totals: Totals = Counter()
        problems: defaultdict[str, Totals] = defaultdict(Counter)
        values = {b"=last": b"%f" % group[-1].time}
        for turn in group:
            count(turn, totals)
            for problem, loss in problems_of(turn):
                label = " ".join(problem)
                added = problems[_NEWER + label if problem.subject in codec.NEWER_VALUES else label]
                added["turns"] += 1
                count_loss(loss, added)
                values[f"={label}".encode()] = turn.address.encode()
        totals.update({f"{label}/{field}": n for label, added in problems.items() for field, n in added.items()})
        yield op.PutFields(key("r", *name), {b"=first": b"%f" % group[0].time}, RELEASE_TTL, overwrite=False)
        yield op.AddFields(key("r", *name), _encoded(totals), RELEASE_TTL)
        yield op.PutFields(key("r", *name), values, RELEASE_TTL)
        reviews = {codec.encode(f): turn.time for turn in group for f in turn.findings if f.rule == "review"}
        if reviews:
            yield op.Rank(key("v", *name), reviews, _REVIEWS, RELEASE_TTL)
    if grouped:
        scores = {"\n".join(name).encode(): group[-1].time for name, group in grouped.items()}
        yield op.Rank(key("releases"), scores, _RELEASES, RELEASE_TTL)


def _release(name: bytes, table: dict[bytes, bytes]) -> Release:
    agent, release = name.decode().split("\n")
    totals: Totals = Counter()
    problems: dict[Problem, Tally] = {}
    for field, amount in _totals(table).items():
        label, _, total = field.rpartition("/")
        if not label:
            totals[total] = amount
        elif problem := Problem.named(label):
            example = table.get(f"={label}".encode(), b"").decode()
            problems.setdefault(problem, Tally(Counter(), example)).totals[total] = amount
    last = float(table[b"=last"])
    return Release(agent, release, float(table.get(b"=first", last)), last, totals, problems)


def _encoded(totals: Totals) -> dict[bytes, int]:
    return {name.encode(): amount for name, amount in totals.items()}


def _totals(table: dict[bytes, bytes]) -> Totals:
    numbers = {name.decode().removeprefix(_NEWER): value for name, value in table.items() if value.isdigit()}
    return Counter({name: int(value) for name, value in numbers.items() if not name.startswith("=")})
