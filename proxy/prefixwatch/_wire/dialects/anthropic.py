"""Anthropic Messages."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from prefixwatch._model.items import Block, Role
from prefixwatch._model.prompt import Envelope
from prefixwatch._model.reply import Overflow, Reply, Usage
from prefixwatch._wire.dialects import media
from prefixwatch._wire.dialects.base import (
    Dialect,
    Fields,
    ReplyParser,
    Source,
    breakpoint_of,
    marked,
    tool_result,
)
from prefixwatch._wire.values import Json, compact, count, envelope, obj, objects, string

_ROLES: dict[str, Role] = {"assistant": "model", "system": "system"}
_BILLING_BLOCK = "x-anthropic-billing-header:"
_ERROR_TYPES = {400: "invalid_request_error", 403: "permission_error", 404: "not_found_error", 504: "timeout_error"}
_DELTA_FIELDS = ("text", "thinking", "signature", "partial_json", "content")


def _tool(value: Any) -> list[Block]:
    tool = obj(value)
    text = compact(envelope(tool, without=("cache_control", "defer_loading")))
    name = string(tool.get("name") or tool.get("type"))
    return [marked(Block("tool", "system", text, "", name, exempt=bool(tool.get("defer_loading"))), tool)]


def _system(value: Any) -> list[Block]:
    block = (
        Block("text", "system", value)
        if isinstance(value, str)
        else marked(_block(obj(value), "system", ""), obj(value))
    )
    return [replace(block, exempt=block.text.startswith(_BILLING_BLOCK))] if block.text else []


def _message(value: Any) -> list[Block]:
    message = obj(value)
    role = _ROLES.get(string(message.get("role")), "user")
    blocks = _content(message.get("content"), role, "/content")
    if effort := obj(message.get("output_config")).get("effort"):
        blocks.append(Block("setting", role, compact(effort), "/output_config/effort", "output_config.effort"))
    return blocks


def _content(content: object, role: Role, pointer: str) -> list[Block]:
    if isinstance(content, str):
        return [Block("text", role, content, pointer)] if content else []
    blocks = [marked(_block(block, role, f"{pointer}/{at}"), block) for at, block in objects(content)]
    return [block for block in blocks if block.kind != "text" or block.text or block.breakpoint]


def _block(block: Json, role: Role, pointer: str) -> Block:
    match block.get("type"):
        case "text":
            return Block("text", role, string(block.get("text")), f"{pointer}/text")
        case "tool_use":
            name, call_id = string(block.get("name")), string(block.get("id"))
            return Block("call", role, compact(block.get("input")), pointer, name, call_id)
        case "tool_result":
            parts = _content(block.get("content"), role, "")
            failed = "error" if block.get("is_error") else ""
            return tool_result(parts, pointer, string(block.get("tool_use_id")), failed)
        case "thinking" | "redacted_thinking":
            signature = string(block.get("signature") or block.get("data"))
            return Block(
                "reasoning", role, string(block.get("thinking")), pointer, opaque=signature, signature=signature
            )
        case "image" | "document" as kind:
            source = obj(block.get("source"))
            if source.get("type") in ("text", "content"):
                parts = _content(source.get("data") or source.get("content"), role, "")
                return replace(tool_result(parts, pointer, ""), kind="other", role=role, name="document")
            content = string(source.get("data") or source.get("url") or source.get("file_id"))
            return media.ANTHROPIC.block(role, pointer, content, string(source.get("media_type")) or kind)
        case "compaction":
            return Block("summary", role, string(block.get("content")), pointer)
    # Results of server tools carry encrypted pages, which say nothing of their size.
    rendered = compact(envelope(block, without=("cache_control",)))
    if '"encrypted_' in rendered or '"base64"' in rendered:
        return Block("other", role, pointer=pointer, opaque=rendered)
    return Block("other", role, rendered, pointer)


def _usage(usage: Json) -> Usage:
    def total(counts: Json) -> int | None:
        parts = (counts.get(key) for key in ("cache_read_input_tokens", "cache_creation_input_tokens"))
        uncached = count(counts.get("input_tokens"))
        return None if uncached is None else uncached + sum(count(part) or 0 for part in parts)

    passes = [one for _, one in objects(usage.get("iterations")) if one.get("type") == "message"]
    looped = any(obj(usage.get("server_tool_use")).values())
    return Usage(
        input=total(usage),
        cache_read=count(usage.get("cache_read_input_tokens")),
        cache_write=count(usage.get("cache_creation_input_tokens")),
        output=count(usage.get("output_tokens")),
        prompt_size=total(passes[-1]) if passes else None if looped else total(usage),
    )


class _Parser(ReplyParser):
    end_markers = (b"message_stop", b'"error"')

    def __init__(self) -> None:
        super().__init__()
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        self._complete = False

    def take(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                _, deltas = self._blocks.get(self.position(event.get("index")), ({}, {}))
                for key, piece in obj(event.get("delta")).items():
                    if key in deltas:
                        self.keep(deltas[key], piece)
            case "content_block_start":
                opened = obj(event.get("content_block"))
                self._blocks[self.position(event.get("index"))] = (opened, {key: [] for key in _DELTA_FIELDS})
            case "message_start":
                self._message = obj(event.get("message"))
                self._usage = dict(obj(self._message.get("usage")))
            case "message_delta":  # Its counts are cumulative, and null where they are unchanged.
                self._usage |= envelope(obj(event.get("usage")))
            case "message_stop" | "error" as kind:
                self.ended, self._complete = True, kind == "message_stop"

    def whole(self, body: Json) -> None:
        self._message = body
        self._usage = obj(self._message.get("usage"))
        self._complete = "content" in self._message

    def reply(self) -> Reply:
        content = [block for _, block in objects(self._message.get("content"))]
        for opened, deltas in self._blocks.values():
            block = opened | {key: string(opened.get(key)) + "".join(got) for key, got in deltas.items() if got}
            with suppress(KeyError, ValueError):  # the input of a call, unless the stream was cut inside it
                block["input"] = msgspec.json.decode(block.pop("partial_json"))
            content.append(block)
        return Reply("", _content(content, "model", ""), _usage(self._usage), self._complete)


class Anthropic(Dialect):
    name = "anthropic"
    # The Assistants API has a /threads/ID/messages of its own. Vertex AI names the model in the path.
    endpoint = re.compile(
        r"^(?!.*/threads/).*/messages/?$|/anthropic/models/(?!count-tokens)([^/:]+):\w*[rR]awPredict/?$"
    )
    profile = "anthropic"
    sources = (
        Source("tools", "tools", _tool),
        Source("system", "instructions", _system),
        Source("messages", "messages", _message),
    )

    def envelope(self, fields: Fields, path: str) -> Envelope:
        in_path = self.endpoint.search(path)
        edits = [string(edit.get("type")) for _, edit in objects(fields.get("context_management.edits"))]
        return Envelope(
            model=string(fields.get("model")) or (in_path and in_path[1]) or "",
            hidden=fields.get("thread.type") == "continue",
            makes_room=any(edit.startswith(("compact", "clear_tool_uses")) for edit in edits),
            compacting=fields.get("compaction.type") == "summarize",
            breakpoint=breakpoint_of({"cache_control": fields.get("cache_control")}),
        )

    def parser(self) -> ReplyParser:
        return _Parser()

    def error(self, status: int, message: str, overflow: Overflow | None = None) -> Json:
        if overflow:
            message = f"prompt is too long: {overflow.tokens} tokens > {overflow.limit} maximum. {message}"
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}

    def result_content(self, message: Json, pointer: str) -> str:
        return f"{pointer}/content"
