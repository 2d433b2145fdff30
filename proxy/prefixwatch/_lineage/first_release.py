"""Turns that the first release stored. What it read differently, or did not read, must not look like a change."""

from prefixwatch._lineage.align import align
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Layout


def as_read_today(old: Layout, new: Layout) -> Layout:
    """`old`, with the request's own items wherever the first release could not have told."""
    optional = [item for item in new.section("settings") if item.trait == "optional"]
    messages, now = list(old.section("messages")), new.section("messages")
    for hunk in align(messages, now):
        for was, stands in zip(hunk.old, hunk.new, strict=False):
            if _was_unread(messages[was], now[stands]):
                messages[was] = now[stands]
    tools_at, instructions_at, messages_at = [start + len(optional) for start in old.starts]
    items = [*old.section("settings"), *optional, *old.head[old.starts[0] :], *messages]
    return Layout(items, (tools_at, instructions_at, messages_at))


def _was_unread(was: Item, stands: Item) -> bool:
    """It took some results for parts of an unknown type, and content that is an object for no content."""
    return stands.kind == "result" and (was.kind == "other" or (was.call == stands.call and not was.chars))
