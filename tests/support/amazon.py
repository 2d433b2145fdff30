"""Bedrock's binary event stream, written from its specification."""

import base64
import json
import struct
import zlib

CONTENT_TYPE = "application/vnd.amazon.eventstream"


def frame(kind, payload, message_type="event"):
    names = {f":{message_type}-type": kind, ":content-type": "application/json", ":message-type": message_type}
    headers = b"".join(
        struct.pack("B", len(name)) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in names.items()
    )
    body = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", len(body) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + body
    return message + struct.pack(">I", zlib.crc32(message))


def invoke_stream(sse):
    """A model's own server-sent events, as InvokeModel wraps them."""
    events = [line.removeprefix(b"data: ") for line in sse.splitlines() if line.startswith(b"data: ")]
    return b"".join(frame("chunk", {"bytes": base64.b64encode(event).decode()}) for event in events)


def converse_usage(uncached, read=0, written=0):
    counts = {"inputTokens": uncached, "cacheReadInputTokens": read, "cacheWriteInputTokens": written}
    return counts | {"outputTokens": 10, "totalTokens": uncached + read + written + 10}


def converse_reply(text, usage):
    message = {"role": "assistant", "content": [{"text": text}]}
    return {"output": {"message": message}, "stopReason": "end_turn", "usage": usage, "metrics": {"latencyMs": 1}}


def converse_stream(text, usage):
    deltas = [{"contentBlockIndex": 0, "delta": {"text": piece}} for piece in (text[:3], text[3:])]
    return b"".join(
        [
            frame("messageStart", {"role": "assistant"}),
            *(frame("contentBlockDelta", delta) for delta in deltas),
            frame("contentBlockStop", {"contentBlockIndex": 0}),
            frame("messageStop", {"stopReason": "end_turn"}),
            frame("metadata", {"usage": usage, "metrics": {"latencyMs": 1}}),
        ]
    )
