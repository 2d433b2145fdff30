"""Releases set beside each other, and as JSON."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, get_args

from prefixwatch._lineage.revisions import Revision, Subject
from prefixwatch._lineage.templates import Template
from prefixwatch._model.openings import MODEL
from prefixwatch._model.turn import Finding
from prefixwatch._report.differences import Difference, Differences, differences
from prefixwatch._report.like_costs import LikeCosts
from prefixwatch._report.turn_json import plain
from prefixwatch._store.releases import Details, Name, Release

_LEADING_CAUSES = 5


class Comparison(NamedTuple):
    release: Release
    previous: Release | None
    differences: Differences
    reviews: list[Finding]
    models: list[str]
    previous_models: list[str]

    @classmethod
    def of(cls, release: Release, previous: Release | None, details: Mapping[Name, Details]) -> "Comparison":
        own = details[release.name]
        if not previous:
            return cls(release.with_hindsight(), None, Differences(), own.reviews, own.models, [])
        earlier = details[previous.name]
        found = differences(earlier.openings, own.openings)
        if not (earlier.openings.has_settings and own.openings.has_settings):
            found = found._replace(changes=[*_new_models(earlier, own), *found.changes])
        return cls(release.with_hindsight(), previous.with_hindsight(), found, own.reviews, own.models, earlier.models)

    @property
    def changed(self) -> list[str]:
        sections = {change.revision.section for change in self.differences.changes}
        return [section for section in get_args(Subject) if section in sections]

    def json(self) -> dict[str, Any]:
        return _release_json(self.release, self.models) | {
            "review_findings": plain(self.reviews),
            "prompt_changes": list(map(_change_json, self.differences.changes)),
            "possible_changes": list(map(_change_json, self.differences.doubts)),
            "like_costs": list(map(_costs_json, self.differences.costs)),
            "previous": self.previous and _release_json(self.previous, self.previous_models),
        }


def _new_models(old: Details, new: Details) -> list[Difference]:
    """Compare the models of two whole releases, where those of their templates are not on record."""
    models = new.models or Template(new.openings.known).models  # only the latter has those that always failed
    if not (old.models and set(models) - set(old.models)):
        return []
    return [Difference(Revision("model", "edited", MODEL, before=tuple(old.models), after=tuple(models)))]


def _change_json(difference: Difference) -> dict[str, Any]:
    revision = difference.revision
    return {
        "section": revision.section,
        "change": revision.how,
        "name": revision.name or None,
        "tokens_before": revision.old and revision.old.item.tokens,
        "tokens_after": revision.new and revision.new.item.tokens,
        "values_before": [value or None for value in revision.before] or None,
        "values_after": [value or None for value in revision.after] or None,
        "may_vary": difference.may_vary,
    }


def _costs_json(costs: LikeCosts) -> dict[str, Any]:
    return {
        "model": costs.model,
        "previous_model": costs.previous_model,
        "turns": costs.turns,
        "cost_before_usd": costs.before_usd,
        "cost_after_usd": costs.after_usd,
        "ratio": costs.ratio,
    }


def predecessor(release: Release, among: Iterable[Release]) -> Release | None:
    """The release that this one took over from. After a rollback, that is not the newest one before it."""

    def served_until(other: Release) -> tuple[float, float]:
        """The last time, up to this release's start, at which the other is known to have served."""
        if other.last_seen <= release.first_seen:
            return other.last_seen, other.first_seen
        return release.first_seen if release.follows in (other.release, None) else other.first_seen, other.first_seen

    earlier = (other for other in among if other.agent == release.agent and other.first_seen < release.first_seen)
    return max(earlier, key=served_until, default=None)


def _release_json(release: Release, models: list[str]) -> dict[str, Any]:
    losses = [(problem, found) for problem, found in release.problems.items() if problem.is_loss]
    causes = [
        {
            "kind": problem.kind,
            "section": None if problem.kind in ("miss", "waste") else problem.subject,
            "cause": problem.detail or None,
            "reason": problem.subject if problem.kind in ("miss", "waste") else None,
            "turns": found.totals.turns,
            "lost_tokens": found.totals.lost_tokens,
            "lost_usd": found.totals.lost_usd,
            "example_turn": found.example,
        }
        for problem, found in sorted(losses, key=lambda pair: pair[1].totals.by_cost, reverse=True)[:_LEADING_CAUSES]
    ]
    about = {
        "agent": release.agent,
        "release": release.release,
        "first_seen": release.first_seen,
        "last_seen": release.last_seen,
        "models": models or None,
    }
    return about | release.totals.figures | {"causes": causes}
