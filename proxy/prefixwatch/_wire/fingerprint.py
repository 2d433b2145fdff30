"""From a block to its item: one exact digest, and the looser ones that name a cause without the text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from prefixwatch._model.items import (
    CALL_BYTES,
    CHUNK_CHARS,
    CHUNK_DIGEST_BYTES,
    DIGEST_BYTES,
    FIRST_LINE_BYTES,
    Block,
    Item,
)
from prefixwatch._text.hasher import Hasher
from prefixwatch._text.links import unsigned
from prefixwatch._text.strings import label, slices, utf8
from prefixwatch._text.tokens import count_tokens
from prefixwatch._text.volatile import masked
from prefixwatch._wire import phrases
from prefixwatch._wire.memo import Memo

_SKETCH_WORDS = 48
_SKETCH_BYTES = 64
_FIRST_LINE_CHARS = 80  # a template may run on into retrieved text without a line break
_MAX_JSON_CHARS = 1 << 20  # a longer text is compared as text: sorting its keys would stall other threads
_UNIQUE_ID_CHARS = 16  # beside the tool's name; "call_0" and "functions.read_file:0" recur across conversations

_DOUBT_IN_SCHEMAS = 0.5  # OpenAI renders them as type definitions, which are shorter than their JSON
_DOUBT_BEYOND_ASCII = 0.4  # a tokenizer that was made for another script needs fewer tokens for it

_ASCII_SPACE = bytes(code for code in range(128) if chr(code).isspace())
_JSON_SPACE = re.compile(r"\\[nrt]")


class Fingerprinter:
    def __init__(self, hasher: Hasher, memo_bytes: int) -> None:
        self._hasher, self._hash = hasher, hasher.hash
        self._known: Memo[Item] = Memo(memo_bytes, lambda item: 500 + len(item.chunks) + len(item.sketch))

    def items(self, blocks: Sequence[Block], *, listed: bool = True) -> tuple[Item, ...]:
        """The items of one message, or of one element of another list."""
        return tuple(
            [
                replace(self._item(block), first=not at and block.kind != "setting", listed=listed)
                for at, block in enumerate(blocks)
            ]
        )

    def _item(self, block: Block) -> Item:
        """A block that returns in other bytes, as when its cache marker moves on, is not measured again."""
        fields = (block.kind, block.role, block.name, block.call_id, block.opaque, block.text)
        digest = self._hash(*map(utf8, fields))
        key = int.from_bytes(digest) ^ hash((block.signature, block.media, block.counted, block.trait))
        return self._known.get(key) or self._known.put(key, self._measure(block, digest[:DIGEST_BYTES]))

    def _measure(self, block: Block, digest: bytes) -> Item:
        normalized, loosest = self._loose_digests(block)
        is_text = block.kind == "text"
        name = phrases.fragment_kind(block.text) if is_text and block.role != "model" else block.name
        generated = block.kind == "call" and len(block.call_id.replace(block.name, "")) >= _UNIQUE_ID_CHARS
        unique = block.call_id if generated else block.signature
        text_tokens, media = text_tokens_of(block), block.media
        return Item(
            digest=digest,
            normalized=normalized,
            masked=loosest,
            kind=block.kind,
            role=block.role,
            tokens=text_tokens + media.tokens,
            chars=len(block.text),
            name=label(name),
            call=self._hash(utf8(block.call_id or block.name), size=CALL_BYTES)
            if block.kind in ("call", "result")
            else b"",
            provider_id=self._hash(utf8(unique), size=8) if len(unique) >= _UNIQUE_ID_CHARS else b"",
            chunks=self._chunks(block.text),
            sketch=self._sketch(block.text) if is_text and block.role == "system" else b"",
            hint=phrases.hint(block),
            trait=block.trait or ("no_id" if block.kind == "call" and not block.call_id else ""),
            doubtful=round(text_tokens * _doubtful_share(block)) + media.tokens - media.least,
            media=media.tokens,
            finer=media.finer,
        )

    def _loose_digests(self, block: Block) -> tuple[bytes, bytes]:
        normalized = self._hasher.start()
        normalized.update(utf8(f"{block.kind} {block.role} {block.name} "))
        loosest = normalized.copy()
        if opaque := block.opaque:
            normalized.update(utf8(opaque))
            loosest.update(utf8(unsigned(opaque) if block.kind != "other" and "://" in opaque else opaque))
        for piece in slices(_with_sorted_keys(block.text)):
            normalized.update(_without_space(piece))
            loosest.update(_without_space(masked(piece)))
        return normalized.digest()[:6], loosest.digest()[:6]

    def _chunks(self, text: str) -> bytes:
        digests = bytearray()
        for end in range(CHUNK_CHARS, len(text) + 1, CHUNK_CHARS):
            state = self._hasher.start()
            state.update(utf8(text[end - CHUNK_CHARS : end]))
            digests += state.digest()[:CHUNK_DIGEST_BYTES]
        return bytes(digests)

    def _sketch(self, text: str) -> bytes:
        """A digest of the first line, then one bit for each of the opening words and pairs of words."""
        opening = masked(text[:1000]).strip()
        words = opening.split()[:_SKETCH_WORDS]
        bits = 0
        for feature in (*words, *map(" ".join, pairwise(words))):
            bits |= 1 << int.from_bytes(self._hash(utf8(feature), size=2)) % (8 * _SKETCH_BYTES)
        first_line = opening.partition("\n")[0][:_FIRST_LINE_CHARS]
        return self._hash(utf8(first_line), size=FIRST_LINE_BYTES) + bits.to_bytes(_SKETCH_BYTES)


def text_tokens_of(block: Block) -> int:
    if block.kind == "setting":
        return 0
    return count_tokens(f"{block.name} {block.text}" if block.kind == "call" else block.countable)


def _doubtful_share(block: Block) -> float:
    """How much smaller than its o200k count a text can be to a provider."""
    if block.trait == "transient":
        return 1
    if block.kind == "tool":
        return _DOUBT_IN_SCHEMAS
    text = block.countable
    return 0 if text.isascii() else _DOUBT_BEYOND_ASCII * (1 - len(text.encode("ascii", "ignore")) / len(text))


def _without_space(text: str) -> bytes:
    return text.encode().translate(None, _ASCII_SPACE) if text.isascii() else utf8("".join(text.split()))


def _with_sorted_keys(text: str) -> str:
    if text.startswith(("{", "[")) and len(text) <= _MAX_JSON_CHARS:
        with suppress(ValueError, RecursionError):
            return _JSON_SPACE.sub(" ", msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode())
    return text
