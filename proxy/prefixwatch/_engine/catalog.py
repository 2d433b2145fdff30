"""What holds for one upstream, model and agent: the built-in tables, with the configuration laid over them."""

import logging
from fnmatch import fnmatchcase

from genai_prices.types import ModelInfo
from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.prices import Prices, listed_model, listed_prices
from prefixwatch._cache.profiles import Profile, profile_for
from prefixwatch._config import Config, Route
from prefixwatch._engine.recent import Recent
from prefixwatch._model.turn import ProfileName
from prefixwatch._policy.policy import Policy

log = logging.getLogger(__name__)

_ENTRIES = 2048


class TurnConfig(Struct, frozen=True):
    policy: Policy
    profile: Profile
    window: int | None  # the limit in force
    listed: ModelInfo | None
    own_prices: dict[str, float]

    def prices(self, now: float, prompt_tokens: int, lifetime: int | None) -> Prices:
        listed = listed_prices(self.listed, now, prompt_tokens, long_lived=(lifetime or 0) >= 3600)
        return replace(listed, **self.own_prices) if self.own_prices else listed


class Catalog:
    def __init__(self, config: Config, *, shadow: bool) -> None:
        self._config, self._shadow = config, shadow
        self._known: Recent[tuple[str, ...], TurnConfig] = Recent(_ENTRIES)
        self._windowless: set[str] = set()

    def config_for(self, route: Route, dialect_profile: ProfileName, model: str, agent: str) -> TurnConfig:
        key = (route.name, dialect_profile, model, agent)
        return self._known.get(key) or self._known.put(key, self._work_out(route, dialect_profile, model, agent))

    def _work_out(self, route: Route, dialect_profile: ProfileName, model: str, agent: str) -> TurnConfig:
        policy = self._policy(route.name, model, agent)
        profile = profile_for(model, dialect_profile, route.cache_profile)
        # A self-hosted server may answer to any name, and has neither that model's prices nor its window.
        listed = listed_model(model, route.url) if profile.hosted else None
        window, prices = listed and listed.context_window, {}
        for facts in self._config.models:
            if fnmatchcase(model, facts.match):
                profile = replace(profile, **facts.cache.model_dump(exclude_none=True))
                prices.update(facts.prices.model_dump(exclude_none=True))
                window = facts.window_tokens or window
        limit = policy.limits.window_tokens or window or None
        if model and not limit and model not in self._windowless and len(self._windowless) < _ENTRIES:
            self._windowless.add(model)
            log.info("no window limit is known for the model %s; set limits.window_tokens to have one", model)
        return TurnConfig(policy, profile, limit, listed, prices)

    def _policy(self, upstream: str, model: str, agent: str) -> Policy:
        limits, rules = self._config.policy_for(upstream, model, agent)
        return Policy(limits, rules.model_copy(update={"shadow": True}) if self._shadow else rules)
