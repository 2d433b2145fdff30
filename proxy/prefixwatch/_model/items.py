"""The unit of a prompt, as a dialect reads it (`Block`) and as it is remembered (`Item`)."""

from typing import Literal

from msgspec import Struct

Section = Literal["settings", "tools", "instructions", "messages"]
SECTIONS: tuple[Section, ...] = ("settings", "tools", "instructions", "messages")

Role = Literal["system", "user", "model"]
Kind = Literal["setting", "tool", "text", "call", "result", "reasoning", "media", "summary", "other"]

# What an item's text says about its purpose. `asks_summary` and `summary` come from known clients' markers. The rest
# are guesses: `summary_like` speaks of a summary, and `recap` of a summary of the conversation.
Hint = Literal["", "asks_summary", "summary", "summary_like", "recap", "placeholder"]


class Block(Struct, frozen=True, gc=False):
    """One tool, instruction block or message block, reduced to what the provider renders."""

    kind: Kind
    role: Role
    text: str = ""
    pointer: str = ""  # from its message, or from its entry in the list of tools
    name: str = ""
    call_id: str = ""
    opaque: str = ""  # rendered but not text: image data, encrypted reasoning, the exact role
    opaque_tokens: int = 0
    signature: str = ""  # a value from the provider that identifies the reply this block came from
    breakpoint: int = 0  # the lifetime in seconds that a cache marker on this block asks for
    exempt: bool = False  # the hosted provider leaves it out of the prompt; a self-hosted server renders it


class Item(Struct, frozen=True, array_like=True, gc=False):
    """A block's fingerprint. It holds no prompt text. Stored: add fields at the end only, with defaults."""

    digest: bytes  # equal when rendered alike
    shape: bytes  # ... apart from key order, white space and call ids
    steady: bytes  # ... and apart from times, dates, generated ids and counters
    kind: Kind
    role: Role
    tokens: int
    chars: int
    name: str  # of the tool, the setting or the injected fragment
    call: bytes  # shared by a call and its result
    anchor: bytes  # set when the provider gave this block a unique id
    milestones: bytes  # a short digest of each stretch of the text, to place a change without keeping the text
    sketch: bytes  # of system text: similar openings have similar sketches
    hint: Hint
    first: bool = True  # of its message
    listed: bool = False  # sent in the list of messages, whatever its section


# A chat template wraps each message in a few tokens of its own.
MESSAGE_TOKENS = 4


def weigh(items: list[Item]) -> int:
    """The plain size of a run of items: o200k tokens, plus the framing of each message."""
    return sum([item.tokens + MESSAGE_TOKENS * item.first for item in items])
