"""Which markers and which lifetime suit an agent's traffic.

A write costs more than plain input, and pays only if it is read in time. No single turn can show whether it does. So
each turn is also billed under each plan, and the agent's waste is what it has paid above the cheapest of those totals.
"""

from collections.abc import Mapping
from math import inf

from msgspec import Struct

from prefixwatch._cache.prices import Prices
from prefixwatch._cache.profiles import Profile
from prefixwatch._model.reply import Usage
from prefixwatch._model.turn import NANO, Plan, WasteKind

# Of two plans that cost the same, the earlier is chosen.
PLANS = (Plan("all"), Plan("none"), Plan("fixed"), Plan("all", long=True), Plan("fixed", long=True))

# A plan that writes less always looks cheaper at first, before the reads have come. These say when to believe it.
_TURNS_WITHOUT_A_READ = 4
_RETURNS_WITHOUT_A_PAUSE = 8
_SHARE_OF_THE_BILL = 0.02


class Use(Struct, frozen=True):
    """One turn's use of the cache, in the provider's tokens."""

    profile: Profile
    size: int
    read: int
    written: int
    missed: int  # sent before and not read, whatever the reason
    fixed: int  # in common with the agent's other conversations
    pause: float  # since what it read or missed was last sent
    long: bool  # whether it asked for the longer lifetime

    def lifetime(self, *, long: bool) -> float:
        return (long and self.profile.long_lifetime) or self.profile.lifetime or inf

    def under(self, plan: Plan) -> Usage:
        """What the provider would have reported, had the prompt been well written and marked like this."""
        marked = self._cacheable({"all": self.size, "fixed": min(self.fixed, self.size), "none": 0}[plan.marks])
        if self.pause <= self.lifetime(long=plan.long):
            held = self.read + self.missed
        else:  # another conversation has kept alive what was read, unless the longer lifetime did
            held = self.read if plan.long >= self.long else 0
        read = self._cacheable(min(marked, held))
        return Usage(self.size, read, marked - read)

    def _cacheable(self, tokens: int) -> int:
        return tokens if tokens >= self.profile.minimum else 0


class Charge(Struct, frozen=True):
    """What one turn adds to its agent's `Standing`. Sums are in billionths of a dollar."""

    use: Use
    bill: int
    excess: Mapping[Plan, int]
    open: bool  # whether the loss from what it missed is still to be priced
    returns: bool  # false for a first turn that writes, which says nothing yet of the pauses to come
    may_reveal: bool  # whether the standing could show waste on this turn


class Standing(Struct, frozen=True):
    turns: int
    returns: int
    bill: int
    excess: Mapping[Plan, int]  # what the agent has paid above each plan, beside the losses that were priced at once
    booked: int  # how much of that has been reported
    unread_since: float | None  # when a plan that writes less became the cheapest


class Choice(Struct, frozen=True):
    plan: Plan  # the cheapest that can be believed
    total: int  # the waste so far, if this turn shows its kind; otherwise 0
    kind: WasteKind | None  # None when the waste is what the turn missed
    unread_since: float | None


def excess_of(use: Use, paid_usd: float, rates: Prices) -> dict[Plan, int]:
    offered = (plan for plan in PLANS if not plan.long or (use.profile.long_lifetime and rates.cache_write_1h))
    costs = {plan: rates.with_long_writes(plan.long).input_cost(use.under(plan)) or 0 for plan in offered}
    return {plan: round((paid_usd - cost) * NANO) for plan, cost in costs.items()}


def choose(standing: Standing, charge: Charge, now: float) -> Choice:
    plans = sorted(charge.excess, key=lambda plan: -standing.excess[plan])
    writing_less_leads = plans[0].marks != "all" and standing.excess[plans[0]] > 0
    since = (standing.unread_since or now) if writing_less_leads else None
    best = next((plan for plan in plans if _is_believed(plan, standing, charge, now - (since or now))), None)
    if best is None:
        return Choice(Plan("all", charge.use.long), 0, None, since)
    kind = _saves_by(best, charge)
    shows = kind or _reads_more(best, charge)
    total = max(0, standing.excess[best]) if shows else 0
    outlasted = charge.use.pause > charge.use.lifetime(long=True)  # so the longer lifetime is no advice for this turn
    return Choice(Plan(best.marks) if outlasted and not kind else best, total, kind, since)


def _reads_more(plan: Plan, charge: Charge) -> bool:
    return charge.open and (charge.use.under(plan).cache_read or 0) > charge.use.read


def _saves_by(plan: Plan, charge: Charge) -> WasteKind | None:
    """How the plan would have made this turn's writes cheaper, where it would not have read more."""
    use, ideal = charge.use, charge.use.under(plan)
    if _reads_more(plan, charge):
        return None
    if use.written and (ideal.cache_read or 0) + (ideal.cache_write or 0) < use.read + use.written:
        return "unread_writes"
    return "needless_lifetime" if use.long and not plan.long else None


def _is_believed(plan: Plan, standing: Standing, charge: Charge, lead_seconds: float) -> bool:
    use, kind = charge.use, _saves_by(plan, charge)
    if kind is None:
        return True
    if standing.excess[plan] < _SHARE_OF_THE_BILL * standing.bill:
        return False
    if kind == "needless_lifetime":
        return standing.returns >= _RETURNS_WITHOUT_A_PAUSE
    if charge.open and use.pause > use.lifetime(long=True):
        return True  # the last write has expired unread, and would have under any plan
    return standing.turns >= _TURNS_WITHOUT_A_READ and lead_seconds > use.lifetime(long=use.long or charge.open)
