"""The geometry of the page's bars, in percent of the width available."""

from collections.abc import Mapping
from typing import NamedTuple

from prefixwatch._core.totals import loss_of
from prefixwatch._core.turn import Turn


class Segment(NamedTuple):
    name: str
    tokens: int
    x: float
    width: float


def stack(parts: Mapping[str, int], full_width_tokens: int) -> list[Segment]:
    segments, x = [], 0.0
    for name, tokens in parts.items():
        width = 100 * tokens / max(1, full_width_tokens)
        segments.append(Segment(name, tokens, round(x, 2), round(width, 2)))
        x += width
    return segments


def size_of(turn: Turn) -> int:
    return turn.tokens.input or turn.tokens.estimated or 0


def reuse(turn: Turn) -> dict[str, int]:
    """A prompt as reused, lost and new. Without the provider's figures, what it shares with its parent is reused."""
    size = size_of(turn)
    if turn.refusal:
        return {"refused": size}
    read = turn.tokens.cache_read
    reused = min(size, (turn.tokens.shared or 0) if read is None else read)
    lost = min(size - reused, loss_of(turn).tokens)
    return {"reused": reused, "lost": lost, "new": size - reused - lost}
