"""How large a prompt is in the provider's own tokens, before the provider has said."""

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._model.trace import Trace

# No tokenizer is this far from o200k. A count outside these bounds includes something that the body does not show.
_PLAUSIBLE = (0.5, 2.5)
_MEMORY = 0.9  # how much of its influence the evidence so far keeps when a new count arrives
_SURPLUS_SECONDS = 3600
_LIKELY_ERROR = 1.25


class Ratio(Struct, frozen=True):
    """What a replica has learned of how one model counts. It starts from a ratio of 1, which is soon outweighed."""

    reported: float = 20.0
    weight: float = 20.0
    surplus: int = 0  # the most by which a recent prompt was larger than its weight explains
    surplus_time: float = 0.0
    hidden: float = (
        0  # the most by which any prompt was larger than any tokenizer explains, as with a file behind a URL
    )

    def estimate(self, weight: int, base: Trace | None) -> int:
        """The size that was reported for `base` plus an estimate of the difference, or an estimate of the whole."""
        size, known = (base.size, base.weight) if base else (0, 0)
        return max(0, size + round((weight - known) * self.reported / self.weight))

    def generous(self, weight: int) -> float:
        """A size that the estimate is unlikely to pass, whichever turn proves to be the parent."""
        return weight * _LIKELY_ERROR * self.reported / self.weight + self.surplus

    def at_most(self, weight: int) -> float:
        """A size that the estimate cannot pass, if this replica saw the parent's reply."""
        return weight * _PLAUSIBLE[1] + self.hidden

    def after(self, trace: Trace, base: Trace | None, now: float) -> "Ratio":
        """With one more count that the provider reported. `base` is the turn that the estimate was built on."""
        ratio = replace(self, hidden=max(self.hidden, trace.size - _PLAUSIBLE[1] * trace.weight))
        reported, weight = trace.size - (base.size if base else 0), trace.weight - (base.weight if base else 0)
        if (trace.whole or base) and weight > 0 and _PLAUSIBLE[0] <= reported / weight <= _PLAUSIBLE[1]:
            ratio = replace(ratio, reported=_MEMORY * self.reported + reported, weight=_MEMORY * self.weight + weight)
        surplus = trace.size - ratio.estimate(trace.weight, None)
        if surplus > self.surplus or now - self.surplus_time > _SURPLUS_SECONDS:
            ratio = replace(ratio, surplus=max(0, surplus), surplus_time=now)
        return ratio


def covers(reported: int, weight: int) -> bool:
    """Whether a reported count can be that of the whole prompt. Some servers report only what they computed."""
    return reported >= _PLAUSIBLE[0] * weight
