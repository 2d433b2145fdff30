"""Works out what a turn failed to read from the cache, and how much of that a fix is sure to save.

The rest may be waste too. That depends on the agent's other turns, and is left to `plans.py`.
"""

from math import ceil, inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import MarkedCache, trusted
from prefixwatch._cache.forecast import Forecast
from prefixwatch._cache.plans import Reuse, bill_under_each_plan
from prefixwatch._cache.prices import Bill
from prefixwatch._cache.sharing import WORTH_MOVING, OpeningReuse, Sharing
from prefixwatch._model.reply import Usage
from prefixwatch._model.turn import NANO, Change, Plan, PlanTotals, Reason, Waste

_SAME_MARKER = 0.05  # an estimate this near to what the provider cached is taken to be that


class Billed(Struct, frozen=True):
    """A turn as the provider billed it, beside what was known of the cache beforehand."""

    expected: Forecast
    usage: Usage
    bill: Bill
    reason: Reason | None  # for its miss
    is_comparable: bool  # whether it has a verdict, and the cache figures of one pass over its whole prompt
    ratio: float  # the provider's tokens for each o200k token
    head: float  # the tokens of its tools and instructions, which other conversations can keep in the cache
    opening: OpeningReuse
    sharing: Sharing | None  # set for a turn that was compared with the agent's other conversations

    @property
    def read(self) -> int:
        return self.usage.cache_read or 0

    @property
    def cached(self) -> int:
        """The tokens that it read or wrote."""
        return self.read + (self.usage.cache_write or 0)

    @property
    def paid_for_writes(self) -> bool:
        return bool(self.expected.breakpoints) if self.usage.cache_write is None else self.usage.cache_write > 0

    def listed_loss(self, tokens: int) -> float | None:
        """Return the dollars lost by not reading so many tokens, or None if the model has no price."""
        return self.bill.prices.loss(tokens, written=self.paid_for_writes)

    def nominal_loss(self, tokens: int) -> float:
        """Return the same, at typical prices if the model has none."""
        return self.bill.nominal.loss(tokens, written=self.paid_for_writes) or 0


class Missed(NamedTuple):
    """Text that had been sent before, and was not read from the cache."""

    lost: int | None  # the tokens that the turn reports as paid for again, if that is known
    tokens: int = 0  # those that a fix could have read
    pause: float = inf  # since they were last sent
    waste: Waste | None = None  # why, if that text is another conversation's


class Loss(Struct, frozen=True):
    """What a turn is sure to have wasted, and its part of the sums that can show more."""

    tokens: int | None
    usd: float | None
    wasted: int  # in billionths of a dollar, at typical prices for a model that has none
    waste: Waste | None
    plan: Plan | None = None
    plan_totals: PlanTotals | None = None
    fixed_tokens: int = 0  # that its conversation has in common with the agent's others
    late_tokens: int = 0  # of the instructions that stand behind the messages


def missed_of_parent(expected: Forecast, lost: int | None, gone: int, read: int | None) -> Missed:
    """Return what a turn failed to read of its parent's prompt.

    `lost` is by comparison with the parent's prompt, of which `gone` tokens were not sent again.
    """
    tokens = lost or 0
    if gone >= WORTH_MOVING:
        tokens = min(tokens, max(0, (expected.reusable or 0) - gone - (expected.shared if read is None else read)))
    return Missed(lost, tokens, expected.pause)


def missed_of_others(turn: Billed, sharing: Sharing, *, opening_varies: bool) -> Missed:
    """Return what a turn failed to read of other conversations."""
    cache, waste, pause, read = turn.expected.cache, sharing.obstacle, sharing.pause, turn.read
    if waste and waste.kind in ("displaced", "tool_order", "unmarked") and sharing.reusable == sharing.fixed:
        pause = min(pause, turn.opening.pause)  # the sample has only first turns, and later ones send the text too
    # An opening that varies was thought to lose its tokens. The comparison knows better, and may find no loss.
    nothing = Missed(0 if opening_varies else None, pause=pause)
    if waste is None or (not cache.needs_markers and pause > trusted(turn.expected.if_processed.lifetime)):
        return nothing
    reusable, in_front = cache.cacheable(sharing.reusable * turn.ratio), cache.cacheable(sharing.in_front * turn.ratio)
    if waste.kind in ("parallel", "never_read"):
        missed = in_front - read
    elif waste.kind in ("displaced", "tool_order") and not (cache.needs_markers or waste.parallel):
        missed = reusable - max(read, in_front)
    else:
        missed = reusable - read
    if missed < max(WORTH_MOVING, cache.tolerance(read + missed)):
        return nothing
    # One expiry is no fault. The plans show whether a longer lifetime would pay.
    return nothing._replace(tokens=missed) if waste.kind == "short_lifetime" else Missed(missed, missed, pause, waste)


def loss_of(turn: Billed, missed: Missed, in_opening: int) -> Loss:
    """Return a turn's loss. If no more is known, it is the `in_opening` tokens behind a value that varies there."""
    certain = _certain_tokens(turn, missed)
    wasted_usd = min(turn.nominal_loss(in_opening if missed.lost is None else certain), turn.bill.nominal_input_usd)
    usd = None if missed.lost is None else turn.listed_loss(certain) if missed.lost else 0.0
    loss = Loss(missed.lost, usd, round(wasted_usd * NANO), missed.waste)
    if not turn.expected.cache.needs_markers:
        is_expired = turn.reason == "expired" and not missed.waste
        return replace(loss, plan=Plan("all", turn.expected.free_lifetime_helps)) if is_expired else loss
    if not turn.is_comparable:
        return loss

    fixed, (late, fixed_late) = _fixed_tokens(turn), _late_tokens(turn)
    if fixed_late:
        behind = Waste("late_instructions", "/instructions", parallel=bool(turn.sharing and turn.sharing.is_early))
        waste = replace(missed.waste, hides=behind) if missed.waste else behind
        loss = replace(loss, tokens=(missed.lost or 0) + fixed_late, usd=turn.listed_loss(certain), waste=waste)
    elif not (missed.waste or turn.reason):
        loss = replace(loss, waste=_below_minimum(turn))
    reuse = _reuse_of(turn, missed, fixed, late, fixed_late)
    plan_totals = bill_under_each_plan(turn.expected.cache, reuse, turn.bill, wasted_usd)
    return replace(loss, plan_totals=plan_totals, fixed_tokens=fixed, late_tokens=late)


def priced(change: Change, turn: Billed, turn_lost: int) -> Change:
    """Return a change with its price. A trim must pay back all that its turn lost, back to the last marker."""
    pays_after, read_price = None, turn.bill.nominal.cache_read
    if change.saved_tokens and read_price:
        lost_usd = turn.nominal_loss(max(change.lost_tokens, turn_lost))
        pays_after = max(1, ceil(lost_usd / (change.saved_tokens * read_price / 1e6)))
    return replace(change, lost_usd=turn.listed_loss(change.lost_tokens), pays_after_turns=pays_after)


def _certain_tokens(turn: Billed, missed: Missed) -> int:
    """Return how many of the missed tokens a fix would have saved at no cost, whatever the other turns are like."""
    expected, cache, opening = turn.expected, turn.expected.cache, turn.opening
    lifetime = trusted((expected.if_failed or expected.if_processed).lifetime)
    if not cache.needs_markers:
        # A read shows that the entry has outlived its lifetime, unless another conversation had sent what was read.
        is_own_read = opening.pause >= missed.pause or turn.read > turn.head
        shown_alive = turn.read and turn.reason != "expired" and is_own_read
        if missed.pause <= lifetime or shown_alive or expected.free_lifetime_helps:
            return missed.tokens
        in_head = max(0, cache.cacheable(turn.head) - turn.read)
        return min(missed.tokens, in_head) if opening.pause <= lifetime else 0
    if not turn.is_comparable:  # No plan can be billed for it, so hindsight will not add the rest.
        return missed.tokens
    if isinstance(cache, MarkedCache) and not expected.if_failed:
        lifetime = cache.renewal(lifetime)  # What conversations share is written once, and from then on only renewed.
    if missed.pause > lifetime or turn.reason == "no_breakpoint":
        return 0
    # Text that no marker covered would first have to be written, and that may not pay.
    return missed.tokens if turn.usage.cache_write is None else min(missed.tokens, turn.usage.cache_write)


def _fixed_tokens(turn: Billed) -> int:
    """Return the size of the text that the conversation shares with others.

    Until the sample shows some, the request's own markers say.
    """
    expected = turn.expected
    if expected.if_failed and expected.if_failed.fixed:
        return expected.if_failed.fixed
    seen = round(turn.sharing.fixed * turn.ratio) if turn.sharing else 0
    marked = round(expected.lasting_o200k_tokens * turn.ratio)
    fixed = seen if seen >= max(expected.profile.minimum, WORTH_MOVING) else marked
    reported = [turn.read] if expected.marks_the_end else [turn.cached, turn.read]
    return next((size for size in reported if abs(fixed - size) <= _SAME_MARKER * size), fixed)


def _late_tokens(turn: Billed) -> tuple[int, int]:
    """Return the size of the instructions that stand behind the messages, and of their part that stays the same."""
    o200k_tokens = turn.expected.late_o200k_tokens
    if not o200k_tokens:
        return 0, 0
    plain = (turn.usage.input or 0) - turn.cached
    late = plain if turn.cached and turn.expected.marks_the_end else min(plain, round(o200k_tokens * turn.ratio))
    fixed = round(late * turn.opening.fixed_late_o200k_tokens / o200k_tokens)
    return late, fixed if fixed >= WORTH_MOVING else 0


def _below_minimum(turn: Billed) -> Waste | None:
    """Return a finding for a marked prefix that recurs and is too short to cache, if lengthening it is realistic."""
    expected, minimum = turn.expected, turn.expected.profile.minimum
    recurs = turn.opening.pause <= trusted(expected.if_processed.lifetime)
    is_used = turn.read or (expected.if_failed and turn.usage.cache_write)
    is_near = minimum / 4 <= expected.lasting_o200k_tokens * turn.ratio < minimum
    return (
        Waste("below_minimum", minimum=minimum) if expected.has_markers and recurs and is_near and not is_used else None
    )


def _reuse_of(turn: Billed, missed: Missed, fixed: int, late: int, fixed_late: int) -> Reuse:
    """Return what a turn could have reused, on a cache that needs markers."""
    expected, size, before = turn.expected, turn.usage.input or 0, turn.expected.if_failed
    repeated = turn.read + missed.tokens
    was_partly_marked = before and not before.broken_by and (before.cached or fixed_late)
    unmarked = before.provider_tokens - before.cached if before else 0
    if was_partly_marked and (unmarked >= WORTH_MOVING or not expected.marks_the_end):
        repeated = max(repeated, expected.reusable or 0)  # what no marker covered, even if too little to make a miss
    asked_for_long = (expected.if_processed.lifetime or 0) >= (expected.profile.long_lifetime or inf)
    marks_fixed_text = turn.cached <= (1 + _SAME_MARKER) * fixed and not expected.marks_the_end
    marked = Plan("fixed" if marks_fixed_text else "all", asked_for_long or bool(turn.usage.long_write))
    # A first turn has been compared with the sample, which knows better what it could have read.
    is_explained = before is not None or repeated >= (1 - _SAME_MARKER) * fixed or not fixed
    # The first request with these instructions cannot show how much of them stays, but a fix would make it write them.
    moved_up = fixed_late if before or turn.opening.pause < inf else late
    return Reuse(
        size=size,
        cacheable=size - late + moved_up,
        read=turn.read,
        repeated=repeated + fixed_late,
        pause=missed.pause,
        fixed=fixed + moved_up,
        fixed_pause=turn.opening.pause if is_explained or fixed_late else inf,
        is_first=before is None,
        is_intact=bool(before and before.cached and not before.broken_by),
        sent_with=marked if expected.breakpoints else Plan("none"),
    )
