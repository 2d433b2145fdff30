"""The wire formats. Each is one file: its request, its reply and its errors."""

from prefixwatch._wire.dialects.anthropic import Anthropic
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.dialects.chat import Chat
from prefixwatch._wire.dialects.gemini import Gemini
from prefixwatch._wire.dialects.responses import Responses

DIALECTS: tuple[Dialect, ...] = (Responses(), Chat(), Anthropic(), Gemini())


def dialect_of(method: str, path: str) -> Dialect | None:
    """None for whatever is not a turn: token counts, files, embeddings."""
    return next((dialect for dialect in DIALECTS if method == "POST" and dialect.endpoint.search(path)), None)
