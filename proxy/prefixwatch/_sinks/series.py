"""Counters labelled by agent, release and model: bounded in number, and safe for `rate()` from their first count."""

from collections import OrderedDict

from cachetools import LRUCache
from msgspec import Struct, field

OTHER = "other"
_MODELS_A_RELEASE = 16
_RETIRE_AFTER = 3 * 3600  # seconds without a turn
_YIELD_AFTER = 600  # ... when another release needs the place
_ESTABLISHED_TURNS = 10
_YOUNG = 300  # a scraper that first comes later than this has been scraping under another address
_SCRAPERS = 8

Key = tuple[str, ...]  # a metric's name, the model, then its own labels
Counts = dict[Key, float]


class Live(Struct):
    """One release of one agent."""

    first_seen: float
    last_seen: float
    turns: int = 0
    models: set[str] = field(default_factory=set)
    counts: Counts = field(default_factory=dict)
    scraped: bool = False

    def model(self, name: str, *, answered: bool) -> str:
        """Half the places are kept for models that a provider has answered for, so made-up names cannot take all."""
        places = _MODELS_A_RELEASE if answered else _MODELS_A_RELEASE // 2
        if name not in self.models and len(self.models) >= places:
            return OTHER
        self.models.add(name)
        return name

    def add(self, key: Key, amount: float = 1) -> None:
        self.counts[key] = self.counts.get(key, 0) + amount


class Series:
    def __init__(self, max_releases: int, started: float) -> None:
        self._max_releases, self._started = max_releases, started
        self._live: OrderedDict[tuple[str, str], Live] = OrderedDict()  # least recently seen first
        self._other = Live(started, started)
        self._shown: LRUCache[str, dict[tuple[str, str], set[Key]]] = LRUCache(_SCRAPERS)

    def of(self, agent: str, release: str, now: float) -> Live:
        name = (agent, release)
        if name == (OTHER, OTHER) or (name not in self._live and not self._make_room(now)):
            return self._other
        live = self._live.setdefault(name, Live(now, now))
        self._live.move_to_end(name)
        live.last_seen = now
        live.turns += 1
        return live

    def _make_room(self, now: float) -> bool:
        """A flood of one-off names recycles its own places, and cannot push out a release that is in use."""
        if len(self._live) < self._max_releases:
            return True
        spare = (
            name
            for name, one in self._live.items()
            if one.turns < _ESTABLISHED_TURNS or now - one.last_seen > _YIELD_AFTER
        )
        name = next(spare, None)
        if name is None:
            return False
        retired = self._live.pop(name)
        if not retired.scraped:  # nobody has seen these counts, so they stay in the totals
            for (metric, model, *labels), amount in retired.counts.items():
                self._other.add((metric, self._other.model(model, answered=False), *labels), amount)
        return True

    def snapshot(self, now: float, scraper: str | None) -> dict[tuple[str, str], Live]:
        """`rate()` cannot see the value that a series starts with, so a `scraper` gets each series at zero first."""
        for name in [name for name, live in self._live.items() if now - live.last_seen > _RETIRE_AFTER]:
            del self._live[name]
        everything = {**self._live, (OTHER, OTHER): self._other}
        shown = self._shown.get(scraper, {} if now - self._started < _YOUNG else None) if scraper else None
        if scraper:
            self._shown[scraper] = {name: set(live.counts) for name, live in everything.items()}
        copies = {}
        for name, live in everything.items():
            counts = dict(live.counts)
            if shown is not None:
                counts.update(dict.fromkeys(counts.keys() - shown.get(name, ()), 0))
            live.scraped = live.scraped or shown is None or name in shown
            copies[name] = Live(live.first_seen, live.last_seen, counts=counts)
        return copies
