"""The overview: what a range of time cost, what went wrong in it, and its releases and conversations."""

import asyncio
import time
from datetime import UTC, datetime
from typing import Any, Generic, NamedTuple, TypeVar

from prefixwatch._admin.advice import LiveAdvice
from prefixwatch._admin.page.calls import coverage_of, denials, why_unjudged
from prefixwatch._admin.page.figures import ORDERS, RANGES, Figures
from prefixwatch._admin.page.problem_lists import problem_lists, ranked
from prefixwatch._admin.parameters import QueryString, listing_of, name_of, one_of, period_of, whole_number
from prefixwatch._admin.queries import ConversationRow, Queries
from prefixwatch._admin.releases import predecessor
from prefixwatch._report.breakdown import Dimension
from prefixwatch._report.periods import MONTH, Period, cover
from prefixwatch._report.tallies import NO_TEAM
from prefixwatch._store.listings import Listing
from prefixwatch._store.releases import Release

T = TypeVar("T")

_CONVERSATIONS_A_PAGE, _RELEASES_A_PAGE, _SPENDERS_A_PAGE = 25, 12, 10
_SPENDERS: tuple[Dimension, ...] = ("agent", "team", "model")
_DIFFERENCES = 50


class Paged(NamedTuple, Generic[T]):
    rows: list[T]
    number: int
    has_next: bool


def _page_of(rows: list[T], number: int, size: int) -> Paged[T]:
    return Paged(rows[(number - 1) * size : number * size], number, len(rows) > number * size)


class Choices(NamedTuple):
    """What the reader has asked for, apart from the range of time."""

    listing: Listing
    spenders: tuple[Dimension, ...]  # what `by` can be
    by: Dimension
    order: str
    against: str
    more_problems: bool
    page: int
    release_page: int
    spender_page: int

    @classmethod
    def read(cls, query: QueryString) -> "Choices":
        listing = listing_of(query)
        spenders: tuple[Dimension, ...] = ("model", "team") if listing.agent else _SPENDERS
        by = asked if (asked := one_of(query, "by", _SPENDERS)) in spenders else spenders[0]
        order, against = one_of(query, "sort", ORDERS), name_of(query, "against")
        pages = (whole_number(query, name, 1, range(1, 10_000)) for name in ("page", "release_page", "spender_page"))
        return cls(listing, spenders, by, order, against, bool(whole_number(query, "more", 0, range(2))), *pages)


class Overview:
    def __init__(self, queries: Queries, advice: LiveAdvice) -> None:
        self._queries, self._advice = queries, advice

    async def values(self, query: QueryString) -> dict[str, Any] | None:
        """Return the template's values, or None before there has been any traffic."""
        now, choices = time.time(), Choices.read(query)
        listing = choices.listing
        known = await self._queries.releases(listing.agent)
        releases = [release for release in known if listing.release in ("", release.release)]
        chosen = {name: query[name] for name in ("since", "until") if name in query} or _range_for(releases, now)
        covered = cover(asked := period_of(chosen, now), now)
        history = (await self._queries.history(covered, releases)).only(agent=listing.agent)
        calls = (await self._queries.calls(covered)).only(agent=listing.agent)
        teams = {tally.labels.team for own in (history, calls) for tally in own.only(release=listing.release).tallies}
        if not (known or teams or listing.agent):
            return None

        team_names = {team or NO_TEAM for team in teams} | {listing.team} - {""}
        period = Period(covered.start, asked.until and covered.end)
        shown = history.only(release=listing.release, team=listing.team)
        figures = await asyncio.to_thread(Figures, shown, releases, now, choices.by, choices.order)
        denied = denials(calls, {listing.agent, *(release.agent for release in known)})
        problems = await asyncio.to_thread(ranked, listing, history, denied)
        values = choices._asdict() | {
            "now": now,
            "range": chosen,
            "period": period,
            "is_cut": covered.is_cut,
            "known": known,
            "releases": releases,
            "teams": sorted(team_names) if any(teams) or listing.team else [],
            "figures": figures,
            "spender_rows": _page_of(figures.breakdown, choices.spender_page, _SPENDERS_A_PAGE),
            "coverage": coverage_of(shown.tallies, calls.only(release=listing.release, team=listing.team).tallies),
            "why_unjudged": why_unjudged(shown.tallies),
            "conversations": await self._conversations(choices, period),
        }
        present = None if period.until else now
        values |= await problem_lists(problems, present, self._queries, self._advice, more=choices.more_problems)
        if listing.release and releases:
            return values | await self._focus(choices, releases[0], known)
        return values | await self._releases(choices, figures, known)

    async def _conversations(self, choices: Choices, period: Period) -> Paged[ConversationRow]:
        skip = (choices.page - 1) * _CONVERSATIONS_A_PAGE
        rows = await self._queries.conversations(choices.listing, skip, _CONVERSATIONS_A_PAGE + 1, period)
        return Paged(rows[:_CONVERSATIONS_A_PAGE], choices.page, len(rows) > _CONVERSATIONS_A_PAGE)

    async def _releases(self, choices: Choices, figures: Figures, known: list[Release]) -> dict[str, Any]:
        page = _page_of(figures.releases, choices.release_page, _RELEASES_A_PAGE)
        names = {row.name for row in page.rows}
        compared = await self._queries.compared(
            [(release, predecessor(release, known)) for release in known if release.name in names]
        )
        return {
            "focus": None,
            "release_rows": page,
            "comparisons": {comparison.release.name: comparison for comparison in compared},
        }

    async def _focus(self, choices: Choices, release: Release, known: list[Release]) -> dict[str, Any]:
        named = next((other for other in known if other.release == choices.against), None)
        (focus,) = await self._queries.compared([(release, named if choices.against else predecessor(release, known))])
        changes = await self._queries.shown(focus.differences.changes[:_DIFFERENCES])
        doubts = await self._queries.shown(focus.differences.doubts[:_DIFFERENCES])
        return {"focus": focus, "changes": changes, "doubts": doubts}


def _range_for(releases: list[Release], now: float) -> dict[str, str]:
    """The shortest range that shows all of their turns, up to a month. It is longer only if that would show none."""
    first = min((release.first_seen for release in releases), default=now - MONTH)
    if releases and all(release.last_seen < now - MONTH for release in releases):
        return {"since": datetime.fromtimestamp(first, UTC).date().isoformat()}
    return {"since": next((name for name, (_, seconds) in RANGES.items() if now - first <= seconds), "30d")}
