"""Turns added up. The page, the API, the metrics and `check` all count this way."""

from collections.abc import Iterable, Mapping
from operator import add, sub
from typing import Any, NamedTuple

from msgspec import Struct, convert
from msgspec.structs import astuple

from prefixwatch._model.turn import NANO, Turn

_INTACT = ("append", "fork", "retry")


class Loss(NamedTuple):
    tokens: int = 0
    usd: float | None = None


def loss_of(turn: Turn) -> Loss:
    """Return what the turn paid for again: behind a bust, in a miss, or in text that it could have shared."""
    if turn.is_unmarked_on_purpose:
        return Loss(0, turn.lost_usd)
    if turn.tokens.lost is None and turn.volatile_opening and not turn.refusal:
        return Loss(turn.volatile_opening.lost_tokens, turn.lost_usd or turn.volatile_opening.lost_usd)
    return Loss(turn.tokens.lost or 0, turn.lost_usd)


def is_heavy(turn: Turn) -> bool:
    """Whether the turn lost enough for an alert, or for `check` to fail. One that was not billed goes by its breaks."""
    unbilled = turn.refusal or (turn.verdict == "bust" and turn.tokens.input is None)
    behind_breaks = max((change.lost_tokens for change in turn.changes), default=0) if unbilled else 0
    lost = turn.volatile_opening.lost_tokens if turn.volatile_opening and not turn.refusal else turn.tokens.lost or 0
    return max(lost, behind_breaks) >= turn.lost_tokens_floor and not (turn.change_pays or turn.is_unmarked_on_purpose)


class Totals(Struct, frozen=True, omit_defaults=True, gc=False):
    """Sums over turns, with money in billionths of a dollar. This is stored by the names of its fields."""

    turns: int = 0
    # Turns by their verdict.
    new: int = 0
    retry: int = 0
    append: int = 0
    fork: int = 0
    compaction: int = 0
    bust: int = 0
    unknown: int = 0
    refused: int = 0
    failed: int = 0
    failed_intact: int = 0  # of the failed turns, those that kept their prefix
    # Tokens, of the turns whose replies had cache figures.
    input: int = 0
    cache_read: int = 0
    priced: int = 0  # the turns whose cost is known
    cost: int = 0
    read_cost: int = 0
    subscription: int = 0  # the turns that came with a subscription's login
    subscription_cost: int = 0
    # The turns that were sent while repairs were on, and what those same turns cost with them and without them.
    # For a model with no price, that is the cost of the input at typical prices.
    compared: int = 0
    compared_unpriced: int = 0
    with_repairs: int = 0
    without_repairs: int = 0
    # These two are at typical prices for a model that has none, so that the share of waste is always known.
    input_bill: int = 0
    wasted: int = 0
    lost: int = 0  # the waste at known prices
    lost_tokens: int = 0
    unpriced_tokens: int = 0  # of those
    # The turns from before totals were kept by time.
    undated: int = 0
    undated_cost: int = 0

    @classmethod
    def of(cls, turn: Turn) -> "Totals":
        tokens, loss, cost = turn.tokens, loss_of(turn), round((turn.cost_usd or 0) * NANO)
        has_figures, is_priced = tokens.input is not None and tokens.cache_read is not None, turn.cost_usd is not None
        failed = turn.failed and not turn.refusal
        is_compared = turn.repair_saving is not None
        with_repairs = (cost if is_priced else turn.input_bill) * is_compared
        return cls(
            turns=1,
            **{str(turn.verdict): 1},
            refused=int(bool(turn.refusal)),
            failed=int(failed),
            failed_intact=int(failed and turn.verdict in _INTACT),
            input=(tokens.input or 0) * has_figures,
            cache_read=(tokens.cache_read or 0) * has_figures,
            priced=int(is_priced),
            cost=cost,
            read_cost=turn.read_cost * is_priced,
            subscription=int(turn.subscription),
            subscription_cost=cost * turn.subscription,
            compared=int(is_compared),
            compared_unpriced=int(is_compared and not is_priced),
            with_repairs=with_repairs,
            without_repairs=with_repairs + (turn.repair_saving or 0),
            input_bill=turn.input_bill,
            wasted=turn.wasted if turn.input_bill else 0,
            lost=round((loss.usd or 0) * NANO),
            lost_tokens=loss.tokens,
            unpriced_tokens=loss.tokens if loss.usd is None else 0,
        )

    @classmethod
    def named(cls, amounts: Mapping[str, int]) -> "Totals":
        """Return the totals with these names. Names that only a later release knows are ignored."""
        return convert(amounts, cls)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(add, astuple(self), astuple(other)))

    def without(self, other: "Totals") -> "Totals":
        """Return what is left of each total when the other's is taken away, which is never below zero."""
        return Totals(*(max(0, left) for left in map(sub, astuple(self), astuple(other))))

    @property
    def losses(self) -> "Totals":
        """The part that is counted for the problem that these turns share."""
        return Totals(
            turns=self.turns,
            wasted=self.wasted,
            lost=self.lost,
            lost_tokens=self.lost_tokens,
            unpriced_tokens=self.unpriced_tokens,
        )

    @property
    def errors(self) -> int:
        """The turns that got an error, from the proxy or from an upstream."""
        return self.refused + self.failed

    @property
    def unpriced_turns(self) -> int:
        """Those that were billed, at a cost that is not known."""
        return max(0, self.turns - self.priced - self.errors)

    @property
    def cost_usd(self) -> float | None:
        return None if self.unpriced_turns and not self.priced else self.cost / NANO

    @property
    def continuing(self) -> int:
        """The turns that stability is a share of. A request that fails again and again is no sign of health."""
        return self.append + self.fork + self.retry - self.failed_intact + self.bust

    @property
    def lost_usd(self) -> float | None:
        """The waste in dollars. None when tokens were lost and none of them has a known price."""
        is_unknown = self.lost_tokens and self.unpriced_tokens == self.lost_tokens
        return None if (is_unknown or (self.wasted and not self.priced)) and not self.lost else self.lost / NANO

    @property
    def waste_share(self) -> float | None:
        return min(1, self.wasted / self.input_bill) if self.input_bill else None

    @property
    def by_cost(self) -> tuple[int, int, int, int]:
        """A key to sort by: money, then waste and tokens where no price is known, then turns."""
        return self.lost, self.wasted, self.lost_tokens, self.turns

    @property
    def figures(self) -> dict[str, Any]:
        """What the API shows."""
        is_measured = self.input or self.lost_tokens or self.lost or self.turns == self.errors
        knows_waste = self.turns > self.unknown and is_measured
        return {
            "turns": self.turns,
            "busts": self.bust,
            "refusals": self.refused,
            "prefix_stability": 1 - self.bust / self.continuing if self.continuing else None,
            "cache_read_ratio": self.cache_read / self.input if self.input else None,
            "cost_per_turn_usd": self.cost / NANO / self.priced if self.priced else None,
            "lost_tokens": self.lost_tokens,
            "lost_usd": self.lost_usd if knows_waste else None,
            "waste_share": self.waste_share if knows_waste else None,
        }


def added_up(totals: Iterable[Totals]) -> Totals:
    """Return the sum. This is much quicker than adding them one by one, and a view adds up thousands."""
    return Totals(*map(sum, zip(*map(astuple, totals), strict=True)))


def totals_of(turns: Iterable[Turn]) -> Totals:
    return added_up(map(Totals.of, turns))
