"""Recognising a new window: old replies are gone, and something stands in for them."""

import re
from collections import defaultdict

from prefixwatch._lineage.search import instructed_alike, lead_of
from prefixwatch._model.columns import Columns
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.turn import Trace
from prefixwatch._wire.fingerprint import MILESTONE_CHARS, shared_chars

_TAG = re.compile(r"</?[A-Za-z][^<>\n]{0,60}>")
_LINE_CHARS = 40  # a shorter line could be anyone's
_SCANNED_CHARS = 16_384  # at each end of a text
_OPENING_ITEMS = 12
_LINES_SEARCHED = 96
_STAND_IN_TOKENS = 20  # less than this is a notice that messages were dropped, not a summary of them


def asks_for_summary(prompt: Prompt) -> bool:
    """Whether a known client's marker says that this request is the one that writes a summary."""
    marked = prompt.newest() if prompt.section("tools") else prompt.section("instructions") + prompt.newest()
    return prompt.envelope.compacting or any(item.hint == "asks_summary" for item in marked)


def line_endings(text: str) -> list[str]:
    """How a summary is known again once it is wrapped: by the ends of its long lines, tags and white space aside."""
    if len(text) > 2 * _SCANNED_CHARS:
        text = f"{text[:_SCANNED_CHARS]}\n{text[-_SCANNED_CHARS:]}"
    lines = ("".join(line.split()) for line in _TAG.sub("\n", text).splitlines())
    return [line[-_LINE_CHARS:] for line in lines if len(line) >= _LINE_CHARS]


def quotable_lines(reply_text: str) -> list[str]:
    """The lines under which a reply is filed. Its start may be analysis that the client cuts off."""
    lines = line_endings(reply_text)
    return lines[-1:] if len(lines) < 4 else [lines[-1], lines[-2]]


def possible_stand_ins(prompt: Prompt) -> list[int]:
    """Where a summary could stand: among the first messages, the last ones, or at the end of the instructions."""
    start, total = max(prompt.messages_at - 1, prompt.starts[1]), len(prompt.items)
    places = {*range(start, min(total, start + _OPENING_ITEMS)), *range(max(start, total - 2), total)}
    return [at for at in sorted(places) if prompt.items[at].kind == "text" and prompt.items[at].chars >= _LINE_CHARS]


def quoted_lines(prompt: Prompt, places: list[int]) -> dict[str, int]:
    """Line endings that may be quotations, each with its item. Every item gets a share, taken from its end."""
    share = _LINES_SEARCHED // max(1, len(places))
    return {line: at for at in places for line in line_endings(prompt.text(at) or "")[-share:]}


def opens_new_window(old: Layout, trace: Trace, new: Prompt, *, quoting: set[int]) -> bool:
    """`quoting` holds the positions of the items that quote an earlier reply."""
    replies = [old.items[run.start : run.stop] for run in Columns(old.items).replies()]
    in_prompt = len(replies)
    places = defaultdict(list)
    for at, item in enumerate(new.items):
        if item.role == "model":
            places[_identity(item)].append(at)
    # Of several equal replies, the ones that remain are taken to be the latest.
    leads = [_identity(lead) for reply in (*replies, trace.reply) if (lead := lead_of(reply))]
    found = [places[lead].pop() if places[lead] else None for lead in reversed(leads)][::-1]
    if None not in found:
        return False
    # The gap runs from the last reply kept before the first loss to the first reply kept after it.
    first_lost = found.index(None)
    start = (found[first_lost - 1] or 0) + 1 if first_lost else new.starts[1]
    end = next((at for at in found[first_lost:] if at is not None), None)
    familiar = {item.steady for item in old.items}
    if first_lost == 1 and new.items[start - 2].steady not in familiar:
        start = new.starts[1]  # not kept, but a stock acknowledgement that follows each summary
    fresh = [at for at in range(start, end or len(new.items)) if new.items[at].steady not in familiar]
    if any(new.items[at].hint == "summary" for at in fresh):
        return True
    if first_lost >= in_prompt:
        return False  # only the latest reply is missing: a rollback
    if end is None and not instructed_alike(old, new):
        return False  # a sub-agent, whose task may well quote a reply or speak of a summary
    exchange = {item.hint for item in (old.items[-1], *trace.reply)}
    if found[-1] and not any(found[:-1]) and exchange & {"asks_summary", "summary_like", "recap"}:
        return True  # the one reply that is kept answers a request for a summary
    texts = [at for at in fresh if new.items[at].kind == "text"]
    if quoting.intersection(texts):
        return True
    hints = {new.items[at].hint for at in texts}
    if end is None:
        return "recap" in hints and start == new.starts[1]
    lost = found[first_lost : found.index(end)]
    standing = sum(start <= run.start and run.stop <= end for run in new.columns.replies())
    # After a compaction, the message that a text resembles may be the last summary.
    ordinary = old.section("messages") if trace.since_compaction is None else []
    substantial = any(at >= new.messages_at and _could_summarise(new.items[at], ordinary) for at in texts)
    return standing < len(lost) and (substantial or bool(hints & {"recap", "summary_like"}))


def _could_summarise(text: Item, ordinary: list[Item]) -> bool:
    """Not a notice that messages were dropped, and not a new version of an ordinary message, unless it has grown."""
    as_long = (item for item in ordinary if text.tokens < item.tokens + _STAND_IN_TOKENS)
    version = any(
        (text.name and text.name == item.name) or shared_chars(item, text) >= MILESTONE_CHARS for item in as_long
    )
    return text.tokens >= _STAND_IN_TOKENS and text.hint != "placeholder" and not version


def _identity(item: Item) -> bytes:
    return item.anchor if item.kind == "call" and item.anchor else item.shape
