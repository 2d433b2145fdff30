"""What is needed only to open the data that releases 0.1.0 and 0.2.0 stored.

`_lineage/earlier_releases.py` allows for the parts of a prompt that they read differently.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._model.items import Section
from prefixwatch._model.openings import OpeningPart, Sample, SentOpening, SentOpenings
from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Turn
from prefixwatch._report.problems import Problem
from prefixwatch._report.tallies import Labels, Tally
from prefixwatch._report.totals import Totals
from prefixwatch._store import operations as op
from prefixwatch._store.keys import key

if TYPE_CHECKING:
    from prefixwatch._store.releases import Name, Release

TraceType = TypeVar("TraceType")

# 0.2.0 put this before the totals of a problem that 0.1.0 did not know: "=+rule unchecked_budget warned/turns".
HIDDEN_TOTAL = "=+"
_OPENINGS = 8  # that each replica stored for a release


class StoredRecord(Struct, Generic[TraceType], array_like=True):
    """A record from any release. 0.2.0 stored some turns twice: first as 0.1.0 could read them, and then whole."""

    turn: Turn
    trace: TraceType
    second_turn: Turn | None = None

    @property
    def whole_turn(self) -> Turn:
        return self.second_turn or self.turn


async def with_undated_turns(backend: op.Backend, releases: Sequence["Name"]) -> set["Name"]:
    """Return those of these releases that 0.1.0 served. Only they need the second table of `undated_tallies`."""
    found = await op.run_in_batches(
        backend, (op.GetFields(key("r", *name), [b"turns", b"=dated"]) for name in releases)
    )
    return {name for name, (turns, dated) in zip(releases, found, strict=True) if int(turns or 0) > int(dated or 0)}


def undated_tallies(release: "Release", dated: "Release | None") -> list[Tally]:
    """Return the turns that 0.1.0 served, counted at the last moment at which they can have been sent.

    0.1.0 kept only each release's totals, and none by time. Later turns of such a release are therefore also added to a
    second table, `dated`. The difference between the two tables is the undated turns.
    """
    if release.dated_turns and not dated:
        return []  # the second table was evicted
    rest = release.totals.without(dated.totals) if dated else release.totals
    last = dated.first_seen if dated and dated.last_seen >= release.last_seen else release.last_seen

    def tally(share: Totals, problems: Sequence[Problem] = (), example: str = "") -> Tally:
        labels = Labels(release.agent, release.release, problems=tuple(problems))
        marked = replace(share, undated=share.turns, undated_cost=share.cost)
        return Tally(labels, marked, release.first_seen, last, example)

    found = []
    for problem, all_time in sorted(release.problems.items(), key=lambda pair: not pair[0].is_loss):
        own = all_time.totals
        if dated and problem in dated.problems:
            own = own.without(dated.problems[problem].totals)
        own = replace(own, bust=own.turns if problem.kind == "bust" else 0)
        if (share := own.without(own.without(rest))) != Totals():  # the smaller of the two, for each total
            found.append(tally(share, [problem], all_time.example))
            rest = rest.without(share)
    return found if rest == Totals() else [*found, tally(rest)]


def earlier_openings(layouts: Sequence[Layout]) -> SentOpenings:
    """Return the openings that 0.2.0 and earlier stored for a release: only the items, and of no more than a few."""

    def parts(layout: Layout, section: Section) -> list[OpeningPart]:
        return [OpeningPart(item, b"") for item in layout.section(section)]

    samples = [Sample(parts(layout, "tools"), parts(layout, "instructions")) for layout in layouts]
    return SentOpenings([SentOpening([sample], None) for sample in samples], has_gaps=len(layouts) >= _OPENINGS)
