"""What a turn takes from its budget, in weighted tokens."""

from math import ceil

from prefixwatch._model.reply import Usage
from prefixwatch._policy.settings import Limits


def reservation(limits: Limits, estimated_input: int) -> int:
    """As if nothing were cached, so that parallel requests cannot overspend on input whatever the cache does."""
    return ceil(estimated_input * limits.budget_weights.input)


def spending(limits: Limits, usage: Usage, if_unreported: int) -> int:
    if usage.input is None:
        return if_unreported
    weights, read = limits.budget_weights, min(usage.input, usage.cache_read or 0)
    return round((usage.input - read) * weights.input + read * weights.cached + (usage.output or 0) * weights.output)
