"""The wire formats. Each is one file: its request, its reply and its errors."""

import re
from urllib.parse import unquote

from prefixwatch._wire.dialects.anthropic import Anthropic
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.dialects.bedrock import Converse, Invoke
from prefixwatch._wire.dialects.chat import Chat
from prefixwatch._wire.dialects.gemini import Gemini
from prefixwatch._wire.dialects.interactions import Interactions
from prefixwatch._wire.dialects.responses import Responses
from prefixwatch._wire.skipped import WEBSOCKET

DIALECTS: tuple[Dialect, ...] = (Responses(), Chat(), Anthropic(), Gemini(), Interactions(), Converse(), Invoke())
_VERSION = re.compile(r"/v\d\w*(?=/)")
_SEPARATOR = re.compile(r"(?:;[^/\\]*)?(?:[/\\]|$)")  # with the parameters that may end a segment


def resolved_path(target: str) -> str:
    """The path as a lenient server reads it: decoded, and with no query, parameters, or empty or `.` segments."""
    segments = _SEPARATOR.split(unquote(unquote(target.partition("?")[0])))  # a gateway and its server each decode
    return "/" + "/".join(segment for segment in segments if segment not in ("", "."))


def dialect_of(method: str, path: str) -> Dialect | None:
    """The dialect of a resolved path. None for whatever is not a turn: token counts, files, embeddings."""
    is_socket_of_turns = method == WEBSOCKET and path.lower().endswith("/responses")
    for dialect in DIALECTS if method == "POST" or is_socket_of_turns else ():
        if dialect.endpoint.search(path) or dialect.endpoint.search(path.lower()):
            return dialect
    return None


def base_url_mistake(path: str) -> str | None:
    """What is wrong with a path that an upstream does not know. SDKs differ in whether they add the API's version."""
    versions = _VERSION.findall(path)
    return "lacks /v1" if not versions else "has /v1 twice" if "".join(versions[:1] * 2) in path else None
