"""The report that `check`, `run` and `demo` print. Users' text goes in as `Text`, which Rich does not interpret."""

from collections import Counter
from typing import get_args

from msgspec import Struct, field
from rich.console import Console
from rich.text import Text

from prefixwatch._cache import advice
from prefixwatch._lineage.revisions import Revision
from prefixwatch._model.turn import Change, Finding, Turn, Verdict
from prefixwatch._report.totals import Problem, Totals, count, count_loss, figures, is_heavy, lost_usd, problems_of
from prefixwatch._report.wording import UNKNOWN, dollars, payback, percent, plural, problem_advice, problem_title
from prefixwatch._text.excerpt import split_excerpts
from prefixwatch._text.strings import visible

_LIMITS = ("item", "cap", "window", "budget", "bounds")


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Group(Struct):
    example: Turn
    where: str
    totals: Totals = field(default_factory=Counter)
    fails: bool = False


class Report:
    def __init__(self) -> None:
        self._totals: Totals = Counter()
        self._conversations: set[str] = set()
        self._groups: dict[tuple[str, str, Problem], _Group] = {}
        self._reviews: dict[str | None, Finding] = {}
        self._notes: Counter[str] = Counter()
        self._comparison: list[tuple[Revision, tuple[str, str] | None]] | None = None

    @property
    def turns(self) -> int:
        return self._totals["turns"]

    @property
    def judged(self) -> bool:
        return self.turns > self._totals["unknown"]

    @property
    def failed(self) -> bool:
        return any(group.fails for group in self._groups.values())

    @property
    def busted(self) -> bool:
        return any(group.fails and key[2].kind in ("bust", "opening") for key, group in self._groups.items())

    def add(self, turn: Turn, where: str = "") -> None:
        count(turn, self._totals)
        self._conversations.add(turn.conversation)
        self._notes.update(advice.NOTES[note] for note in turn.notes)
        for finding in turn.findings:
            if finding.rule == "review":
                self._reviews.setdefault(finding.kind, finding)
        for problem, loss in problems_of(turn):
            group = self._groups.setdefault((turn.agent, turn.release, problem), _Group(turn, where))
            group.totals["turns"] += 1
            count_loss(loss, group.totals)
            if _fails(problem, turn) and not group.fails:
                group.example, group.where, group.fails = turn, where, True

    def compare(self, revisions: list[tuple[Revision, tuple[str, str] | None]], known_kinds: set[str | None]) -> None:
        self._comparison = revisions
        self._reviews = {kind: finding for kind, finding in self._reviews.items() if kind not in known_kinds}

    def print(self, out: Console) -> None:
        if not self.turns:
            out.print("prefixwatch: no turns went through the proxy.")
            return
        self._print_summary(out)
        self._print_problems(out)
        self.print_comparison(out)
        for note, turns in self._notes.items():
            out.print(Text(f"\nnote  {note} ({plural(turns, 'turn')})", "dim"))

    def print_conclusion(self, out: Console) -> None:
        if self.failed:
            out.print(Text("\nFailed.", "bold red"))
        elif unjudged := self._totals["unknown"]:
            out.print(Text(f"\nPassed, but {plural(unjudged, 'turn')} could not be judged.", "bold yellow"))
        else:
            out.print(Text("\nClean.", "bold green"))

    def _print_summary(self, out: Console) -> None:
        totals, shown = self._totals, figures(self._totals)
        verdicts = ", ".join(f"{totals[verdict]:,} {verdict}" for verdict in get_args(Verdict) if totals[verdict])
        out.print(
            Text(
                f"{plural(self.turns, 'turn')} in {plural(len(self._conversations), 'conversation')}: {verdicts}",
                "bold",
            )
        )
        stability, read_ratio = percent(shown["prefix_stability"]), percent(shown["cache_read_ratio"])
        lost = _loss(totals) if self.judged else UNKNOWN
        share = f", {percent(shown['waste_share'])} of the input bill" if shown["waste_share"] else ""
        out.print(f"Prefix stability {stability}, cache read ratio {read_ratio}, lost {lost}{share}")

    def _print_problems(self, out: Console) -> None:
        ranked = sorted(self._groups.items(), key=lambda pair: (not pair[1].fails, -pair[1].totals["lost_tokens"]))
        for (agent, release, problem), group in ranked:
            if problem.subject == "review" and not group.fails:
                continue  # each kind is listed once, below
            mark = ("FAIL", "bold red") if group.fails else ("warn", "yellow")
            lost = f", lost {_loss(group.totals)}" if group.totals["lost_tokens"] else ""
            facts = f"  {agent} {release}: {plural(group.totals['turns'], 'turn')}{lost}"
            out.print(Text.assemble("\n", mark, "  ", (problem_title(problem), "bold"), facts))
            for line in _details(problem, group):
                _indented(out, line)

    def print_comparison(self, out: Console) -> None:
        if self._comparison is not None:
            out.print(
                Text(f"\nThe prompt {'differs from' if self._comparison else 'is the same as'} the baseline's.", "bold")
            )
            for revision, excerpts in self._comparison:
                _indented(out, Text(f"{revision.section}: {revision.name or 'a block'} {revision.how}"))
                for line in _diff(*excerpts) if excerpts else ():
                    _indented(out, line)
        if self._reviews:
            out.print(Text("\nNew kinds of large item, to review:", "bold"))
            for kind, finding in self._reviews.items():
                _indented(out, Text(f"{kind}: {finding.tokens:,} tokens at {finding.path}"))


def _fails(problem: Problem, turn: Turn) -> bool:
    if problem.kind == "rule":
        return problem.subject in _LIMITS or problem.detail in ("refused", "would_refuse")
    return problem.kind in ("bust", "opening") and is_heavy(turn)


def _loss(totals: Totals) -> str:
    usd = lost_usd(totals)
    return f"{totals['lost_tokens']:,} tokens ({'price unknown' if usd is None else dollars(usd)})"


def _indented(out: Console, line: Text) -> None:
    out.print(Text("      ") + line)


def _details(problem: Problem, group: _Group) -> list[Text]:
    turn = group.example
    lines = [Text(visible(group.where), "dim")] if group.where else []
    for change in turn.diagnosed if problem.kind in ("bust", "opening") else ():
        lines += _change(change)
    fix = problem_advice(problem, turn)
    return [*lines, Text(fix if problem.kind == "rule" else f"Fix: {fix}")]


def _change(change: Change) -> list[Text]:
    name = f" ({change.name})" if change.name else ""
    offset = f", character {change.offset:,}" if change.offset else ""
    lines = [Text(f"{change.section}: {change.cause} at {change.path}{name}{offset}")]
    if change.before is not None and change.after is not None:
        lines += _diff(change.before, change.after)
    return [*lines, Text(payback(change))] if change.saved_tokens else lines


def _diff(before: str, after: str) -> list[Text]:
    sides = zip(("- ", "+ "), ("red", "green"), split_excerpts(before, after), strict=True)
    return [
        Text.assemble((sign, colour), (lead, "dim"), (changed, f"bold reverse {colour}"), (rest, "dim"))
        for sign, colour, (lead, changed, rest) in sides
        if lead or changed or rest
    ]
