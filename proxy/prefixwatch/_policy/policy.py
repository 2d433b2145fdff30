"""Checking a request against the limits and the context rules.

Only a window's overflow may read like one. Agents match phrases such as "too long", "too many tokens", "context
length" and "exceeds the limit", and answer them by compacting, so no other message here uses them.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.sizes import Size
from prefixwatch._model.columns import FRAGMENT
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Change, Finding, Pattern, Rule
from prefixwatch._policy.cutting import NO_CAP, is_answered
from prefixwatch._policy.ledger import blame, name_of
from prefixwatch._policy.settings import Limits, Rules
from prefixwatch._text.tokens import MINIMUM_CAP

_NOUNS = {"result": "tool result", "tool": "tool definition", "call": "tool call", "media": "attachment"}

# The value of the x-prefixwatch-limit header.
LIMIT_NAMES: dict[Rule, str] = {
    "item": "item",
    "cap": "item",
    "large_item": "item",
    "window": "window",
    "budget": "budget",
}


class Policy(Struct, frozen=True):
    """The limits and rules in force for one upstream, model and agent."""

    limits: Limits
    rules: Rules
    former_cap: int | None = None  # results are cut to this instead, for the sake of signed thinking: see cutting.py

    @property
    def budget(self) -> int | None:
        """The budget in weighted tokens, or None if there is none or it is off."""
        return None if self.limits.budget_action == "off" else self.limits.budget_tokens

    @property
    def enforces_budget(self) -> bool:
        return bool(self.limits.budget_tokens) and self.limits.budget_action == "refuse" and not self.rules.shadow

    def _enforce(self, enforcement: str, finding: Finding) -> Iterator[Finding]:
        """The finding with the action that its rule is set to, or nothing if the rule is off."""
        if enforcement in ("refuse", "truncate"):
            yield replace(finding, action="would_refuse" if self.rules.shadow else "refused")
        elif enforcement != "off":
            yield finding

    @property
    def cuts_to(self) -> int | None:
        """The size to which tool results are cut, or None if they are not."""
        if not self.limits.truncates or self.rules.shadow:
            return None
        return self.former_cap or self.limits.result_cap[0]

    def truncated(self, prompt: Prompt, cut: list[int]) -> Finding:
        """The finding on the largest of the results that were cut."""
        at = max(cut, key=lambda at: prompt.items[at].tokens)
        cap, setting = (self.former_cap, "former_result_caps") if self.former_cap else self.limits.result_cap
        return replace(
            _about(prompt, at, "item", f", and was cut to the {cap:,} of limits.{setting}.", cap), action="truncated"
        )

    def findings_on_items(self, prompt: Prompt, *, compacting: bool, on_busts: Sequence[Finding] = ()) -> list[Finding]:
        """Return the findings on the prompt's items.

        In the order in which they refuse. A request for a summary is held to the item limits alone.
        """
        findings = list(self._item_findings(prompt, compacting=compacting))
        if not compacting:
            findings += [*self._fragment_findings(prompt), *on_busts]
            if self.rules.review_action == "refuse":
                findings += self.review_findings(prompt, self.unreviewed(prompt))
        return findings

    def _item_findings(self, prompt: Prompt, *, compacting: bool) -> Iterator[Finding]:
        """The limits on an item and on a tool result. Of the items that fare worst, the largest is reported."""
        limits, warn_tokens = self.limits, self.limits.item_warn_tokens
        large = sorted(prompt.above(min(warn_tokens, limits.result_cap[0])), key=lambda at: -prompt.items[at].tokens)
        oversized = [finding for at in large for finding in self._if_oversized(prompt, at, compacting=compacting)]
        if oversized:
            yield max(oversized, key=lambda finding: finding.action in ("refused", "would_refuse"))
        elif large and prompt.items[large[0]].tokens > warn_tokens:
            message = f", above the {warn_tokens:,} of limits.item_warn_tokens."
            yield _about(prompt, large[0], "large_item", message, warn_tokens)

    def _if_oversized(self, prompt: Prompt, at: int, *, compacting: bool) -> Iterator[Finding]:
        """Yield the finding on an item that is above its limit.

        `prompt` is as it would be forwarded, so what could be cut has been, except in shadow mode.
        """
        limits, item, is_result = self.limits, prompt.items[at], prompt.is_clients_result(at)
        cap, setting = limits.result_cap if is_result else (limits.item_max_tokens or NO_CAP, "item_max_tokens")
        truncates = is_result and limits.truncates
        # Media are estimated. Only an operator who chose both the cap and to refuse has them held to the best guess.
        tokens = item.tokens if setting in limits.model_fields_set and not truncates else item.least_tokens
        is_transcript = compacting and item.kind == "text" and at >= prompt.messages_at
        if tokens <= cap or is_transcript:
            return

        def finding(remark: str = "") -> Finding:
            return _about(prompt, at, "item", f", {_excess(item.tokens, cap, f'limits.{setting}')}{remark}", cap)

        least_media = item.least_tokens - (item.tokens - item.media)
        if not truncates:
            way_on = "" if limits.item_action == "warn" else _how_to_go_on(prompt, at)
            yield from self._enforce(limits.item_action, finding(way_on))
        elif self.rules.shadow and least_media + MINIMUM_CAP <= cap:
            yield replace(finding(), action="would_truncate")
        elif self.former_cap and tokens <= self.former_cap:
            yield finding(" The provider ties this conversation's signed thinking to results of that size.")
        elif is_answered(prompt, at):
            yield finding(" It cannot be cut, and goes on whole because the model has already read it.")
        else:
            yield from self._enforce("refuse", finding(f" It cannot be cut to fit.{_how_to_go_on(prompt, at)}"))

    def _fragment_findings(self, prompt: Prompt) -> Iterator[Finding]:
        """Yield the findings on fragments that are above their caps, or of no registered kind."""
        caps = self.rules.fragments
        if not (caps and FRAGMENT in prompt.columns.letters):
            return
        fragments = [(at, prompt.items[at]) for at in compress(count(), prompt.columns.mask(FRAGMENT))]
        for at, item in [(at, item) for at, item in fragments if item.tokens > caps.get(item.name, item.tokens)][-1:]:
            message = f", {_excess(item.tokens, caps[item.name], f'rules.fragments.{item.name}')}"
            yield from self._enforce(self.rules.cap_action, _about(prompt, at, "cap", message, caps[item.name]))
        for at in [at for at, item in fragments if item.name not in caps][-1:]:
            message = ", and is of no registered kind. Add it to rules.fragments, with a cap."
            yield from self._enforce(self.rules.unregistered_action, _about(prompt, at, "unregistered", message, None))

    def unreviewed(self, prompt: Prompt, start: int = 0) -> dict[str, int]:
        """The kinds of large item that no one has signed off, each with a position from `start` on."""
        rules = self.rules
        if rules.review_action == "off" or not (large := prompt.above(rules.review_tokens, start)):
            return {}
        signed = {"", *rules.reviewed, *(f"fragment:{name}" for name in rules.fragments)}
        kinds: dict[str, int] = {}
        for at in reversed(large):
            kind = _review_kind(prompt.items, at)
            if kind not in signed and kind not in kinds and _is_surely_above(prompt, at, rules.review_tokens):
                kinds[kind] = at
        return dict(reversed(kinds.items()))

    def review_findings(self, prompt: Prompt, kinds: dict[str, int]) -> Iterator[Finding]:
        threshold = self.rules.review_tokens
        for kind, at in kinds.items():
            message = (
                f'. A new kind of item above {threshold:,} needs a review; after it, add "{kind}" to rules.reviewed.'
            )
            yield from self._enforce(self.rules.review_action, _about(prompt, at, "review", message, threshold))

    def bust_findings(
        self, changes: Sequence[Change], pattern: Pattern | None, diagnosis: Callable[[Change], str]
    ) -> Iterator[Finding]:
        """The rules against rewriting history and against churning the prefix. One bust can break both."""
        floor = self.rules.lost_tokens_floor
        heavy = [change for change in changes if change.lost_tokens >= floor]
        recurs = pattern != "once"
        churn = [change for change in heavy if change.section != "messages" or change.cause == "volatile" or recurs]
        rewrite = [change for change in heavy if change.section == "messages"]
        broken: tuple[tuple[Rule, str], ...] = (
            ("churn", self.rules.churn_action),
            ("rewrite", self.rules.rewrite_action),
        )
        for (rule, enforcement), offending in zip(broken, (churn, rewrite), strict=True):
            for change in offending[:1]:
                message = f"{diagnosis(change)} (rules.{rule}_action)"
                yield from self._enforce(enforcement, Finding(rule, message, change.path, change.lost_tokens, floor))

    def window_findings(self, size: Size, *, relieved: bool) -> Iterator[Finding]:
        """Yield the finding on a prompt that does not fit its window. The operator's limit is compared with the
        estimate, and the model's own with the lower bound.

        With `relieved`, the provider will make room itself.
        """
        limits, estimate, ledger, limit = self.limits, size.provider_tokens, size.ledger, size.ledger.limit
        if limit is None or (relieved and not limits.window_tokens):
            return
        if estimate > limit if limits.window_tokens else size.min_tokens > limit * (1 + limits.window_margin):
            source = (
                "limits.window_tokens" if limits.window_tokens else "this model (limits.window_tokens overrides it)"
            )
            message = (
                f"The prompt is about {estimate:,} tokens, {_excess(estimate, limit, source)} "
                f"{blame(ledger).capitalize()}; the largest item is at {ledger.largest[0].path}."
            )
            yield from self._enforce(
                limits.window_action, Finding("window", message, ledger.largest[0].path, estimate, limit)
            )

    def budget_findings(self, spent: int, wanted: int) -> Iterator[Finding]:
        budget = self.limits.budget_tokens or 0
        if spent + wanted <= budget:
            return iter(())
        message = (
            f"This conversation and its sub-agents have used {spent:,} weighted tokens and this turn needs about "
            f"{wanted:,}, {_excess(spent + wanted, budget, 'limits.budget_tokens')}"
        )
        return self._enforce(self.limits.budget_action, Finding("budget", message, None, spent + wanted, budget))

    def unchecked_budget_findings(self) -> Iterator[Finding]:
        limits = self.limits
        message = "The budget could not be checked, because the store did not answer (limits.unchecked_budget_action)."
        enforcement = limits.unchecked_budget_action if limits.budget_action == "refuse" else "warn"
        return self._enforce(enforcement, Finding("unchecked_budget", message, limit=limits.budget_tokens))

    def unreadable_findings(self, why: str) -> Iterator[Finding]:
        message = f"The body cannot be checked against the limits: {why} (limits.unreadable_action)."
        return self._enforce(self.limits.unreadable_action, Finding("unreadable", message))


def _is_surely_above(prompt: Prompt, at: int, limit: int) -> bool:
    """Whether an item is above a limit. One whose size was sampled, and is near that limit, is counted to make sure."""
    tokens = prompt.items[at].tokens
    return tokens > 2 * limit or tokens - prompt.sampling_error([at], limit) > limit


def _review_kind(items: Sequence[Item], at: int) -> str:
    item = items[at]
    if item.kind in ("tool", "result"):
        return f"{item.kind}:{name_of(items, at)}"
    return f"fragment:{item.name}" if item.kind == "text" and item.name else ""


def _about(prompt: Prompt, at: int, rule: Rule, predicate: str, limit: int | None) -> Finding:
    """A finding on one item. Its message names the item and its size, then goes on with `predicate`."""
    item, name = prompt.items[at], name_of(prompt.items, at)
    noun = _NOUNS.get(item.kind, "fragment" if name else "item")
    subject = f"The {noun} `{name}`" if name else f"The {noun}"
    message = f"{subject} at {prompt.path(at)} is {'about ' * item.sampled}{item.tokens:,} tokens{predicate}"
    return Finding(rule, message, prompt.path(at), item.tokens, limit, _review_kind(prompt.items, at) or None)


def _how_to_go_on(prompt: Prompt, at: int) -> str:
    """What the person at the keyboard can do about a refused item, which the agent would send again on every turn."""
    if at < prompt.messages_at:
        step = "shorten it or take it out of the agent's settings"
    elif prompt.is_clients_result(at):
        step = "rewind the conversation to before this tool call or start a new one, and ask for a smaller part"
    else:
        step = "rewind the conversation to before this message or start a new one, and send a smaller part"
    return f" To go on, {step}. Or have that setting raised, and send your message again."


def _excess(tokens: int, limit: int, source: str) -> str:
    return f"{tokens - limit:,} over the {limit:,} allowed by {source}."
