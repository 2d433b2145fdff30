"""What the overview shows of the calls to a model that were denied, in no dialect or left without a verdict."""

from collections import Counter
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from prefixwatch._report.coverage import Coverage
from prefixwatch._report.tallies import History, Tally, total
from prefixwatch._report.wording import NOTES, plural

STRANGERS = ""  # the agent under which denied clients are shown together. No request can give this name


def denials(calls: History, known_agents: Collection[str]) -> History:
    """Return the denied calls. Clients that have never had a turn become one agent, with their names as releases."""

    def shown(tally: Tally) -> Tally:
        if tally.labels.agent in known_agents:
            return tally
        return replace(tally, labels=replace(tally.labels, agent=STRANGERS, release=tally.labels.agent))

    return calls._replace(steps=[[shown(tally) for tally in step if tally.totals.refused] for step in calls.steps])


def coverage_of(turns: Sequence[Tally], calls: Sequence[Tally]) -> Coverage:
    totals = total(turns)
    coverage = Coverage(judged=totals.turns - totals.unknown, unknown=totals.unknown)
    for tally in calls:
        if not tally.totals.refused:
            coverage.skipped[tally.labels.skipped or ("other paths", "they are many")] += tally.totals.turns
    return coverage


def why_unjudged(turns: Sequence[Tally]) -> list[str]:
    """Return a line for each reason that turns have no verdict, the most common first."""
    reasons: Counter[str] = Counter()
    for tally in turns:
        if tally.totals.unknown:
            reasons[NOTES[tally.labels.unjudged] if tally.labels.unjudged else ""] += tally.totals.unknown
    return [f"No verdict on {plural(count, 'turn')}. {reason}".strip() for reason, count in reasons.most_common()]
