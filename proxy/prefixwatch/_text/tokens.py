"""Token counts in o200k_base, from the vocabulary that ships with the package."""

import base64
import lzma
from functools import cache
from importlib.resources import files

import tiktoken

from prefixwatch._text.strings import slices

VOCABULARY = files("prefixwatch") / "_data" / "o200k_base.tiktoken.xz"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
)
# This is o200k's pattern with a group added. It matches alike, and the group is tried in one step instead of five.
PATTERN = rf"(?>{_PIECES})|\s+(?!\S)|\s+"


@cache
def encoding() -> tiktoken.Encoding:
    rows = map(bytes.split, lzma.decompress(VOCABULARY.read_bytes()).splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in rows}
    built = tiktoken.Encoding("o200k_base", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # counting uses the compiled copy, and this one takes 20 MB
    return built


def count_tokens(text: str) -> int:
    """Count in slices: tiktoken panics on a run of a million spaces."""
    return sum(map(len, map(encoding().encode_ordinary, slices(text))))
