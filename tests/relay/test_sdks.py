"""The official SDKs, through a running proxy."""

import asyncio

import anthropic
import openai
import pytest
from aiohttp import web
from google import genai

from tests.support.agent import prose
from tests.support.wires import ANTHROPIC, CHAT, GEMINI, RESPONSES, Said, Usage

ANSWER = "Twelve, naïvely. 🙂"


def with_chat(url, texts, stream):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy") as sdk:
        reply = sdk.chat.completions.create(model=CHAT.model, messages=messages, stream=stream)
        if stream:
            return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
        return reply.choices[0].message.content


def with_responses(url, texts, stream):
    items = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy") as sdk:
        reply = sdk.responses.create(model=RESPONSES.model, input=items, stream=stream)
        if stream:
            return "".join(event.delta for event in reply if event.type == "response.output_text.delta")
        return reply.output_text


def with_anthropic(url, texts, stream):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    request = {"model": ANTHROPIC.model, "max_tokens": 100, "messages": messages}
    with anthropic.Anthropic(base_url=url, api_key="dummy") as sdk:
        if stream:
            with sdk.messages.stream(**request) as events:
                return events.get_final_text()
        return sdk.messages.create(**request).content[0].text


def with_gemini(url, texts, stream):
    contents = [{"role": ("user", "model")[at % 2], "parts": [{"text": text}]} for at, text in enumerate(texts)]
    with genai.Client(api_key="dummy", http_options={"base_url": url}) as sdk:
        if stream:
            return "".join(
                one.text for one in sdk.models.generate_content_stream(model=GEMINI.model, contents=contents)
            )
        return sdk.models.generate_content(model=GEMINI.model, contents=contents).text


SDKS = {
    CHAT: (with_chat, openai.BadRequestError, "maximum context length is 4000 tokens"),
    RESPONSES: (with_responses, openai.BadRequestError, "exceeds the context window"),
    ANTHROPIC: (with_anthropic, anthropic.BadRequestError, "prompt is too long"),
    GEMINI: (with_gemini, genai.errors.ClientError, "exceeds the maximum number of tokens"),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_an_sdk_converses_and_raises_its_ordinary_error_on_a_refusal(start_proxy, provider, wire, stream):
    async def answer(_):
        if stream:
            return web.Response(body=wire.stream(Said(ANSWER), Usage(20)), content_type="text/event-stream")
        return web.json_response(wire.reply(Said(ANSWER), Usage(20)))

    provider.answer = answer
    proxy, turns = await start_proxy(limits={"item_max_tokens": 3000, "window_tokens": 4000}), []
    proxy.engine.sinks.add(turns.append)
    with_sdk, error, overflow = SDKS[wire]

    def ask(*texts):
        return asyncio.to_thread(with_sdk, proxy.url, texts, stream)

    assert await ask("How many?") == await ask("How many?", ANSWER, "Sure?") == ANSWER
    with pytest.raises(error, match=r"limits\.item_max_tokens"):
        await ask(prose(3001))
    with pytest.raises(error, match=overflow) as raised:
        await ask(prose(2500), ANSWER, prose(2500))
    assert wire not in (CHAT, RESPONSES) or raised.value.code == "context_length_exceeded"

    await proxy.engine.idle()
    assert [(turn.verdict, turn.status) for turn in turns] == [
        ("new", 200),
        ("append", 200),
        ("new", 400),
        ("new", 400),
    ]
    assert len(provider.received) == 2
