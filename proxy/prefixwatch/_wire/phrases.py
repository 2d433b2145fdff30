"""The phrases by which clients mark what a piece of text is for."""

import re

from prefixwatch._model.items import Block, Hint, Role

# Seen on the wire from Claude Code 2.1, Codex 0.177, Gemini CLI 0.72, opencode 1.19 and LangChain 1.7.
_KNOWN: tuple[tuple[Role, str, Hint], ...] = (
    ("user", ": Respond with TEXT ONLY.", "asks_summary"),  # Claude Code
    ("user", "CONTEXT CHECKPOINT COMPACTION", "asks_summary"),  # Codex
    ("user", "Context Extraction Assistant", "asks_summary"),  # LangChain
    ("system", "<state_snapshot>", "asks_summary"),  # Gemini CLI
    ("system", "context summarization agent", "asks_summary"),  # opencode
    ("user", "This session is being continued from a previous conversation", "summary"),  # Claude Code
    ("user", "Another language model started to solve this problem", "summary"),  # Codex
    ("user", "Here is a summary of the conversation to date", "summary"),  # LangChain
    ("user", "<state_snapshot>", "summary"),  # Gemini CLI
    ("user", "What did we do so far?", "summary"),  # opencode
)
# Such a phrase opens its text. Further in, it is more likely a quotation. System prompts take longer to get to it.
_REACH: dict[Role, int] = {"user": 400, "system": 4000, "model": 0}

_SUMMARY_LIKE = re.compile(r"summar[yi]|\bcompact|\bcondense|\brecap\b", re.IGNORECASE)
_ASKING = re.compile(r"summari[sz]e\b", re.IGNORECASE)
_OF_THE_PAST = re.compile(
    r"conversation|history|earlier|previous|prior|so far|^\W{0,4}summary\W{0,2}[:>]", re.IGNORECASE
)
# The heading under which a summary is added to a system prompt, however far down. Its first letter may be either case.
_SUMMARY_HEADING = re.compile(
    r"(?:ummary of (?:\w+ ){0,2}[Cc]onversation|onversation[ _][Ss]ummary)(?: \w+){0,2}[:>\n]", re.ASCII
)
_PLACEHOLDER = re.compile(
    r"cleared|omitted|truncat|removed|pruned|elided|collapsed|redacted|masked|hidden|dropped|trimmed", re.IGNORECASE
)
_OF_MESSAGES = re.compile(r"messages|conversation|history|context", re.IGNORECASE)
_SHORT = 300
_NOTICE_CHARS = 500

_OPENING_TAG = re.compile(r"\s{0,16}<([A-Za-z][\w.:-]{0,47})(?: [^<>\n]{0,200})?>")
_UNTAGGED_FRAGMENTS = {"# AGENTS.md ": "AGENTS.md"}  # Codex


def hint(block: Block) -> Hint:
    if block.kind == "summary":
        return "summary"
    if block.name == "compaction_trigger":
        return "asks_summary"
    if block.kind == "result" and len(block.text) <= _SHORT and _PLACEHOLDER.search(block.text):
        return "placeholder"
    if block.kind != "text":
        return ""
    opening = block.text[: _REACH[block.role]]
    for role, phrase, meaning in _KNOWN:
        if role == block.role and phrase in opening:
            return meaning
    if block.role == "system" and _SUMMARY_HEADING.search(block.text):
        return "recap"
    if not (mention := _SUMMARY_LIKE.search(block.text, 0, _SHORT)):
        notice = len(block.text) <= _NOTICE_CHARS and _PLACEHOLDER.search(block.text)
        return "placeholder" if notice and _OF_MESSAGES.search(block.text) else ""
    asking = _ASKING.match(block.text, mention.start())
    return "recap" if not asking and _OF_THE_PAST.search(block.text, 0, _SHORT) else "summary_like"


def fragment_kind(text: str) -> str:
    """The name of the tag that an injected fragment opens with and later closes, or "" for ordinary text."""
    if (tag := _OPENING_TAG.match(text)) and f"</{tag[1]}" in text:
        return tag[1]
    return next((kind for opening, kind in _UNTAGGED_FRAGMENTS.items() if text.startswith(opening)), "")
