"""The verdict: ask the store for the turns that a request may carry on, and decide."""

from collections.abc import Iterable
from itertools import islice

from msgspec import Struct, field

from prefixwatch._engine.patience import Patience, aside
from prefixwatch._lineage import compaction
from prefixwatch._lineage.breaks import Break, find_breaks
from prefixwatch._lineage.replay import replay_notes
from prefixwatch._lineage.search import Candidate, Keys, Known, Search, corroborated, related
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.turn import Note, Verdict
from prefixwatch._store.history import History
from prefixwatch._store.layouts import rebuild
from prefixwatch._store.operations import StoreAway

HEAVY_ITEMS = 1500
HEAVY_CHARS = 32_768
_HEAVY_DELTAS = 200
_CANDIDATES = 3
_TWINS_KEPT = 16


class Judgement(Struct):
    verdict: Verdict
    parent: Known | None = None
    old: Layout | None = None  # the parent's, when its prompt is not intact
    breaks: list[Break] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    about: str | None = None  # for a side request, the turn whose history it quotes
    twins: list[str] = field(default_factory=list)  # see `Trace`


class _LayoutGone(Exception):
    """A turn is on record, but what it sent is not."""


class Judge:
    """For one request. An append costs two round trips: the index, then the turns that it names."""

    def __init__(
        self, history: History, patience: Patience, prompt: Prompt, keys: Keys, *, window: bytes, compacted: bool
    ) -> None:
        self._history, self._patience, self._keys = history, patience, keys
        self._window, self._compacted = window, compacted
        self.prompt = prompt  # grows by the provider's history, where the request names one
        self.search = Search(prompt, keys)

    async def judge(self) -> Judgement:
        envelope = self.prompt.envelope
        if envelope.hidden:
            return Judgement("unknown", notes=["hidden_history"])
        try:
            return await (self._by_reply_id() if envelope.previous else self._by_index())
        except StoreAway:
            return Judgement("unknown", notes=["store_away"])
        except _LayoutGone:
            return Judgement("unknown", notes=["unseen_turns"])

    async def _by_index(self) -> Judgement:
        known = await self._look_up(self.search.lookups())
        judgement = await self._by_content(known)
        # The index holds one turn for a prompt, so each remembers those that it displaces.
        for same in filter(self.search.repeats, () if self._keys.thread else known):
            displaced = [] if judgement.verdict == "retry" or same.carried_on else [same.turn.id]
            judgement.twins = [*same.trace.twins, *displaced][-_TWINS_KEPT:]
        return judgement

    async def _by_content(self, known: list[Known]) -> Judgement:
        candidates = await self._candidates(known)
        best = candidates[0] if candidates else None
        if repeated := self._repeated(known, best):
            return Judgement("retry", repeated)
        if best and best.intact and best.same_thread and not best.known.carried_on:
            return self._carried_on(best, None, [])
        parent, old, about = await self._choose(candidates)
        if parent is None and self.search.widen():
            parent, old, _ = await self._choose(await self._candidates(await self._look_up(self.search.lookups())))
        breaks = await self._breaks(old, parent.depth) if parent and old else []
        if parent is None or parent.intact or any(found.section == "messages" for found in breaks):
            quoted, quoting = await self._quotations()
            windows = _windows([*quoted, *(known if self._keys.thread else ())], parent, about)
            if compacted := await self._compaction(windows, quoting):
                return compacted
            if parent is None:
                return self._unrelated(quoted, quoting, about)
        # With `about`, the later replies are another agent's, and were seen.
        if old and breaks and not about and self.search.skips_turns(parent, old):
            return Judgement("unknown", notes=["unseen_turns"])
        return self._carried_on(parent, old, breaks)

    async def _candidates(self, known: list[Known]) -> list[Candidate]:
        """Best first. Where the best has been carried on already, a twin of it may still be waiting."""
        found = list(filter(None, map(self.search.weigh, known)))
        best = max(found, key=lambda one: one.rank, default=None)
        if best and best.known.carried_on:
            twins = await self._load(best.known.trace.twins)
            found += filter(None, (self.search.weigh(twin) for twin in twins if not twin.carried_on))
        return sorted(found, key=lambda one: one.rank, reverse=True)

    async def _by_reply_id(self) -> Judgement:
        (turn_id,) = await self._patience.wait(self._history.find([self._keys.reply_id(self.prompt.envelope.previous)]))
        if turn_id is None:
            return Judgement("unknown", notes=["hidden_history"])
        uncached = "" if turn_id in self._history.layouts else turn_id
        known, stored = await self._patience.wait(self._history.known([turn_id], layouts_of=uncached))
        if not known:
            return Judgement("unknown", notes=["hidden_history"])
        parent, old = known[0], await self._layout(turn_id, stored)
        self.prompt = self.prompt.continuing(old, parent.trace.reply, "/previous_response_id")
        self.search = Search(self.prompt, self._keys)
        # A request that leaves its instructions out has lost them, and is no side request.
        if parent.trace.whole and self.prompt.section("instructions") and not related(old, self.prompt):
            return Judgement("new", about=turn_id)
        if parent.carried_on:
            for same in await self._look_up([self._keys.prompt(self.search.ending.prompt)]):
                return Judgement("retry", same)
        depth = self.prompt.messages_at + len(old.section("messages"))
        intact = self.search.digest(depth) == parent.trace.prompt
        candidate = Candidate(parent, depth, parent.trace.thread == self._keys.thread, True, intact)
        return self._carried_on(candidate, None if intact else old, [] if intact else await self._breaks(old, depth))

    def _repeated(self, known: list[Known], best: Candidate | None) -> Known | None:
        same = [one for one in known if self.search.repeats(one) and one.trace.thread == self._keys.thread]
        repeated = max(same, key=lambda one: one.turn.time, default=None)
        if repeated is None or self._keys.thread:
            return repeated
        if best is None:  # a first turn: without an id, only one that went unanswered is being retried
            return None if repeated.trace.answered else repeated
        # A second run of a deterministic script repeats the first run's prompts, in a conversation of its own.
        second_run = not best.known.carried_on and (
            repeated.trace.answered or best.known.turn.time > repeated.turn.time
        )
        return None if second_run and best.known.turn.conversation != repeated.turn.conversation else repeated

    async def _choose(self, candidates: list[Candidate]) -> tuple[Candidate | None, Layout | None, Known | None]:
        """The deepest candidate that stands up, its layout if it has changed, and any that this request is about."""
        about, unrelated = None, set[str]()
        untried = (one for one in candidates if one.known.turn.conversation not in unrelated)
        for candidate in islice(untried, _CANDIDATES):
            if candidate.intact:
                return candidate, None, about
            old = await self._layout(candidate.known.turn.id)
            if not related(old, self.prompt):
                about = about or candidate.known
                unrelated.add(candidate.known.turn.conversation)  # its earlier turns would only use up the tries
            elif corroborated(candidate, old, self.prompt):
                return candidate, old, about
        return next((one for one in candidates if one.intact), None), None, about

    def _carried_on(self, parent: Candidate, old: Layout | None, breaks: list[Break]) -> Judgement:
        verdict: Verdict = "fork" if parent.known.carried_on else "append"
        if not parent.same_thread:
            verdict = "fork"
        elif breaks:
            verdict = "bust"
        notes = replay_notes(parent.known.trace.reply, self.prompt.items[parent.depth :])
        return Judgement(verdict, parent.known, old, breaks, notes)

    async def _quotations(self) -> tuple[list[Known], set[int]]:
        """The turns whose replies this request's opening quotes, and the items that quote them."""
        places = compaction.possible_stand_ins(self.prompt)
        heavy = sum(self.prompt.items[at].chars for at in places) > 4 * HEAVY_CHARS
        lines = await aside(heavy, lambda: compaction.quoted_lines(self.prompt, places))
        if not lines:
            return [], set()
        found = await self._patience.wait(self._history.find([self._keys.line(line) for line in lines]))
        quoting = {at for at, turn_id in zip(lines.values(), found, strict=True) if turn_id}
        return await self._load(found), quoting

    async def _compaction(self, windows: list[Known], quoting: set[int]) -> Judgement | None:
        own = {one.turn.id: one for one in windows if one.trace.thread == self._keys.thread}
        for window in sorted(own.values(), key=lambda one: -one.turn.time)[:_CANDIDATES]:
            try:
                old = await self._layout(window.turn.id)
            except _LayoutGone:
                continue
            told = self._compacted or bool(self._window and window.trace.window not in (b"", self._window))
            if related(old, self.prompt) and (told or await self._has_shape(window, old, quoting)):
                return Judgement("compaction", window, old, await self._breaks(old, len(self.prompt.items)))
        return None

    async def _has_shape(self, window: Known, old: Layout, quoting: set[int]) -> bool:
        heavy = len(old.items) > HEAVY_ITEMS
        return await aside(heavy, lambda: compaction.opens_new_window(old, window.trace, self.prompt, quoting=quoting))

    def _unrelated(self, quoted: list[Known], quoting: set[int], about: Known | None) -> Judgement:
        # A summariser that was given a flattened transcript leaves no trail to the old window, but its summary shows.
        labelled = any(self.prompt.items[at].hint in ("summary", "recap") for at in quoting)
        summarised = any((labelled or one.trace.compacting) and one.trace.thread == self._keys.thread for one in quoted)
        if summarised and self.prompt.section("tools"):
            return Judgement("compaction")
        about = about or max(quoted, key=lambda one: one.turn.time, default=None)
        return Judgement("new", about=about.turn.id if about else None)

    async def _breaks(self, old: Layout, reply_at: int) -> list[Break]:
        return await aside(len(old.items) > HEAVY_ITEMS, lambda: find_breaks(old, self.prompt, reply_at))

    async def _look_up(self, keys: list[bytes]) -> list[Known]:
        return await self._load(await self._patience.wait(self._history.find(keys)))

    async def _load(self, turn_ids: Iterable[str | None]) -> list[Known]:
        distinct = dict.fromkeys(filter(None, turn_ids))
        return (await self._patience.wait(self._history.known(distinct)))[0] if distinct else []

    async def _layout(self, turn_id: str, stored: dict[bytes, bytes] | None = None) -> Layout:
        if layout := self._history.layouts.get(turn_id):
            return layout
        deltas = stored or (await self._patience.wait(self._history.known([], layouts_of=turn_id)))[1]
        heavy = len(deltas) > _HEAVY_DELTAS or sum(map(len, deltas.values())) > 8 * HEAVY_CHARS
        layout = await aside(heavy, lambda: rebuild(turn_id, deltas))
        if layout is None:
            raise _LayoutGone
        self._history.layouts[turn_id] = layout
        return layout


def _windows(turns: list[Known], parent: Candidate | None, about: Known | None) -> list[Known]:
    """The turns whose window a request may be replacing."""
    if parent:  # what became of an earlier turn's history was judged before
        return [parent.known, *(one for one in turns if one.turn.time > parent.known.turn.time)]
    # A side request resembles the last one of its kind, which was a single turn and had no window to replace.
    return [one for one in turns if one.turn.parent or not about]
