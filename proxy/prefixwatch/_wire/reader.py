"""From a body to its prompt. Only messages not seen before are parsed."""

import secrets
from typing import NamedTuple

from msgspec.structs import replace
from xxhash import xxh3_128_intdigest

from prefixwatch._cache.profiles import DEFAULTS, Profile
from prefixwatch._model.items import SECTIONS, Block, Item, Section
from prefixwatch._model.prompt import Entry, Origin, Prompt
from prefixwatch._wire import bounds
from prefixwatch._wire.body import Body, blocks_of, parsing
from prefixwatch._wire.dialects.base import Dialect, Source
from prefixwatch._wire.fingerprint import Fingerprinter, footprint
from prefixwatch._wire.memo import Memo
from prefixwatch._wire.slots import Slots
from prefixwatch._wire.stretches import Stretch, Stretches
from prefixwatch._wire.values import compact

_ENTRY_BYTES = 400


class TooMuchWork(Exception):
    """More of the body is new than the caller had time for."""


class _Settings(NamedTuple):
    slots: Slots
    blocks: dict[str, list[Block]]  # by their pointer


class _Allowance:
    def __init__(self, new_bytes: float) -> None:
        self._left = new_bytes

    def spend(self, new_bytes: int) -> None:
        self._left -= new_bytes + _ENTRY_BYTES
        if self._left < 0:
            raise TooMuchWork


class PromptReader:
    def __init__(self, hasher: Fingerprinter, memo_bytes: int = 48 << 20) -> None:
        self._hasher = hasher
        self._entries: Memo[Entry] = Memo(memo_bytes // 2)
        self._known_settings: Memo[_Settings] = Memo(memo_bytes // 16)
        self._stretches = Stretches(memo_bytes // 2)
        self._seed = secrets.randbits(64)  # so that nobody can craft two messages with one fast hash

    def open(self, dialect: Dialect, text: bytes, path: str) -> Body:
        return Body(dialect, text, path, self._stretches)

    def read(self, body: Body, profile: Profile, max_new_bytes: float = float("inf")) -> Prompt:
        *of_the_head, of_messages = body.dialect.sources
        sections = {section: Slots() for section in SECTIONS}
        homes: dict[Section, str] = {"settings": "/model", "tools": "/tools", "messages": f"/{of_messages.field}"}
        allowance = _Allowance(max_new_bytes)
        with parsing():
            sections["settings"], settings = self._settings(body, profile)
            for source in of_the_head:
                if source.section not in homes or source.field in body.fields.raw:
                    homes[source.section] = f"/{source.field}"
                for origin in self._origins(body, source, 0, allowance):
                    sections[source.section].add(origin, hosted=profile.hosted)
            rest = self._origins(body, of_messages, sum(len(one.origins) for one in body.known), allowance)
        if body.messages_at is not None:
            self._stretches.remember(body.dialect.name, body.text, body.rest_at, body.elements(of_messages.field), rest)
        _place_messages([*body.known, Stretch(0, rest, None)], sections, profile, leading=not body.envelope.previous)
        # Where instructions are messages, the first other message stands in their place.
        first_message = next((origin.pointer for origin in sections["messages"].origins), homes["messages"])
        homes.setdefault("instructions", first_message)

        whole, starts = Slots(), []
        for slots in sections.values():
            starts.append(len(whole.items))
            whole.extend(slots)
        bounds.check_items(len(whole.items))
        if body.envelope.breakpoint:
            whole.breakpoints.append((len(whole.items), body.envelope.breakpoint))
        return Prompt(
            items=whole.items,
            starts=(starts[1], starts[2], starts[3]),
            columns=whole.columns,
            origins=whole.origins,
            offsets=whole.offsets,
            homes=homes,
            breakpoints=whole.breakpoints,
            envelope=body.envelope,
            blocks=lambda origin: settings.get(origin.field) or body.blocks(origin),
        )

    def _origins(self, body: Body, source: Source, first: int, allowance: _Allowance) -> list[Origin]:
        field, is_list, seed = f"/{source.field}", body.is_list(source.field), self._seed ^ id(source)
        origins = []
        for index, element in enumerate(body.elements(source.field), first):
            key = xxh3_128_intdigest(element, seed)
            entry = self._entries.get(key)
            if entry is None:
                allowance.spend(len(element))
                entry = self._entry(blocks_of(source, element), listed=source.section == "messages")
                self._entries.put(key, entry, _ENTRY_BYTES + sum(map(footprint, entry.items)))
            origins.append(Origin(field, index if is_list else None, entry))
        return origins

    def _entry(self, blocks: list[Block], *, listed: bool) -> Entry:
        bounds.check_items(len(blocks))
        return Entry(
            items=self.items(blocks, listed=listed),
            pointers=tuple(block.pointer for block in blocks),
            breakpoints=tuple((at, block.breakpoint) for at, block in enumerate(blocks) if block.breakpoint),
            exempt=tuple(at for at, block in enumerate(blocks) if block.exempt),
        )

    def items(self, blocks: list[Block], *, listed: bool = True) -> tuple[Item, ...]:
        """The items of one message."""
        return tuple(
            replace(self._hasher.item(block), first=not at and block.kind != "setting", listed=listed)
            for at, block in enumerate(blocks)
        )

    def _settings(self, body: Body, profile: Profile) -> _Settings:
        """One item for each setting, sent or not, so that sending one moves no other item."""
        raw, model = body.fields.raw, body.envelope.model
        sent = b"\0".join([raw.get(name.partition(".")[0], b"") for name in profile.settings])
        key = (model, xxh3_128_intdigest(sent, self._seed), *profile.settings)
        if known := self._known_settings.get(key):
            return known
        settings = _Settings(Slots(), {})
        for name in ("model", *profile.settings):
            value = model if name == "model" else body.fields.get(name)
            text = "(default)" if value is None or value in DEFAULTS.get(name, ()) else compact(value)
            pointer, blocks = "/" + name.replace(".", "/"), [Block("setting", "system", text, name=name)]
            settings.blocks[pointer] = blocks
            settings.slots.add(Origin(pointer, None, self._entry(blocks, listed=False)), hosted=False)
        return self._known_settings.put(key, settings, 2 * len(sent) + 3 * _ENTRY_BYTES * len(settings.blocks))


def _place_messages(
    stretches: list[Stretch], sections: dict[Section, Slots], profile: Profile, *, leading: bool
) -> None:
    """While `leading`, tools and system messages in the list of messages belong to the head."""
    for stretch in stretches:
        if stretch.slots and not leading:
            sections["messages"].extend(stretch.slots)
            continue
        for origin in stretch.origins:
            for item in origin.entry.items[:1]:
                leading = leading and item.role == "system"
                section: Section = ("tools" if item.kind == "tool" else "instructions") if leading else "messages"
                sections[section].add(origin, hosted=profile.hosted)
