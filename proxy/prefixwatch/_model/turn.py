"""A turn, as the API, the log and the page show it.

These values are stored as MessagePack arrays. Add fields at the end only, with defaults, so that old records still
open. An older replica passes over a field or a value that it does not know: see `_store/codec.py`.
"""

from collections.abc import Sequence
from operator import add
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from prefixwatch._model.items import Kind, Section

NANO = 1_000_000_000  # dollars are added up as whole billionths
UNNAMED = "unknown"  # the name of an agent or a release that a request does not give
OTHER = "other"  # stands in for an agent, a release, a team or a model when there are too many to keep apart

Verdict = Literal["new", "retry", "append", "fork", "compaction", "bust", "unknown"]
Cause = Literal["reordered", "reformatted", "volatile", "slid", "pruned", "added", "removed", "edited"]
ProfileName = Literal[
    "openai", "openai-breakpoints", "anthropic", "bedrock", "gemini", "deepseek", "qwen", "vllm", "llama.cpp"
]
Outcome = Literal["unknown", "cold", "hit", "miss"]
Reason = Literal["compaction", "bust", "server_edit", "no_breakpoint", "routing", "expired", "lookback", "provider"]
WasteKind = Literal[
    "displaced",
    "tool_order",
    "unmarked",
    "parallel",
    "scattered",
    "short_lifetime",
    "needless_lifetime",
    "unread_writes",
    "late_instructions",
    "below_minimum",
    "never_read",
]
Framework = Literal["pydantic-ai", "langchain", "vercel-ai"]
Pattern = Literal["once", "repeated", "alternating"]
Rule = Literal[
    "rewrite",
    "churn",
    "cap",
    "item",
    "review",
    "unregistered",
    "large_item",
    "window",
    "budget",
    "unreadable",
    "bounds",
    "unchecked_budget",
]
Action = Literal["warned", "would_truncate", "truncated", "would_refuse", "refused"]
RepairName = Literal[
    "move_lines",
    "sort_keys",
    "sort_tools",
    "markers",
    "cache_key",
    "warm_first",
    "instructions_first",
    "affinity_header",
]
RepairAction = Literal["applied", "would_apply", "rejected"]
Note = Literal[
    "unreadable_body",
    "hidden_history",
    "unseen_turns",
    "store_away",
    "analysis_error",
    "no_cache_control",
    "previous_end_unmarked",
    "call_id_invented",
    "reasoning_dropped",
    "reply_reformatted",
    "reply_edited",
    "context_edited",
    "reasoning_stripped",
    "prompt_cut",
    "large_cache_blocks",
    "transcript",
    "trim_pays",
    "cheaper_model",
    "usage_not_requested",
    "repair_failed",
    "simulated_usage",
    "passed_over",
    "repair_switched",
]


class Client(Struct, frozen=True):
    """Who sent a request, as its headers say. It is not stored."""

    agent: str
    release: str
    team: str | None
    session: str  # "" when the client sends no id
    thread: str  # the session, narrowed to one main agent or sub-agent
    parent_session: str
    own_session: str  # the id that its own sub-agents will give as their `parent_session`
    sub_agent: bool
    affinity: str
    conditions: tuple[tuple[str, str], ...]  # the headers that a provider's cache may depend on, with their values
    traceparent: str
    window_id: str
    compacting: bool
    compacted: bool
    long_context: bool
    final_status: int  # of a refusal that this client should not try to get round
    framework: Framework | None
    subscription: bool  # it has a subscription's login, and does not pay by the token


class Change(Struct, frozen=True, array_like=True):
    """The first break in one section."""

    section: Section
    cause: Cause
    path: str
    name: str | None
    places: int
    lost_tokens: int  # what this break would lose if it were the only one
    lost_usd: float | None = None
    saved_tokens: int | None = None  # on each turn from now on
    pays_after_turns: int | None = None
    offset: int | None = None  # in characters
    before: str | None = None
    after: str | None = None
    line: int | None = None  # within the item's text, from 1


class Tokens(Struct, frozen=True, array_like=True):
    estimated: int | None = None
    input: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    lost: int | None = None
    output: int | None = None
    predicted_read: int | None = None
    shared: int | None = None  # with the parent's prompt, from the start


class LargeItem(Struct, frozen=True, array_like=True):
    path: str
    kind: Kind
    name: str | None
    tokens: int


class Ledger(Struct, frozen=True, array_like=True):
    """What fills the window, in plain o200k tokens."""

    instructions: int
    tools: int
    task_state: int
    tool_results: int
    history: int
    largest: list[LargeItem]
    unanswered_calls: list[str]  # paths
    orphaned_results: list[str]
    limit: int | None = None
    fill: float | None = None

    def parts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in self.__struct_fields__[:5]}


class Finding(Struct, frozen=True, array_like=True):
    rule: Rule
    message: str
    path: str | None = None
    tokens: int | None = None
    limit: int | None = None
    kind: str | None = None  # of the item, as `rules.reviewed` names it
    action: Action = "warned"

    @property
    def restates_bust(self) -> bool:
        """Whether it says no more than the verdict does, as these two rules do when they only warn."""
        return self.rule in ("rewrite", "churn") and self.action == "warned"


class Compaction(Struct, frozen=True, array_like=True):
    tokens_before: int | None
    tokens_after: int
    kept_items: int
    kept_tokens: int


class Opening(Struct, frozen=True, array_like=True):
    """How a conversation's tools and instructions compare with those of its agent's other conversations."""

    shared: bool
    change: Change | None = None  # the volatile value, once it has differed several times in a row
    suspect: Section | None = None  # where a volatile value is, from the first time that it differs


class Waste(Struct, frozen=True, array_like=True):
    """A loss that no change to the parent's prompt explains."""

    kind: WasteKind
    path: str | None = None
    line: int | None = None
    parallel: bool = False  # the requests that share the text also overlap, so none could read another's entry
    name: str | None = None  # of the tool that varies
    before: str | None = None  # what varies, in the nearest other request and in this one, if text is kept
    after: str | None = None
    minimum: int | None = None  # the shortest prefix that the model caches, if the marked one is shorter
    hides: "Waste | None" = None  # what would still keep the text uncached once this is mended


class Plan(Struct, frozen=True, array_like=True):
    """One way for an agent to use a cache that needs markers."""

    marks: Literal["all", "fixed", "none"]  # the whole prompt, only the text that conversations share, or nothing
    long: bool = False  # whether it asks for the longer lifetime

    def caches_less_than(self, other: "Plan") -> bool:
        """Whether it gives up entries that the other plan writes, or keeps them for less long."""
        return _BREADTH[self.marks] < _BREADTH[other.marks] or self.long < other.long


_BREADTH = {"none": 0, "fixed": 1, "all": 2}
# Of two plans that cost the same, the earlier is chosen. Sums are stored in this order.
PLANS = (Plan("all"), Plan("none"), Plan("fixed"), Plan("all", long=True), Plan("fixed", long=True))


class PlanTotals(Struct, frozen=True, array_like=True, gc=False):
    """Turns billed under each plan, as plain sums. Amounts are in billionths of a dollar. See `_cache/plans.py`."""

    savings: tuple[int, ...] = (0,) * len(PLANS)  # by each plan, beyond the losses that are certain. Can be negative
    turns: tuple[int, ...] = (0,) * len(PLANS)  # how many were sent with each plan
    bill: int = 0
    first_turns: int = 0  # those that began a conversation
    first_lifetimes: int = 0  # the lifetimes that those asked for, in seconds
    unpriced: int = 0  # the turns that were billed at typical prices, because their model has none

    def __add__(self, other: "PlanTotals") -> "PlanTotals":
        return PlanTotals(
            tuple(map(add, self.savings, other.savings)),
            tuple(map(add, self.turns, other.turns)),
            self.bill + other.bill,
            self.first_turns + other.first_turns,
            self.first_lifetimes + other.first_lifetimes,
            self.unpriced + other.unpriced,
        )

    @property
    def usual_plan(self) -> Plan:
        """The plan with which most of the turns were sent."""
        return PLANS[self.turns.index(max(self.turns))]

    def saving(self, plan: Plan) -> int:
        return self.savings[PLANS.index(plan)]


class Turn(Struct, frozen=True, array_like=True, omit_defaults=True):
    id: str
    time: float
    agent: str
    release: str
    upstream: str
    dialect: str
    model: str | None = None  # already a label, which is safe to store and show
    cache_profile: ProfileName | None = None
    verdict: Verdict = "unknown"
    parent: str | None = None
    family: str = ""  # shared by a conversation, its forks and its sub-agents
    sub_agent: bool = False
    changes: list[Change] = field(default_factory=list)
    pattern: Pattern | None = None
    status: int | None = None
    outcome: Outcome = "unknown"
    reason: Reason | None = None
    stable_streak: int = 0
    hit_streak: int = 0
    tokens: Tokens = field(default_factory=Tokens)
    lost_usd: float | None = None
    cost_usd: float | None = None
    ledger: Ledger | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    compaction: Compaction | None = None
    opening: Opening | None = None
    lost_tokens_floor: int = 0  # as it was set for this turn
    # A turn's id is normally its address. They differ when the id was sent out before the conversation was known.
    stored_as: str = ""
    parent_stored_as: str = ""
    # For the share of the bill that is wasted, in billionths of a dollar. A model with no price counts at typical ones.
    input_bill: int = 0
    wasted: int = 0
    cache_block: int | None = None  # the size in which the server seems to cache, where that explains a miss
    waste: Waste | None = None
    # The advice depends on these three.
    plan: Plan | None = None  # the cheapest for the agent's traffic, once that is known
    marker: str | None = None  # the path of a cache marker that should move
    framework: Framework | None = None
    repairs: Sequence[RepairName] = ()
    repair_action: RepairAction | None = None  # `rejected`: the provider answered 400, and the original was sent
    team: str | None = None
    key_digest: str = ""  # by which the operator can give the turn's API key a team
    session_digest: str = ""  # of the id that the client gave to the conversation
    read_cost: int = 0  # the part of `cost_usd` that paid for cache reads, in billionths of a dollar
    stream_error: bool = False  # the reply ended in an error, though its status was a success
    plan_totals: PlanTotals | None = None  # of this turn alone, on a cache that needs markers
    evidence: str | None = None  # what a miss's reason rests on, if not on the prompt. See `_cache/evidence.py`
    traceparent: str = ""  # the request's W3C header, if it is valid
    response_id: str | None = None  # the provider's id of the reply
    repair_saving: int | None = None  # in billionths of a dollar, if repairs were on. See `_cache/counterfactual.py`
    subscription: bool = False  # it came with a subscription's login, so its cost is at list prices and is no bill

    @property
    def trace_id(self) -> str | None:
        return self.traceparent.split("-")[1] if self.traceparent else None

    @property
    def is_loss_open(self) -> bool:
        """Whether it missed tokens, and only its agent's other turns can show if that is waste."""
        return bool(self.plan_totals and not self.plan and self.tokens.lost and not self.wasted)

    @property
    def address(self) -> str:
        """Where the turn is stored. It begins with the conversation's id."""
        return self.stored_as or self.id

    @property
    def conversation(self) -> str:
        return conversation_of(self.address)

    @property
    def parent_conversation(self) -> str:
        return conversation_of(self.parent_stored_as or self.parent or "")

    @property
    def first_break(self) -> Change | None:
        return self.changes[0] if self.verdict == "bust" and self.changes else None

    @property
    def volatile_opening(self) -> Change | None:
        return self.opening.change if self.opening else None

    @property
    def diagnosed(self) -> list[Change]:
        """Every change that has a place and a price: against the parent, or against other conversations' openings."""
        return [self.volatile_opening] if self.volatile_opening else self.changes

    @property
    def change_pays(self) -> bool:
        """Whether it is a bust that saves more than it loses."""
        return "trim_pays" in self.notes or "cheaper_model" in self.notes

    @property
    def repaired(self) -> bool:
        return self.repair_action == "applied"

    @property
    def has_chosen_markers(self) -> bool:
        """Whether the operator's own repair decided where its markers are."""
        return self.repaired and "markers" in self.repairs

    @property
    def is_unmarked_on_purpose(self) -> bool:
        """Whether it missed for want of a marker that the operator's own repair leaves out."""
        return self.reason == "no_breakpoint" and self.has_chosen_markers

    @property
    def failed(self) -> bool:
        """Whether it was forwarded, and answered with an error."""
        return self.stream_error or ((self.status or 0) >= 400 and not self.refusal)

    @property
    def refusal(self) -> Finding | None:
        return refusal_among(self.findings)

    def without_text(self) -> "Turn":
        """Return the turn without its excerpts, which are the only prompt text that it holds."""
        opening = self.opening
        if opening and opening.change:
            opening = replace(opening, change=replace(opening.change, before=None, after=None))
        changes = [replace(change, before=None, after=None) for change in self.changes]
        waste = self.waste and replace(self.waste, before=None, after=None)
        return replace(self, changes=changes, opening=opening, waste=waste)


def refusal_among(findings: Sequence[Finding]) -> Finding | None:
    return next((finding for finding in findings if finding.action == "refused"), None) if findings else None


def conversation_of(address: str) -> str:
    return address.partition("-")[0]
