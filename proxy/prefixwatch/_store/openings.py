"""Each release's openings, and what their turns cost. Releases are compared by these.

A release has two tables. In "openings", a field's first letter says what it holds: a part, a sample that lists its
parts, or a count. In "costs", a field is one of the sums for an opening's turns at one place in a conversation.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from prefixwatch._model.openings import Costs, OpeningPart, Sample, SentOpening, SentOpenings
from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Turn
from prefixwatch._report.like_costs import MILLIONTHS
from prefixwatch._store import codec
from prefixwatch._store import operations as op
from prefixwatch._store.earlier_releases import earlier_openings
from prefixwatch._store.keys import RELEASE_TTL, KeyKind, key
from prefixwatch._store.releases import RELEASES, Name

TABLES: tuple[KeyKind, ...] = ("openings", "costs", "p")  # those that `stored_openings` reads
_PART, _SAMPLE = b"p", b"s"
_TURNS, _CONVERSATIONS = b"t", b"c"  # of a sample, or those of an opening that none of its samples has
_STANDS_IN = b"o"  # how many of an opening's turns had a similar one, for which there was no room
# How many openings a replica keeps for a release: in all, with the same model and tools, and with the same first line
# too. So a prompt that is different for each user leaves room for the others.
_ROOM = (256, 128, 48)
# An opening has room for a few samples. The rest are for the starts of conversations, so that one conversation with a
# clock does not take them all, and only while the release has fewer than `_FULL`.
_FEW_SAMPLES, _SAMPLES, _FULL = 3, 16, 128
_PLACES = 32  # costs are kept for the first so many turns of a conversation


class StoredSample(Struct, array_like=True):
    opening: bytes
    settings: Mapping[str, str]
    tools: list[bytes]  # their digests
    instructions: list[bytes]


class OpeningDigests(NamedTuple):
    """The digests that a request is filed under."""

    groups: tuple[bytes, bytes, bytes]  # one for each entry of `_ROOM`
    opening: bytes
    sample: bytes


class Filed(NamedTuple):
    """Where a turn is counted."""

    opening: bytes  # empty if there was no room, and no similar opening
    sample: bytes = b""  # empty if there was no room
    is_first: bool = False  # of its opening, on this replica
    stands_in: bool = False
    wants_sample: bool = False


class _Kept:
    """What this replica has stored for one release."""

    def __init__(self) -> None:
        self.groups: dict[bytes, list[bytes]] = {}  # the openings in each
        self.samples: dict[bytes, set[bytes]] = {}  # of each opening
        self.parts: set[bytes] = set()


class OpeningRecords:
    """Collects what is to be written. `Rollups` writes it, with the totals."""

    def __init__(self) -> None:
        self._kept: LRUCache[Name, _Kept] = LRUCache(RELEASES)
        self._amounts: defaultdict[bytes, Counter[bytes]] = defaultdict(Counter)
        self.unwritten: list[op.Operation] = []  # samples, which are kept until they have been written

    def file(self, release: Name, names: OpeningDigests, *, is_start: bool) -> Filed:
        kept = self._kept.get(release) or self._kept.setdefault(release, _Kept())
        if is_first := names.opening not in kept.samples:
            groups = [kept.groups.get(group, []) for group in names.groups]
            if len(self.unwritten) >= RELEASES:
                return Filed(b"")
            if any(len(group) >= room for group, room in zip(groups, _ROOM, strict=True)):
                return Filed(groups[-1][0], stands_in=True) if groups[-1] else Filed(b"")
            for group in names.groups:
                kept.groups.setdefault(group, []).append(names.opening)
        samples = kept.samples.setdefault(names.opening, set())
        if names.sample in samples:
            return Filed(names.opening, names.sample)
        has_more_room = is_start and sum(map(len, kept.samples.values())) < _FULL
        if len(samples) >= (_SAMPLES if has_more_room else _FEW_SAMPLES):
            return Filed(names.opening)
        samples.add(names.sample)
        return Filed(names.opening, names.sample, is_first, wants_sample=True)

    def has_part(self, release: Name, digest: bytes) -> bool:
        return release in self._kept and digest in self._kept[release].parts

    def add_sample(self, release: Name, name: bytes, sample: StoredSample, parts: Sequence[OpeningPart]) -> None:
        self._kept.setdefault(release, _Kept()).parts.update(part.item.digest for part in parts)
        fields = {_PART + part.item.digest: codec.encode(part) for part in parts}
        fields[_SAMPLE + name] = codec.encode(sample)
        self.unwritten.append(op.PutFields(key("openings", *release), fields, RELEASE_TTL, overwrite=False))

    def count(self, turn: Turn, filed: Filed, place: int | None) -> None:
        """Count a turn that has ended. `place` is the number of replies before it, if its cost can be compared."""
        counts, name = self._amounts[key("openings", turn.agent, turn.release)], filed.sample or filed.opening
        counts[_TURNS + name] += 1
        if turn.verdict == "new":
            counts[_CONVERSATIONS + name] += 1
        if filed.stands_in:
            counts[_STANDS_IN + name] += 1
        if place is not None and place < _PLACES and turn.cost_usd is not None and not (turn.failed or turn.refusal):
            cost, ledger = round(turn.cost_usd * MILLIONTHS), turn.ledger
            messages = ledger.task_state + ledger.tool_results + ledger.history if ledger else 0
            costs = Costs(1, cost, cost**2, messages + (turn.tokens.output or 0))
            sums = dict(zip(_cost_fields(filed.opening, place), costs, strict=True))
            self._amounts[key("costs", turn.agent, turn.release)].update(sums)

    def take_counts(self) -> list[op.Operation]:
        amounts, self._amounts = self._amounts, defaultdict(Counter)
        return [op.AddFields(table, dict(fields), RELEASE_TTL) for table, fields in amounts.items()]


def stored_openings(table: dict[bytes, bytes], costs: dict[bytes, bytes], earlier: dict[bytes, bytes]) -> SentOpenings:
    """Read a release's two tables, and the one that 0.2.0 and earlier wrote."""

    def counts(name: bytes, *letters: bytes) -> list[int]:
        return [int(table.get(letter + name, 0)) for letter in (_TURNS, _CONVERSATIONS, *letters)]

    parts = {name: codec.decode(value, OpeningPart) for name, value in _fields(table, _PART)}
    found: dict[bytes, SentOpening] = {}
    uncounted = {name for name, _ in _fields(table, _TURNS)}
    for name, value in _fields(table, _SAMPLE):
        stored = codec.decode(value, StoredSample)
        if not parts.keys() >= {*stored.tools, *stored.instructions}:
            continue  # A full store has dropped the table once.
        tools, instructions = ([parts[digest] for digest in own] for own in (stored.tools, stored.instructions))
        turns, conversations, stands_in = counts(stored.opening, _STANDS_IN)
        opening = found.setdefault(stored.opening, SentOpening([], stored.settings, turns, conversations, stands_in))
        opening.samples.append(sample := Sample(tools, instructions, *counts(name)))
        opening.turns += sample.turns
        opening.conversations += sample.conversations
        uncounted -= {name, stored.opening}
    for place, name in {(field[0], field[2:]) for field in costs if field[1] == 0 and field[2:] in found}:
        found[name].costs[place] = Costs(*(int(costs.get(field, 0)) for field in _cost_fields(name, place)))
    older = earlier_openings([codec.decode(layout, Layout) for layout in earlier.values()])
    return SentOpenings([*found.values(), *older.known], bool(uncounted) or older.has_gaps)


def _cost_fields(opening: bytes, place: int) -> list[bytes]:
    return [bytes((place, number)) + opening for number in range(len(Costs._fields))]


def _fields(table: dict[bytes, bytes], letter: bytes) -> list[tuple[bytes, bytes]]:
    return sorted((field[1:], value) for field, value in table.items() if field[:1] == letter)
