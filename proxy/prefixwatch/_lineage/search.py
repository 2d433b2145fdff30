"""Which earlier turn a request carries on.

A shared system prompt or first message proves nothing: a batch job has both. The evidence is that the request holds
a turn's whole prompt, or the reply to it. Each turn is filed under a few keys made from those, and a request looks up
the keys of its own last replies. A key only nominates a turn; `Search.weigh` then checks it against the turn's record.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.turn import Trace, Turn
from prefixwatch._text.strings import utf8
from prefixwatch._wire.fingerprint import Fingerprinter, open_alike

_REPLIES_SEARCHED = 3
_REPLIES_SEARCHED_AGAIN = 32  # canned exchanges, or another agent's turns, may follow the parent's reply
_ENDS_SEARCHED = 8  # a turn that failed has no reply, so its prompt may end at any of the last few items
_TELLING_CHARS = 80  # a reply this long is not stock text
_DIGEST_BYTES = 8


class Known(NamedTuple):
    """An earlier turn, as the store returns it."""

    turn: Turn
    trace: Trace
    carried_on: bool  # by a turn under the same id


class Candidate(NamedTuple):
    known: Known
    depth: int  # how many of the request's items stand before that turn's reply
    same_thread: bool
    holds_reply: bool
    intact: bool
    joins: bool = True  # whether the request, at that depth, ends as the turn's prompt did

    @property
    def rank(self) -> tuple[float, ...]:
        waiting = not self.known.carried_on
        plain = self.holds_reply or (self.intact and waiting)
        evidence = self.same_thread, plain, self.intact, self.holds_reply, self.joins
        return self.depth, *evidence, waiting, self.known.turn.time


class Keys(Struct, frozen=True):
    """Makes the keys of the index. All are scoped, so that one caller learns nothing of another's turns."""

    hasher: Fingerprinter
    scope: bytes
    thread: bytes  # empty when the client sends no id

    def make(self, *parts: bytes) -> bytes:
        return self.hasher.hash(self.scope, *parts, size=10)

    def prompt(self, digest: bytes) -> bytes:
        return self.make(b"prompt", self.thread, digest)

    def reply_id(self, reply_id: str) -> bytes:
        return self.make(b"reply id", utf8(reply_id))

    def line(self, ending: str) -> bytes:
        return self.make(b"line", utf8(ending))

    def latest(self, layout: Layout) -> list[bytes]:
        """For the newest turn under the client's id. Titles and sub-agents reuse the id, but not the head."""
        if not self.thread:
            return []
        instructions = b"".join(item.steady for item in layout.section("instructions"))
        keys = [self.make(b"latest", self.thread, instructions)]
        return [*keys, self.make(b"latest with tools", self.thread)] if layout.section("tools") else keys


class Ending(Struct, frozen=True):
    """The end of a prompt, where its reply joins on. It stands in for the prompt while the reply streams."""

    prompt: bytes
    last_input: Item | None
    last_reply: Item | None

    @property
    def seam(self) -> bytes:
        return (self.last_reply.shape if self.last_reply else b"") + (
            self.last_input.steady if self.last_input else b""
        )

    def keys(self, keys: Keys, reply: Sequence[Item]) -> list[bytes]:
        """The same call files a turn with its reply, and finds it from a request that replays the reply."""
        found = [keys.prompt(self.prompt)]
        if self.last_reply and self.last_input:  # finds the turn even if the client rewrites replies
            found.append(keys.make(b"after", self.last_reply.shape, self.last_input.steady))
        elif reply:
            found += self.blind_keys(keys)
        calls = [item.anchor for item in reply if item.kind == "call" and item.anchor]
        anchors = calls or [item.anchor for item in reply if item.anchor]
        found += [keys.make(b"anchor", anchor) for anchor in {*anchors[:1], *anchors[-1:]}]
        if not calls and (lead := lead_of(reply)):
            found.append(keys.make(b"answer", self.prompt, lead.shape))
            before = self.last_reply or (None if lead.kind == "call" else self.last_input)
            context = b"" if lead.chars >= _TELLING_CHARS or not before else before.steady
            found.append(keys.make(b"reply", context, lead.shape))
        return found

    def blind_keys(self, keys: Keys) -> list[bytes]:
        """For a first turn whose reply is rewritten or was never seen: nothing but its last input can lead to it."""
        return [keys.make(b"after", self.last_input.steady)] if self.last_input and not self.last_reply else []


def lead_of(reply: Iterable[Item]) -> Item | None:
    """The item by which a reply is known. Reasoning will not do, as clients drop it, nor a stock preamble."""
    said = [item for item in reply if item.kind != "reasoning"]
    return next((item for item in said if item.kind == "call" or item.chars >= _TELLING_CHARS), next(iter(said), None))


class Search:
    """One request's search for its parent."""

    def __init__(self, prompt: Prompt, keys: Keys) -> None:
        self.prompt, self.keys = prompt, keys
        self.replies = prompt.columns.replies()
        self._digests = bytes(prompt.columns.digests)
        self.ending = self._ending(len(self.replies), len(prompt.items))
        self._endings: dict[range, Ending] = {}  # before each of the replies searched, the latest first
        self._reach(_REPLIES_SEARCHED)

    def _reach(self, replies: int) -> None:
        numbers = range(len(self.replies))[-replies:]
        self._endings = {self.replies[at]: self._ending(at, self.replies[at].start) for at in reversed(numbers)}

    def widen(self) -> bool:
        """Search further back from now on. False if that adds nothing."""
        searched = len(self._endings)
        self._reach(_REPLIES_SEARCHED_AGAIN)
        return len(self._endings) > searched

    def digest(self, length: int) -> bytes:
        """One digest of the first `length` items."""
        return self.keys.hasher.hash(self._digests[: length * _DIGEST_BYTES], size=_DIGEST_BYTES)

    def _ending(self, replies_before: int, length: int) -> Ending:
        items = self.prompt.items
        last_input = items[length - 1] if length > self.prompt.messages_at else None
        last_reply = lead_of(self.reply(self.replies[replies_before - 1])) if replies_before else None
        return Ending(self.digest(length), last_input, last_reply)

    def reply(self, run: range) -> list[Item]:
        return self.prompt.items[run.start : run.stop]

    def lookups(self) -> list[bytes]:
        total = len(self.prompt.items)
        ends = range(max(self.prompt.messages_at + 1, total - _ENDS_SEARCHED), total)
        keys = [self.keys.prompt(self.ending.prompt), *(self.keys.prompt(self.digest(end)) for end in ends)]
        for run, ending in self._endings.items():
            keys += ending.keys(self.keys, self.reply(run))
        return list(dict.fromkeys(keys + self.keys.latest(self.prompt)))

    def repeats(self, known: Known) -> bool:
        return known.trace.prompt == self.ending.prompt

    def weigh(self, known: Known) -> Candidate | None:
        """How far into this request the turn reaches, or None if nothing ties the two together."""
        trace, same_thread = known.trace, known.trace.thread == self.keys.thread
        items = self.prompt.items
        if trace.length < len(items) and self.digest(trace.length) == trace.prompt:
            following = items[trace.length : trace.length + len(trace.reply) + 1]
            holds = _find_reply(trace.reply, following) is not None
            # Without an id, a first turn whose answer is passed over is only an opening that two conversations share.
            opening = not (trace.thread or trace.replies) and trace.reply and following[0].role != "model"
            continued = holds or (same_thread and not opening)
            return Candidate(known, trace.length, same_thread, holds, True) if continued else None
        holding = [run for run in self._endings if _find_reply(trace.reply, self.reply(run))]
        joining = [run for run, ending in self._endings.items() if ending.seam == trace.seam]
        if holding:
            run = next((run for run in holding if run in joining), holding[0])
            return Candidate(known, self._start_of(trace.reply, run), same_thread, True, False, run in joining)
        # A client that rewrites replies plainly goes on from a turn when its last reply follows that turn's last
        # exchange, or when it holds one reply more than that turn did.
        joins = bool(joining) and joining[0] == self.replies[-1]
        # After a first message, which others may share, a short reply could be a canned one.
        placed = (
            trace.replies or trace.thread or not trace.reply or (joins and _could_be_rewritten(self.ending.last_reply))
        )
        plainly = placed and (joins or len(self.replies) == trace.replies + 1) and not known.carried_on
        return Candidate(known, self.replies[-1].start, True, False, False, joins) if plainly and same_thread else None

    def _start_of(self, reply: Sequence[Item], run: range) -> int:
        """Parallel calls may be replayed each with its result, which spreads one reply over several runs."""
        anchors = {item.anchor for item in reply if item.anchor}
        nearby = [other for other in self.replies[-len(reply) - _REPLIES_SEARCHED :] if other.start < run.start]
        parts = (other for other in nearby if any(item.anchor in anchors for item in self.reply(other)))
        return next(parts, run).start

    def skips_turns(self, candidate: Candidate, old: Layout) -> bool:
        """Whether the request holds a real reply after the candidate's. A change may have come with that turn."""
        seen = {item.anchor or item.shape for item in (*old.items, *candidate.known.trace.reply)}
        later = (item for run in self.replies if run.start > candidate.depth for item in self.reply(run))
        real = (item for item in later if item.anchor or item.chars >= _TELLING_CHARS)
        return any((item.anchor or item.shape) not in seen for item in real)


def _could_be_rewritten(lead: Item | None) -> bool:
    """Long text, or a reference to a stored reply. A call that does not match is another reply."""
    return lead is not None and lead.kind != "call" and bool(lead.anchor or lead.chars >= _TELLING_CHARS)


def _find_reply(reply: Sequence[Item], among: Sequence[Item]) -> Item | None:
    anchors = {item.anchor for item in reply if item.anchor}
    if found := next((item for item in among if item.anchor in anchors), None):
        return found
    lead = lead_of(reply)
    # Two calls with the same arguments and different ids from the provider are different replies.
    alike = (item for item in among if lead and item.shape == lead.shape and not (item.anchor and lead.anchor))
    return next(alike, None)


def related(old: Layout, new: Layout) -> bool:
    """False for a side request: unrelated instructions, and none of the turn's tools."""
    shared = {tool.name for tool in old.section("tools")} & {tool.name for tool in new.section("tools")}
    return bool(shared) or instructed_alike(old, new)


def instructed_alike(old: Layout, new: Layout) -> bool:
    ours, theirs = old.section("instructions"), new.section("instructions")
    if not ours or not theirs:
        return not ours and not theirs
    steady = {item.steady for item in theirs}
    largest = sorted(theirs, key=lambda item: item.tokens)[-8:]
    alike = sum(i.tokens for i in ours if i.steady in steady or any(open_alike(i, other) for other in largest))
    return 2 * alike >= min(sum(item.tokens for item in ours), sum(item.tokens for item in theirs))


def corroborated(candidate: Candidate, old: Layout, new: Prompt) -> bool:
    """Whether a turn whose prompt has changed is really this request's parent, and not a look-alike."""
    trace = candidate.known.trace
    anchors = {item.anchor for item in trace.reply if item.anchor}
    if any(item.anchor in anchors for item in new.items[candidate.depth :]):
        return True
    lead, history = lead_of(trace.reply), old.section("messages")
    original = bool(lead and lead.chars >= _TELLING_CHARS and all(item.shape != lead.shape for item in history))
    if not candidate.same_thread:
        return original and candidate.joins
    replies = new.columns.replies()
    # A label that few-shot examples also hold is a reply only where it follows the question, or adds to their number.
    if not (original or candidate.joins or len(replies) > trace.replies):
        return False
    held = {item.steady for item in new.items[new.messages_at : candidate.depth]}
    kept = [item for item in history if item.steady in held]
    if not kept and sum(run.start < candidate.depth for run in replies) > trace.replies:
        return False  # the same answer, at the end of a longer history that has nothing else in common
    telling = original or bool(trace.thread)
    if candidate.holds_reply and telling and not candidate.known.carried_on:
        return True
    if not (candidate.holds_reply or candidate.joins) and not _replies_kept(history, held, unseen=not trace.reply):
        return False
    if not trace.reply and len(kept) == len(history):
        return True  # its reply was never seen, and all else agrees
    # A greeting and a stock answer are common to many conversations.
    distinctive = telling or sum(item.chars for item in (*kept, *trace.reply)) >= _TELLING_CHARS // 2
    return distinctive and 2 * len(kept) >= len(history)


def _replies_kept(history: Sequence[Item], held: set[bytes], *, unseen: bool) -> bool:
    """Whether all the earlier replies are held. Where the latest was seen and is not, mere labels will not do."""
    replies = [item for item in history if item.role == "model"]
    real = unseen or any(item.anchor or item.chars >= _TELLING_CHARS for item in replies)
    return real and all(item.steady in held for item in replies)
