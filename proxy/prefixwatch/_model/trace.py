"""What the next turn needs to know of this one. It is stored, so add fields at the end only, with defaults."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from prefixwatch._model.items import Item, Section
from prefixwatch._model.runs import Breakpoint
from prefixwatch._model.turn import Turn


class PastTurn(Struct, frozen=True, array_like=True, gc=False):
    """What the provider's cache did for one earlier turn of a line. Sizes are in the provider's tokens."""

    size: int
    reply: int
    read: int
    hit: bool | None  # None if it had nothing to read, or missed for a reason that its request shows
    differences: Sequence[str]  # see `_cache/evidence.py`


class CacheState(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What the provider should be holding: the prompt of the last turn in this line that it processed."""

    length: int  # in items
    provider_tokens: int
    time: float
    lifetime: int | None
    routing: bytes  # a digest of the credential, the cache key and any affinity header
    entries: list[int]  # how many items each written entry covers
    broken_by: Literal["bust", "compaction"] | None = None  # set by a later turn that failed, or by the server
    cached: int = 0  # the tokens of the last entry, where the provider reported what it read and wrote
    host: str = ""  # the provider that an aggregator chose
    step: int = 0  # the largest number that divides every read in this line, on a cache whose blocks are not known
    fixed: int = 0  # the tokens that this line has in common with the agent's other conversations
    conditions: dict[str, bytes] | None = None  # a digest of each of its headers and parameters, by name
    past: Sequence[PastTurn] = ()  # the line's latest turns, oldest first


class Line(NamedTuple):
    """Short digests of one line of a text."""

    whole: bytes  # ignores times, dates, generated ids and counters
    ending: bytes


class LastText(Struct, frozen=True, array_like=True):
    """The text that ends a prompt. The next request may add the reply to it, instead of sending another message."""

    chars: int
    digest: bytes
    bare_bytes: int  # this and the rest leave out white space
    bare_digest: bytes
    reply_bytes: int = 0  # of the reply's start
    reply_digest: bytes = b""
    outline: Sequence[Line] = ()  # its first line, then its last few


class CacheOptions(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What the advice needs to know of a request, beside its items, to simulate it with other repairs."""

    markers: Sequence[Breakpoint] = ()
    wait_ms: int | None = None  # until its reply began
    routing_without_key: bytes = b""  # set if it has a cache key that a repair could replace
    explicit: bool = False
    can_move_lines: bool = True
    takes_conversation_key: bool = True
    moved_tokens: int = 0  # of moved lines, which the provider counted and the trace's size leaves out
    late_instructions: Sequence[Item] = ()
    can_sort_tools: bool = True
    can_move_instructions: bool = False


class Trace(Struct, frozen=True, array_like=True, omit_defaults=True):
    prompt: bytes  # one digest of all its items
    length: int  # in items
    replies: int  # how many of the model's replies it held
    o200k_tokens: int
    provider_tokens: int  # reported, or else estimated
    measured: bool  # whether that rests on a count that the provider reported
    thread: bytes  # a digest of the client's id, empty without one
    whole: bool  # false when the provider holds history that we never saw
    window_id: bytes = b""  # a digest of the id that the client changes at each compaction
    compacting: bool = False  # whether it asked for a summary
    heads: list[bytes] = field(default_factory=list)  # digests of this line's last few distinct heads, newest last
    since_bust: int | None = None  # turns since this line's last bust
    since_compaction: int | None = None
    bust_section: Section | None = None
    cache: CacheState | None = None
    reply: tuple[Item, ...] = ()
    answered: bool = False
    ending: bytes = b""  # identifies its last reply and its last input
    duplicates: list[str] = field(default_factory=list)  # addresses of other conversations' turns with this prompt
    in_flight: bool = False  # its reply has not ended yet
    account: str = ""  # the budget that it spends from, where that is not its family's
    stock_reply: bool = False  # an earlier turn got the same reply
    surplus: int = 0  # by how much its size is known to differ from the fewest o200k tokens that it can have
    media: int = 0  # how many of its o200k tokens are an estimate for media
    first_release: bool = True  # whether that release stored it, which read a few kinds of block differently
    last_text: LastText | None = None
    quotable: bytes = b""  # the starts of the keys by which a quotation of its own reply is found
    in_loop: bool = False  # its reply goes on from a tool's result or from the model's own words, not from the user's
    cache_options: CacheOptions | None = None
    sender: bytes = b""  # a digest of its credential, where credentials are kept apart


class Record(Struct, frozen=True):
    turn: Turn
    trace: Trace | None  # None for a turn that no request can carry on, such as a refused one


class StoredTurn(NamedTuple):
    """An earlier turn that a request may carry on."""

    turn: Turn
    trace: Trace
    carried_on: bool  # by a turn of the same conversation
    first_child: str = ""  # the address of that turn, where the store knows it

    @property
    def account(self) -> str:
        return self.trace.account or self.turn.family

    def with_stock_reply(self) -> "StoredTurn":
        """Return this turn with the mark that another turn got the same reply."""
        return self._replace(trace=replace(self.trace, stock_reply=True))
