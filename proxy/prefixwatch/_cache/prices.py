"""A model's prices and window, from genai-prices."""

import re
from datetime import UTC, datetime
from functools import lru_cache

from genai_prices.data_snapshot import get_snapshot
from genai_prices.types import ModelInfo, TieredPrices, calc_unit_price
from msgspec import Struct

from prefixwatch._model.reply import Usage

_MILLION = 1_000_000


class Prices(Struct, frozen=True):
    """Dollars for a million tokens. None means that the price is unknown, not that it is zero."""

    input: float | None = None
    cache_read: float | None = None
    cache_write: float | None = None  # This is also None where a write costs no more than plain input.
    output: float | None = None

    def loss(self, tokens: int | None, *, written: bool) -> float | None:
        """What tokens cost above their cached price."""
        paid = (written and self.cache_write) or self.input
        if tokens is None or paid is None or self.cache_read is None:
            return None
        return round(tokens * max(0.0, paid - self.cache_read) / _MILLION, 8)

    def cost(self, usage: Usage) -> float | None:
        if usage.input is None or self.input is None or self.output is None:
            return None
        read, written = usage.cache_read or 0, usage.cache_write or 0
        if read and self.cache_read is None:
            return None
        dollars = (
            max(0, usage.input - read - written) * self.input
            + read * (self.cache_read or 0)
            + written * (self.cache_write or self.input)
            + (usage.output or 0) * self.output
        )
        return round(dollars / _MILLION, 8)


@lru_cache(maxsize=1024)
def listed_model(model: str, upstream_url: str) -> ModelInfo | None:
    """The model's entry, from the upstream's own provider if that lists it.

    The library's own look-up is not used, because its cache of names has no bound and clients choose the names.
    """
    providers = get_snapshot().providers
    name = model.lower()
    bare = name.rpartition("/")[2]
    by_url = [(one, name) for one in providers if re.match(one.api_pattern, upstream_url)]
    by_name = [(one, bare) for one in providers if one.model_match and one.model_match.is_match(bare)]
    found = (provider.find_model(ref, all_providers=providers) for provider, ref in by_url + by_name)
    return next(filter(None, found), None)


def listed_prices(model: ModelInfo | None, now: float, prompt_tokens: int, *, long_lived: bool) -> Prices:
    """The prices in force at `now` for a prompt of this size."""
    if model is None:
        return Prices()
    table = vars(model.get_prices(datetime.fromtimestamp(now, UTC)))

    def price(key: str) -> float | None:
        listed = table.get(key)
        if isinstance(listed, TieredPrices):
            listed = calc_unit_price(listed, 1, prompt_tokens, per=1)
        return None if listed is None else float(listed)

    write = (long_lived and price("cache_write_1h_mtok")) or price("cache_write_mtok")
    return Prices(price("input_mtok"), price("cache_read_mtok"), write, price("output_mtok"))
