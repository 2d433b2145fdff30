"""What the store is told of a turn: first while it is in flight, and again with its reply."""

from collections.abc import Awaitable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.repairs import cache_options_of
from prefixwatch._engine.assess import Assessment
from prefixwatch._lineage import matchers, quotations, renewal, transcripts
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.query import Caller, PromptEnding
from prefixwatch._model.prompt import Layout
from prefixwatch._model.reply import Reply
from prefixwatch._model.trace import Record, Trace
from prefixwatch._model.turn import Client, Turn
from prefixwatch._policy.settings import Limits
from prefixwatch._store.agents import Slot
from prefixwatch._store.layouts import delta_of
from prefixwatch._store.store import Store
from prefixwatch._store.turns import Announcement, IndexEntries, Receipt

_DUPLICATES_KEPT = 16


class PendingRecord(Struct, frozen=True):
    """A turn's record while its reply streams, which may be long. So it holds neither the body nor the prompt."""

    trace: Trace
    announcement: Announcement
    caller: Caller
    ending: PromptEnding
    keys: Sequence[bytes]  # in the index, beside those that depend on the reply
    about: str | None  # for a side request, the turn whose history it quotes
    reply_is_stored: bool  # by the provider, so that a later request may name it

    def having_displaced(self, address: str | None, match: Match) -> "PendingRecord":
        """Return the record with the turn that its announcement displaced among its duplicates, if that is news."""
        if not address or self.caller.thread or any(same.turn.address == address for same in match.same_prompt):
            return self
        duplicates = [*self.trace.duplicates, address][-_DUPLICATES_KEPT:]
        return replace(self, trace=replace(self.trace, duplicates=duplicates))

    def filed(self, trace: Trace, reply: Reply, *, failed: bool) -> tuple[Trace, IndexEntries]:
        """The trace with what identifies the reply, and the entries that the turn gains in the index."""
        address, caller = self.announcement.address, self.caller
        own = [*matchers.keys_to_file(caller, self.ending, trace.reply, failed=failed), *self.keys]
        if reply_id := reply.id if self.reply_is_stored else "":
            own.append(matchers.reply_id_key(caller, reply_id))
        # If the reply is a summary, the window that it replaces is the one that the request was about.
        quotable = quotations.keys_to_file(caller, reply.blocks, trace.reply)
        if quotable or trace.last_text:
            last_text = trace.last_text and transcripts.with_reply(caller, trace.last_text, reply.blocks)
            trace = replace(trace, last_text=last_text, quotable=quotations.signature(quotable))
        keys = dict.fromkeys(own, address) | dict.fromkeys(quotable, self.about or address)
        return trace, IndexEntries(keys, renewal.proofs_to_file(caller, trace.reply, reply_id))


def pending_record(
    match: Match, assessment: Assessment, turn: Turn, client: Client, account: str, compacting: bool
) -> PendingRecord:
    query, size, streaks, parent = match.query, assessment.size, assessment.streaks, match.parent
    caller, prompt, profile = query.caller, query.prompt, assessment.forecast.profile
    transcript, last = transcripts.Transcript.of(caller, prompt), query.ending.last_input
    trace = Trace(
        prompt=query.ending.prompt,
        length=len(prompt.items),
        replies=query.reply_count,
        o200k_tokens=size.o200k_tokens,
        media=size.media,
        surplus=size.min_tokens - size.min_o200k_tokens,
        provider_tokens=size.provider_tokens,
        measured=size.base is not None,
        thread=caller.thread,
        sender=caller.sender,
        whole=size.whole,
        window_id=caller.window_id,
        compacting=compacting,
        heads=streaks.heads,
        since_bust=streaks.since_bust,
        since_compaction=streaks.since_compaction,
        bust_section=streaks.bust_section,
        cache=assessment.forecast.if_failed,
        ending=query.ending.digest,
        duplicates=match.waiting_duplicates[-_DUPLICATES_KEPT:],
        in_flight=True,
        first_release=False,
        last_text=transcript.as_last_text() if transcript else None,
        in_loop=bool(last and (last.kind == "result" or last.role == "model")),
        account="" if account == turn.family else account,
        cache_options=cache_options_of(prompt, profile, caller.routing("", client.affinity)),
    )
    base = parent.turn.address if parent and match.continues else ""
    announcement = Announcement(
        address=turn.address,
        delta=delta_of(prompt, base, match.old, match.unchanged),
        prompt_key=matchers.prompt_key(caller, query.ending.prompt),
        claims=base if match.is_first_child else None,
    )
    keys = matchers.thread_keys(caller, prompt) + (transcript.keys_to_file() if transcript else [])
    return PendingRecord(trace, announcement, caller, query.ending, keys, match.about, prompt.envelope.stored)


def was_overtaken(match: Match, receipt: Receipt, nominees: Sequence[str]) -> bool:
    """Whether the announcement met something in the store that the match did not see, and that may change it."""
    if receipt.rival is not None or receipt.parent_gone:
        return True
    # Without an id, a turn with the same prompt is another conversation's, unless it may be this parent's first child.
    may_be_a_retry = match.query.caller.thread or (match.parent and match.parent.carried_on)
    if match.verdict == "retry" or not may_be_a_retry:
        return False
    return receipt.displaced not in (None, *nominees, *[same.turn.address for same in match.same_prompt])


Writes = Sequence[Awaitable[object]]  # They are on their way already, and take effect in this order.


class TurnWriter:
    """Remembers what one turn has left open in the store, and closes each of those once, whatever becomes of the turn.

    They are its announcement, its reservation from a budget, and its place in its agent's sample.
    """

    def __init__(self, store: Store, holder: str) -> None:
        """`holder` names the turn's share of a budget."""
        self._store, self._holder = store, holder
        self.announcements = 0
        self.pending: PendingRecord | None = None
        self.sample_slot: Slot | None = None
        self._receipt: Receipt | None = None  # set once the store has taken the announcement
        self._reservation: tuple[str, int, Limits] | None = None

    @property
    def has_reservation(self) -> bool:
        return self._reservation is not None

    async def announce(self, turn: Turn, pending: PendingRecord, match: Match) -> Receipt:
        """Store the turn as in flight. If this raises `StoreAway`, it is repeated with the turn's record."""
        prompt = match.query.prompt
        if match.old or prompt.envelope.previous:  # the next turn will probably need this one's layout too
            self._store.layouts.cached[turn.address] = Layout(list(prompt.items), prompt.starts)
        self.announcements += 1
        self.pending = pending
        self._receipt = await self._store.turns.announce(Record(turn, pending.trace), pending.announcement)
        self.pending = pending.having_displaced(self._receipt.displaced, match)
        return self._receipt

    def withdraw(self, *, restore: bool) -> Writes:
        """Take the announcement back. With `restore`, the index names the turn that it named before."""
        pending, receipt, self.pending, self._receipt = self.pending, self._receipt, None, None
        if not (pending and receipt):
            return []
        return [self._store.turns.withdraw(pending.announcement, receipt, restore=restore)]

    def complete(self, record: Record, index: IndexEntries | None) -> Writes:
        """Store the finished turn. A record without a trace leaves no other mark."""
        withdrawal = () if record.trace else self.withdraw(restore=True)
        missed = self.pending.announcement if self.pending and not self._receipt else None
        return [*withdrawal, self._store.turns.complete(record, index or IndexEntries(), missed)]

    async def reserve(self, account: str, amount: int, limit: int | None, limits: Limits) -> int:
        """Reserve from a budget, and return what had been spent or reserved before."""
        self._reservation = account, amount, limits
        return await self._store.budgets.reserve(account, self._holder, amount, limit)

    def charge(self, reply: Reply, *, billed: bool) -> Writes:
        """Put the reply's usage in the place of the reservation. If it gives none, a `billed` turn pays all of that."""
        if not self._reservation:
            return []
        (account, reserved, limits), self._reservation = self._reservation, None
        spent = limits.budget_weights.spending(reply.usage, reserved if billed else 0)
        return [self._store.budgets.charge(account, self._holder, spent)]

    def note_cached(self, since: float | None, *, read_nothing: bool = False) -> Writes:
        """Tell the sample since when the provider has held the prompt, or that it never did."""
        slot, self.sample_slot = self.sample_slot, None
        return [self._store.agents.note_reply(slot, since, read_nothing=read_nothing)] if slot else []
