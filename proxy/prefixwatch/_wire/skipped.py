"""Recognising a call to a model that is in no dialect, so that a report can say what it did not see."""

import re
from collections.abc import Collection
from typing import NamedTuple

from prefixwatch._text.strings import label

WEBSOCKET = "WS"  # stands in for the method of whatever goes over a WebSocket
_PATH_CHARS = 120


class SkippedCall(NamedTuple):
    path: str  # only the part that names the API, which is safe to show
    reason: str  # a clause that can follow a colon


class _SkippedApi(NamedTuple):
    method: str
    ending: str  # a pattern for the end of the path
    fields: str  # A body has one of these. Web sites have paths such as /api/chat too.
    reason: str


_BATCH = "a batch runs at the provider, in an order that is not seen"
_APIS = (
    _SkippedApi("POST", "(?:/messages)?/batches|/batch/jobs", "requests input_file_id input_files endpoint", _BATCH),
    _SkippedApi("POST", ":batchGenerateContent|/batchPredictionJobs|/model-invocation-job", "", _BATCH),
    _SkippedApi(
        "POST", "/api/(?:chat|generate)", "model", "Ollama's own API is not read, but its /v1/chat/completions is"
    ),
    _SkippedApi(
        "POST",
        "(?:/fim)?/(?:completions?|complete|infill|generate|generate_stream)",
        "prompt inputs input_prefix",
        "legacy text completions are not read",
    ),
    _SkippedApi(
        "POST",
        "/model/.+/invoke(?:-with-response-stream)?",
        "",
        "Bedrock's InvokeModel is read only for Claude, but Converse is for every model",
    ),
    _SkippedApi(
        "POST", "/runs|/submit_tool_outputs", "assistant_id tool_outputs", "the provider builds an assistant's prompt"
    ),
    _SkippedApi(WEBSOCKET, r"/realtime|\.BidiGenerateContent\w*", "", "realtime sessions are not read"),
)
_ENDINGS = [re.compile(rf"(?:/v\d\w*)?(?:{api.ending})$") for api in _APIS]
# These count, store or classify a prompt, or make media. No prompt cache serves them.
_USES_NO_CACHE = re.compile(
    r"count.?tokens|token.?count|tokenize|embed|rerank|moderation|cachedContents|stability\.|titan-image|nova-canvas",
    re.IGNORECASE,
)


def skipped_call(method: str, path: str, fields: Collection[str] | None = None) -> SkippedCall | None:
    """Recognise a call to a model by a resolved path that is in no dialect. Returns None for any other request.

    `fields` are the names at the top of its body. Without them, the path alone decides.
    """
    path = path[-_PATH_CHARS * 20 :]  # enough for the longest ARN
    if _USES_NO_CACHE.search(path):
        return None
    for api, ending in zip(_APIS, _ENDINGS, strict=True):
        fits = fields is None or not api.fields or any(name in fields for name in api.fields.split())
        if method == api.method and fits and (found := ending.search(path)):
            return SkippedCall(label(found[0], _PATH_CHARS), api.reason)
    if method == "POST" and fields and "model" in fields and ("messages" in fields or "contents" in fields):
        return SkippedCall(label("/" + path.rpartition("/")[2]), "this API is not known")
    return None
