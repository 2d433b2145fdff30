"""The unit of a prompt, as a dialect reads it (`Block`) and as it is remembered (`Item`)."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Section = Literal["settings", "tools", "instructions", "messages"]
SECTIONS: tuple[Section, ...] = ("settings", "tools", "instructions", "messages")

Role = Literal["system", "user", "model"]
Kind = Literal["setting", "tool", "text", "call", "result", "reasoning", "media", "summary", "other"]

# What an item's text says about its purpose. `asks_summary` and `summary` come from known clients' phrases. The rest
# are guesses: `summary_like` speaks of a summary, and `recap` of a summary of the conversation.
Hint = Literal["", "asks_summary", "summary", "summary_like", "recap", "placeholder"]

DIGEST_BYTES = 8
CALL_BYTES = 6
CHUNK_CHARS = 256
CHUNK_DIGEST_BYTES = 2
FIRST_LINE_BYTES = 4  # a sketch begins with a digest of the first line
MESSAGE_TOKENS = 4  # a chat template wraps each message in a few tokens of its own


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
    """A block's fingerprint. It holds no prompt text. It is stored, so add fields at the end only, with defaults."""

    digest: bytes  # equal for blocks that the provider renders alike
    normalized: bytes  # a digest that ignores key order, white space and call ids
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


def weigh(items: Iterable[Item]) -> int:
    """The weight of some items: their o200k tokens, plus the framing of each message."""
    return sum([item.tokens + MESSAGE_TOKENS * item.first for item in items])
