"""What a reply cost: each pass of a model at that model's prices, for the tier and the speed that served it."""

from collections.abc import Callable
from functools import reduce

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.prices import TYPICAL, PriceList, Prices
from prefixwatch._model.reply import Reply, Usage

_LONG_SECONDS = 3600


class Order(Struct, frozen=True):
    """What a request asks for. Where its reply says what was served, that counts instead."""

    model: str
    tier: str
    speed: str
    lifetime: int | None
    size: int


class Bill(Struct, frozen=True):
    prices: Prices  # of the pass that read the request's prompt
    cost_usd: float | None
    nominal: Prices  # the same prices, or typical ones where those cannot price a loss
    nominal_input_usd: float
    rates: Prices  # the nominal prices, with the writes of the two lifetimes kept apart
    read_usd: float  # the part of `cost_usd` that pays for cache reads

    def followed_by(self, later: "Bill") -> "Bill":
        """With the amounts of a later pass added. One unknown cost makes the sum unknown."""
        cost = None if self.cost_usd is None or later.cost_usd is None else round(self.cost_usd + later.cost_usd, 8)
        return replace(
            self,
            cost_usd=cost,
            nominal_input_usd=self.nominal_input_usd + later.nominal_input_usd,
            read_usd=self.read_usd + later.read_usd if cost else 0,
        )


def bill_for(order: Order, reply: Reply, price_list: Callable[[str], PriceList], now: float) -> Bill:
    served = _served(order.model, reply.model, price_list)
    tier, speed = reply.tier or order.tier, reply.speed or order.speed
    bills = []
    for usage in reply.usage.passes or (reply.usage,):
        own = _served(order.model, usage.model, price_list, strictly=True) if usage.model else served
        bills.append(_bill_of_pass(order, usage, own.at(now, usage.prompt_size or order.size, tier, speed)))
    return reduce(Bill.followed_by, bills)


def _bill_of_pass(order: Order, usage: Usage, listed: Prices) -> Bill:
    rates = TYPICAL if listed.input is None or listed.cache_read is None else listed
    long_share = _long(usage, order)
    prices, nominal = listed.with_long_writes(long_share), rates.with_long_writes(long_share)
    cost = prices.cost(usage)
    return Bill(prices, cost, nominal, nominal.input_cost(usage) or 0, rates, prices.read_cost(usage) if cost else 0)


def _served(asked: str, named: str, price_list: Callable[[str], PriceList], *, strictly: bool = False) -> PriceList:
    """The model that the reply names, unless the request's name says more, as a region or a vendor's prefix does."""
    own, other = price_list(asked), price_list(named or asked)
    if own.known and named in asked:
        return own
    return other if strictly or (other.known and not own.own) else own


def _long(usage: Usage, order: Order) -> float:
    """The share of the writes that has the longer lifetime."""
    if usage.cache_write and usage.long_write is not None:
        return min(1, usage.long_write / usage.cache_write)
    return (order.lifetime or 0) >= _LONG_SECONDS
