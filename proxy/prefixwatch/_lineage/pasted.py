"""The parent of a request that holds its reply only as part of a longer text."""

from collections.abc import Sequence
from typing import NamedTuple

from prefixwatch._lineage import quotations
from prefixwatch._lineage.evidence import E, Link, those
from prefixwatch._lineage.match import Asking, Find, LoadLayout
from prefixwatch._lineage.matchers import facts_of
from prefixwatch._lineage.query import Query
from prefixwatch._lineage.questions import load
from prefixwatch._lineage.quotations import Quotation
from prefixwatch._lineage.similarity import same_agent, unchanged_start
from prefixwatch._lineage.transcripts import Transcript
from prefixwatch._model.prompt import Layout
from prefixwatch._model.trace import Earlier

_TURNS_TRIED = 4


class Pasted(NamedTuple):
    link: Link
    old: Layout


def at_the_end(query: Query) -> Asking[Pasted | None]:
    """The request's last text is the turn's, then its reply, then new input."""
    transcript = Transcript.of(query.caller, query.prompt)
    if not (transcript and (keys := transcript.keys_to_look_up())):
        return None
    addresses: list[str | None] = yield Find(keys)
    found = yield from load(list(dict.fromkeys(filter(None, addresses)))[:_TURNS_TRIED])
    texts = [(text, one) for one in found if (text := one.trace.last_text) and transcript.takes_in_reply(text)]
    if not texts:
        return None
    text, parent = max(texts, key=lambda pair: (pair[0].bare_bytes, not pair[1].carried_on))
    return (yield from _linked(query, parent, grown=transcript.begins_with(text)))


def in_the_middle(query: Query, quoted: Sequence[Quotation]) -> Asking[Pasted | None]:
    """A text holds the replies so far, and then something that is replaced on each turn, such as a browser's state.

    One pasted reply could be a draft to revise or the input of a new task. So the start that the text shares with its
    last version must hold an earlier reply too.
    """
    own = [one for one in quoted if one.is_own_reply and one.source.trace.thread == query.caller.thread]
    latest = max(own, key=lambda one: one.source.turn.time, default=None)
    earlier = [one for one in own if latest and one.at == latest.at and one.source is not latest.source]
    if not (latest and earlier) or latest.source.carried_on:
        return None
    pasted = yield from _linked(query, latest.source, grown=False)
    if pasted is None or latest.at >= len(pasted.old.items):
        return None
    text = query.prompt.text(latest.at) or ""
    shared = text[: unchanged_start(pasted.old.items[latest.at], query.prompt.items[latest.at], text)]
    return pasted if quotations.stands_in(query.caller, shared, earlier) else None


def _linked(query: Query, parent: Earlier, *, grown: bool) -> Asking[Pasted | None]:
    old: Layout | None = (yield LoadLayout(parent.turn.address)) if parent.trace.replies == query.reply_count else None
    if not (old and same_agent(old, query.prompt)):
        return None
    evidence = those({**facts_of(query, parent), E.TRANSCRIPT: True, E.GROWN: grown})
    return Pasted(Link(parent, len(query.prompt.items), evidence), old)
