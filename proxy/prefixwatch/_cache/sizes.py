"""How large a prompt is in the provider's own tokens, before the provider has said."""

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._model.trace import StoredTurn, Trace
from prefixwatch._model.turn import Ledger

# No tokenizer is this far from o200k. A count outside these bounds includes something that the body does not show.
_PLAUSIBLE = (0.5, 2.5)
_MEMORY = 0.9  # how much of its influence the evidence so far keeps when a new count arrives
_SURPLUS_SECONDS = 3600
LIKELY_ERROR = 1.25
_CREDIBLE_ERROR, _HIDDEN_TOKENS = 1.5, 4096  # a provider adds instructions of its own, such as those for its tools


class Size(Struct, frozen=True):
    """All that the limits need to know of a prompt."""

    provider_tokens: int  # estimated
    min_tokens: int  # what the provider is sure to count
    o200k_tokens: int
    min_o200k_tokens: int
    media: int
    base: Trace | None  # the turn whose reported size the estimate is built on
    whole: bool  # false when the provider holds history that we never saw
    ledger: Ledger


class Ratio(Struct, frozen=True):
    """What a replica has learned of how one model counts. It starts from a ratio of 1, which is soon outweighed."""

    reported: float = 20.0
    counted: float = 20.0  # the o200k tokens of the same text
    surplus: int = 0  # the most by which a recent prompt was larger than its o200k tokens explain
    surplus_time: float = 0.0
    hidden: float = 0  # the most by which a prompt was larger than any tokenizer explains, as with a linked file

    def estimate(self, o200k_tokens: int, media: int, base: Trace | None) -> int:
        """The size that was reported for `base` plus an estimate of the difference, or an estimate of the whole.

        The ratio is that of text. Media are in the provider's tokens already.
        """
        known = 0
        if base:
            known, o200k_tokens, media = base.provider_tokens, o200k_tokens - base.o200k_tokens, media - base.media
        return max(0, known + media + round((o200k_tokens - media) * self.reported / self.counted))

    def generous(self, o200k_tokens: int) -> float:
        """A size that the estimate is unlikely to pass, whichever turn proves to be the parent."""
        return o200k_tokens * LIKELY_ERROR * self.reported / self.counted + self.surplus

    def at_most(self, o200k_tokens: int) -> float:
        """A size that the estimate cannot pass, if this replica saw the parent's reply."""
        return most_tokens(o200k_tokens) + self.hidden

    def after(self, trace: Trace, base: Trace | None, now: float) -> "Ratio":
        """Return the ratio after one more count by the provider. `base` is the turn that the estimate was built on."""
        ratio = replace(self, hidden=max(self.hidden, trace.provider_tokens - most_tokens(trace.o200k_tokens)))
        reported = trace.provider_tokens - (base.provider_tokens if base else 0)
        counted = trace.o200k_tokens - (base.o200k_tokens if base else 0)
        text_alone = trace.media == base.media if base else trace.whole and not trace.media
        if text_alone and counted > 0 and _PLAUSIBLE[0] <= reported / counted <= _PLAUSIBLE[1]:
            ratio = replace(
                ratio, reported=_MEMORY * self.reported + reported, counted=_MEMORY * self.counted + counted
            )
        surplus = trace.provider_tokens - ratio.estimate(trace.o200k_tokens, trace.media, None)
        if surplus > self.surplus or now - self.surplus_time > _SURPLUS_SECONDS:
            ratio = replace(ratio, surplus=max(0, surplus), surplus_time=now)
        return ratio


def most_tokens(o200k_tokens: int) -> float:
    """The most that any tokenizer makes of a text."""
    return _PLAUSIBLE[1] * o200k_tokens


def covers(reported: int, o200k_tokens: int) -> bool:
    """Whether a reported count can be that of the whole prompt. Some servers report only what they computed."""
    return reported >= _PLAUSIBLE[0] * o200k_tokens


def is_credible(earlier: StoredTurn) -> bool:
    """Whether a turn's size is near enough to its estimate to be one prompt's, and not a sum that no sign gave away."""
    return earlier.trace.provider_tokens <= _CREDIBLE_ERROR * (earlier.turn.tokens.estimated or 0) + _HIDDEN_TOKENS
