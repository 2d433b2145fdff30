"""Compare an assistant message with the reply that it replays.

A difference is no bust, since the reply was not yet part of any prompt. It does cost the reply's own tokens on
servers that cache their output, and it is often the first sign of a client that rewrites history.
"""

from collections.abc import Sequence
from itertools import takewhile
from operator import attrgetter

from prefixwatch._model.items import Item
from prefixwatch._model.turn import Note

_DIGEST = attrgetter("digest")


def replay_notes(reply: Sequence[Item], following: Sequence[Item]) -> list[Note]:
    """`following` is what the request holds from the end of its parent's prompt on."""
    if reply and list(map(_DIGEST, reply)) == list(map(_DIGEST, following[: len(reply)])):
        return []
    if not any(item.role == "model" for item in following):
        return []
    replayed = [item for item in takewhile(_same_exchange, following) if item.role == "model"]
    notes: list[Note] = []
    if _of_kind(reply, "reasoning") and not _of_kind(replayed, "reasoning") and not _of_kind(replayed, "other"):
        notes.append("reasoning_dropped")
    for kind in ("text", "call"):
        said, sent = _of_kind(reply, kind), _of_kind(replayed, kind)
        if len(said) != len(sent):
            continue  # regrouped into other blocks, or passed by reference
        for original, copy in zip(said, sent, strict=True):
            if original.normalized != copy.normalized:
                notes.append("reply_edited")
            elif original.trait == "no_id":
                continue  # the client had to make one up
            elif original.call != copy.call:
                notes.append("call_id_invented")
            elif original.digest != copy.digest:
                notes.append("reply_reformatted")
    return list(dict.fromkeys(notes))


def _same_exchange(item: Item) -> bool:
    return item.role == "model" or item.kind == "result"


def _of_kind(items: Sequence[Item], kind: str) -> list[Item]:
    return [item for item in items if item.kind == kind]
