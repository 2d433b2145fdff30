"""Cutting oversized tool results, and leaving every other byte of a body as it was.

Live conversations hold what was cut, so a change to a way of shortening, or to their order, busts those conversations.
"""

import json
import secrets
from collections.abc import Iterator
from itertools import groupby, repeat
from typing import Any, NamedTuple

from xxhash import xxh3_128_intdigest

from prefixwatch._model.items import Block
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.runs import Origin
from prefixwatch._text.tokens import MINIMUM_CAP, count_tokens, truncate
from prefixwatch._wire.body import Body, Unreadable
from prefixwatch._wire.dialects.base import Dialect, text_of_blocks
from prefixwatch._wire.dialects.parts import is_prose, measured
from prefixwatch._wire.document import Document
from prefixwatch._wire.measure import text_tokens_of
from prefixwatch._wire.memo import Memo
from prefixwatch._wire.values import Json, obj

_MEMO_BYTES = 16 << 20
_JOINING_TOKENS = 4
_LONG_CHARS = 1024
_SHARES_TRIED = (1, 0.8, 0.5)  # text takes more tokens where it is counted as JSON


class _Cut(NamedTuple):
    pointer: str  # from the message to a result's content
    content: bytes  # empty if nothing shorter fits


class Truncator:
    def __init__(self) -> None:
        self._cuts: Memo[_Cut] = Memo(_MEMO_BYTES, lambda cut: 200 + len(cut.content))
        self._seed = secrets.randbits(64)

    def cut(
        self, original: bytes, body: Body, prompt: Prompt, oversized: list[int], cap: int
    ) -> tuple[bytes, list[int]]:
        """Cut the results at these positions to `cap` tokens each. Returns the body, and those that could be cut."""
        pieces: list[bytes] = []
        places: list[int] = []
        copied, end = 0, body.messages_at or 0
        origins = {at: prompt.items.origin(at) for at in oversized}
        for _, group in groupby(oversized, lambda at: origins[at].element_path):
            in_message = list(group)
            message = bytes(body.element(origins[in_message[0]]))
            start = body.text.index(message, end)
            end = start + len(message)
            if cuts := {at: cut for at in in_message if (cut := self._cut(body, origins[at], message, cap)).content}:
                pieces += [original[copied:start], _spliced(original[start:end], list(cuts.values()))]
                places += cuts
                copied = end
        return b"".join([*pieces, original[copied:]]), places

    def _cut(self, body: Body, origin: Origin, message: bytes, cap: int) -> _Cut:
        offset = origin.block or 0
        key = xxh3_128_intdigest(b"%b %d %d %b" % (body.dialect.name.encode(), offset, cap, message), self._seed)
        return self._cuts.get(key) or self._cuts.put(
            key, next(_cuts_that_fit(body, origin, message, cap), _Cut("", b""))
        )


def _cuts_that_fit(body: Body, origin: Origin, message: bytes, cap: int) -> Iterator[_Cut]:
    dialect, offset, parsed = body.dialect, origin.block or 0, json.loads(message)
    result = body.blocks(origin)[offset]
    pointer, content = dialect.result_content(parsed, result.pointer), parsed
    for step in pointer.split("/")[1:]:
        content = content[int(step)] if isinstance(content, list) else obj(content).get(step)
    if content is None:
        return  # a result with no content of its own, such as the tools that a search found
    for room in _caps_to_fit(result, cap):
        for shorter in _shortenings(dialect, parsed, result, content, room):
            cut = _Cut(pointer, json.dumps(shorter, ensure_ascii=False, separators=(",", ":")).encode())
            block = dialect.sources[-1].blocks(json.loads(_spliced(message, [cut])))[offset]
            if block.kind == "result" and text_tokens_of(block) + block.media.tokens <= room:
                yield cut


def _spliced(message: bytes, cuts: list[_Cut]) -> bytes:
    document = Document(message)
    try:
        for cut in cuts:
            document.root.at(cut.pointer).replace(cut.content)
    except Unreadable:  # A key is repeated, so the message is written as a parser reads it.
        return _spliced(json.dumps(json.loads(message)).encode(), cuts)
    return document.render()


def _caps_to_fit(result: Block, cap: int) -> Iterator[int]:
    """Yield the caps to try.

    Media count at their best guess. If that leaves no room, and the result would be refused, at their smallest.
    """
    yield cap
    doubtful = result.media.tokens - result.media.min_tokens
    if doubtful and text_tokens_of(result) + result.media.min_tokens > cap:
        yield cap + doubtful


def _shortenings(dialect: Dialect, message: Json, result: Block, content: Any, cap: int) -> Iterator[Any]:
    """Yield shorter contents, from the one that changes least of its shape. They may still be above the cap."""
    yield from _text_cut(dialect, result, content, cap)
    yield from _each_string_cut(result, content, cap)
    if isinstance(content, list) and (empty := dialect.text_part(message)):
        yield from _flattened(dialect, empty, result, content, cap)


def _text_cut(dialect: Dialect, result: Block, content: Any, cap: int) -> Iterator[Any]:
    """Yield the content with its text cut. Attachments, documents and references stay whole."""
    text = text_of_blocks(content) if isinstance(content, list) else result.text
    beside = text != result.text and count_tokens(result.text) - count_tokens(text) + _JOINING_TOKENS
    if text and (room := cap - result.media.tokens - beside) >= MINIMUM_CAP:
        yield dialect.replace_text(content, truncate(text, room))


def _each_string_cut(result: Block, content: Any, cap: int) -> Iterator[Any]:
    """Yield the content with each long string cut to its share, as suits a shell's output or a search result."""
    strings = list(_long_strings(content))
    sizes = {text: count_tokens(text) for text in strings}
    tokens = sum(map(sizes.__getitem__, strings))
    room = cap - result.media.tokens - max(0, count_tokens(result.countable) - tokens)
    for share in _SHARES_TRIED if room > len(strings) * MINIMUM_CAP > 0 else ():
        caps = {text: max(MINIMUM_CAP, int(size * share * room / tokens)) for text, size in sizes.items()}
        yield _replaced(content, {text: truncate(text, own) for text, own in caps.items() if sizes[text] > own})


def _long_strings(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else zip(repeat(key), value):
            yield from _long_strings(inner, name)
    elif isinstance(value, str) and len(value) > _LONG_CHARS and is_prose(key, value):
        yield value


def _replaced(value: Any, strings: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(inner, strings) for key, inner in value.items()}
    if isinstance(value, list):
        return [_replaced(inner, strings) for inner in value]
    return strings.get(value, value) if isinstance(value, str) else value


def _flattened(dialect: Dialect, empty: Json, result: Block, content: list[Any], cap: int) -> Iterator[Any]:
    """Yield the content as one cut text beside its media, which suits many small values."""
    media = [part for part in content if measured(result, part, dialect.rates).media.tokens]
    marker = {key: value for part in content for key, value in obj(part).items() if key == "cache_control"}
    if (room := cap - result.media.tokens - _JOINING_TOKENS) >= MINIMUM_CAP:
        yield [empty | marker | {"text": truncate(result.countable, room)}, *media]
