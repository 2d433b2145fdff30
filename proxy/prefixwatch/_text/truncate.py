"""Cutting an oversized tool result. The cut depends on the text and the cap alone, so every turn cuts alike."""

from prefixwatch._text.tokens import count_tokens

MINIMUM_CAP = 64  # the warning and the marker need most of this


def truncate(text: str, cap: int) -> str:
    """Keep the head and the tail, under a warning, within `cap` tokens in all.

    The wording is part of live conversations' prompts: changing it would bust every one of them.
    """
    tokens = count_tokens(text)
    lines = text.count("\n") + (not text.endswith("\n"))
    warning = f"Warning: truncated output (original: {tokens} tokens, {lines} lines)\n"
    keep = min(len(text) * cap // max(tokens, 1), len(text) - 1) // 2
    while True:
        cut = f"{warning}{text[:keep]}\n[… {len(text) - 2 * keep} characters truncated …]\n{text[len(text) - keep :]}"
        size = count_tokens(cut)
        if size <= cap or not keep:
            return cut
        keep = min(keep - 1, int(keep * 0.99 * cap / size))
