"""How each provider's prompt cache behaves, as tables by API, model and host.

Providers change these facts often, so each row names its source and the day on which that was last read. A fix or a
repair offers only what the rows allow. `[[models]]` in the configuration overrides their figures.

A new fact is a field of `Profile` with a default, and a row of `_CACHES` or `_MODELS` that sets it.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from prefixwatch._model.items import Section
from prefixwatch._model.rendering import OldReasoning
from prefixwatch._model.turn import ProfileName

WORTH_WAITING = 1024  # tokens that another request is about to cache

# `explicit`: only markers write entries. `implicit`: so does the end of each prompt. `none`: any prefix is read.
CacheKind = Literal["none", "implicit", "explicit"]
MarkerField = Literal["cache_control", "prompt_cache_breakpoint", "cachePoint"]  # Anthropic's, OpenAI's and Bedrock's
# What a marker could stand on. `field` is text in the request's own field for instructions, `text` is the client's
# text in a message, and `attachment` is a tool's result or media. No provider takes a marker on `other`.
BlockKind = Literal["tool", "field", "text", "attachment", "reply", "other"]


class Profile(Struct, frozen=True):
    """The facts about one model, on one host and in one dialect."""

    name: ProfileName
    settings: Mapping[str, Section]  # beside the model: each parameter that the cache depends on, and what it loses
    minimum: int = 0  # a shorter prompt is not cached
    minimum_is_visible: bool = False  # whether the text that the provider adds does not count towards it
    granularity: int = 1  # reads come in steps of this many tokens
    uncached_end: int = 0  # up to this many tokens at the end of a prompt may be left out of the cache
    caches_replies: bool = False  # a reply that comes back unchanged is read too
    lifetime: int | None = None  # seconds without use; None where only eviction ends an entry
    long_lifetime: int | None = None  # the one that a request can ask for instead, if there is any
    breakpoints: CacheKind = "none"
    marker_fields: Mapping[CacheKind, MarkerField] = field(default_factory=dict)  # for each kind of cache
    markable: tuple[BlockKind, ...] = ()  # what a repair may put a marker on
    lookback: int = 20  # how many positions are searched for an entry, the breakpoint's own being the first
    lookback_joins_runs: bool = True  # whether a run of tool calls, or of their results, is one position
    affinity: str = ""  # the header or the field without which a request may reach a server that lacks its entries
    keys_isolate: bool = False  # whether a cache key keeps caches apart on purpose, and does not only steer the routing
    instructions_last: bool = False  # whether top-level `instructions` follow the messages, where nothing is cached
    # The block or the item with which a message can add a tool, so that the list of tools stays as it is.
    tool_changes: Literal["", "tool_addition", "toolAddition", "additional_tools"] = ""
    framework_switches: bool = False  # whether the frameworks' settings for Anthropic's markers apply
    hosted: bool = True  # whether deferred tools and Claude Code's billing block stay out of the prompt
    optional_settings: Mapping[str, Section] = field(default_factory=dict)  # these are items only while they are set
    defaults: Mapping[str, object] = field(default_factory=dict)  # where the model's are not the common ones
    old_reasoning: OldReasoning = "unknown"
    thinks: bool = False  # whether it is known to think when a request does not say
    large_images: bool = False  # whether the model reads images at a higher resolution
    late_system_messages: bool = False  # whether a system message at the end of a prompt is rendered there
    text_beside_results: bool = True  # whether a message with a tool's result may hold the user's text too
    binds_thinking: bool = False  # whether it may reject signed thinking once anything before that has changed

    @property
    def marker(self) -> MarkerField | None:
        """The field that makes a cache marker. None if the cache needs none, or the dialect cannot write one."""
        return self.marker_fields.get(self.breakpoints)

    def section_lost_by(self, setting: str) -> Section:
        return self.settings.get(setting) or self.optional_settings.get(setting, "settings")


# The fields that describe the cache and not the model. A self-hosted server has its own: see `servers.py`.
FACTS_OF_THE_CACHE = (
    *("name", "hosted", "minimum", "minimum_is_visible", "granularity", "uncached_end", "caches_replies"),
    *("lifetime", "long_lifetime", "breakpoints", "keys_isolate", "tool_changes"),
)


class Citation(NamedTuple):
    title: str
    read_on: str


OPENAI_GUIDE = Citation("OpenAI's guide to prompt caching", "2026-12-30")
OPENAI_SDK = Citation("The request types of openai 3.76.1", "2026-12-30")
CLAUDE_GUIDE = Citation("Anthropic's guides to prompt caching, preserved thinking and vision", "2026-12-30")
CLAUDE_SDK = Citation("The request types of anthropic 2.25.0", "2026-12-30")
BEDROCK_GUIDE = Citation("Amazon Bedrock's guide to prompt caching", "2026-12-30")
PYDANTIC_AI = Citation("The model profiles of pydantic-ai 2.85.0, which were checked against the APIs", "2026-12-30")
GEMINI_GUIDE = Citation("Google's guide to context caching", "2026-12-30")
DEEPSEEK_GUIDE = Citation("DeepSeek's guide to context caching", "2026-12-30")
XAI_GUIDE = Citation("xAI's best practices for prompt caching", "2026-12-30")
MISTRAL_GUIDE = Citation("Mistral's guide to prompt caching", "2026-12-30")
QWEN_GUIDE = Citation("Alibaba Model Studio's guide to its context cache", "2026-12-30")


class FactRow(NamedTuple):
    """Facts that hold for the models in whose name the pattern is found."""

    models: str
    facts: Mapping[str, Any]
    source: Citation
    dialects: tuple[str, ...] | None = None  # None for all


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
# A new setting goes in one of these two tables. In the ones above it would change the digest of every stored prompt.
_OPENAI_OPTIONAL: dict[str, Section] = {"image.context_compression": "messages"}
_ANTHROPIC_OPTIONAL: dict[str, Section] = {
    "output_config.format": "instructions",
    "output_format": "instructions",
    "citations": "instructions",
}
# What releases are compared by: the settings above, and others that change the bill or where a prompt is cached.
BILLED_SETTINGS = (
    *_OPENAI_SETTINGS,
    *_ANTHROPIC_SETTINGS,
    *_TEMPLATE_SETTINGS,
    *_OPENAI_OPTIONAL,
    *_ANTHROPIC_OPTIONAL,
    *("n", "inference_geo", "serviceTier", "context_management", "truncation", "enable_thinking"),
    *("prompt_cache_retention", "prompt_cache_options.ttl", "prompt_cache_options.mode"),
    *("toolConfig.functionCallingConfig", "tool_config.function_calling_config"),
    *(
        f"generationConfig.{name}"
        for name in ("thinkingConfig", "responseMimeType", "responseSchema", "responseJsonSchema")
    ),
    *(f"generation_config.{name}" for name in ("thinking_config", "thinking_level", "response_schema", "tool_choice")),
    *(f"generation_config.{name}" for name in ("response_mime_type", "response_json_schema")),
)

# Sending one of these values is the same as leaving the setting out, unless the model has a default of its own.
COMMON_DEFAULTS: dict[str, tuple[object, ...]] = {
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
# These state a default too. In the table above they would change the digest of a stored prompt.
OTHER_SPELLINGS: dict[str, tuple[object, ...]] = {
    "tool_choice": ({"type": "auto", "disable_parallel_tool_use": False}, {"auto": {}}),
    "image.context_compression": ("auto",),
    "n": (1,),
    "truncation": ("disabled",),
}

_OPENAI = Profile(
    "openai",
    _OPENAI_SETTINGS,
    granularity=128,
    caches_replies=True,
    lifetime=300,
    long_lifetime=1800,
    optional_settings=_OPENAI_OPTIONAL,
)
# The kinds of cache, as they are for a model that no row knows.
PROFILES: dict[ProfileName, Profile] = {
    profile.name: profile
    for profile in (
        _OPENAI,
        replace(
            _OPENAI,
            name="openai-breakpoints",
            minimum=1024,
            granularity=1,
            lifetime=1800,
            long_lifetime=43_200,
            breakpoints="implicit",
            minimum_is_visible=True,
            keys_isolate=True,
        ),
        Profile(
            "anthropic",
            _ANTHROPIC_SETTINGS,
            lifetime=300,
            long_lifetime=3600,
            breakpoints="explicit",
            optional_settings=_ANTHROPIC_OPTIONAL,
        ),
        # Converse has none of these settings, but the digests of stored prompts cover them.
        Profile("bedrock", _OPENAI_SETTINGS, lifetime=300, long_lifetime=3600, breakpoints="explicit"),
        Profile("gemini", {}, lifetime=300),  # Google promises none. OpenRouter reports three to five minutes
        Profile("deepseek", {}, granularity=128, caches_replies=True),
        Profile("qwen", _OPENAI_SETTINGS, minimum=1024, lifetime=300, breakpoints="explicit"),
        Profile("vllm", _TEMPLATE_SETTINGS, granularity=16, caches_replies=True, hosted=False),
        Profile("llama.cpp", _TEMPLATE_SETTINGS, caches_replies=True, hosted=False),
    )
}


class _Api(NamedTuple):
    profile: ProfileName  # for a model that no row knows
    marker_fields: Mapping[CacheKind, MarkerField]
    markable: tuple[BlockKind, ...]
    source: Citation


_IN_MESSAGES: tuple[BlockKind, ...] = ("text", "attachment")
_ANYWHERE: tuple[BlockKind, ...] = ("tool", "field", *_IN_MESSAGES)
_APIS = {
    "anthropic": _Api("anthropic", {"explicit": "cache_control"}, _ANYWHERE, CLAUDE_SDK),
    # Of Bedrock's models that no row knows, those that cache do it by themselves.
    "converse": _Api("openai", {"explicit": "cachePoint"}, _ANYWHERE, BEDROCK_GUIDE),
    # Gateways take Anthropic's marker in this dialect.
    "chat": _Api(
        "openai", {"implicit": "prompt_cache_breakpoint", "explicit": "cache_control"}, _IN_MESSAGES, OPENAI_SDK
    ),
    "responses": _Api("openai", {"implicit": "prompt_cache_breakpoint"}, _IN_MESSAGES, OPENAI_SDK),
    "gemini": _Api("gemini", {}, (), GEMINI_GUIDE),
    "interactions": _Api("gemini", {}, (), GEMINI_GUIDE),
}
_OPENAI_APIS, _CLAUDE_APIS = ("chat", "responses"), ("anthropic", "converse")
_GPT_5_6, _CLAUDE_5_5 = r"gpt-(5\.[6-9]|[6-9])", r"claude-[a-z]+-(5[.-][5-9]\b|[6-9])"  # each with its successors
_CLAUDE_ADDS_TOOLS = rf"{_CLAUDE_5_5}|claude-(opus-(4[.-][89]|5)|fable|mythos)"

# Which cache serves a model. The first row that fits decides.
_CACHES: tuple[tuple[ProfileName, FactRow], ...] = (
    ("openai-breakpoints", FactRow(_GPT_5_6, {}, OPENAI_GUIDE)),
    ("openai", FactRow(r"gpt-5\.5", {"minimum": 1024, "granularity": 2048, "lifetime": 1800}, OPENAI_GUIDE)),
    ("openai", FactRow(r"gpt-5", {"minimum": 1024, "lifetime": 1800}, OPENAI_GUIDE)),
    ("openai", FactRow(r"gpt-4|\bo[134]\b", {"minimum": 1024}, OPENAI_GUIDE)),
    ("anthropic", FactRow(r"claude-(opus-4[.-][56]|haiku-4[.-]5)", {"minimum": 4096}, CLAUDE_GUIDE)),
    ("anthropic", FactRow(r"claude-opus-4[.-]7", {"minimum": 2048}, CLAUDE_GUIDE)),
    ("anthropic", FactRow(r"claude-(opus-4|sonnet-(4|5(?![.-][5-9]\b))|[34])", {"minimum": 1024}, CLAUDE_GUIDE)),
    ("anthropic", FactRow(r"claude", {"minimum": 512}, CLAUDE_GUIDE)),  # the family's smallest. 5.6 has none published
    ("gemini", FactRow(r"gemini-[34]", {"minimum": 4096}, GEMINI_GUIDE)),
    ("gemini", FactRow(r"gemini-2\.5", {"minimum": 2048, "uncached_end": 1024}, GEMINI_GUIDE)),  # as real replies show
    ("deepseek", FactRow(r"deepseek", {}, DEEPSEEK_GUIDE)),
    # Alibaba's own models. Those with open weights are served by others, whose caches need no markers.
    ("qwen", FactRow(r"qwen(4|[\d.]*(-coder|-vl)?-(plus|max|flash))", {}, QWEN_GUIDE)),
    ("bedrock", FactRow(r"\bnova-", {"minimum": 1000}, BEDROCK_GUIDE, ("converse",))),
    # These ARNs do not name their model, which is most often a Claude.
    (
        "bedrock",
        FactRow(r"application-inference-profile|:provisioned-model/", {"minimum": 512}, BEDROCK_GUIDE, ("converse",)),
    ),
    # An alias has the cache of its dialect, with the smallest minimum of its family.
    ("anthropic", FactRow(r"", {"minimum": 512}, CLAUDE_GUIDE, ("anthropic",))),
    ("openai", FactRow(r"\bgpt-(?!oss)", {"minimum": 1024}, OPENAI_GUIDE, _OPENAI_APIS)),
    ("openai", FactRow(r"gemini", {"minimum": 2048, "uncached_end": 1024}, GEMINI_GUIDE, _OPENAI_APIS)),
    ("gemini", FactRow(r"", {"minimum": 2048, "uncached_end": 1024}, GEMINI_GUIDE, ("gemini", "interactions"))),
)


def _effort(default: str) -> dict[str, object]:
    return {"defaults": {"reasoning.effort": default, "reasoning_effort": default}}


# What a hosted model does with its prompt, whichever cache serves it. Every row that fits applies, in this order.
_MODELS = (
    FactRow(r"gpt-[5-9]|\bo[134]\b", {"old_reasoning": "dropped"} | _effort("medium"), OPENAI_SDK),
    FactRow(r"gpt-oss", _effort("medium"), OPENAI_SDK),
    FactRow(r"gpt-5\.[1-4]\b(?!-codex|-pro)", _effort("none"), OPENAI_SDK),
    FactRow(r"gpt-5(\.\d)?-pro", _effort("high"), OPENAI_SDK),
    FactRow(r"gpt-([5-9]|oss)|\bo[134]\b", {"thinks": True}, OPENAI_SDK),
    FactRow(r"gpt-[4-9]|\bo[134]\b", {"late_system_messages": True}, OPENAI_GUIDE, _OPENAI_APIS),
    FactRow(_GPT_5_6, {"old_reasoning": "kept"}, OPENAI_SDK),
    FactRow(_GPT_5_6, {"tool_changes": "additional_tools"}, OPENAI_SDK, ("responses",)),
    FactRow(_GPT_5_6, {"long_lifetime": None}, OPENAI_SDK, ("chat", "anthropic")),
    FactRow(r"gpt-(6\.[2-9]|[7-9])", {"instructions_last": True}, PYDANTIC_AI, ("responses",)),
    FactRow(r"claude-(3|4|(opus|sonnet|haiku)-4)", {"old_reasoning": "dropped"}, CLAUDE_GUIDE),
    FactRow(r"claude-(opus-4[.-][5-9]\b|sonnet-4[.-][6-9]\b)", {"old_reasoning": "kept"}, CLAUDE_GUIDE),
    FactRow(r"claude-(fable|mythos|opus|sonnet)-[5-9]", {"old_reasoning": "kept"}, CLAUDE_GUIDE),
    FactRow(r"claude-[a-z]+-(4[.-][7-9]\b|[5-9])", {"large_images": True}, CLAUDE_GUIDE),
    FactRow(r"claude-[a-z]+-[5-9]", {"thinks": True, "defaults": {"thinking.type": "adaptive"}}, CLAUDE_GUIDE),
    FactRow(
        r"claude-(opus|haiku)-5[.-][5-9]\b",
        {"defaults": {"thinking.type": "adaptive", "output_config.effort": "medium"}},
        CLAUDE_GUIDE,
    ),
    FactRow(_CLAUDE_ADDS_TOOLS, {"tool_changes": "tool_addition"}, CLAUDE_SDK, ("anthropic",)),
    FactRow(_CLAUDE_ADDS_TOOLS, {"tool_changes": "toolAddition"}, CLAUDE_SDK, ("converse",)),
    FactRow(r"", {"framework_switches": True}, PYDANTIC_AI, ("anthropic",)),
    # A name that tells nothing, such as a gateway's alias, can stand for any Claude.
    FactRow(r"", {"binds_thinking": True}, CLAUDE_GUIDE, _CLAUDE_APIS),
    FactRow(r"claude-([a-z]+-)?[345]|gpt-|\bo[134]\b|gemini|\bnova-", {"binds_thinking": False}, CLAUDE_GUIDE),
    FactRow(r"deepseek|qwen|llama|mistral|kimi|\bglm|minimax|grok", {"binds_thinking": False}, CLAUDE_GUIDE),
    FactRow(rf"{_CLAUDE_5_5}|claude-(fable|mythos)-5[.-][1-9]\b", {"binds_thinking": True}, CLAUDE_GUIDE),
    FactRow(r"gemini-(?!1|2\.0|2\.5-flash-lite)", {"thinks": True}, GEMINI_GUIDE),
    FactRow(r"deepseek(?!-chat)|thinking", {"thinks": True}, DEEPSEEK_GUIDE),
    FactRow(r"\bgrok-", {"affinity": "x-grok-conv-id"}, XAI_GUIDE),
    FactRow(r"\b(mi|code|dev|magi|mini)stral-(.*latest|\w+-\d{4}$)", {"affinity": "prompt_cache_key"}, MISTRAL_GUIDE),
)

_NEVER = 1 << 30  # a minimum that no prompt reaches
_BEDROCK_ID = re.compile(r"\barn:aws|\b(anthropic|openai|amazon|meta)\.[a-z]")
# Where Amazon Bedrock differs from the models' makers. These rows apply last.
_ON_BEDROCK = (
    FactRow(r"", {"lookback_joins_runs": False}, BEDROCK_GUIDE),
    FactRow(r"claude-(3|(sonnet|opus)-4(?![.-][5-9]\b))", {"long_lifetime": None}, BEDROCK_GUIDE),
    FactRow(r"claude-3-haiku", {"minimum": _NEVER, "marker_fields": {}}, PYDANTIC_AI),
    FactRow(r"\bnova-", {"long_lifetime": None, "markable": ("field", "text")}, PYDANTIC_AI),
    FactRow(_GPT_5_6, {"long_lifetime": None}, PYDANTIC_AI),
    FactRow(r"llama", {"text_beside_results": False}, PYDANTIC_AI),
)


def profile_for(model: str, dialect: str, named: ProfileName | None = None) -> Profile:
    """Return the facts about a model. Its cache is the one that its upstream has `named`, or else its own."""
    name, api = model.lower(), _APIS.get(dialect, _APIS["chat"])  # a later release may have stored a new dialect

    def fits(row: FactRow) -> bool:
        return (row.dialects is None or dialect in row.dialects) and bool(re.search(row.models, name))

    own, facts = next(((cache, row.facts) for cache, row in _CACHES if fits(row)), (api.profile, {}))
    profile = replace(PROFILES[own], **facts) if named in (None, own) else PROFILES[named or own]
    profile = replace(profile, marker_fields=api.marker_fields, markable=api.markable)
    is_on_bedrock = dialect == "converse" or _BEDROCK_ID.search(name)
    rows = (*_MODELS, *_ON_BEDROCK) if is_on_bedrock else _MODELS
    for row in filter(fits, rows if profile.hosted else ()):
        profile = replace(profile, **row.facts)
    return profile
