"""Knowing a reply again when a request replays it."""

from collections.abc import Iterable, Sequence

from prefixwatch._model.items import Item

LONG_REPLY_CHARS = 80  # a shorter reply may well be stock text, such as "Done." or a classifier's label


def lead_of(reply: Iterable[Item]) -> Item | None:
    """The item by which a reply is known: its first call or long text, or else whatever it said first.

    Reasoning is passed over because clients drop it, and a short text because it may be a stock preamble.
    """
    first = None
    for item in reply:
        if item.kind != "reasoning":
            if item.kind == "call" or item.chars >= LONG_REPLY_CHARS:
                return item
            first = first or item
    return first


def long_text_of(reply: Iterable[Item]) -> bytes | None:
    """The normalized digest of a reply's lead, if that is long enough to tell conversations apart."""
    lead = lead_of(reply)
    return lead.normalized if lead and lead.chars >= LONG_REPLY_CHARS else None


def is_distinctive(item: Item) -> bool:
    return bool(item.provider_id) or item.chars >= LONG_REPLY_CHARS


def holds_id(items: Sequence[Item], reply: Sequence[Item]) -> bool:
    """Whether the items hold an id that the provider gave to part of this reply."""
    ids = {item.provider_id for item in reply if item.provider_id}
    return bool(ids) and any(item.provider_id in ids for item in items)


def holds_text(items: Sequence[Item], reply: Sequence[Item]) -> bool:
    """Two calls with the same arguments but different ids from the provider are different replies."""
    lead = lead_of(reply)
    return lead is not None and any(
        item.normalized == lead.normalized and not (item.provider_id and lead.provider_id) for item in items
    )
