"""How large a prompt is in the provider's own tokens, before the provider has said."""

from cachetools import LRUCache

from prefixwatch._model.turn import Trace

# No tokenizer is this far from o200k. A count outside these bounds includes something that the body does not show.
_PLAUSIBLE = (0.5, 2.5)
_MEMORY = 0.9  # how much of its weight the evidence so far keeps when a new count arrives
_PRIOR_TOKENS = 20.0  # evidence for a ratio of 1, soon outweighed


class Ratios:
    """For each model, how many of its tokens one plain token makes."""

    def __init__(self) -> None:
        self._seen: LRUCache[str, tuple[float, float]] = LRUCache(maxsize=1024)

    def estimate(self, model: str, weight: int, parent: Trace | None) -> int:
        """The parent's reported size plus an estimate of the difference; without one, an estimate of the whole."""
        reported, plain = self._seen.get(model, (1.0, 1.0))
        size, known = (parent.size, parent.weight) if parent and parent.anchored else (0, 0)
        return max(0, size + round((weight - known) * reported / plain))

    def learn(self, model: str, reported: int, plain: int) -> None:
        if plain > 0 and _PLAUSIBLE[0] <= reported / plain <= _PLAUSIBLE[1]:
            old_reported, old_plain = self._seen.get(model, (_PRIOR_TOKENS, _PRIOR_TOKENS))
            self._seen[model] = (_MEMORY * old_reported + reported, _MEMORY * old_plain + plain)


def covers(reported: int, weight: int) -> bool:
    """Whether a reported count can be that of the whole prompt. Some servers report only what they computed."""
    return reported >= _PLAUSIBLE[0] * weight
