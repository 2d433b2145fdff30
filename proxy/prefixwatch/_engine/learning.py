"""What a replica learns from the replies that it sees. None of it is stored, and a reload keeps it."""

from collections import deque

from cachetools import LRUCache

from prefixwatch._cache.evidence import RECENT_TURNS
from prefixwatch._cache.servers import CachedCounts
from prefixwatch._cache.sizes import Ratio
from prefixwatch._model.trace import PastTurn, Trace
from prefixwatch._model.turn import Turn

_MODELS, _AGENTS = 1024, 2048


class Experience:
    """What the replies to one agent on one model have shown."""

    def __init__(self) -> None:
        self.cached_counts = CachedCounts()
        self.recent_turns: deque[PastTurn] = deque(maxlen=RECENT_TURNS)


class Learning:
    def __init__(self) -> None:
        self._ratios: LRUCache[str, Ratio] = LRUCache(_MODELS)
        self._experiences: LRUCache[tuple[str | None, ...], Experience] = LRUCache(_AGENTS)

    def ratio(self, model: str) -> Ratio:
        return self._ratios.get(model) or Ratio()

    def note_size(self, model: str, trace: Trace, base: Trace | None, now: float) -> None:
        """Learn from a size that the provider reported. `base` is the turn that its estimate was built on."""
        self._ratios[model] = self.ratio(model).after(trace, base, now)

    def experience(self, turn: Turn) -> Experience:
        key = turn.upstream, turn.dialect, turn.model, turn.agent
        return self._experiences.get(key) or self._experiences.setdefault(key, Experience())
