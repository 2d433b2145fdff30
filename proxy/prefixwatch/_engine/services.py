"""What all turns share."""

import logging
import time

from prefixwatch._config import Config
from prefixwatch._engine.catalog import Catalog
from prefixwatch._engine.intake import BodyTools
from prefixwatch._engine.learning import Learning
from prefixwatch._engine.matching import Matching
from prefixwatch._engine.owners import Owners
from prefixwatch._engine.warming import Warming
from prefixwatch._engine.workers import Backlogs
from prefixwatch._model.items import ItemLimits
from prefixwatch._repair.repairer import Repairer
from prefixwatch._sinks.fanout import Sinks
from prefixwatch._sinks.health import Health
from prefixwatch._store.embedded import EmbeddedBackend
from prefixwatch._store.redis import RedisBackend
from prefixwatch._store.store import Store
from prefixwatch._text.strings import Hasher
from prefixwatch._wire.fingerprint import Fingerprinter
from prefixwatch._wire.reader import PromptReader
from prefixwatch._wire.truncation import Truncator

log = logging.getLogger(__name__)

_FINGERPRINTS_SHARE = 16  # of the memos' bytes, one part in this many
_BACKLOG_SHARE = 4  # bodies that wait to be counted take several times their size, since they have been parsed
_WARNING_SECONDS = 60


def _store_for(config: Config) -> Store:
    ttl = max(1, round(config.store.retention_hours * 3600))
    if config.redis:
        return Store(RedisBackend(config.redis.get_secret_value()), ttl)
    return Store(EmbeddedBackend(config.store.memory_bytes, config.store.file), ttl)


class Services:
    def __init__(self, config: Config, *, shadow: bool) -> None:
        self.health, self.store = Health(), _store_for(config)
        self.hasher = Hasher(config.store.secret.get_secret_value())
        self._shadow = shadow
        self.configure(config)
        self._start_reading(self.catalog.item_limits)
        self.backlogs = Backlogs(config.network.max_bytes_in_flight // _BACKLOG_SHARE)
        self.matching, self.warming, self.learning = Matching(self.store), Warming(), Learning()
        self.sinks = Sinks(self.health)
        self.sinks.add(self.store.rollups.add)
        self._next_warning = 0.0

    def configure(self, config: Config) -> None:
        """Take new settings. A turn reads them only as it begins, so those that are running are not affected."""
        self.config, self.routes = config, config.routes()
        self.catalog, self.owners = Catalog(config, shadow=self._shadow), Owners(config, self.hasher)

    def body_tools(self, limits: ItemLimits) -> BodyTools:
        """The tools that read bodies. What they remember was counted for certain limits, so new limits get new ones."""
        if limits != self._item_limits:
            self._start_reading(limits)
        return self._body_tools

    def _start_reading(self, limits: ItemLimits) -> None:
        memo_bytes = self.config.store.memo_bytes
        share = memo_bytes // _FINGERPRINTS_SHARE
        self._item_limits, self.fingerprinter = limits, Fingerprinter(self.hasher, limits, share)
        self._body_tools = BodyTools(PromptReader(self.fingerprinter, memo_bytes - share), Truncator(), Repairer())

    def count_unchecked_budget(self) -> None:
        self.health.unchecked_budgets += 1
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_SECONDS
            log.warning(
                "a budget could not be checked, because the store did not answer (%s so far). "
                "See limits.unchecked_budget_action and store.wait_ms",
                self.health.unchecked_budgets,
            )
