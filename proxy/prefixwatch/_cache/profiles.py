"""How each provider's prompt cache behaves, as tables.

Sources: the prompt-caching guides of OpenAI, Anthropic, Azure OpenAI, Gemini and DeepSeek, the request types of
their SDKs, and vLLM's design note on prefix caching. `[[models]]` in the configuration overrides any figure.
"""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._model.items import Section
from prefixwatch._model.turn import ProfileName


class Profile(Struct, frozen=True):
    name: ProfileName
    settings: Mapping[str, Section]  # beside the model: each parameter that the cache depends on, and what it loses
    minimum: int = 0  # a shorter prompt is not cached
    granularity: int = 1  # reads come in steps of this many tokens
    lifetime: int | None = None  # seconds without use; None where only eviction ends an entry
    # `explicit`: only markers write entries. `implicit`: so does the end of each prompt. `none`: any prefix is read.
    breakpoints: Literal["none", "implicit", "explicit"] = "none"
    lookback: int = 20  # how many positions before a breakpoint are searched for an entry
    hosted: bool = True  # whether deferred tools and Claude Code's billing block stay out of the prompt


_OPENAI_SETTINGS: dict[str, Section] = {
    "parallel_tool_calls": "tools",
    "reasoning.effort": "tools",
    "reasoning_effort": "tools",
    "text.format": "tools",
    "response_format": "tools",
    "text.verbosity": "tools",
    "verbosity": "tools",
    "service_tier": "tools",
    "prompt": "tools",
}
_ANTHROPIC_SETTINGS: dict[str, Section] = {
    "speed": "instructions",
    "tool_choice": "messages",
    "thinking.type": "messages",
    "thinking.budget_tokens": "messages",
    "output_config.effort": "messages",
}
_TEMPLATE_SETTINGS: dict[str, Section] = {"chat_template_kwargs": "tools"}

# Sending one of these values is the same as leaving the setting out.
DEFAULTS: dict[str, tuple[object, ...]] = {
    "parallel_tool_calls": (True,),
    "text.format": ({"type": "text"},),
    "response_format": ({"type": "text"},),
    "text.verbosity": ("medium",),
    "verbosity": ("medium",),
    "service_tier": ("auto", "default"),
    "speed": ("standard",),
    "tool_choice": ("auto", {"type": "auto"}),
    "thinking.type": ("disabled",),
    "output_config.effort": ("high",),
}

PROFILES: dict[ProfileName, Profile] = {
    profile.name: profile
    for profile in (
        Profile("openai", _OPENAI_SETTINGS, granularity=128, lifetime=300),
        Profile("openai-breakpoints", _OPENAI_SETTINGS, minimum=1024, lifetime=1800, breakpoints="implicit"),
        Profile("anthropic", _ANTHROPIC_SETTINGS, lifetime=300, breakpoints="explicit"),
        Profile("gemini", {}, lifetime=86_400),
        Profile("deepseek", {}, granularity=64),
        Profile("vllm", _TEMPLATE_SETTINGS, granularity=16, hosted=False),
        Profile("llama.cpp", _TEMPLATE_SETTINGS, hosted=False),
    )
}

_OPENAI, _ANTHROPIC, _GEMINI = PROFILES["openai"], PROFILES["anthropic"], PROFILES["gemini"]

# The first pattern found in a model's name decides.
MODELS: tuple[tuple[str, Profile], ...] = (
    (r"gpt-(5\.[6-9]|[6-9])", PROFILES["openai-breakpoints"]),
    (r"gpt-5\.5", replace(_OPENAI, minimum=1024, granularity=2048, lifetime=1800)),
    (r"gpt-5", replace(_OPENAI, minimum=1024, lifetime=1800)),
    (r"gpt-4|\bo[134]\b", replace(_OPENAI, minimum=1024)),
    (r"claude-((fable|mythos|opus)-5|(sonnet|haiku)-5[.-][5-9]\b)", replace(_ANTHROPIC, minimum=512)),
    (r"claude-(opus-4[.-][56]|haiku-4[.-]5)", replace(_ANTHROPIC, minimum=4096)),
    (r"claude-opus-4[.-]7", replace(_ANTHROPIC, minimum=2048)),
    (r"claude-(opus-4|sonnet-[45])", replace(_ANTHROPIC, minimum=1024)),
    (r"claude", _ANTHROPIC),
    (r"gemini-2\.5", replace(_GEMINI, minimum=2048)),
    (r"gemini-[34]", replace(_GEMINI, minimum=4096)),
    (r"deepseek", PROFILES["deepseek"]),
)


def profile_for(model: str, dialect_default: ProfileName, named: ProfileName | None = None) -> Profile:
    """The profile that an upstream names, else the model's, else the dialect's, which has no minimum."""
    by_model = next((profile for pattern, profile in MODELS if re.search(pattern, model.lower())), None)
    if named:
        return by_model if by_model and by_model.name == named else PROFILES[named]
    return by_model or PROFILES[dialect_default]
