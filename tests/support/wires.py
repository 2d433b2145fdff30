"""One conversation, written in each of the four dialects. It shares no code with the product's readers."""

import json
from typing import NamedTuple

from tests.support.chance import random_id


class User(NamedTuple):
    text: str


class Said(NamedTuple):
    """What the model said."""

    text: str


class Call(NamedTuple):
    name: str
    arguments: dict
    id: str


class Result(NamedTuple):
    call: Call
    text: str


class Usage(NamedTuple):
    input: int
    read: int | None = 0
    output: int = 10


def call(name="read_file", **arguments):
    return Call(name, arguments, f"call_{random_id()}")


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def sse(*events):
    return b"".join(
        (f"event: {event['type']}\n" if "type" in event else "").encode()
        + f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
        for event in events
    )


class Chat:
    name, model = "chat", "gpt-4.1"
    instructions_path = "/messages/0/content"

    def path(self, model, stream):
        return "/v1/chat/completions"

    def body(self, model, tools, instructions, history, stream):
        return {
            "model": model,
            "stream": stream,
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "messages": [{"role": "system", "content": instructions}, *map(self.message, history)],
        }

    def tool_path(self, at):
        return f"/tools/{at}"

    def message_path(self, at, entry):
        return f"/messages/{at + 1}" + {Call: "/tool_calls/0", Result: ""}.get(type(entry), "/content")

    def message(self, entry):
        match entry:
            case User(text):
                return {"role": "user", "content": text}
            case Said(text):
                return {"role": "assistant", "content": text}
            case Call(name, arguments, id):
                function = {"name": name, "arguments": json.dumps(arguments)}
                return {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]}
            case Result(call, text):
                return {"role": "tool", "tool_call_id": call.id, "content": text}

    def _usage(self, usage):
        details = {} if usage.read is None else {"prompt_tokens_details": {"cached_tokens": usage.read}}
        return {"prompt_tokens": usage.input, "completion_tokens": usage.output, **details}

    def reply(self, entry, usage):
        choice = {"index": 0, "message": self.message(entry), "finish_reason": "stop"}
        return {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], "usage": self._usage(usage)}

    def stream(self, entry, usage):
        if isinstance(entry, Said):
            deltas = [{"content": half} for half in halves(entry.text)]
        else:
            first, second = halves(json.dumps(entry.arguments))
            opening = {"index": 0, "id": entry.id, "function": {"name": entry.name, "arguments": first}}
            deltas = [{"tool_calls": [opening]}, {"tool_calls": [{"index": 0, "function": {"arguments": second}}]}]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        finish = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        return sse(*chunks, finish, {"choices": [], "usage": self._usage(usage)}) + b"data: [DONE]\n\n"


class Responses:
    name, model = "responses", "gpt-4.1"
    instructions_path = "/instructions"

    def path(self, model, stream):
        return "/v1/responses"

    def body(self, model, tools, instructions, history, stream):
        return {
            "model": model,
            "stream": stream,
            "tools": [{"type": "function", **tool} for tool in tools],
            "instructions": instructions,
            "input": list(map(self.message, history)),
        }

    def tool_path(self, at):
        return f"/tools/{at}"

    def message_path(self, at, entry):
        return f"/input/{at}" + ("/content/0/text" if isinstance(entry, User | Said) else "")

    def message(self, entry):
        match entry:
            case User(text):
                return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
            case Said(text):
                return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
            case Call(name, arguments, id):
                return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), "call_id": id}
            case Result(call, text):
                return {"type": "function_call_output", "call_id": call.id, "output": text}

    def reply(self, entry, usage):
        details = {} if usage.read is None else {"input_tokens_details": {"cached_tokens": usage.read}}
        return {
            "id": f"resp_{random_id()}",
            "object": "response",
            "output": [self.message(entry)],
            "usage": {"input_tokens": usage.input, "output_tokens": usage.output, **details},
        }

    def stream(self, entry, usage):
        whole, text = self.reply(entry, usage), entry.text if isinstance(entry, Said) else ""
        return sse(
            {"type": "response.created", "response": {"id": whole["id"], "output": []}},
            *({"type": "response.output_text.delta", "delta": half} for half in halves(text)),
            {"type": "response.output_item.done", "output_index": 0, "item": whole["output"][0]},
            {"type": "response.completed", "response": whole},
        )


class Anthropic:
    name, model = "anthropic", "claude-sonnet-4-6"
    instructions_path = "/system/0/text"

    def path(self, model, stream):
        return "/v1/messages"

    def body(self, model, tools, instructions, history, stream):
        marker = {"cache_control": {"type": "ephemeral"}}
        messages = list(map(self.message, history))
        messages[-1]["content"][-1] |= marker
        return {
            "model": model,
            "stream": stream,
            "max_tokens": 1000,
            "tools": [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in tools
            ],
            "system": [{"type": "text", "text": instructions, **marker}],
            "messages": messages,
        }

    def tool_path(self, at):
        return f"/tools/{at}"

    def message_path(self, at, entry):
        return f"/messages/{at}/content/0" + ("/text" if isinstance(entry, User | Said) else "")

    def message(self, entry):
        match entry:
            case User(text) | Said(text):
                block = {"type": "text", "text": text}
            case Call(name, arguments, id):
                block = {"type": "tool_use", "id": id, "name": name, "input": arguments}
            case Result(call, text):
                block = {"type": "tool_result", "tool_use_id": call.id, "content": text}
        return {"role": "assistant" if isinstance(entry, Said | Call) else "user", "content": [block]}

    def reply(self, entry, usage):
        counts = {"input_tokens": usage.input, "output_tokens": usage.output}
        if usage.read is not None:
            written = usage.input - usage.read
            counts |= {"input_tokens": 0, "cache_read_input_tokens": usage.read, "cache_creation_input_tokens": written}
        return {"id": "msg_1", "type": "message", **self.message(entry), "usage": counts}

    def stream(self, entry, usage):
        whole = self.reply(entry, usage)
        if isinstance(entry, Said):
            block = {"type": "text", "text": ""}
            deltas = [{"type": "text_delta", "text": half} for half in halves(entry.text)]
        else:
            block = whole["content"][0] | {"input": {}}
            pieces = halves(json.dumps(entry.arguments))
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in pieces]
        return sse(
            {"type": "message_start", "message": whole | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "ping"},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": whole["usage"]},
            {"type": "message_stop"},
        )


def drop_markers(body):
    """Takes the cache markers out of an Anthropic body."""
    for block in (body["system"][-1], body["messages"][-1]["content"][-1]):
        del block["cache_control"]


class Gemini:
    name, model = "gemini", "gemini-2.5-flash"
    instructions_path = "/systemInstruction/parts/0/text"

    def path(self, model, stream):
        return f"/v1beta/models/{model}:" + ("streamGenerateContent?alt=sse" if stream else "generateContent")

    def body(self, model, tools, instructions, history, stream):
        return {
            "tools": [{"functionDeclarations": tools}],
            "systemInstruction": {"parts": [{"text": instructions}]},
            "contents": list(map(self.message, history)),
        }

    def tool_path(self, at):
        return f"/tools/0/functionDeclarations/{at}"

    def message_path(self, at, entry):
        return f"/contents/{at}/parts/0" + ("/text" if isinstance(entry, User | Said) else "")

    def message(self, entry):
        match entry:
            case User(text) | Said(text):
                part = {"text": text}
            case Call(name, arguments, id):
                part = {"functionCall": {"id": id, "name": name, "args": arguments}}
            case Result(call, text):
                part = {"functionResponse": {"id": call.id, "name": call.name, "response": {"output": text}}}
        return {"role": "model" if isinstance(entry, Said | Call) else "user", "parts": [part]}

    def reply(self, entry, usage):
        counts = {"promptTokenCount": usage.input, "candidatesTokenCount": usage.output}
        counts |= {"cachedContentTokenCount": usage.read} if usage.read else {}
        candidates = [{"content": self.message(entry), "finishReason": "STOP"}]
        return {"candidates": candidates} | ({} if usage.read is None else {"usageMetadata": counts})

    def stream(self, entry, usage):
        if isinstance(entry, Call):
            return sse(self.reply(entry, usage))
        first, second = halves(entry.text)
        return sse({"candidates": [{"content": self.message(Said(first))}]}, self.reply(Said(second), usage))


CHAT, RESPONSES, ANTHROPIC, GEMINI = WIRES = (Chat(), Responses(), Anthropic(), Gemini())
