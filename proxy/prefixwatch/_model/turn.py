"""The record of a turn: what is shown (`Turn`), and what the next turn needs of it (`Trace`).

These are stored as MessagePack arrays. Add fields at the end only, with defaults, so that old records still open.
"""

from typing import Literal

from msgspec import Struct, field

from prefixwatch._cache.profiles import ProfileName
from prefixwatch._lineage.breaks import Cause
from prefixwatch._model.items import Item, Kind, Section

Verdict = Literal["new", "retry", "append", "fork", "compaction", "bust", "unknown"]
Outcome = Literal["unknown", "cold", "hit", "miss"]
Reason = Literal["compaction", "bust", "no_breakpoint", "routing", "expired", "lookback", "provider"]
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
]
Action = Literal["warned", "would_truncate", "truncated", "would_refuse", "refused"]
Note = Literal[
    "unreadable_body",
    "hidden_history",
    "unseen_turns",
    "store_away",
    "analysis_error",
    "no_cache_control",
    "call_id_invented",
    "reasoning_dropped",
    "reply_reformatted",
    "reply_edited",
]


class Change(Struct, array_like=True):
    """The first break in one section."""

    section: Section
    cause: Cause
    path: str
    name: str | None
    places: int
    lost_tokens: int  # behind this break, were it the only one
    lost_usd: float | None = None
    saved_tokens: int | None = None  # on each turn from now on
    pays_after_turns: int | None = None
    offset: int | None = None  # in characters
    before: str | None = None
    after: str | None = None


class Tokens(Struct, array_like=True):
    estimated: int | None = None
    input: int | None = None
    cache_read: int | None = None
    cache_write: int | None = None
    lost: int | None = None
    output: int | None = None
    predicted_read: int | None = None
    shared: int | None = None  # with the parent's prompt, from the start


class LargeItem(Struct, array_like=True):
    path: str
    kind: Kind
    name: str | None
    tokens: int


class Ledger(Struct, array_like=True):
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


class Finding(Struct, array_like=True):
    rule: Rule
    message: str
    path: str | None = None
    tokens: int | None = None
    limit: int | None = None
    kind: str | None = None  # of the item, as `rules.reviewed` names it
    action: Action = "warned"

    @property
    def restates_bust(self) -> bool:
        """Rules 1 and 2, when they only warn, say nothing that the verdict has not."""
        return self.rule in ("rewrite", "churn") and self.action == "warned"


class Compaction(Struct, array_like=True):
    tokens_before: int | None
    tokens_after: int
    kept_items: int
    kept_tokens: int


class Opening(Struct, array_like=True):
    """How a conversation's tools and instructions compare with those of its agent's other conversations."""

    shared: bool
    change: Change | None = None  # the volatile spot, once it has kept differing


class Turn(Struct, array_like=True):
    id: str
    time: float
    agent: str
    release: str
    upstream: str
    dialect: str
    model: str | None = None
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

    @property
    def conversation(self) -> str:
        return conversation_of(self.id)

    @property
    def first_break(self) -> Change | None:
        return self.changes[0] if self.verdict == "bust" else None

    @property
    def volatile_opening(self) -> Change | None:
        return self.opening.change if self.opening else None

    @property
    def diagnosed(self) -> list[Change]:
        """Every change that has a place and a price: against the parent, or against other conversations' openings."""
        return [self.volatile_opening] if self.volatile_opening else self.changes

    @property
    def refusal(self) -> Finding | None:
        return next((finding for finding in self.findings if finding.action == "refused"), None)


def conversation_of(turn_id: str) -> str:
    """A turn's id begins with its conversation's, so the id alone says where the turn is stored."""
    return turn_id.partition("-")[0]


class Cached(Struct, array_like=True):
    """What the provider should be holding: the prompt of the last turn in this line that it processed."""

    length: int  # in items
    size: int  # in the provider's tokens
    time: float
    lifetime: int | None
    routing: bytes
    entries: list[int]  # how many items each written entry covers
    broken_by: Literal["bust", "compaction"] | None = None  # set by a later turn that failed


class Trace(Struct, array_like=True):
    prompt: bytes  # one digest of all its items
    length: int  # in items
    replies: int  # how many of the model's replies it held
    weight: int  # its plain size
    size: int  # in the provider's tokens: reported, or else estimated
    anchored: bool  # whether `size` rests on a reported count
    thread: bytes  # a digest of the client's id, empty without one
    whole: bool  # false when the provider holds history that we never saw
    window: bytes = b""  # a digest of the client's window id
    compacting: bool = False
    heads: list[bytes] = field(default_factory=list)  # the last few distinct heads of this line, newest last
    since_bust: int | None = None  # turns since this line's last bust
    since_compaction: int | None = None
    bust_section: Section | None = None
    cached: Cached | None = None
    reply: tuple[Item, ...] = ()
    answered: bool = False
    seam: bytes = b""  # a digest of its last exchange, where the reply joins on
    twins: list[str] = field(default_factory=list)  # turns of other conversations with the same prompt and no id


class Record(Struct, array_like=True):
    turn: Turn
    trace: Trace | None  # None when the prompt could not be read
