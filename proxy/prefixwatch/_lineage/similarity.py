"""How alike two texts or two prompts are, judged from their fingerprints alone."""

from collections.abc import Iterable

from prefixwatch._model.items import CHUNK_CHARS, CHUNK_DIGEST_BYTES, FIRST_LINE_BYTES, Item
from prefixwatch._model.prompt import Layout
from prefixwatch._text import segments
from prefixwatch._text.excerpt import common_start

_ALIKE_SKETCHES = 0.45  # the share of their opening words that two versions of a text have in common
_TEXTS_COMPARED = 8
_NAMED = ("tool", "call", "result")  # a new version of one of these is known by its name or its id


def same_agent(old: Layout, new: Layout) -> bool:
    """Whether two prompts have mostly the same tools or instructions, unlike a side request or a handoff.

    Agents that hand over to each other often share a preamble. Without tools, a shared start is enough, since the rest
    of the instructions may be retrieved text.
    """
    ours, theirs = ({tool.name for tool in layout.section("tools")} for layout in (old, new))
    if 4 * len(ours & theirs) > len(ours) + len(theirs):
        return True
    return instructed_alike(old, new, throughout=bool(ours or theirs))


def instructed_alike(old: Layout, new: Layout, *, throughout: bool = False) -> bool:
    """Whether at least half of the shorter instructions are found in the others, perhaps in another version.

    Texts that begin alike count as versions of each other. With `throughout`, only their common segments count.
    """
    ours, theirs = old.section("instructions"), new.section("instructions")
    if not ours or not theirs:
        return not ours and not theirs
    masked = {item.masked for item in theirs}
    largest = sorted(theirs, key=lambda item: item.tokens)[-_TEXTS_COMPARED:]
    held = segments_in(largest) if throughout else set()

    def share_found(item: Item) -> float:
        if item.masked in masked:
            return 1
        if held and item.segments:
            return segments.share_among(item.segments, held)
        return any(_begin_alike(item, other) for other in largest)

    alike = sum(item.tokens * share_found(item) for item in ours)
    return 2 * alike >= min(sum(item.tokens for item in ours), sum(item.tokens for item in theirs))


def segments_in(items: Iterable[Item]) -> set[int]:
    return {key for item in items for key in segments.keys_of(item.segments)}


def _begin_alike(text: Item, other: Item) -> bool:
    if not (text.sketch and other.sketch):
        return False
    if text.sketch[:FIRST_LINE_BYTES] == other.sketch[:FIRST_LINE_BYTES]:
        return True
    ours, theirs = (int.from_bytes(item.sketch[FIRST_LINE_BYTES:]) for item in (text, other))
    return (ours & theirs).bit_count() >= _ALIKE_SKETCHES * (ours | theirs).bit_count()


def shared_chars(old: Item, new: Item) -> int:
    """About how many characters two versions of a text share at the start: up to the middle of the changed chunk."""
    if (old.kind, old.role, old.call) != (new.kind, new.role, new.call):
        return 0
    start = _start_of_changed_chunk(old, new)
    return (start + min(start + CHUNK_CHARS, old.chars, new.chars)) // 2


def unchanged_start(old: Item, new: Item, text: str) -> int:
    """How many characters of `new`, whose text this is, are known to be as they were.

    With segments, the change is on the line that holds the next character. Without, it is within the next chunk.
    """
    unchanged = common_start(segments.keys_of(old.segments), segments.keys_of(new.segments))
    return max(segments.start_of(text, unchanged), _start_of_changed_chunk(old, new))


def _start_of_changed_chunk(old: Item, new: Item) -> int:
    return common_start(old.chunks, new.chunks) // CHUNK_DIGEST_BYTES * CHUNK_CHARS


def o200k_tokens_gone(old: Layout, new: Layout) -> int:
    """How much of the old prompt's text the new one does not send again, anywhere."""
    was, now = ({item.masked for item in layout.items} for layout in (old, new))
    came = [item for item in new.items if item.masked not in was]
    held = segments_in(came)
    versions = {(item.kind, item.name, item.call): item.tokens for item in came if item.kind in _NAMED}

    def tokens_kept(item: Item) -> float:
        if item.segments:
            return item.tokens * segments.share_among(item.segments, held)
        if item.kind == "text" and any(shared_chars(item, other) >= CHUNK_CHARS for other in came[:_TEXTS_COMPARED]):
            return item.tokens
        return min(item.tokens, versions.get((item.kind, item.name, item.call), 0))

    return round(sum(item.tokens - tokens_kept(item) for item in old.items if item.masked not in now))
