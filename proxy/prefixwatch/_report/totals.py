"""Turns added up, and what went wrong in them. The page, the API, the metrics and `check` all count this way."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

from prefixwatch._model.items import SECTIONS
from prefixwatch._model.turn import NANO, Action, Cause, Finding, Reason, Rule, Turn, WasteKind

Totals = Counter[str]
LOSSES = ("lost", "lost_tokens", "unpriced_tokens")  # the totals that `count_loss` adds to
_INTACT = ("append", "fork", "retry")


class Problem(NamedTuple):
    """What many turns have in common: one clock in a prompt is one problem."""

    kind: Literal["bust", "opening", "miss", "waste", "compaction", "rule", "failure"]
    subject: (
        str  # the section; for a miss its reason; for waste its kind; for a rule its name; for a failure the status
    )
    detail: str = ""  # the cause; for a rule its action
    item: str = ""  # for a rule, the kind of item that broke it, such as "result:read_file"

    @classmethod
    def of_finding(cls, finding: Finding) -> "Problem":
        """Kinds to review are many, and each is found only once, so together they are one problem."""
        return cls("rule", finding.rule, finding.action, (finding.rule != "review" and finding.kind) or "")

    @property
    def label(self) -> str:
        return " ".join(self[:3])

    @property
    def is_known(self) -> bool:
        """False for one that a later release stored."""
        return self.kind == "failure" or self.label in _PROBLEMS

    @property
    def is_loss(self) -> bool:
        return self.kind not in ("rule", "failure")

    @property
    def stops_turns(self) -> bool:
        return self.kind == "failure" or self.detail == "refused"

    @property
    def root(self) -> "Problem":
        """A clock that busts turns also spoils openings, and is still one problem."""
        return self._replace(kind="bust") if self.kind == "opening" else self

    @classmethod
    def named(cls, label: str) -> "Problem | None":
        """The problem with this label. None for one that only a later release knows."""
        return _PROBLEMS.get(label)


_PROBLEMS = {
    problem.label: problem
    for problem in (
        *(Problem(kind, *one) for kind in ("bust", "opening") for one in product(SECTIONS, get_args(Cause))),
        *(Problem("miss", reason) for reason in get_args(Reason)),
        *(Problem("waste", kind) for kind in get_args(WasteKind)),
        Problem("compaction", "messages"),
        *(Problem("rule", *one) for one in product(get_args(Rule), get_args(Action))),
    )
}


class Loss(NamedTuple):
    tokens: int = 0
    usd: float | None = None


def loss_of(turn: Turn) -> Loss:
    """What the turn paid for again: behind a bust, in a miss, or in text that it could have shared."""
    if turn.tokens.lost is None and turn.volatile_opening and not turn.refusal:
        return Loss(turn.volatile_opening.lost_tokens, turn.volatile_opening.lost_usd)
    return Loss(turn.tokens.lost or 0, turn.lost_usd)


def is_heavy(turn: Turn) -> bool:
    """Whether the turn lost enough for an alert, or for `check` to fail. One that was not billed goes by its breaks."""
    unbilled = turn.refusal or (turn.verdict == "bust" and turn.tokens.input is None)
    behind_breaks = max((change.lost_tokens for change in turn.changes), default=0) if unbilled else 0
    lost = turn.volatile_opening.lost_tokens if turn.volatile_opening and not turn.refusal else turn.tokens.lost or 0
    return max(lost, behind_breaks) >= turn.lost_tokens_floor


def problems_of(turn: Turn) -> Iterator[tuple[Problem, Loss]]:
    if change := turn.first_break:
        if "trim_pays" not in turn.notes:
            yield Problem("bust", change.section, change.cause), loss_of(turn)
    elif change := turn.volatile_opening:
        yield Problem("opening", change.section, change.cause), loss_of(turn)
    elif turn.waste and turn.waste.kind == "displaced" and turn.opening and turn.opening.suspect:
        yield Problem("opening", turn.opening.suspect, "volatile"), loss_of(turn)
    elif turn.waste:
        yield Problem("waste", turn.waste.kind), loss_of(turn)
    elif turn.verdict == "compaction":
        if turn.pattern == "repeated":
            yield Problem("compaction", "messages"), Loss()
    elif turn.reason:
        yield Problem("miss", turn.reason), loss_of(turn)
    for finding in turn.findings:
        if not finding.restates_bust:
            yield Problem.of_finding(finding), Loss()


def failure_of(turn: Turn) -> list[Problem]:
    """An error from the upstream. The operator should see it, though it is no fault of the prompt."""
    return [Problem("failure", str(turn.status))] if turn.failed else []


def count(turn: Turn, totals: Totals) -> None:
    totals["turns"] += 1
    totals[turn.verdict] += 1
    if turn.refusal:
        totals["refused"] += 1
    elif turn.failed:
        totals["failed"] += 1
        totals["failed_intact"] += turn.verdict in _INTACT
    if turn.tokens.input is not None and turn.tokens.cache_read is not None:
        totals["input"] += turn.tokens.input
        totals["cache_read"] += turn.tokens.cache_read
    if turn.cost_usd is not None:
        totals["priced"] += 1
        totals["cost"] += round(turn.cost_usd * NANO)
        totals["read_cost"] += turn.read_cost
    if turn.repaired:
        totals["repaired"] += 1
        if turn.cost_usd is not None:
            totals["repaired_priced"] += 1
            totals["repaired_cost"] += round(turn.cost_usd * NANO)
    if turn.input_bill:
        totals["input_bill"] += turn.input_bill
        totals["wasted"] += turn.wasted
    count_loss(loss_of(turn), totals)


def totals_of(turns: Iterable[Turn]) -> Totals:
    totals: Totals = Counter()
    for turn in turns:
        count(turn, totals)
    return totals


def add_to(totals: dict[str, int], more: dict[str, int]) -> None:
    """This is about twice as fast as `Counter.update`, and a view adds up thousands of tallies."""
    for name, amount in more.items():
        totals[name] = totals.get(name, 0) + amount


def count_loss(loss: Loss, totals: Totals) -> None:
    """A needless write loses money and no tokens."""
    if loss.tokens:
        totals["lost_tokens"] += loss.tokens
        if loss.usd is None:
            totals["unpriced_tokens"] += loss.tokens
    if loss.usd:
        totals["lost"] += round(loss.usd * NANO)


def unpriced_turns(totals: Totals) -> int:
    """Those that were billed, at a cost that is not known."""
    return max(0, totals["turns"] - totals["priced"] - totals["refused"] - totals["failed"])


def cost_usd(totals: Totals) -> float | None:
    return None if unpriced_turns(totals) and not totals["priced"] else totals["cost"] / NANO


def continuing(totals: Totals) -> int:
    """The turns that stability is a share of. A request that fails again and again is no sign of health."""
    return sum(totals[verdict] for verdict in _INTACT) - totals["failed_intact"] + totals["bust"]


def lost_usd(totals: Totals) -> float | None:
    """None when tokens were lost and none of them has a known price."""
    unknown = totals["lost_tokens"] and totals["unpriced_tokens"] == totals["lost_tokens"]
    return None if unknown and not totals["lost"] else totals["lost"] / NANO


def waste_share(totals: Totals) -> float | None:
    return min(1, totals["wasted"] / totals["input_bill"]) if totals["input_bill"] else None


def by_cost(totals: Totals) -> tuple[int, int, int]:
    """A key to sort by: money, then tokens where no price is known, then turns."""
    return totals["lost"], totals["lost_tokens"], totals["turns"]


def figures(totals: Totals) -> dict[str, Any]:
    carried, judged = continuing(totals), totals["turns"] > totals["unknown"]
    measured = (
        totals["input"]
        or totals["lost_tokens"]
        or totals["lost"]
        or totals["turns"] == totals["refused"] + totals["failed"]
    )
    return {
        "turns": totals["turns"],
        "busts": totals["bust"],
        "refusals": totals["refused"],
        "prefix_stability": 1 - totals["bust"] / carried if carried else None,
        "cache_read_ratio": totals["cache_read"] / totals["input"] if totals["input"] else None,
        "cost_per_turn_usd": totals["cost"] / NANO / totals["priced"] if totals["priced"] else None,
        "lost_tokens": totals["lost_tokens"],
        "lost_usd": lost_usd(totals) if judged and measured else None,
        "waste_share": waste_share(totals) if judged and measured else None,
    }
