"""What OpenAI's two dialects have in common: tools, content parts, cache options, usage and errors."""

from typing import Any

from msgspec.structs import replace

from prefixwatch._model.items import Block, Role
from prefixwatch._model.prompt import Envelope
from prefixwatch._model.reply import Usage
from prefixwatch._wire.dialects import media
from prefixwatch._wire.dialects.base import Fields, breakpoint_of, marked
from prefixwatch._wire.values import Json, compact, count, envelope, obj, objects, string

ROLES: dict[str, Role] = {"assistant": "model", "system": "system", "developer": "system"}

_MARKERS = ("cache_control", "prompt_cache_breakpoint")
# An MCP tool carries its server's credentials, which are not rendered and must not be kept.
_UNRENDERED_IN_TOOLS = (*_MARKERS, "defer_loading", "authorization", "headers", "server_url")
_LIFETIMES = {"in_memory": 300, "in-memory": 300, "24h": 1800, "30m": 1800, "12h": 43_200}
_LOW_DETAIL_TOKENS = 85


def tool(value: Any, pointer: str = "") -> list[Block]:
    """A namespace is its own description, then each of its tools."""
    definition = obj(value)
    is_namespace = definition.get("type") == "namespace"
    rendered = envelope(definition, without=(*_UNRENDERED_IN_TOOLS, "tools") if is_namespace else _UNRENDERED_IN_TOOLS)
    function = obj(definition.get("function"))
    if function:
        rendered["function"] = envelope(function)
    name = string(function.get("name") or definition.get("name") or definition.get("type"))
    block = Block("tool", "system", compact(rendered), pointer, name, exempt=bool(definition.get("defer_loading")))
    inner = objects(definition.get("tools")) if is_namespace else ()
    return [marked(block, definition), *(found for at, one in inner for found in tool(one, f"{pointer}/tools/{at}"))]


def content(value: object, role: Role, pointer: str) -> list[Block]:
    if isinstance(value, str):
        return [Block("text", role, value, pointer)] if value else []
    blocks = [marked(_part(part, role, f"{pointer}/{at}"), part) for at, part in objects(value)]
    return [block for block in blocks if block.kind != "text" or block.text]


def with_exact_role(blocks: list[Block], role: str) -> list[Block]:
    """`system` and `developer` are one role to us, but are rendered differently."""
    return [replace(block, opaque=block.opaque + role) for block in blocks] if role == "developer" else blocks


def _part(part: Json, role: Role, pointer: str) -> Block:
    kind = string(part.get("type"))
    if isinstance(part.get("text"), str):
        return Block("text", role, part["text"], f"{pointer}/text")
    details = obj(part.get(kind)) or part  # Chat nests them under the type's name
    keys = ("url", "image_url", "data", "file_data", "file_url", "file_id")
    source = next((details[key] for key in keys if isinstance(details.get(key), str)), None)
    if source is not None:
        sort = next((sort for sort in ("image", "screenshot", "audio", "video") if sort in kind), "file")
        block = media.OPENAI.block(role, pointer, source, sort.replace("screenshot", "image"))
        return replace(block, opaque_tokens=_LOW_DETAIL_TOKENS) if details.get("detail") == "low" else block
    if "encrypted_content" in part:
        return Block("other", role, pointer=pointer, opaque=string(part["encrypted_content"]))
    return Block("other", role, compact(envelope(part, without=_MARKERS)), pointer)


def cache_options(fields: Fields) -> Envelope:
    """The part of an envelope that both dialects have."""
    options = obj(fields.get("prompt_cache_options"))
    return Envelope(
        model=string(fields.get("model")),
        cache_key=string(fields.get("prompt_cache_key") or fields.get("cache_salt")),
        breakpoint=breakpoint_of({"cache_control": fields.get("cache_control")}),  # OpenRouter
        explicit=options.get("mode") == "explicit",
        lifetime=_LIFETIMES.get(string(options.get("ttl") or fields.get("prompt_cache_retention")), 0),
    )


def usage(counts: Json, input_name: str, output_name: str) -> Usage:
    details, total = obj(counts.get(f"{input_name}_details")), count(counts.get(input_name))
    read, written = count(details.get("cached_tokens")), count(details.get("cache_write_tokens"))
    return Usage(total, read, written, count(counts.get(output_name)), prompt_size=total)


def error(status: int, message: str, overflowing_param: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "context_length_exceeded" if overflowing_param else "prefixwatch"
    return {"error": {"message": message, "type": kind, "param": overflowing_param, "code": code}}
