"""What holds for one upstream, model and agent: the built-in tables, with the configuration laid over them."""

import glob
import json
import logging
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache, partial

from cachetools import LRUCache
from genai_prices.data_snapshot import get_snapshot
from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.prices import PriceList, listed_model
from prefixwatch._cache.profiles import Profile, profile_for
from prefixwatch._cache.servers import own_server, with_cache_of
from prefixwatch._config import Config, Model, Override, Route
from prefixwatch._model.reply import Reply, Server
from prefixwatch._policy.policy import Policy
from prefixwatch._policy.screening import item_limits
from prefixwatch._policy.settings import Repairs

log = logging.getLogger(__name__)

_ENTRIES = 2048
_NO_PRICE = """\
no price is listed for the model %s, so its waste is shown as a share of its bill and not in dollars. Set \
update_prices = true to fetch newer prices, or add these lines to the configuration with the provider's own figures, \
in dollars for a million tokens:
[[models]]
match = %s
prices = { input = 5.0, cache_read = 0.5, cache_write = 6.25, cache_write_1h = 10.0, output = 25.0 }"""


class TurnConfig(Struct, frozen=True):
    policy: Policy
    profile: Profile
    window: int | None  # the limit in force
    price_list: Callable[[str], PriceList]  # of any model on this upstream
    repairs: Repairs
    keeps_text: bool


class Catalog:
    def __init__(self, config: Config, *, shadow: bool) -> None:
        self._config, self._shadow = config, shadow
        tables: list[Config | Override] = [config, *config.overrides]
        self.item_limits = item_limits([table.limits for table in tables], [table.rules for table in tables])
        self._listing = get_snapshot()
        self._known: LRUCache[tuple[str, ...], TurnConfig] = LRUCache(_ENTRIES)
        self._price_lists: LRUCache[tuple[str, str], PriceList] = LRUCache(_ENTRIES)
        self.may_edit = lru_cache(_ENTRIES)(config.may_edit)
        self._said: set[tuple[str, str]] = set()
        self._servers: dict[tuple[str, str], Server] = {}  # by upstream and model, as a gateway has several kinds

    def config_for(self, route: Route, dialect: str, model: str, agent: str) -> TurnConfig:
        if self._listing is not get_snapshot():  # the prices have been updated
            self._listing = get_snapshot()
            self._known.clear()
            self._price_lists.clear()
        key = (route.name, dialect, model, agent)
        return self._known.get(key) or self._known.setdefault(key, self._work_out(route, dialect, model, agent))

    def note_unpriced(self, model: str) -> None:
        if self._is_news("price", model):
            log.warning(_NO_PRICE, model, json.dumps(glob.escape(model), ensure_ascii=False))

    def note_server(self, route: Route, model: str, reply: Reply) -> None:
        """Learn from a reply which server runs a model, since a self-hosted one has its own cache and no prices."""
        for key in {(route.name, model), (route.name, reply.model or model)}:
            if key not in self._servers and len(self._servers) < _ENTRIES and (server := own_server(reply, route.url)):
                self._servers[key] = server
                self._known.clear()
                self._price_lists.pop(key, None)

    def _work_out(self, route: Route, dialect: str, model: str, agent: str) -> TurnConfig:
        limits, rules, repairs = self._config.policy_for(route.name, model, agent)
        policy = Policy(limits, rules.model_copy(update={"shadow": True}) if self._shadow else rules)
        profile = profile_for(model, dialect, route.cache_profile)
        if not route.cache_profile and (server := self._servers.get((route.name, model))):
            profile = with_cache_of(server, profile)
        if profile.affinity == repairs.affinity_header and not policy.rules.shadow:
            profile = replace(profile, affinity="")  # The repair sends it, so no miss is blamed on its absence.
        listed = self._price_list(route, model).listed
        window = listed and listed.context_window
        for facts in self._facts(model):
            profile = replace(profile, **facts.cache.model_dump(exclude_none=True))
            if facts.cache.settings is not None:
                profile = replace(profile, optional_settings={})
            window = facts.window_tokens or window
        limit = policy.limits.window_tokens or window or None
        if not limit and self._is_news("window", model):
            log.info("no window limit is known for the model %s; set limits.window_tokens to have one", model)
        keeps_text = self._config.keeps_text(route.name, model, agent)
        return TurnConfig(policy, profile, limit, partial(self._price_list, route), repairs, keeps_text)

    def _price_list(self, route: Route, model: str) -> PriceList:
        if found := self._price_lists.get((route.name, model)):
            return found
        # A self-hosted server may answer to any name, and has neither that model's prices nor its window.
        profile = profile_for(model, "responses", route.cache_profile)
        hosted = profile.hosted and (route.name, model) not in self._servers
        own = {name: price for facts in self._facts(model) for name, price in facts.prices if price is not None}
        found = PriceList(listed_model(model, route.url) if hosted else None, own, profile.long_lifetime)
        return self._price_lists.setdefault((route.name, model), found)

    def _facts(self, model: str) -> list[Model]:
        return [facts for facts in self._config.models if fnmatchcase(model, facts.match)]

    def _is_news(self, subject: str, model: str) -> bool:
        """Whether this has not been said of the model yet. It is true once for each."""
        if not model or (subject, model) in self._said or len(self._said) >= _ENTRIES:
            return False
        self._said.add((subject, model))
        return True
