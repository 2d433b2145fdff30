"""OpenAI Responses, including Codex's form, where tools and instructions are the first items of `input`."""

import re
from typing import Any

from msgspec.structs import replace

from prefixwatch._model.items import Block, Role
from prefixwatch._model.prompt import Envelope
from prefixwatch._model.reply import Overflow, Reply
from prefixwatch._wire.dialects import openai
from prefixwatch._wire.dialects.base import Dialect, Fields, ReplyParser, Source, marked, tool_result
from prefixwatch._wire.values import Json, compact, envelope, obj, objects, string

_TRANSPORT = ("id", "status", "internal_chat_message_metadata_passthrough", "prompt_cache_breakpoint")
_RUN_ON_THE_SERVER = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")
_DELTA = re.compile(rb'\{"type": ?"response\.[a-z_.]+\.delta"')


def _instructions(value: Any) -> list[Block]:
    return openai.content(value, "system", "") if isinstance(value, str) else _item(value)


def _item(value: Any) -> list[Block]:
    if isinstance(value, str):
        return openai.content(value, "user", "")
    item = obj(value)
    kind = string(item.get("type")) or ("message" if "content" in item else "item_reference")
    if kind in ("message", "agent_message"):
        role = string(item.get("role"))
        return openai.with_exact_role(
            openai.content(item.get("content"), openai.ROLES.get(role, "user"), "/content"), role
        )
    if kind == "additional_tools":
        return [block for at, tool in objects(item.get("tools")) for block in openai.tool(tool, f"/tools/{at}")]
    return [marked(_single(item, kind), item)]


def _single(item: Json, kind: str) -> Block:
    call_id, encrypted = string(item.get("call_id")), string(item.get("encrypted_content"))
    if kind == "reasoning":
        parts = (*objects(item.get("summary")), *objects(item.get("content")))
        text = "\n".join(string(part.get("text")) for _, part in parts)
        return Block("reasoning", "model", text, opaque=encrypted, signature=string(item.get("id")) or encrypted)
    if kind in ("compaction", "compaction_summary"):
        return Block("summary", "user", opaque=encrypted)
    if kind == "item_reference":
        return Block("other", "model", opaque=string(item.get("id")), signature=string(item.get("id")))
    if call_id and kind.endswith("_output"):
        output = item.get("output", item.get("tools"))
        return tool_result(openai.content([output] if isinstance(output, dict) else output, "user", ""), "", call_id)
    if kind == "image_generation_call":
        return Block("other", "model", name=kind, opaque=string(item.get("result")))
    rendered = compact(envelope(item, without=(*_TRANSPORT, "call_id")))
    if call_id:
        arguments = item.get("arguments", item.get("input"))
        text = arguments if isinstance(arguments, str) else rendered
        return Block("call", "model", text, "", string(item.get("name")) or kind, call_id)
    role: Role = "model" if kind.endswith("_call") else "user"
    return Block("other", role, rendered, name=kind)


class _Parser(ReplyParser):
    end_markers = (b"response.completed", b"response.incomplete", b"response.failed")

    def __init__(self) -> None:
        super().__init__()
        self._response: Json = {}
        self._done: dict[int, Json] = {}

    def event(self, data: bytes) -> None:
        if not _DELTA.match(data):  # each item comes again, whole, when it is done
            super().event(data)

    def take(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "response.output_item.done":
            self._done[self.position(event.get("output_index", len(self._done)))] = obj(event.get("item"))
        elif response := obj(event.get("response")):
            self._response = {key: response.get(key) for key in ("id", "output", "usage", "error")}
        self.ended = self.ended or kind in ("response.completed", "response.incomplete", "response.failed")

    def whole(self, body: Json) -> None:
        self._response = body
        self.ended = "output" in self._response

    def reply(self) -> Reply:
        output = list(self._done.values()) or [item for _, item in objects(self._response.get("output"))]
        usage = openai.usage(obj(self._response.get("usage")), "input_tokens", "output_tokens")
        if any(item.get("type") in _RUN_ON_THE_SERVER for item in output):
            usage = replace(usage, prompt_size=None)
        blocks = [block for item in output for block in _item({"role": "assistant", **item})]
        return Reply(string(self._response.get("id")), blocks, usage, self.ended and not self._response.get("error"))


class Responses(Dialect):
    name = "responses"
    endpoint = re.compile(r"/responses/?$")
    profile = "openai"
    sources = (
        Source("tools", "tools", openai.tool),
        Source("instructions", "instructions", _instructions),
        Source("input", "messages", _item),
    )

    def envelope(self, fields: Fields, path: str) -> Envelope:
        return replace(
            openai.cache_options(fields),
            previous=string(fields.get("previous_response_id")),
            hidden=bool(fields.get("conversation")),
            stored=fields.get("store") is not False,
            makes_room=fields.get("truncation") == "auto" or bool(fields.get("context_management")),
        )

    def parser(self) -> ReplyParser:
        return _Parser()

    def error(self, status: int, message: str, overflow: Overflow | None = None) -> Json:
        if not overflow:
            return openai.error(status, message)
        wording = "Your input exceeds the context window of this model. Please adjust your input and try again."
        return openai.error(status, f"{wording} {message}", "input")

    def result_content(self, message: Json, pointer: str) -> str:
        return "/output"
