"""What the overview says of repairs beside a problem: the lines to copy, or what the repair has saved."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prefixwatch._advisor.advice import Advice
from prefixwatch._advisor.presenting import note_on, settings_for
from prefixwatch._report.ranking import Ranked
from prefixwatch._report.status import Course
from prefixwatch._report.totals import Totals
from prefixwatch._store.listings import Listing


class Remedy(NamedTuple):
    repaired: dict[str, Totals]  # for each model on which the problem is
    settings: str  # for the other models
    is_above: bool  # whether a problem further up shows lines that mend this one too
    notes: list[str]


def listings_to_advise(rows: Sequence[Ranked]) -> list[Listing]:
    return [_listing_of(course) for row in rows for course in _unmended(row)]


def remedies(rows: Sequence[Ranked], advices: Mapping[Listing, Sequence[Advice]]) -> Iterator[Remedy]:
    shown: set[str] = set()
    for row in rows:
        own = [
            advice
            for course in _unmended(row)
            for advice in advices.get(_listing_of(course), ())
            if advice.model == (course.latest.labels.model or "")
        ]
        lines = [settings_for(advice) for advice in own if advice.mends(row.problem)]
        yield Remedy(
            repaired={
                course.latest.labels.model or "": totals for course in row.courses if (totals := course.repaired)
            },
            settings="\n".join(settings for settings in lines if settings not in shown),
            is_above=not shown.isdisjoint(lines),
            notes=list(dict.fromkeys(filter(None, map(note_on, own)))),
        )
        shown.update(lines)


def _unmended(row: Ranked) -> list[Course]:
    return [course for course in row.courses if row.problem.row.repair and not (course.stop or course.repaired)]


def _listing_of(course: Course) -> Listing:
    return Listing(course.latest.labels.agent, course.latest.labels.release)
