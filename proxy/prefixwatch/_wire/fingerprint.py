"""From a block to its item: one exact digest, and the looser ones that name a cause without the text."""

import hashlib
import re
from contextlib import suppress
from itertools import pairwise

import msgspec

from prefixwatch._model.items import Block, Item
from prefixwatch._text.strings import label, slices, utf8
from prefixwatch._text.tokens import count_tokens
from prefixwatch._text.volatile import masked
from prefixwatch._wire import phrases
from prefixwatch._wire.memo import Memo

MILESTONE_CHARS = 256
_MILESTONE_BYTES = 2
_SKETCH_WORDS = 48
_SKETCH_BYTES = 64
_FIRST_LINE_BYTES = 4
_FIRST_LINE_CHARS = 80  # a template may run on into retrieved text without a line break
_MAX_JSON_CHARS = 1 << 20  # a longer text is compared as text: sorting its keys would stall other threads
_UNIQUE_ID_CHARS = 16  # beside the tool's name; "call_0" and "functions.read_file:0" recur across conversations

_JSON_SPACE = re.compile(r"\\[nrt]")


class Fingerprinter:
    """Keyed digests. Replicas that share a store must share the secret."""

    def __init__(self, secret: str = "", memo_bytes: int = 8 << 20) -> None:
        self._keyed = hashlib.blake2b(key=hashlib.blake2b(utf8(f"prefixwatch {secret}")).digest(), digest_size=16)
        self._known: Memo[Item] = Memo(memo_bytes)

    def hash(self, *parts: bytes, size: int = 16) -> bytes:
        state = self._keyed.copy()
        state.update(b"\xff".join(parts))
        return state.digest()[:size]

    def item(self, block: Block) -> Item:
        """A block that returns in other bytes, as when its cache marker moves on, is not measured again."""
        fields = (block.kind, block.role, block.name, block.call_id, block.opaque, block.text)
        digest = self.hash(*map(utf8, fields))
        key = (digest, block.signature[:64], block.opaque_tokens)
        if known := self._known.get(key):
            return known
        item = self._measure(block, digest[:8])
        return self._known.put(key, item, footprint(item))

    def _measure(self, block: Block, digest: bytes) -> Item:
        shape, steady = self._loose_digests(block)
        is_text = block.kind == "text"
        name = phrases.fragment_kind(block.text) if is_text and block.role != "model" else block.name
        generated = block.kind == "call" and len(block.call_id.replace(block.name, "")) >= _UNIQUE_ID_CHARS
        unique = block.call_id if generated else block.signature
        counted = f"{block.name} {block.text}" if block.kind == "call" else block.text
        return Item(
            digest=digest,
            shape=shape,
            steady=steady,
            kind=block.kind,
            role=block.role,
            tokens=0 if block.kind == "setting" else count_tokens(counted) + block.opaque_tokens,
            chars=len(block.text),
            name=label(name),
            call=self.hash(utf8(block.call_id or block.name), size=6) if block.kind in ("call", "result") else b"",
            anchor=self.hash(utf8(unique), size=8) if len(unique) >= _UNIQUE_ID_CHARS else b"",
            milestones=self._milestones(block.text),
            sketch=self._sketch(block.text) if is_text and block.role == "system" else b"",
            hint=phrases.hint(block),
        )

    def _loose_digests(self, block: Block) -> tuple[bytes, bytes]:
        shape = self._keyed.copy()
        shape.update(utf8(f"{block.kind} {block.role} {block.name} {block.opaque}"))
        steady = shape.copy()
        for piece in slices(_with_sorted_keys(block.text)):
            shape.update(utf8("".join(piece.split())))
            steady.update(utf8("".join(masked(piece).split())))
        return shape.digest()[:6], steady.digest()[:6]

    def _milestones(self, text: str) -> bytes:
        ends = range(MILESTONE_CHARS, len(text) + 1, MILESTONE_CHARS)
        return b"".join(self.hash(utf8(text[end - MILESTONE_CHARS : end]), size=_MILESTONE_BYTES) for end in ends)

    def _sketch(self, text: str) -> bytes:
        """A digest of the first line, then one bit for each of the opening words and pairs of words."""
        opening = masked(text[:1000]).strip()
        words = opening.split()[:_SKETCH_WORDS]
        bits = 0
        for feature in (*words, *map(" ".join, pairwise(words))):
            bits |= 1 << int.from_bytes(self.hash(utf8(feature), size=2)) % (8 * _SKETCH_BYTES)
        first_line = opening.partition("\n")[0][:_FIRST_LINE_CHARS]
        return self.hash(utf8(first_line), size=_FIRST_LINE_BYTES) + bits.to_bytes(_SKETCH_BYTES)


def _with_sorted_keys(text: str) -> str:
    if text.startswith(("{", "[")) and len(text) <= _MAX_JSON_CHARS:
        with suppress(ValueError, RecursionError):
            return _JSON_SPACE.sub(" ", msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode())
    return text


def footprint(item: Item) -> int:
    """About how many bytes an item keeps alive in a memo."""
    return 700 + len(item.milestones) + len(item.sketch) + len(item.name)


def open_alike(one: Item, other: Item) -> bool:
    """Whether two system texts read like versions of each other."""
    if not (one.sketch and other.sketch):
        return False
    if one.sketch[:_FIRST_LINE_BYTES] == other.sketch[:_FIRST_LINE_BYTES]:
        return True
    ours, theirs = (int.from_bytes(item.sketch[_FIRST_LINE_BYTES:]) for item in (one, other))
    return (ours & theirs).bit_count() >= 0.45 * (ours | theirs).bit_count()


def shared_chars(old: Item, new: Item) -> int:
    """About where two versions of a text part: the middle of the first stretch that differs."""
    if (old.kind, old.role, old.call) != (new.kind, new.role, new.call):
        return 0
    pairs = zip(old.milestones, new.milestones, strict=False)
    shortest = min(len(old.milestones), len(new.milestones))
    agreeing = next((at for at, (a, b) in enumerate(pairs) if a != b), shortest) // _MILESTONE_BYTES
    start = agreeing * MILESTONE_CHARS
    return (start + min(start + MILESTONE_CHARS, old.chars, new.chars)) // 2
