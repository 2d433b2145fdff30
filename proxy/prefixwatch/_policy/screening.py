"""Whether a request can be forwarded before it is judged: it can, unless some limit or rule could refuse it."""

from collections.abc import Sequence

from prefixwatch._cache.sizes import Ratio
from prefixwatch._model.items import ItemLimits
from prefixwatch._model.prompt import Extent, Prompt
from prefixwatch._model.turn import refusal_among
from prefixwatch._policy.cutting import NO_CAP, caps_in_order
from prefixwatch._policy.policy import Policy
from prefixwatch._policy.settings import Limits, Rules


def item_limits(limits: Sequence[Limits], rules: Sequence[Rules]) -> ItemLimits:
    """Every size that these tables can hold an item to, however they are laid over each other.

    A review that only warns is left out: almost all text could pass its low threshold, so it checks its own findings.
    """
    if any(table.budget_tokens for table in limits):  # A budget can turn on any token of any item.
        return ItemLimits(frozenset({0, NO_CAP}))
    on_any = {size for table in limits for size in (table.item_warn_tokens, table.item_max_tokens) if size}
    if any(table.review_action == "refuse" for table in rules):
        on_any |= {table.review_tokens for table in rules}
    on_results = {cap for table in limits for cap in (table.tool_result_max_tokens, *table.former_result_caps)}
    on_fragments = {cap for table in rules for cap in table.fragments.values()}
    return ItemLimits(frozenset(on_any), frozenset(on_results), frozenset(on_fragments))


def needs_counting(policy: Policy, extent: Extent) -> bool:
    """Whether an item may be above a limit that refuses or truncates it, so that its tokens must be counted first."""
    limits, rules = policy.limits, policy.rules
    if rules.shadow:
        return False
    result_cap = min(caps_in_order(limits)) if limits.truncates else limits.result_cap[0]
    oversized = extent.largest_result > result_cap or extent.largest > (limits.item_max_tokens or NO_CAP)
    if oversized and limits.item_action in ("refuse", "truncate"):
        return True
    if rules.review_action == "refuse" and extent.largest > rules.review_tokens:
        return True
    if not (rules.fragments and extent.largest_fragment):
        return False
    above_a_cap = extent.largest_fragment > min(rules.fragments.values())
    return rules.unregistered_action == "refuse" or (rules.cap_action == "refuse" and above_a_cap)


def breaks_an_item_limit(policy: Policy, prompt: Prompt) -> bool:
    """Whether a limit on items refuses the request, as it does unless the request turns out to ask for a summary."""
    return refusal_among(policy.findings_on_items(prompt, compacting=False)) is not None


def needs_verdict(policy: Policy, window: int | None, ratio: Ratio, o200k_tokens: int, *, follows_unseen: bool) -> bool:
    """Whether a refusal could follow from what the store knows. `o200k_tokens` may be an upper bound.

    With `follows_unseen`, only the parent's record can say how large the prompt is.
    """
    limits, rules = policy.limits, policy.rules
    if rules.shadow:
        return False
    if policy.enforces_budget or "refuse" in (rules.rewrite_action, rules.churn_action):
        return True
    if window is None or limits.window_action != "refuse":
        return False
    # The provider enforces the model's own limit too, but only we enforce the operator's.
    bound = ratio.at_most if limits.window_tokens else ratio.generous
    return follows_unseen or bound(o200k_tokens) > window
