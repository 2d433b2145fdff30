"""The overview's two lists of problems: those that are breaking an agent now, and the others with their repairs."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prefixwatch._admin.advice import LiveAdvice
from prefixwatch._admin.page.calls import STRANGERS
from prefixwatch._admin.queries import Queries
from prefixwatch._advisor.advice import Advice
from prefixwatch._advisor.presenting import note_on, settings_for
from prefixwatch._report.ranking import Ranked, problems_in
from prefixwatch._report.status import Course, Outage
from prefixwatch._report.tallies import History
from prefixwatch._store.listings import Listing

_LISTED, _MORE_LISTED = 5, 50


class Remedy(NamedTuple):
    """The lines to copy, for the models on which a problem is neither stopped nor repaired."""

    settings: str
    is_above: bool  # whether a problem further up shows lines that mend this one too
    notes: list[str]


def ranked(listing: Listing, history: History, denied: History) -> list[Ranked]:
    """Return the problems, costliest first. A denied call has no release or team, so it goes where its agent does."""
    of_team = history.only(team=listing.team)
    agents = {tally.labels.agent for tally in of_team.tallies} | {listing.agent}
    lockouts = problems_in(denied, history.tallies + denied.tallies)
    rows = problems_in(of_team.only(release=listing.release), of_team.tallies)
    rows += [row for row in lockouts if not listing.team or row.example.labels.agent in agents]
    return sorted(rows, key=lambda row: row.rank, reverse=True)


async def problem_lists(
    rows: list[Ranked], now: float | None, queries: Queries, advice: LiveAdvice, *, more: bool
) -> dict[str, Any]:
    """Return the templates' values. `now` is None for a range in the past, in which nothing is broken now."""
    broken, others = await asyncio.to_thread(_split, rows, now) if now else ([], rows)
    most = _MORE_LISTED if more else _LISTED
    listed = others[:most]
    advices = await advice.latest(_listing_of(course) for row in listed for course in _unmended(row))
    shown = [*(row for row, _ in broken[:most]), *listed]
    return {
        "broken": broken[:most],
        "more_broken": len(broken[most:]),
        "problems": list(zip(listed, _remedies(listed, advices), strict=True)),
        "unlisted": others[most:],
        "examples": dict(zip(shown, await queries.examples([row.example for row in shown]), strict=True)),
    }


def _split(rows: Sequence[Ranked], now: float) -> tuple[list[tuple[Ranked, list[Outage]]], list[Ranked]]:
    """Return the problems that cause outages, each in only the releases that it breaks, and then the others."""
    broken, others = [], []
    for row in rows:
        if not (outages := row.outages(now)):
            others.append(row)
        elif row.problem.kind == "denial":
            broken.append((row, outages))
        else:
            broken.append((row.only({outage.labels.release for outage in outages}), outages))
    # Anyone can send a call that is denied, so those come after the errors of real turns.
    broken.sort(key=lambda pair: (pair[0].problem.kind == "denial", pair[0].example.labels.agent == STRANGERS))
    return broken, others


def _remedies(rows: Sequence[Ranked], advices: Mapping[Listing, Sequence[Advice]]) -> Iterator[Remedy]:
    shown: set[str] = set()
    for row in rows:
        own = [
            advice
            for course in _unmended(row)
            for advice in advices.get(_listing_of(course), ())
            if advice.model == (course.labels.model or "")
        ]
        lines = [settings_for(advice) for advice in own if advice.mends(row.problem)]
        yield Remedy(
            settings="\n".join(settings for settings in lines if settings not in shown),
            is_above=not shown.isdisjoint(lines),
            notes=list(dict.fromkeys(filter(None, map(note_on, own)))),
        )
        shown.update(lines)


def _unmended(row: Ranked) -> list[Course]:
    return [course for course in row.courses if row.problem.row.repair and not (course.stop or course.repaired)]


def _listing_of(course: Course) -> Listing:
    return Listing(course.labels.agent, course.labels.release)
