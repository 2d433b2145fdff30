"""The advice for one agent on one model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct

from prefixwatch._advisor.instructions import Fingerprint, Instructions
from prefixwatch._advisor.search import Bills, best_repairs
from prefixwatch._advisor.traffic import Observed
from prefixwatch._cache.plans import WORTH_ADVISING
from prefixwatch._cache.prices import TYPICAL
from prefixwatch._model.turn import NANO, Turn
from prefixwatch._policy.settings import Repairs
from prefixwatch._report.problems import Problem, cache_problem_of
from prefixwatch._report.summary import Summary
from prefixwatch._report.totals import loss_of

_LINES_SHOWN = 3
_MENDED = 0.75  # the share of a problem's waste that the repairs must save
_ANY_PATTERN = "."
_TOO_SHORT = Problem("waste", "below_minimum")  # Its fix is other text, and so has no price.


class Unrepaired(NamedTuple):
    problem: Problem
    turns: int
    wasted: float  # in dollars, at typical prices for a model that has none
    example: Turn


class Advice(Struct, frozen=True):
    """The repairs that pay, and what they leave. Sums are in dollars, at typical prices unless `priced`."""

    agent: str
    model: str
    turns: int
    priced: bool
    bill: float
    saving: float
    repairs: Repairs
    matched: Mapping[str, Sequence[str]]  # for each pattern, some of the lines that it matches
    mended: Set[Problem]
    unrepaired: Sequence[Unrepaired]
    saving_with_text: float | None  # set if a pattern would save more, and no text is kept to derive it from
    needs_more_time: bool  # caching less looks cheaper, but the traffic ends too soon to show that it is
    lacks_usage: bool  # its streams do not ask for their usage, so the bill is simulated

    @property
    def pays(self) -> bool:
        return self.saving > 0

    def mends(self, problem: Problem) -> bool:
        return self.pays and problem.root in self.mended


def largest_saving_first(advices: Iterable[Advice]) -> list[Advice]:
    return sorted(advices, key=lambda advice: (-advice.saving, -advice.bill))


def advise(traffic: Sequence[Observed], texts: Mapping[bytes, str], fingerprint: Fingerprint) -> Advice:
    """Work out the advice. `traffic` is in order of time, and `texts` has the instructions that are kept."""
    instructions = Instructions(traffic, texts, fingerprint)
    bills = Bills(traffic, instructions.without_lines)
    repairs, needs_more_time = best_repairs(bills, list(instructions.patterns))
    saving = max(0.0, bills.saving(repairs))
    saved = [before - after for before, after in zip(bills.simulated, bills.under(repairs), strict=True)]
    mended, unrepaired = _sort_out(Summary([observed.turn for observed in traffic]).turns, saved, bills.paid)
    turn = traffic[-1].turn
    return Advice(
        agent=turn.agent,
        model=turn.model or "",
        turns=len(traffic),
        priced=all(observed.priced for observed in traffic),
        bill=bills.paid,
        saving=saving,
        repairs=repairs,
        matched={pattern: instructions.patterns[pattern][-_LINES_SHOWN:] for pattern in repairs.move_lines},
        mended=mended,
        unrepaired=unrepaired,
        saving_with_text=_saving_with_text(traffic, instructions, saving),
        needs_more_time=needs_more_time,
        lacks_usage="usage_not_requested" in turn.notes,
    )


def _saving_with_text(traffic: Sequence[Observed], instructions: Instructions, saving: float) -> float | None:
    if not instructions.vary_unread:
        return None
    bills = Bills(traffic, instructions.without_volatile_values)
    repairs, _ = best_repairs(bills, [_ANY_PATTERN])
    more = bills.saving(repairs)
    return more if more - saving >= WORTH_ADVISING * bills.paid else None


def _wasted_by(turn: Turn) -> int:
    """Return the turn's waste. Without its usage, that is what its breaks should have lost."""
    if turn.tokens.input is not None or turn.change_pays:
        return turn.wasted
    tokens, usd = loss_of(turn)
    return round(((TYPICAL.loss(tokens, written=False) if usd is None else usd) or 0) * NANO)


def _sort_out(turns: Sequence[Turn], saved: Sequence[float], bill: float) -> tuple[set[Problem], list[Unrepaired]]:
    """Return the problems that the repairs mend, and those that they leave, costliest first.

    `saved` is what the repairs save on each turn.
    """
    wasted: Counter[Problem] = Counter()
    savings: Counter[Problem] = Counter()
    examples: dict[Problem, list[Turn]] = {}
    for turn, usd in zip(turns, saved, strict=True):
        if (amount := _wasted_by(turn)) and (found := cache_problem_of(turn)):
            problem = found.root
            wasted[problem] += amount
            savings[problem] += round(usd * NANO)
            examples.setdefault(problem, []).append(turn)
    too_short = [turn for turn in turns if cache_problem_of(turn) == _TOO_SHORT and not turn.wasted]
    unpriced = [Unrepaired(_TOO_SHORT, len(too_short), 0, too_short[-1])] if too_short else []
    mended = {problem for problem, amount in wasted.items() if savings[problem] >= _MENDED * amount}
    if wasted.total() / NANO - sum(saved) < WORTH_ADVISING * bill:
        return mended, unpriced
    return mended, [
        Unrepaired(problem, len(examples[problem]), amount / NANO, examples[problem][-1])
        for problem, amount in wasted.most_common()
        if problem not in mended
    ] + unpriced
