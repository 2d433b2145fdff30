"""The unit of a prompt, as a dialect reads it (`Block`) and as it is remembered (`Item`)."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from prefixwatch._text.volatile import links_in

Section = Literal["settings", "tools", "instructions", "messages"]
SECTIONS: tuple[Section, ...] = ("settings", "tools", "instructions", "messages")

Role = Literal["system", "user", "model"]
Kind = Literal["setting", "tool", "text", "call", "result", "reasoning", "media", "summary", "other"]

# What an item's text says about its purpose. `asks_summary` and `summary` come from known clients' phrases. The rest
# are guesses: `summary_like` speaks of a summary, and `recap` of a summary of the conversation.
Hint = Literal["", "asks_summary", "summary", "summary_like", "recap", "placeholder"]

# What sets an item apart from others of its kind.
Trait = Literal[
    "",
    "default",  # a setting that has the model's default value
    "chosen",  # a setting that has another value
    "optional",  # a setting that is an item only while it is set
    "marker",  # a cache marker that stands alone in a list, and is not rendered
    "cites",  # a document with citations turned on
    "link",  # media behind a URL
    "restart",  # a summary that the provider wrote, after which it ignores the earlier messages
    "transient",  # a message that the provider stops rendering after a while
    "deferred",  # definitions of tools that may stay out of the prompt until the model asks for them
    "no_id",  # a call to which the model gave no id
    "sandbox",  # a call by a program on the provider's side, or its result, which the model does not see
    "hosted",  # a call that the provider ran itself, or its result
]

STATED = " (stated)"  # ends the name of an optional setting that shares its parameter with a fixed one

DIGEST_BYTES = 8
CALL_BYTES = 6
CHUNK_CHARS = 256
CHUNK_DIGEST_BYTES = 2
FIRST_LINE_BYTES = 4  # a sketch begins with a digest of the first line
MESSAGE_TOKENS = 4  # a chat template wraps each message in a few tokens of its own


class Media(Struct, frozen=True, gc=False):
    """What images, documents and audio take, in the provider's tokens."""

    tokens: int = 0  # the best guess
    min_tokens: int = 0
    finer: int = 0  # how many more they take on a model that reads images at a higher resolution

    def __add__(self, other: "Media") -> "Media":
        return Media(self.tokens + other.tokens, self.min_tokens + other.min_tokens, self.finer + other.finer)


class Block(Struct, frozen=True, gc=False):
    """One tool, instruction block or message block, reduced to what the provider renders.

    Its digest covers the kind, role, text, name, call id, `opaque` and any title. Releases compare their digests,
    so those fields must keep their values for a given request. The others are free to change.
    """

    kind: Kind
    role: Role
    text: str = ""
    pointer: str = ""  # from its message, or from its entry in the list of tools
    name: str = ""
    call_id: str = ""
    opaque: str = ""  # rendered but not text: image data, encrypted reasoning, the exact role
    media: Media = Media()
    counted: str | None = None  # the text that the provider counts, where that is not `text`
    signature: str = ""  # a value from the provider that identifies the reply this block came from
    breakpoint: int = 0  # the lifetime in seconds that a cache marker on this block asks for
    exempt: bool = False  # the hosted provider leaves it out of the prompt; a self-hosted server renders it
    trait: Trait = ""
    title: str | None = None  # what the model is told about a document: its name, title and context

    @property
    def countable(self) -> str:
        return self.text if self.counted is None else self.counted

    @property
    def text_to_count(self) -> str:
        """The text whose tokens are this block's size, beside its media."""
        if self.kind == "setting":
            return ""
        return f"{self.name} {self.text}" if self.kind == "call" else self.countable

    @property
    def shown(self) -> str:
        """What an excerpt shows: the text, the URL of any media, and the title of any document."""
        links = links_in(self.opaque) if self.kind in ("media", "result") else []
        return "\n".join(filter(None, [self.text, *links, self.title])) if links or self.title else self.text


class Item(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A block's fingerprint. It holds no prompt text. It is stored, so add fields at the end only, with defaults."""

    digest: bytes  # equal for blocks that the provider renders alike
    normalized: bytes  # a digest that ignores key order, white space, call ids and who wrote a reply
    masked: bytes  # a digest that also ignores times, dates, generated ids and counters
    kind: Kind
    role: Role
    tokens: int
    chars: int
    name: str  # of the tool, the setting or the injected fragment
    call: bytes  # shared by a call and its result
    provider_id: bytes  # a digest of the unique id that the provider gave this block, or empty
    chunks: bytes  # a short digest of each chunk of the text, which places a change without keeping the text
    sketch: bytes  # set for system text: texts that begin alike have similar sketches
    hint: Hint
    first: bool = True  # whether it begins a message
    listed: bool = False  # whether it was sent in the list of messages, whatever its section
    trait: Trait = ""
    doubtful: int = 0  # how many of its tokens the provider may not count
    media: int = 0  # how many of its tokens are an estimate for media
    finer: int = 0  # see `Media`
    segments: bytes = b""  # of a long text that the client wrote: see `_text/segments.py`
    title: bytes = b""  # set for any document: a digest of its title that ignores times, dates, ids and counters
    untitled: bytes = b""  # set for a document that has a title: the digest that it would have without one
    sampled: bool = False  # whether `tokens` is partly estimated from a sample of the text

    @property
    def least_tokens(self) -> int:
        """The item's tokens with its media at their smallest."""
        return self.tokens - min(self.media, self.doubtful)

    @property
    def has_excerpt(self) -> bool:
        return self.chars > 0 or self.trait == "link" or bool(self.untitled)


class ItemLimits(Struct, frozen=True):
    """The sizes in tokens at which some limit or rule treats an item differently."""

    on_any: frozenset[int]
    on_results: frozenset[int] = frozenset()
    on_fragments: frozenset[int] = frozenset()


def o200k_tokens_in(items: Iterable[Item]) -> int:
    """Return the o200k tokens of some items, with the framing of each message."""
    return sum([item.tokens + MESSAGE_TOKENS * item.first for item in items])
