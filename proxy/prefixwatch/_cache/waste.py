"""How much of what a turn failed to read could have been saved, and so is waste."""

from math import inf

from msgspec import Struct

from prefixwatch._cache.bill import Bill
from prefixwatch._cache.outcome import Forecast
from prefixwatch._cache.plans import Charge, Use, excess_of
from prefixwatch._cache.sharing import WORTH_MOVING, Sharing
from prefixwatch._cache.simulator import tolerance
from prefixwatch._model.reply import Usage
from prefixwatch._model.turn import NANO, Plan, Reason, Waste

_HOUR = 3600  # how long a cache that states no lifetime, or only an upper bound, is trusted to keep shared text
_SAME_MARKER = 0.05  # an estimate this near to what the provider cached is taken to be that


class Missed(Struct, frozen=True):
    """Text that had been sent before, and was not read from the cache."""

    tokens: int = 0
    pause: float = inf
    certain: bool = False  # it is waste whichever markers and lifetime suit the agent
    waste: Waste | None = None
    plan: Plan | None = None  # where the turn alone shows it


def missed_of_parent(expected: Forecast, reason: Reason | None, lost: int, gone: int, read: int | None) -> Missed:
    """`lost` is by comparison with the parent's prompt, of which `gone` tokens were not sent again."""
    profile, before, pause = expected.profile, expected.if_failed, expected.pause
    if gone >= WORTH_MOVING:
        lost = min(lost, max(0, (expected.reusable or 0) - gone - (expected.shared if read is None else read)))
    lifetime = (before and before.lifetime) or inf
    if profile.breakpoints != "none":
        return Missed(lost, pause, certain=pause <= lifetime and reason != "no_breakpoint")
    if pause <= lifetime or (read and reason != "expired"):
        return Missed(lost, pause, certain=True)
    # The longer lifetime is free here, and is the default, so it helps only a request that chose the shorter one.
    helps = expected.chose_lifetime and pause <= (profile.long_lifetime or 0)
    return Missed(lost if helps else 0, pause, certain=True, plan=Plan("all", long=helps))


def missed_of_others(expected: Forecast, sharing: Sharing, ratio: float, read: int) -> Missed:
    """For a turn with no parent. `ratio` is the provider's tokens for each unit of weight."""
    profile, waste, pause = expected.profile, sharing.obstacle, sharing.pause

    def readable(weight: float) -> int:
        tokens = round(weight * ratio) // profile.granularity * profile.granularity
        return tokens if tokens >= profile.minimum else 0

    if waste is None:
        return Missed(pause=pause)
    if waste.kind == "parallel":
        missed = readable(sharing.in_front) - read
    elif waste.kind in ("displaced", "tool_order") and profile.breakpoints == "none":
        missed = readable(sharing.reusable) - max(read, readable(sharing.in_front))
    else:
        missed = readable(sharing.reusable) - read
    too_late = profile.breakpoints == "none" and pause > min(expected.if_processed.lifetime or _HOUR, _HOUR)
    if too_late or missed < max(WORTH_MOVING, tolerance(profile, read + missed)):
        return Missed(pause=pause)
    return Missed(missed, pause, certain=profile.breakpoints == "none" or waste.kind == "parallel", waste=waste)


def fixed_tokens(expected: Forecast, sharing: Sharing | None, ratio: float, usage: Usage) -> int:
    """The text that the conversation shares with others. Until the sample shows some, the request's own marks say."""
    if expected.if_failed and expected.if_failed.fixed:
        return expected.if_failed.fixed
    seen = round(sharing.fixed * ratio) if sharing else 0
    fixed = seen if seen >= max(expected.profile.minimum, WORTH_MOVING) else round(expected.front * ratio)
    cached = (usage.cache_read or 0) + (usage.cache_write or 0)
    return cached if abs(fixed - cached) <= _SAME_MARKER * cached and cached < (usage.input or 0) * 0.99 else fixed


def charge_for(expected: Forecast, usage: Usage, bill: Bill, missed: Missed, fixed: int, priced_usd: float) -> Charge:
    """For a cache that needs markers. `priced_usd` is the part of the bill that is booked as waste already."""
    profile, size, read, written = expected.profile, usage.input or 0, usage.cache_read or 0, usage.cache_write or 0
    long = bool(usage.long_write) or (expected.if_processed.lifetime or 0) >= (profile.long_lifetime or inf)
    use = Use(profile, size, read, written, min(missed.tokens, size - read), fixed, missed.pause, long)
    is_open, first_write = bool(missed.tokens) and not missed.certain, expected.reusable is None and written > 0
    excess = excess_of(use, bill.nominal_input_usd - priced_usd, bill.rates)
    paid = round(bill.nominal_input_usd * NANO)
    return Charge(use, paid, excess, is_open, returns=not first_write, may_reveal=is_open or long or first_write)
