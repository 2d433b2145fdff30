"""What changed between a turn's prompt and the request that carries it on: the first break in each section."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._lineage.edits import Hunk, align
from prefixwatch._model.items import CHUNK_CHARS, SECTIONS, STATED, Item, Section, o200k_tokens_in
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.turn import Cause


class Break(Struct, frozen=True):
    section: Section
    cause: Cause
    at: int  # how many of the request's items stand before the break
    old: Item | None  # what stood there, unless something was only inserted
    new: Item | None  # what stands there now, unless something was only dropped
    places: int = 1  # how many separate differences the section has
    saved: int = 0  # by how much the section's old part shrank, in plain tokens

    @property
    def name(self) -> str | None:
        item = self.old or self.new
        return (item and _plain_name(item)) or None

    @property
    def within_text(self) -> bool:
        """Whether it lies between two versions of one long text, so that a line number helps to find it."""
        if not (self.old and self.new and self.cause in ("volatile", "reformatted", "edited", "pruned")):
            return False
        return self.old.kind == self.new.kind and self.new.kind in ("text", "result") and self.new.chars >= CHUNK_CHARS


def find_breaks(old: Layout, new: Layout, reply_at: int) -> list[Break]:
    """Compare `old` with the first `reply_at` items of `new`. What follows them is new in this turn."""
    breaks = [_changed_setting(old, new, reply_at)]
    for section in SECTIONS[1:]:
        (start, end), before = new.span(section), old.section(section)
        if section == "messages":
            start, before = _from_shared_restart(before, new)
        cut = max(start, min(end, reply_at))
        breaks.append(_first_break(section, before, new.items[start:cut], new.items[cut:end], start))
    return [found for found in breaks if found]


def _changed_setting(old: Layout, new: Layout, reply_at: int) -> Break | None:
    """The first setting that differs, with a count of all that do."""
    # A setting that an appended message changes is rendered there, which is the provider's way to keep the cache.
    appended = {item.name for item in new.items[reply_at:] if item.kind == "setting"}
    before, now = ({item.name: item for item in layout.section("settings")} for layout in (old, new))
    changed: dict[str, Break] = {}
    for at, name in enumerate(now | before):
        was, stands = before.get(name), now.get(name)
        item = stands or before[name]
        if was and stands:
            differs = was.digest != stands.digest and not was.trait == stands.trait == "default"
        else:
            differs = item.trait == "optional"
        if differs and _plain_name(item) not in appended:
            # The block of a setting that has become a stated one stands further up, and has the parameter's path.
            place = at if stands else next((at for at, stated in enumerate(now) if stated == _plain_name(item)), None)
            found = Break("settings", "edited", place or 0, was, None if place is None else new.items[place])
            changed.setdefault(_plain_name(item), found)
    return next((replace(found, places=len(changed)) for found in changed.values()), None)


def _plain_name(item: Item) -> str:
    return item.name.removesuffix(STATED) if item.kind == "setting" else item.name


def _from_shared_restart(old: Sequence[Item], new: Layout) -> tuple[int, Sequence[Item]]:
    """Where the comparison of messages starts in the request, and the old messages from that point on.

    The provider ignores the messages before a summary of its own, so the client is free to drop them.
    """
    restarts = {item.digest: at for at, item in enumerate(old) if item.trait == "restart"}
    for at in range(len(new.items) - 1, new.messages_at - 1, -1) if restarts else ():
        if (digest := new.items[at].digest) in restarts:
            return at, old[restarts[digest] :]
    return new.messages_at, old


def _first_break(
    section: Section, old: Sequence[Item], new: Sequence[Item], later: Sequence[Item], start: int
) -> Break | None:
    """The first break in a section that begins at `start`. `later` holds the items that are new in this turn."""
    hunks = align(old, new)
    if section == "messages" and hunks and hunks[-1].old.start == len(old):
        hunks.pop()  # it follows everything that the turn sent
    if not hunks:
        return None
    first = hunks[0] = _from_start_of_reply(old, hunks[0])
    gone, came = old[first.old.start : first.old.stop], new[first.new.start : first.new.stop]
    oldest = section == "messages" and all(item.role != "model" for item in old[: first.old.start])
    cause = "reordered" if _moved(old, new, later, hunks) else _cause(gone, came, oldest)
    if cause == "slid" and first.old.stop < len(old) and not old[first.old.stop].first:
        cause = "removed"  # only part of a message went
    if cause == "slid" and first.old.start and all(item.role != "model" for item in gone):
        cause = "removed"  # a sliding history that keeps its first message drops replies too
    if cause == "slid" and first.old.start and _only_steps(gone, [*new[first.new.start :], *later]):
        cause = "removed"
    dropped = cause in ("slid", "removed") or (cause == "pruned" and not came)
    return Break(
        section,
        cause,
        at=start + first.new.start,
        old=None if cause == "added" else old[min(first.old.start, len(old) - 1)],
        new=None if dropped or first.new.start == len(new) else new[first.new.start],
        places=len(hunks),
        saved=max(0, o200k_tokens_in(old) - o200k_tokens_in(new)),
    )


def _only_steps(gone: Sequence[Item], following: Sequence[Item]) -> bool:
    """Whether a tool loop went, while the question before it and the answer after it stayed."""
    reply = list(takewhile(lambda item: item.role == "model", following))
    steps = all(item.role == "model" or item.kind == "result" for item in gone)
    return steps and bool(reply) and all(item.kind != "call" for item in reply)


def _from_start_of_reply(old: Sequence[Item], hunk: Hunk) -> Hunk:
    """Move a removal back to the start of its reply.

    When every reply begins with "Let me look.", the alignment may keep that text from the dropped reply and remove it
    from the next one. Both readings give the same prompt, and the earlier one is what the client did.
    """
    start, stop = hunk.old.start, hunk.old.stop
    while not hunk.new and start and old[start - 1].digest == old[stop - 1].digest:
        if not old[start - 1].role == old[start].role == "model":
            break
        start, stop = start - 1, stop - 1
    back = hunk.old.start - start
    return Hunk(range(start, stop), range(hunk.new.start - back, hunk.new.stop - back))


def _moved(old: Sequence[Item], new: Sequence[Item], later: Sequence[Item], hunks: list[Hunk]) -> bool:
    """Whether the first difference is an item that now stands elsewhere."""
    left = {old[at].digest for hunk in hunks for at in hunk.old}
    arrived = {new[at].digest for hunk in hunks for at in hunk.new} | {item.digest for item in later}
    first = hunks[0]
    if first.new and new[first.new.start].digest not in left:
        return False
    # History that slid out may have held a stock message which also recurs later: that is no move.
    return all(old[at].digest in arrived for at in first.old if at == first.old.start or old[at].role == "model")


def _cause(gone: Sequence[Item], came: Sequence[Item], oldest: bool) -> Cause:
    """Name a hunk by its first item. Its other items only show whether that one was replaced, dropped or inserted."""
    if not gone:
        return "added"
    if not came:
        return _dropped(gone, oldest)
    old, new = gone[0], came[0]
    if len(gone) > len(came) and (kept := _counterpart(new, gone, len(gone) - len(came))):
        return _dropped(gone[:kept], oldest)
    if len(came) > len(gone) and _counterpart(old, came, len(came) - len(gone)):
        return "added"
    if old.kind == "tool" and old.name != new.name:  # one tool was swapped for another
        return "removed" if any(tool.name == new.name for tool in gone) else "added"
    if (old.untitled or new.untitled) and (old.untitled or old.digest) == (new.untitled or new.digest):
        return "volatile" if old.title == new.title else "edited"  # only a document's title differs
    renamed = old.role == "model" and old.masked != new.masked  # only `masked` covers a speaker's name
    if old.normalized == new.normalized and old.call == new.call and not renamed:
        return "reformatted"
    if old.masked == new.masked:
        return "volatile"
    if old.kind == "media" and new.kind == "text":
        return "pruned"
    if old.kind == new.kind and old.kind in ("result", "media") and old.call == new.call:
        shortened = _share_left(old, new) < 0.95 or (new.hint == "placeholder" and old.hint != "placeholder")
        return "pruned" if shortened else "edited"
    return "edited"


def _share_left(old: Item, new: Item) -> float:
    """How large an item's new version is beside the old one. Sampled tokens are too coarse to show a small cut."""
    if (old.sampled or new.sampled) and old.media == new.media and old.chars:
        return new.chars / old.chars
    return new.tokens / old.tokens if old.tokens else 1


def _counterpart(item: Item, among: Sequence[Item], surplus: int) -> int:
    """The position in `among` of the item that `item` is a version of, looking no further than `surplus`."""

    def likeness(at: int) -> tuple[bool, bool, bool]:
        other = among[at]
        same_sort = (other.kind, other.role, other.name, other.call) == (item.kind, item.role, item.name, item.call)
        return other.normalized == item.normalized, other.masked == item.masked, same_sort

    return max(range(surplus + 1), key=likeness)


def _dropped(gone: Sequence[Item], oldest: bool) -> Cause:
    """Name a removal. `oldest` says that no reply stands before it."""
    if gone[0].kind == "result" or (gone[0].kind == "media" and all(item.role != "model" for item in gone)):
        return "pruned"
    return "slid" if oldest and gone[0].first and any(item.kind != "reasoning" for item in gone) else "removed"


def path_of(found: Break, prompt: Prompt) -> str:
    """A JSON Pointer to the break. After a removal: what now stands in the item's place, or else its list."""
    if found.section == "settings" and not found.new:
        return prompt.path_of_section("messages") if found.name == "citations" else f"/{found.name}".replace(".", "/")
    start, end = prompt.span(found.section)
    stands = found.at < end
    if found.old and not found.new and not found.old.first and found.at > start:
        same_message = stands and not prompt.items[found.at].first
        return prompt.path(found.at) if same_message else prompt.items.origin(found.at - 1).element_path
    if not stands:
        return prompt.path_of_section(found.section)
    if found.cause == "slid":
        return prompt.items.origin(found.at).element_path
    return prompt.path(found.at)
