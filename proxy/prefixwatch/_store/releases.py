"""Each release's totals over its whole life, and what it is compared with other releases by.

In a release's table, "turns" is a total, "bust tools added/turns" a problem's total, and "=last" a plain value.

The first release of prefixwatch kept only these totals, and none by time. What is also counted by time is therefore
added to a second table. The difference between the two is the release's undated turns.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Finding, Turn
from prefixwatch._report.tallies import Counted, Labels, Tally
from prefixwatch._report.totals import Problem, Totals, add_to, count_loss, problems_of
from prefixwatch._store import codec
from prefixwatch._store import operations as op
from prefixwatch._store.keys import RELEASE_TTL, key
from prefixwatch._text.strings import label

Name = tuple[str, str]  # the agent and the release

RELEASES = 1000
REVIEWS = 100
MODELS = 16


class Occurrences(Struct):
    totals: Totals
    example: str = ""  # the address of the latest such turn


class Release(Struct):
    agent: str
    release: str
    first_seen: float
    last_seen: float
    totals: Totals
    problems: dict[Problem, Occurrences]
    follows: str | None  # the agent's release that had served last when this one began
    dated_turns: int

    @classmethod
    def stored(cls, name: bytes, table: dict[bytes, bytes]) -> "Release":
        agent, release = name.decode().split("\n")
        totals, problems = _parsed(table)
        last, follows = float(table[b"=last"]), table.get(b"=follows", b"").decode() or None
        first, dated = float(table.get(b"=first", last)), int(table.get(b"=dated", 0))
        return cls(agent, release, first, last, totals, problems, follows, dated)

    @property
    def name(self) -> Name:
        return self.agent, self.release


class Details(NamedTuple):
    """What is read only for the releases that are compared."""

    openings: list[Layout]
    reviews: list[Finding]
    models: list[str]

    @classmethod
    def stored(cls, openings: dict[bytes, bytes], reviews: list[bytes], models: list[bytes]) -> "Details":
        findings = []
        for one in reviews:
            with suppress(ValueError):  # a later release's rule
                findings.append(codec.decode(one, Finding))
        layouts = [codec.decode(one, Layout) for one in openings.values()]
        one_of_each_kind = list({finding.kind: finding for finding in findings}.values())
        return cls(layouts, one_of_each_kind, sorted(name.decode() for name in models))


def release_writes(counted: Counted, latest: Mapping[str, str]) -> Iterator[op.Operation]:
    """`latest` holds the release that each agent had before these turns, where a new one may be among them."""
    groups: defaultdict[Name, list[tuple[Turn, Tally]]] = defaultdict(list)
    starts: dict[Name, dict[bytes, bytes]] = {}
    latest = dict(latest)
    for turn, tally in counted:
        name = (turn.agent, turn.release)
        if name not in starts:
            starts[name] = {b"=first": b"%f" % turn.time, b"=follows": latest.get(turn.agent, "").encode()}
        groups[name].append((turn, tally))
        latest[turn.agent] = turn.release
    for name, group in groups.items():
        yield from _writes_for(name, group, starts[name])
    if groups:
        scores = {"\n".join(name).encode(): group[-1][0].time for name, group in groups.items()}
        yield op.Rank(key("releases"), scores, RELEASES, RELEASE_TTL)


def _writes_for(name: Name, counted: Counted, start: dict[bytes, bytes]) -> Iterator[op.Operation]:
    turns = [turn for turn, _ in counted]
    totals: Totals = Counter()
    problems: defaultdict[str, Totals] = defaultdict(Counter)
    values = {b"=last": b"%f" % turns[-1].time}
    for turn, tally in counted:
        add_to(totals, tally.totals)
        for problem, loss in problems_of(turn) if tally.labels.problems else ():
            added = problems[codec.NEWER_TOTAL * (problem.subject in codec.NEWER_VALUES) + problem.label]
            added["turns"] += 1
            count_loss(loss, added)
            values[f"={problem.label}".encode()] = turn.address.encode()
    totals.update({f"{problem}/{field}": n for problem, added in problems.items() for field, n in added.items()})
    amounts = codec.encode_totals(totals)
    for table, more in ((key("d", *name), {}), (key("r", *name), {b"=dated": len(turns)})):
        yield op.PutFields(table, start, RELEASE_TTL, overwrite=False)
        yield op.AddFields(table, more | amounts, RELEASE_TTL)
        yield op.PutFields(table, values, RELEASE_TTL)
    if reviews := {codec.encode(one): turn.time for turn in turns for one in turn.findings if one.rule == "review"}:
        yield op.Rank(key("v", *name), reviews, REVIEWS, RELEASE_TTL)
    if models := {label(turn.model, 200).encode(): turn.time for turn in turns if turn.model and not turn.failed}:
        yield op.Rank(key("m", *name), models, MODELS, RELEASE_TTL)


def undated_tallies(release: Release, dated: dict[bytes, bytes]) -> list[Tally]:
    """They are counted at the last moment at which they can have been sent."""
    if release.dated_turns and b"=first" not in dated:
        return []  # the second table was evicted
    totals, problems = _parsed(dated)
    rest, last = release.totals - totals, release.last_seen
    if float(dated.get(b"=last", 0)) >= last:  # no old replica has served the release since a new one did
        last = float(dated[b"=first"])

    def tally(share: Totals, problems: Sequence[Problem] = (), example: str = "") -> Tally:
        labels = Labels(release.agent, release.release, problems=tuple(problems))
        marked = {"turns": 0, **share, "undated": share["turns"], "undated_cost": share["cost"]}
        return Tally(labels, marked, release.first_seen, last, example)

    found = []
    for problem, all_time in sorted(release.problems.items(), key=lambda pair: not pair[0].is_loss):
        own = all_time.totals - problems.get(problem, Occurrences(Counter())).totals
        own["bust"] = own["turns"] if problem.kind == "bust" else 0
        if share := own & rest:
            found.append(tally(share, [problem], all_time.example))
            rest -= share
    return [*found, tally(rest)] if rest else found


def _parsed(table: dict[bytes, bytes]) -> tuple[Totals, dict[Problem, Occurrences]]:
    totals: Totals = Counter()
    problems: dict[Problem, Occurrences] = {}
    for field, amount in codec.decode_totals(table).items():
        of_problem, _, total = field.rpartition("/")
        if not of_problem:
            totals[total] = amount
        elif problem := Problem.named(of_problem):
            example = table.get(f"={of_problem}".encode(), b"").decode()
            problems.setdefault(problem, Occurrences(Counter(), example)).totals[total] = amount
    return totals, problems
