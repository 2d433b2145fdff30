"""Exchanges written out field by field, for the shapes that a scripted agent does not send."""

import json

from tests.support.agent import Exchange
from tests.support.wires import sse

CHAT_PATH, RESPONSES_PATH, MESSAGES_PATH = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GEMINI_PATH, INTERACTIONS_PATH = "/v1beta/models/gemini-2.5-flash:generateContent", "/v1beta/interactions"
CONVERSE_PATH = "/model/us.anthropic.claude-sonnet-4-6/converse"
CLAUDE = "claude-sonnet-4-6"
MARKED = {"cache_control": {"type": "ephemeral"}}


def exchange(path, body, reply=None, *, status=200, headers=None):
    """A `reply` that is a list is streamed as events."""
    answer = (
        ("text/event-stream", sse(*reply))
        if isinstance(reply, list)
        else ("application/json", json.dumps(reply or {}).encode())
    )
    return Exchange(path, headers or {}, json.dumps(body).encode(), status, *answer)


def user(*content):
    return {"role": "user", "content": _content(content)}


def assistant(*content):
    return {"role": "assistant", "content": _content(content)}


def _content(parts):
    return [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts]


def claude_usage(uncached, read=0, written=0, **more):
    counts = {"input_tokens": uncached, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    return counts | {"output_tokens": 0} | more


def claude_reply(usage, *content, **more):
    return {"id": "msg_1", "type": "message", **assistant(*content), "usage": usage} | more


def chat_usage(total, read=0, **more):
    return {"prompt_tokens": total, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": read}} | more


def chat_reply(usage, text="Done.", **more):
    return {
        "choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}],
        "usage": usage,
    } | more
