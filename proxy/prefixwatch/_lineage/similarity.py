"""How alike two texts or two prompts are, judged from their fingerprints alone."""

from prefixwatch._model.items import CHUNK_CHARS, CHUNK_DIGEST_BYTES, FIRST_LINE_BYTES, Item
from prefixwatch._model.prompt import Layout

_ALIKE_SKETCHES = 0.45  # the share of their opening words that two versions of a text have in common
_TEXTS_COMPARED = 8


def same_agent(old: Layout, new: Layout) -> bool:
    """False for a side request, which has unrelated instructions and none of the turn's tools."""
    shared = {tool.name for tool in old.section("tools")} & {tool.name for tool in new.section("tools")}
    return bool(shared) or instructed_alike(old, new)


def instructed_alike(old: Layout, new: Layout) -> bool:
    """Whether at least half of the shorter instructions are found in the others, perhaps in another version."""
    ours, theirs = old.section("instructions"), new.section("instructions")
    if not ours or not theirs:
        return not ours and not theirs
    masked = {item.masked for item in theirs}
    largest = sorted(theirs, key=lambda item: item.tokens)[-_TEXTS_COMPARED:]
    alike = sum(one.tokens for one in ours if one.masked in masked or any(_begin_alike(one, two) for two in largest))
    return 2 * alike >= min(sum(item.tokens for item in ours), sum(item.tokens for item in theirs))


def _begin_alike(one: Item, other: Item) -> bool:
    if not (one.sketch and other.sketch):
        return False
    if one.sketch[:FIRST_LINE_BYTES] == other.sketch[:FIRST_LINE_BYTES]:
        return True
    ours, theirs = (int.from_bytes(item.sketch[FIRST_LINE_BYTES:]) for item in (one, other))
    return (ours & theirs).bit_count() >= _ALIKE_SKETCHES * (ours | theirs).bit_count()


def shared_chars(old: Item, new: Item) -> int:
    """About how many characters two versions of a text share at the start: up to the middle of the changed chunk."""
    if (old.kind, old.role, old.call) != (new.kind, new.role, new.call):
        return 0
    pairs = zip(old.chunks, new.chunks, strict=False)
    shortest = min(len(old.chunks), len(new.chunks))
    agreeing = next((at for at, (a, b) in enumerate(pairs) if a != b), shortest) // CHUNK_DIGEST_BYTES
    start = agreeing * CHUNK_CHARS
    return (start + min(start + CHUNK_CHARS, old.chars, new.chars)) // 2
