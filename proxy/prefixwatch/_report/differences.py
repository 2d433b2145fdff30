"""How two releases differ, and the words for it. The page, the API and `check --baseline` all show this."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, get_args

from prefixwatch._lineage.earlier_releases import as_stored_by_earlier_releases
from prefixwatch._lineage.edits import Edit
from prefixwatch._lineage.revisions import Revision, Subject, revisions
from prefixwatch._lineage.templates import Pair, Template, pair_up, pair_up_costs
from prefixwatch._model.openings import OpeningPart, SentOpenings
from prefixwatch._report.like_costs import LikeCosts, like_costs
from prefixwatch._report.wording import dollars, plural
from prefixwatch._text.strings import visible

_EDITS, _TEMPLATES, _TOOLS_NAMED, _VALUES = 8, 3, 3, 4  # the most that are shown for one difference
_MAY_VARY = ". It may vary between conversations: neither release has had more than one like this"


class Difference(NamedTuple):
    revision: Revision
    templates: Sequence[Template] = ()  # those that have it. Empty if all do
    may_vary: bool = False  # whether it may only be the difference between one conversation and another

    def shown(self, texts: Mapping[bytes, str]) -> "Shown":
        """Put it into words. `texts` holds what is kept of `wanted_texts`, by their digests."""
        revision = self.revision
        old, new = (texts.get(part.item.digest) if part else "" for part in (revision.old, revision.new))
        edits = list(islice(revision.edits(old, new), _EDITS + 1))
        names = list(dict.fromkeys(_name_template(template, texts) for template in self.templates))
        words = _describe(revision) + _MAY_VARY * self.may_vary
        return Shown(revision, words, _first(names, _TEMPLATES), edits[:_EDITS], len(edits) > _EDITS)


class Shown(NamedTuple):
    revision: Revision
    words: str  # `revision.how` stands in front of these
    templates: list[str]
    edits: list[Edit]
    has_more_edits: bool


class Differences(NamedTuple):
    changes: Sequence[Difference] = ()
    doubts: Sequence[Difference] = ()  # the traffic does not show that the release made these
    costs: Sequence[LikeCosts] = ()
    limit: str = ""  # a sentence on what could not be compared


def differences(before: SentOpenings, after: SentOpenings) -> Differences:
    if not (before.known and after.known):
        return Differences(limit="The prompts of one of the two are not on record, so they could not be compared.")
    is_coarse = not (before.has_settings and after.has_settings)
    comparable = as_stored_by_earlier_releases(before, after) if is_coarse else (before, after)
    releases = Pair(*(Template(release.known) for release in comparable))
    pairs = pair_up(releases)
    found: dict[object, tuple[Revision, list[Pair]]] = {}
    for pair, revision in (*_of_templates(pairs, before, after), *revisions(pairs)):
        shown = _with_less_known(revision, pair) if is_coarse else revision
        identity = pair if shown.section == "templates" and shown.is_certain else shown.identity
        found.setdefault(identity, (shown, []))[1].append(pair)
    in_use = sum(bool(pair.new.openings) for pair in pairs)
    groups: dict[tuple[Template, ...], list[Difference]] = {(): []}  # so that a template's differences stand together
    for revision, own in sorted(found.values(), key=lambda entry: get_args(Subject).index(entry[0].section)):
        is_named = revision.section == "templates" or len(own) < in_use
        templates = tuple(pair.latest for pair in own if is_named)
        groups.setdefault(templates, []).append(Difference(revision, templates, _may_vary(revision, own)))
    listed = [difference for group in groups.values() for difference in group]
    return Differences(
        [difference for difference in listed if difference.revision.is_certain],
        [difference for difference in listed if not difference.revision.is_certain],
        like_costs(pair_up_costs(releases)),
        _limit(before, after),
    )


def wanted_texts(listed: Sequence[Difference]) -> list[bytes]:
    """Return the digests of the texts that help to show these differences."""
    parts = [part for revision, *_ in listed for part in (revision.old, revision.new) if part]
    named = [template for difference in listed for template in difference.templates]
    parts += [block for template in named for block in template.samples[0].instructions[:1]]
    return list({part.item.digest for part in parts})


def _of_templates(pairs: Sequence[Pair], before: SentOpenings, after: SentOpenings) -> Iterator[tuple[Pair, Revision]]:
    """Yield the templates that only one release has sent."""
    for pair in pairs:
        if not pair.is_in_both:
            own, other = (after, before) if pair.new.openings else (before, after)
            is_overdue = pair.latest.is_overdue(Template(own.known), Template(other.known))
            is_certain = is_overdue and other.has_settings and not (other.has_gaps or pair.old.kin or pair.new.kin)
            yield pair, Revision("templates", "added" if pair.new.openings else "removed", is_certain=is_certain)


def _may_vary(revision: Revision, pairs: Sequence[Pair]) -> bool:
    """Whether a change rests on single conversations, and two conversations of one release could differ in this way."""
    is_new_value = bool(revision.before) and set(revision.before).isdisjoint(revision.after)
    is_of_the_release = is_new_value or revision.how in ("volatile", "steady")
    return revision.is_certain and not is_of_the_release and all(pair.conversations < 2 for pair in pairs)


def _with_less_known(revision: Revision, pair: Pair) -> Revision:
    """Allow for what 0.2.0 and earlier did not store: a text's clauses, and which of them hold a clock."""
    may_be_a_clock = (
        revision.section == "instructions"
        and bool(revision.hunks)
        and any(template.always != template.ever for template in pair)
    )
    return revision._replace(hunks=(), is_certain=revision.is_certain and not may_be_a_clock)


def _limit(before: SentOpenings, after: SentOpenings) -> str:
    if not (before.has_settings and after.has_settings):
        return (
            "An earlier version of prefixwatch served one of the two. "
            "It recorded no settings, no markers and no costs by turn, so those may differ too."
        )
    if any(release.has_gaps or any(opening.stands_in for opening in release.known) for release in (before, after)):
        return "There were too many different prompts to keep them all, so a change to a rare one may be missing."
    return ""


def _first(names: list[str], most: int) -> list[str]:
    return [*names[:most], f"{len(names) - most:,} more"] if names[most:] else names


def _describe(revision: Revision) -> str:
    if revision.section == "templates":
        return f"This template, which {'the earlier' if revision.how == 'added' else 'this'} release has not sent"
    if revision.before:
        unset = "none" if revision.section == "markers" else "the default"
        before, after = (
            " or ".join(_first([value or unset for value in values], _VALUES))
            for values in (revision.before, revision.after)
        )
        subject = {"model": "The model", "markers": f"The cache markers in the {revision.name}"}
        return f"{subject.get(revision.section, f'The setting {revision.name}')}, from {before} to {after}"
    if revision.how == "moved":
        return f"The tool {revision.name}, to another place in the list"
    parts = [part for part in (revision.old, revision.new) if part]
    if not parts:
        return f"The order of the tools, which {'now' if revision.how == 'volatile' else 'no longer'} varies"
    subject_name = (
        f"The tool {revision.name}" if revision.section == "tools" else f"Block {revision.number} of the instructions"
    )
    return f"{subject_name}, {_about_text(revision, parts)}"


def _about_text(revision: Revision, parts: Sequence[OpeningPart]) -> str:
    if revision.how in ("volatile", "steady"):
        return f"which {'now' if revision.how == 'volatile' else 'no longer'} varies from one request to another"
    if revision.how == "varied":
        return "in a place that may vary between conversations"
    if revision.how == "dated":
        return "in a value that may be a time, a date or a generated id"
    before, after = parts[0].item.tokens, parts[-1].item.tokens
    return plural(after, "token") if before == after else f"from {before:,} to {plural(after, 'token')}"


def _name_template(template: Template, texts: Mapping[bytes, str]) -> str:
    """Return words by which a reader knows a template."""
    tools, instructions = template.samples[0].tools, template.samples[0].instructions
    first_text = texts.get(instructions[0].item.digest, "") if instructions else ""
    names, start = [tool.item.name for tool in tools], visible(" ".join(first_text[:200].split()))
    facts = [
        f"“{start[:60]}{'…' * (len(start) > 60)}”" if start else "",
        f"{plural(sum(block.item.tokens for block in instructions), 'token')} of instructions"
        if instructions
        else "no instructions",
        f"tools {', '.join(names)}" if 0 < len(names) <= _TOOLS_NAMED else plural(len(names), "tool") * bool(names),
        " or ".join(template.models),
    ]
    return " · ".join(filter(None, facts))


def _cost_change(costs: LikeCosts) -> str:
    """Say by how much the cost of a turn has changed. Empty unless the traffic shows a change."""
    if (ratio := costs.ratio) is None:
        return ""
    if ratio >= 1.95:
        return f"{ratio:,.1f}".removesuffix(".0") + " times as much"
    return f"{ratio - 1:.0%} more" if ratio > 1 else f"{min(0.99, 1 - ratio):.0%} less"


def describe_costs(costs: LikeCosts) -> tuple[str, str, str]:
    """Return a sentence in three pieces, of which the middle one is the change, if the traffic shows one."""
    before = dollars(costs.before_usd) + ("" if costs.previous_model == costs.model else f" on {costs.previous_model}")
    amounts = f": {dollars(costs.after_usd)} against {before}, over {plural(costs.turns, 'like turn')}."
    if change := _cost_change(costs):
        return f"On {costs.model}, a turn costs ", change, amounts
    if costs.margin_usd is None or costs.differs:
        return f"On {costs.model}, there are too few conversations to tell a change in cost from chance", "", amounts
    return f"On {costs.model}, the traffic shows no change in the cost of a turn", "", amounts
