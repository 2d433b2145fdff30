"""The evidence that comes from comparing a request's messages with those of a turn whose prompt it has changed."""

from collections.abc import Sequence

from prefixwatch._lineage.breaks import Break
from prefixwatch._lineage.evidence import E, Link, those
from prefixwatch._lineage.query import Query
from prefixwatch._lineage.replies import LONG_REPLY_CHARS, is_distinctive, lead_of
from prefixwatch._model.prompt import Layout

_GREETING_CHARS = 40  # a greeting and a stock answer are common to many conversations


def compared(link: Link, old: Layout, query: Query) -> Link:
    """The link, with this evidence added."""
    trace, new, history = link.earlier.trace, query.prompt, old.section("messages")
    messages = [item.masked for item in new.items[new.messages_at : link.depth]]
    held = set(messages)
    kept = [item for item in history if item.masked in held]
    replies, lead = [item for item in history if item.role == "model"], lead_of(trace.reply)

    original = lead and lead.chars >= LONG_REPLY_CHARS and all(item.normalized != lead.normalized for item in history)
    # A short label such as "positive" may be one of the prompt's few-shot examples. It counts as the turn's reply only
    # if it follows the turn's question, or if the request has more replies than the turn had.
    answers = original or link.shows(E.ENDING) or query.reply_count > trace.replies
    # A stock answer can also end a longer history that has nothing else in common with the turn's.
    other_history = not kept and new.columns.count_replies(link.depth) > trace.replies
    # Where the turn's reply was never seen, the earlier ones are all that there is to go by, however short.
    distinctive = not trace.reply or any(map(is_distinctive, replies))
    substantial = original or trace.thread or sum(item.chars for item in (*kept, *trace.reply)) >= _GREETING_CHARS
    everything = len(kept) == len(history)
    found = those(
        {
            E.ORIGINAL_REPLY: original,
            E.IN_PLACE: answers and not other_history,
            E.EARLIER_REPLIES: distinctive and all(item.masked in held for item in replies),
            E.MOST_HISTORY: (substantial and 2 * len(kept) >= len(history)) or (everything and not trace.reply),
            E.ALL_HISTORY: messages == [item.masked for item in history],
        }
    )
    return Link(link.earlier, link.depth, link.evidence | found)


def skips_turns(link: Link, old: Layout, query: Query, breaks: Sequence[Break]) -> bool:
    """Whether the request holds a real reply after the linked turn's. A change may have come with that later turn.

    A client that changes its tools often makes up a reply that loads them. Only signed reasoning is then surely real.
    """
    seen = {item.provider_id or item.normalized for item in (*old.items, *link.earlier.trace.reply)}
    later = (places for places in query.prompt.columns.replies() if places.start > link.depth)
    replayed = (item for places in later for item in query.items_at(places) if is_distinctive(item))
    unseen = [item for item in replayed if (item.provider_id or item.normalized) not in seen]
    if any(found.section == "tools" for found in breaks):
        return any(item.kind == "reasoning" and item.provider_id for item in unseen)
    return bool(unseen)
