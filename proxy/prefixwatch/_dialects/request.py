"""From a body to its prompt. The body is split without being built, and only messages not seen before are parsed."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from xxhash import xxh3_128_intdigest

from prefixwatch._core.caches import DEFAULTS, Profile
from prefixwatch._core.fingerprint import Fingerprinter, footprint
from prefixwatch._core.items import Block, Item, Section
from prefixwatch._core.memo import Memo
from prefixwatch._core.prompt import Entry, Envelope, Origin, Prompt
from prefixwatch._core.text import label
from prefixwatch._dialects import bounds
from prefixwatch._dialects.base import Dialect, Fields, Source
from prefixwatch._dialects.values import compact, without_lone_surrogates

_FIELDS = msgspec.json.Decoder(dict[str, Raw])
_ELEMENTS = msgspec.json.Decoder(list[Raw])
_MODEL_CHARS = 128


class Unreadable(Exception):
    """The body is not a request of its dialect. The message says why, without quoting it."""


class TooMuchWork(Exception):
    """More of the body is new than the caller had time for."""


class Body(NamedTuple):
    dialect: Dialect
    text: bytes  # the request's bytes, with any lone surrogate replaced
    fields: Fields
    envelope: Envelope


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise bounds.too_deep() from None
    except ValueError as error:
        raise Unreadable(f"it is not valid JSON ({type(error).__name__})") from None


def open_body(dialect: Dialect, text: bytes, path: str) -> Body:
    bounds.check_values(text)
    with _parsing():
        try:
            fields = Fields(_FIELDS.decode(text))
        except msgspec.DecodeError:
            text = without_lone_surrogates(text)
            fields = Fields(_FIELDS.decode(text))
        envelope = dialect.envelope(fields, path)
    envelope.model = label(envelope.model, _MODEL_CHARS)
    field = dialect.sources[-1].field
    if field not in fields.raw and not (envelope.previous or envelope.hidden or "prompt" in fields.raw):
        raise Unreadable(f"it has no `{field}`")
    return Body(dialect, text, fields, envelope)


class _Section:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.origins: list[Origin] = []
        self.offsets: list[int] = []
        self.breakpoints: list[tuple[int, int]] = []

    def add(self, origin: Origin, hosted: bool) -> None:
        entry = origin.entry
        if len(entry.items) == 1 and not entry.breakpoints and not entry.exempt:
            self.items += entry.items
            self.origins.append(origin)
            self.offsets.append(0)
            return
        marked = dict(entry.breakpoints)
        for offset, item in enumerate(entry.items):
            # The provider drops the billing block only where it comes first.
            if not (hosted and offset in entry.exempt and (item.kind == "tool" or not origin.index)):
                self.items.append(item)
                self.origins.append(origin)
                self.offsets.append(offset)
            if offset in marked:
                self.breakpoints.append((len(self.items), marked[offset]))


class PromptReader:
    def __init__(self, hasher: Fingerprinter, memo_bytes: int = 24 << 20) -> None:
        self._hasher = hasher
        self._entries: Memo[Entry] = Memo(memo_bytes)
        self._seed = secrets.randbits(64)  # so that nobody can craft two messages with one fast hash

    def read(self, body: Body, profile: Profile, max_new_bytes: float = float("inf")) -> Prompt:
        with _parsing():
            sections = {"settings": self._settings(body, profile), "tools": _Section(), "instructions": _Section()}
            messages = sections["messages"] = _Section()
            homes: dict[Section, str] = {"settings": "/model"}
            items = 0
            for source in body.dialect.sources:
                if source.section not in homes or source.field in body.fields.raw:
                    homes[source.section] = f"/{source.field}"
                origins, max_new_bytes = self._origins(body, source, max_new_bytes)
                leading = source.section == "messages" and not body.envelope.previous
                for origin in origins:
                    entry = origin.entry.items
                    items += len(entry)
                    if leading and entry and (home := _leading_section(entry[0])):
                        sections[home].add(origin, profile.hosted)
                    elif entry:
                        leading = False
                        sections[source.section].add(origin, profile.hosted)
        bounds.check_items(items)
        # Where instructions are messages, the first other message stands in their place.
        homes.setdefault("instructions", messages.origins[0].pointer if messages.origins else homes["messages"])
        if "tools" not in body.fields.raw:
            homes["tools"] = "/tools"
        return _join(list(sections.values()), homes, body.envelope)

    def _origins(self, body: Body, source: Source, max_new_bytes: float) -> tuple[list[Origin], float]:
        raw = body.fields.raw.get(source.field)
        if raw is None:
            return [], max_new_bytes
        elements: list[tuple[int | None, Raw]] = [(None, raw)]
        if memoryview(raw)[0] == ord("["):
            listed = _ELEMENTS.decode(raw)
            bounds.check_items(len(listed))
            elements = list(enumerate(listed))

        def blocks(element: Raw) -> list[Block]:
            value = msgspec.json.decode(element)
            bounds.check_depth(value)
            return source.blocks(value)

        field, known, seed = f"/{source.field}", self._entries.get, self._seed ^ id(source)
        origins = []
        for index, element in elements:
            key = xxh3_128_intdigest(element, seed)
            entry = known(key)
            if entry is None:
                max_new_bytes -= len(element) + 256
                if max_new_bytes < 0:
                    raise TooMuchWork
                entry = self._entry(key, blocks(element), listed=source.section == "messages")
            origins.append(Origin(field, index, entry, element, blocks))
        return origins, max_new_bytes

    def _entry(self, key: int, blocks: list[Block], *, listed: bool) -> Entry:
        bounds.check_items(len(blocks))
        entry = Entry(
            items=self.items(blocks, listed=listed),
            pointers=tuple(block.pointer for block in blocks),
            breakpoints=tuple((at, block.breakpoint) for at, block in enumerate(blocks) if block.breakpoint),
            exempt=tuple(at for at, block in enumerate(blocks) if block.exempt),
        )
        return self._entries.put(key, entry, 400 + sum(map(footprint, entry.items)))

    def items(self, blocks: list[Block], *, listed: bool = True) -> tuple[Item, ...]:
        """The items of one message."""
        return tuple(
            replace(self._hasher.item(block), first=not at and block.kind != "setting", listed=listed)
            for at, block in enumerate(blocks)
        )

    def _settings(self, body: Body, profile: Profile) -> _Section:
        """One item for each setting, sent or not, so that sending one moves no other item."""
        section = _Section()
        for name in ("model", *profile.settings):
            value = body.envelope.model if name == "model" else body.fields.get(name)
            text = "(default)" if value is None or value in DEFAULTS.get(name, ()) else compact(value)
            block = Block("setting", "system", text, name=name)
            key = xxh3_128_intdigest(f"{name} {text}".encode(), self._seed)
            entry = self._entries.get(key) or self._entry(key, [block], listed=False)
            section.add(Origin("/" + name.replace(".", "/"), None, entry, [block], _as_given), profile.hosted)
        return section


_as_given: Callable[[Any], list[Block]] = list


def _leading_section(item: Item) -> Section | None:
    if item.kind == "tool":
        return "tools"
    return "instructions" if item.role == "system" else None


def _join(sections: list[_Section], homes: dict[Section, str], envelope: Envelope) -> Prompt:
    whole, starts = _Section(), []
    for section in sections:
        starts.append(len(whole.items))
        whole.breakpoints += [(starts[-1] + end, lifetime) for end, lifetime in section.breakpoints]
        whole.items += section.items
        whole.origins += section.origins
        whole.offsets += section.offsets
    if envelope.breakpoint:
        whole.breakpoints.append((len(whole.items), envelope.breakpoint))
    edges = (starts[1], starts[2], starts[3])
    return Prompt(whole.items, edges, whole.origins, whole.offsets, homes, whole.breakpoints, envelope)
