"""How much of a request reaches the model. Providers leave some of what they are sent out of the prompt."""

from collections.abc import Sequence
from itertools import compress, count
from typing import Literal

from msgspec import Struct

from prefixwatch._model.columns import CALL, FRAGMENT, MODEL, REASONING, RESTART, RESULT, SANDBOX, USER, Columns
from prefixwatch._model.items import MESSAGE_TOKENS, Item

# What becomes of the model's reasoning once the user has spoken again.
OldReasoning = Literal["kept", "dropped", "unknown"]


class Rendering(Struct, frozen=True):
    sizes: list[int]  # the tokens of each item; 0 for one that is left out
    o200k_tokens: int
    min_o200k_tokens: int  # without all that the provider may not count
    media: int  # how many of the tokens are an estimate for media
    restart: int = 0  # the position of the summary before which the provider ignores all messages, if there is one


def render(
    items: Sequence[Item], columns: Columns, messages_at: int, old_reasoning: OldReasoning, *, large_images: bool
) -> Rendering:
    """Add up a prompt's tokens without the items that the provider leaves out."""
    sizes, o200k_tokens, doubtful = columns.sizes(), columns.o200k_tokens, columns.doubtful
    left_out = results_for(items, columns, SANDBOX)
    if restart := restart_of(columns):
        left_out += range(messages_at, restart)
        o200k_tokens -= MESSAGE_TOKENS * columns.firsts.count(1, messages_at, restart)
    elif RESTART in columns.marks:
        doubtful += sum(sizes[messages_at : columns.marks.rfind(RESTART)])
    if old_reasoning != "kept" and REASONING in columns.marks:
        old = columns.marked(REASONING, 0, _after_last_user_input(columns))
        if old_reasoning == "dropped":
            left_out += old
        else:
            doubtful += sum(map(sizes.__getitem__, old))
    for at in left_out:
        o200k_tokens -= sizes[at]
        sizes[at] = 0
    finer = columns.finer if large_images and not restart else 0
    return Rendering(
        sizes, o200k_tokens + finer, max(0, o200k_tokens - doubtful), min(o200k_tokens, columns.media) + finer, restart
    )


def restart_of(columns: Columns) -> int:
    """The position of the summary before which the provider ignores all messages, or 0 if there is none.

    With no reply before it, a summary may follow only what its provider chose to keep, which is rendered.
    """
    at = columns.marks.rfind(RESTART)
    return at if at > 0 and 1 in columns.mask(CALL + MODEL)[: at + 1] else 0


def results_for(items: Sequence[Item], columns: Columns, mark: bytes) -> list[int]:
    """The positions of the results that have this mark, or whose call has it."""
    calls = {items[at].call for at in columns.marked(mark)}
    return [at for at in compress(count(), columns.mask(RESULT)) if items[at].call in calls] if calls else []


def reasoning_grown_old(columns: Columns, length: int) -> int | None:
    """The first reasoning that was current when the prompt had this length, and that the user has spoken after."""
    if REASONING not in columns.marks or _after_last_user_input(columns) <= length:
        return None
    at = columns.marks.find(REASONING, _after_last_user_input(columns, length), length)
    return None if at < 0 else at


def _after_last_user_input(columns: Columns, end: int | None = None) -> int:
    return max(columns.letters.rfind(USER, 0, end), columns.letters.rfind(FRAGMENT, 0, end)) + 1
