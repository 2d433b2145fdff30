"""Whether the server changed the prompt itself, as its reply or its count of tokens shows."""

from msgspec import Struct

from prefixwatch._cache.sizes import Size, covers
from prefixwatch._model.reply import Reply
from prefixwatch._model.turn import Note

_SLACK_TOKENS = 32  # a template ends a prompt with a few tokens that the next one lacks
_LEAST_RATIO = 0.5


class Signs(Struct, frozen=True):
    """What a reply is held against."""

    size: Size
    grown: bool  # the prompt is one that the provider has counted, and more
    makes_room: bool  # the request lets the provider shorten it
    read_if_stripped: int | None  # set when some reasoning has grown old since the last turn
    known_to_strip: bool


def shown(signs: Signs, reply: Reply) -> Note | None:
    if reply.edited:
        return "context_edited"
    if reply.reasoning_removed:
        return "reasoning_stripped"
    size, counted = signs.size, reply.usage.prompt_size
    if counted is None:
        return None
    least = 0.0
    if signs.grown and (base := size.base):
        added = size.min_o200k_tokens - (base.provider_tokens - base.surplus)
        least = base.provider_tokens + _LEAST_RATIO * max(0, added)
    if counted + _SLACK_TOKENS >= least and covers(counted + _SLACK_TOKENS, size.min_o200k_tokens):
        return None
    if signs.read_if_stripped is not None and covers(counted, size.min_o200k_tokens):
        return "reasoning_stripped"
    return "context_edited" if signs.makes_room else "prompt_cut"


def explains(signs: Signs, reply: Reply, read: float) -> bool:
    """Whether the read ends where old reasoning begins, though more new text hides the drop in the count."""
    estimate = signs.size.provider_tokens
    fell_short = signs.grown and (reply.usage.prompt_size or estimate) + _SLACK_TOKENS < estimate
    return (
        signs.read_if_stripped is not None and read >= signs.read_if_stripped and (signs.known_to_strip or fell_short)
    )
