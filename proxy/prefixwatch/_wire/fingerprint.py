"""From a block to its item: one exact digest, and the looser ones that name a cause without the text."""

from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from prefixwatch._model.items import (
    CALL_BYTES,
    CHUNK_CHARS,
    CHUNK_DIGEST_BYTES,
    DIGEST_BYTES,
    FIRST_LINE_BYTES,
    Block,
    Item,
    ItemLimits,
)
from prefixwatch._text import segments
from prefixwatch._text.strings import Hasher, label, utf8
from prefixwatch._text.volatile import masked
from prefixwatch._wire import phrases
from prefixwatch._wire.measure import Measurer
from prefixwatch._wire.memo import Memo

_SKETCH_WORDS = 48
_SKETCH_BYTES = 64
_FIRST_LINE_CHARS = 80  # a template may run on into retrieved text without a line break
_LOOSE_DIGEST_BYTES = 6
_STARTS_SHARE = 8  # of the memos' bytes, one part in this many
_LOOKED_UP_CHARS = 256 << 10
_UNIQUE_ID_CHARS = 16  # beside the tool's name; "call_0" and "functions.read_file:0" recur across conversations

_DOUBT_IN_SCHEMAS = 0.5  # OpenAI renders them as type definitions, which are shorter than their JSON
_DOUBT_BEYOND_ASCII = 0.4  # a tokenizer that was made for another script needs fewer tokens for it


class Fingerprinter:
    """Turns blocks into items, and remembers the recent ones."""

    def __init__(self, hasher: Hasher, limits: ItemLimits, memo_bytes: int) -> None:
        self._hasher, self._hash = hasher, hasher.hash
        self._seed = int.from_bytes(hasher.hash(b"segments", size=8))
        share = memo_bytes // _STARTS_SHARE
        self._measurer = Measurer(hasher, limits, share)
        self._known: Memo[Item] = Memo(memo_bytes - share, _footprint)

    def items(self, blocks: Sequence[Block], *, listed: bool = True) -> tuple[Item, ...]:
        """The items of one message, or of one element of another list."""
        return tuple(
            [
                replace(self._item(block), first=not at and block.kind != "setting", listed=listed)
                for at, block in enumerate(blocks)
            ]
        )

    def knows(self, block: Block) -> bool:
        """Whether the block was fingerprinted lately. One so large that a look-up would be slow counts as unknown."""
        is_small = len(block.text) + len(block.opaque) <= _LOOKED_UP_CHARS
        return is_small and self._known.get(self._identify(block)[1]) is not None

    def _item(self, block: Block) -> Item:
        """Fingerprint a block, or recall its item if it came before in other bytes, as with another cache marker."""
        digest, key = self._identify(block)
        return self._known.get(key) or self._known.put(key, self._measure(block, digest[:DIGEST_BYTES]))

    def _identify(self, block: Block) -> tuple[bytes, int]:
        """The digest of all but its title, and its key in the memo."""
        digest = self._hash(*map(utf8, (block.kind, block.role, block.name, block.call_id, block.opaque, block.text)))
        others = block.signature, block.media, block.counted, block.trait, block.title
        return digest, int.from_bytes(digest) ^ hash(others)

    def _measure(self, block: Block, digest: bytes) -> Item:
        measure = self._measurer.measure(block)
        is_text = block.kind == "text"
        name = phrases.fragment_kind(block.text) if is_text and block.role != "model" else block.name
        generated = block.kind == "call" and len(block.call_id.replace(block.name, "")) >= _UNIQUE_ID_CHARS
        unique = block.call_id if generated else block.signature
        media, long_input = block.media, is_text and block.role != "model" and len(block.text) >= CHUNK_CHARS
        return Item(
            digest=self._hash(digest, utf8(block.title), size=DIGEST_BYTES) if block.title else digest,
            normalized=measure.normalized.digest()[:_LOOSE_DIGEST_BYTES],
            masked=measure.masked.digest()[:_LOOSE_DIGEST_BYTES],
            kind=block.kind,
            role=block.role,
            tokens=measure.tokens + media.tokens,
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
            doubtful=round(measure.tokens * _doubtful_share(block)) + media.tokens - media.min_tokens,
            media=media.tokens,
            finer=media.finer,
            segments=segments.fingerprint(block.text, self._seed) if long_input else b"",
            title=b"" if block.title is None else self._hash(utf8(masked(block.title)), size=_LOOSE_DIGEST_BYTES),
            untitled=digest if block.title else b"",
            sampled=measure.is_sampled,
        )

    def _chunks(self, text: str) -> bytes:
        """A short digest of each whole chunk of the text."""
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


def _footprint(item: Item) -> int:
    return 500 + len(item.chunks) + len(item.sketch) + len(item.segments)


def _doubtful_share(block: Block) -> float:
    """How much smaller than its o200k count a text can be to a provider."""
    if block.trait in ("transient", "deferred") or (block.trait == "sandbox" and block.kind != "result"):
        return 1
    if block.kind == "tool":
        return _DOUBT_IN_SCHEMAS
    text = block.countable
    return 0 if text.isascii() else _DOUBT_BEYOND_ASCII * (1 - len(text.encode("ascii", "ignore")) / len(text))
