"""A request as the provider renders it: items in cache order, and the way back from each to the body."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, takewhile

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._model.columns import CALL, HOSTED, MODEL, SANDBOX, Columns
from prefixwatch._model.items import MESSAGE_TOKENS, SECTIONS, Block, Item, Section, o200k_tokens_in
from prefixwatch._model.rendering import OldReasoning, Rendering, render, results_for
from prefixwatch._model.runs import Breakpoint, Element, Items, Origin, Run, pack
from prefixwatch._text.tokens import count_until


class Layout(Struct, frozen=True, array_like=True):
    """Items in cache order. This is all that is known of an earlier turn's prompt."""

    items: Sequence[Item]
    starts: tuple[int, int, int]  # of tools, instructions and messages

    @property
    def messages_at(self) -> int:
        return self.starts[2]

    @property
    def head(self) -> Sequence[Item]:
        """Settings, tools and instructions."""
        return self.items[: self.messages_at]

    def span(self, section: Section) -> tuple[int, int]:
        edges = (0, *self.starts, len(self.items))
        number = SECTIONS.index(section)
        return edges[number], edges[number + 1]

    def section(self, section: Section) -> Sequence[Item]:
        return self.items[slice(*self.span(section))]

    def has(self, section: Section) -> bool:
        start, end = self.span(section)
        return start < end


class Envelope(Struct, frozen=True):
    """What a body says beside its items."""

    model: str = ""
    previous: str = ""  # the reply whose history this request continues without repeating it
    previous_path: str = ""  # where it names that reply
    inherits_head: bool = False  # it continues that reply's tools and instructions too, unless it sends its own
    hidden: bool = False  # part of the prompt is kept by the provider, where it cannot be followed
    stored: bool = False  # a later request may name this one's reply as its `previous`
    on_socket: bool = False  # it is a frame of a WebSocket, and has no headers of its own
    makes_room: bool = False  # the provider shortens a prompt that is too long
    long_context: bool = False  # it asks for more than the model's listed window
    compacting: bool = False
    cache_key: str = ""
    keyed: bool = False  # that is a `prompt_cache_key`, which only steers the routing
    thinking_off: bool = False
    thinking_on: bool = False  # where it says neither, the model's default holds
    breakpoint: int = 0  # a marker on the request as a whole: the lifetime that it asks for
    explicit: bool = False  # only markers cause caching, even at a provider that caches by itself
    lifetime: int = 0  # seconds, where the request chooses
    tier: str = ""  # the service tier, the speed and the region that it asks for
    speed: str = ""
    region: str = ""
    streams_without_usage: bool = False  # it asks for a stream, and lacks the option that adds the usage to one
    old_reasoning: OldReasoning | None = None  # where the request chooses; then filled in from the model's profile
    large_images: bool = False  # this and the next are from the model's profile
    caches_whole_items: bool = False  # its cache cannot read part of an item
    parameters: tuple[tuple[str, bytes], ...] = ()  # the short top-level fields that are not the prompt


class Extent(Struct, frozen=True):
    """Upper bounds on a prompt's sizes in tokens, which are known before any of its text is counted."""

    o200k_tokens: int
    largest: int
    largest_result: int
    largest_fragment: int


class Prompt(Layout, frozen=True):
    items: Items
    runs: Mapping[Section, Sequence[Run]]
    columns: Columns
    rendering: Rendering
    breakpoints: list[Breakpoint]
    fields: Mapping[Section, str]  # the field of the body that holds each section, or would
    envelope: Envelope
    blocks: Callable[[Origin], Sequence[Block]]  # reads an element from the body again
    # Instructions that the provider puts behind the messages. They are counted, but never cached or compared.
    late_instructions: Sequence[Item]

    @classmethod
    def of(
        cls,
        runs: Mapping[Section, Sequence[Run]],
        fields: Mapping[Section, str],
        envelope: Envelope,
        blocks: Callable[[Origin], Sequence[Block]],
        late_instructions: Sequence[Item] = (),
    ) -> "Prompt":
        settings, tools, instructions, messages = [runs[section] for section in SECTIONS]
        ordered = [*settings, *tools, *instructions, *messages]
        items, columns = Items(ordered), Columns.join([run.columns for run in ordered])
        at = items.starts
        starts = at[len(settings)], at[len(settings) + len(tools)], at[len(ordered) - len(messages)]
        breakpoints = [
            (at[number] + end, lifetime) for number, run in enumerate(ordered) for end, lifetime in run.breakpoints
        ]
        if envelope.breakpoint:
            breakpoints.append((len(items), envelope.breakpoint))
        rendering = render(
            items, columns, starts[2], envelope.old_reasoning or "unknown", large_images=envelope.large_images
        )
        if late := o200k_tokens_in(late_instructions):
            rendering = replace(
                rendering,
                o200k_tokens=rendering.o200k_tokens + late,
                min_o200k_tokens=rendering.min_o200k_tokens + late,
            )
        return cls(items, starts, runs, columns, rendering, breakpoints, fields, envelope, blocks, late_instructions)

    @property
    def sizes(self) -> list[int]:
        return self.rendering.sizes

    @property
    def o200k_tokens(self) -> int:
        return self.rendering.o200k_tokens

    def path(self, at: int) -> str:
        origin = self.items.origin(at)
        return origin.element_path + origin.pointer

    def path_of_section(self, section: Section) -> str:
        """Return a JSON Pointer to a section.

        Where instructions are sent as messages, the first other message stands in their place.
        """
        if section in self.fields:
            return self.fields[section]
        return self.items.origin(self.messages_at).element_path if self.has("messages") else self.fields["messages"]

    def text(self, at: int) -> str | None:
        """Read an item's text from the body again. None for history that the provider holds."""
        origin = self.items.origin(at)
        return None if origin.block is None else self.blocks(origin)[origin.block].shown

    def texts(self, places: Iterable[int]) -> dict[bytes, str]:
        """The texts of several items by their digests."""
        return {self.items[at].digest: block.shown for at, block in self._blocks_at(places)}

    def sampling_error(self, places: Iterable[int], enough: int) -> int:
        """By how many tokens sampling overstates these items. Counting stops once it has passed `enough` tokens."""
        sampled = [at for at in places if self.sizes[at] and self.items[at].sampled]
        error = 0
        for at, block in self._blocks_at(sampled):
            tokens = count_until(block.text_to_count, enough)
            error += self.items[at].tokens - self.items[at].media - tokens
            if (enough := enough - tokens) < 0:
                break
        return error

    def _blocks_at(self, places: Iterable[int]) -> Iterator[tuple[int, Block]]:
        """Read the blocks at these positions again, each message once. History that the provider holds is left out."""
        origins = ((self.items.origin(at), at) for at in places)
        for _, group in groupby(origins, lambda pair: pair[0].element_path):
            held = [(origin, origin.block, at) for origin, at in group if origin.block is not None]
            blocks = self.blocks(held[0][0]) if held else ()
            yield from ((at, blocks[block]) for _, block, at in held)

    def late_texts(self) -> dict[bytes, str]:
        """The texts of the late instructions by their digests."""
        blocks = self.blocks(Origin("/instructions", None, 0, ""))
        return {item.digest: block.shown for item, block in zip(self.late_instructions, blocks, strict=False)}

    def o200k_tokens_of(self, items: int) -> int:
        """Return the o200k tokens of the first so many items."""
        return sum(self.sizes[:items]) + MESSAGE_TOKENS * self.columns.firsts.count(1, 0, items)

    def above(self, tokens: int, start: int = 0) -> list[int]:
        """The positions of the items that are larger than this."""
        if self.columns.largest <= tokens:
            return []
        return [at for at, size in enumerate(self.sizes[start:], start) if size > tokens]

    def is_clients_result(self, at: int) -> bool:
        """Whether the item is a result that the client produced for the model to read."""
        providers = (results_for(self.items, self.columns, mark) for mark in (HOSTED, SANDBOX))
        return self.items[at].kind == "result" and not any(at in places for places in providers)

    def newest(self) -> list[Item]:
        """The message items after the model's last reply."""
        return self.items[max(self.messages_at, self.columns.mask(CALL + MODEL).rfind(1) + 1) :]

    def continuing(self, earlier: Layout, reply: Sequence[Item]) -> "Prompt":
        """This prompt with the history that the provider puts before it."""
        runs: dict[Section, list[Run]] = {}
        for section, own in self.runs.items():
            inherited = self.envelope.inherits_head and not self.has(section)
            items = [item for item in earlier.section(section) if item.listed or inherited]
            items += reply if section == "messages" else ()
            element = Element(section, tuple(items), ("",) * len(items), ())
            history = Run.of(section, self.envelope.previous_path, None, [(element, pack(element))])
            runs[section] = [history, *own] if section == "messages" else [*own, history]
        if not (reply or earlier.has("messages")):  # after a warm-up, leading tools and system messages are the head
            for run in takewhile(lambda run: run.section != "messages", self.runs["messages"]):
                runs[run.section].append(runs["messages"].pop(1))
        return Prompt.of(runs, self.fields, self.envelope, self.blocks, self.late_instructions)
