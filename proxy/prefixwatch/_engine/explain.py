"""The details that no header needs: excerpts, comparisons with other conversations, kinds to review, and kept text."""

from collections.abc import Sequence
from contextlib import suppress
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.caches import CacheRequest
from prefixwatch._cache.forecast import Forecast, Scale
from prefixwatch._cache.outline import outline_of, pieces_of
from prefixwatch._cache.sharing import (
    WORTH_MOVING,
    OpeningReuse,
    SampleComparison,
    Sharing,
    opening_signature,
    repeated_o200k_tokens,
)
from prefixwatch._engine.catalog import TurnConfig
from prefixwatch._engine.workers import Worker
from prefixwatch._lineage.breaks import Break
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.recent_openings import RecentOpenings, first_difference, opening_of
from prefixwatch._lineage.similarity import unchanged_start
from prefixwatch._model.prompt import Layout
from prefixwatch._model.trace import CacheState
from prefixwatch._model.turn import Change, Client, Finding, Opening, Turn
from prefixwatch._policy.policy import Policy
from prefixwatch._store.agents import LastSent, Slot
from prefixwatch._store.operations import StoreAway
from prefixwatch._store.store import Store
from prefixwatch._text.excerpt import difference, excerpt
from prefixwatch._text.segments import line_at
from prefixwatch._text.strings import utf8


class Explanation(Struct, frozen=True):
    changes: list[Change] | None = None  # with their excerpts
    opening: Opening | None = None
    recurring: bool = False  # other conversations of this release break in the same way
    reviews: Sequence[Finding] = ()
    sharing: Sharing | None = None
    slot: Slot | None = None  # the request's place in its agent's sample
    opening_reuse: OpeningReuse = OpeningReuse()


class Explainer(Struct, frozen=True):
    """Works out the details of one turn."""

    store: Store
    worker: Worker
    client: Client
    match: Match
    scale: Scale
    config: TurnConfig

    async def explain(self, expected: Forecast) -> Explanation:
        """Gather the details. If the store fails, the turn goes without the remaining ones."""
        found, parent, policy = Explanation(), self.match.parent, self.config.policy
        with suppress(StoreAway):
            if breaks := self.match.reported_breaks:
                found = Explanation([await self._change(change, self.scale) for change in breaks])
            if self.match.verdict == "new" or (parent and parent.turn.release != self.client.release):
                opening, recurring = await self._compare_opening()
                found = replace(found, opening=opening, recurring=recurring)
            is_worth_sharing = self.scale.new_size >= max(WORTH_MOVING, expected.profile.minimum / 2)
            if is_worth_sharing and (self.match.verdict == "new" or expected.starts_over):
                slot, sharing = await self._compare_with_sample(expected.if_processed, expected.starts_over)
                found = replace(found, slot=slot, sharing=sharing)
            if expected.cache.needs_markers or self.match.verdict in ("new", "bust"):
                found = replace(found, opening_reuse=await self._opening_reuse(expected.if_processed.time))
            if policy.rules.review_action == "warn" and (reviews := await self._reviews(policy)):
                found = replace(found, reviews=reviews)
            if self.config.keeps_text:
                await self._keep_texts()
        return found

    async def _change(self, found: Break, scale: Scale) -> Change:
        """The change with its line, and with its offset and excerpts if the old text is still kept."""
        if (
            self.config.keeps_text
            and found.cause == "reordered"
            and found.section == "tools"
            and found.old
            and found.new
        ):
            return replace(scale.change(found), offset=0, before=found.old.name, after=found.new.name)
        old = await self.store.texts.of(found.old) if self.config.keeps_text else None
        self.worker.expect(body=len(old or ""))
        return await self.worker.run(_placed_in_text, found, scale, old)

    async def _compare_opening(self) -> tuple[Opening | None, bool]:
        """Compare the opening with those of the release's other conversations.

        Also returns whether a bust is one of many, as when a canary that serves few turns breaks every one.
        """
        opening, verdict = opening_of(self.scale.prompt), self.match.verdict
        items = opening.items[opening.starts[0] :]
        if not items:
            return None, False
        agent, release = self.client.agent, self.client.release
        name = self._name_of(opening, agent, release, self.scale.prompt.envelope.model or None)
        digest = self.match.query.caller.hasher.hash(*(item.digest for item in items), size=8)
        earlier = await self.store.agents.openings(name)
        recent = earlier.after(opening, digest) if earlier else RecentOpenings(opening, [digest])
        await self.store.agents.keep_openings(name, recent)
        if verdict != "new" or earlier is None:
            return None, verdict == "bust" and recent.volatile and not await self._was_volatile()
        found = first_difference(earlier.latest, opening) if recent.unshared else None
        scale = replace(self.scale, old_size=self.scale.size_of(len(opening.items)))
        change = await self._change(found, scale) if found and recent.volatile else None
        suspect = found.section if found and found.cause == "volatile" else None
        return Opening(not recent.unshared, change, suspect), False

    async def _compare_with_sample(self, state: CacheState, starts_over: bool) -> tuple[Slot, Sharing | None]:
        prompt, cache, query = self.scale.prompt, self.scale.cache, self.match.query
        name = query.caller.key(b"sample", utf8(self._sender()), query.digest(prompt.starts[0]), *self._isolation())
        pieces = pieces_of(prompt, until_first_reply=starts_over)
        ends = [end for end, _ in cache.breakpoints(CacheRequest.of(prompt))]
        outline = outline_of(prompt, pieces, ends, state.routing, state.time)
        slot, sample = await self.store.agents.join_sample(name, outline)
        self.worker.expect(new_text=len(pieces) * len(sample))
        comparison = SampleComparison(prompt, cache, pieces, outline)
        compare = comparison.sharing_after_expiry if starts_over else comparison.sharing
        sharing = await self.worker.run(compare, sample)
        return slot, await self._with_excerpts(sharing) if sharing and self.config.keeps_text else sharing

    async def _with_excerpts(self, sharing: Sharing) -> Sharing:
        """Add what varies, if it is in a tool or an instruction whose other version is still kept."""
        waste, digest = sharing.obstacle, sharing.other_version
        if not (waste and waste.kind == "displaced" and digest):
            return sharing
        old, new = (await self.store.texts.kept([digest])).get(digest), self.scale.prompt.text(sharing.varies_at)
        if old is None or new is None:
            return sharing
        parted = difference(old, new)
        return replace(sharing, obstacle=replace(waste, before=excerpt(old, parted), after=excerpt(new, parted)))

    async def _opening_reuse(self, now: float) -> OpeningReuse:
        prompt, parent = self.scale.prompt, self.match.parent
        opening = opening_signature(prompt)
        name = self.match.query.caller.key(b"sent", utf8(self.client.agent), *opening, *self._isolation())
        last = await self.store.agents.swap_last_sent(name, LastSent(now, prompt.late_instructions))
        of_parent = parent.trace.cache_options.late_instructions if parent and parent.trace.cache_options else ()
        fixed = repeated_o200k_tokens(prompt.late_instructions, [*of_parent, *(last.late_instructions if last else ())])
        return OpeningReuse(max(0, now - last.time) if last else inf, fixed)

    def _isolation(self) -> list[bytes]:
        """Return the cache key, if it keeps caches apart on purpose. Requests under other keys are then no measure."""
        envelope = self.scale.prompt.envelope
        isolates = envelope.cache_key and (self.config.profile.keys_isolate or not envelope.keyed)
        return [utf8(envelope.cache_key)] if isolates else []

    def _sender(self) -> str:
        """Return the name of the sample that the request is compared with.

        New repairs change an agent's prompts as a new release does, so earlier requests are no measure for them.
        """
        repairs, names = self.config.repairs, [self.client.agent, self.client.release]
        if repairs.edits_body and not self.config.policy.rules.shadow:
            names.append(repairs.model_dump_json(exclude_defaults=True))
        return "\n".join(names)

    async def _was_volatile(self) -> bool:
        """Whether the parent's release had volatile openings too, as an agent with a start time in its prompt does."""
        if not (self.match.parent and self.match.old):
            return False
        parent = self.match.parent.turn
        name = self._name_of(opening_of(self.match.old), parent.agent, parent.release, parent.model)
        recent = await self.store.agents.openings(name)
        return recent is not None and recent.volatile

    def _name_of(self, opening: Layout, agent: str, release: str, model: str | None) -> bytes:
        """Return the name that an opening's recent versions are stored under, whatever its volatile values."""
        caller = self.match.query.caller
        kind = caller.hasher.hash(*(item.masked for item in opening.items[opening.starts[0] :]), size=8)
        return caller.key(b"opening", utf8(f"{agent}\n{release}\n{model}"), kind, *self._isolation())

    async def _reviews(self, policy: Policy) -> list[Finding]:
        prompt, parent = self.scale.prompt, self.match.parent
        large = policy.unreviewed(
            prompt, self.match.unchanged if parent and parent.turn.agent == self.client.agent else 0
        )
        first = await self.store.agents.new_kinds(self.client.agent, large) if large else ()
        return list(policy.review_findings(prompt, {kind: large[kind] for kind in first}))

    async def _keep_texts(self) -> None:
        """Store the texts that are new.

        The head is kept afresh from time to time, since it outlives the conversation that first sent it.
        """
        prompt, old = self.scale.prompt, self.match.old
        known = {item.digest for item in old.items} if old and self.match.continues else set()
        start = max(prompt.messages_at, self.match.unchanged)
        added = [at for at, item in enumerate(prompt.items[start:], start) if item.digest not in known]
        wanted = [at for at in (*range(prompt.messages_at), *added) if self.store.texts.lacks(prompt.items[at])]
        if wanted:
            await self.store.texts.keep(await self.worker.run(prompt.texts, wanted))
        if any(map(self.store.texts.lacks, prompt.late_instructions)):
            await self.store.texts.keep(prompt.late_texts())


def _placed_in_text(found: Break, scale: Scale, old: str | None) -> Change:
    new = (scale.prompt.text(found.at) or "") if found.new and (old is not None or found.within_text) else ""
    if old is None:
        known = unchanged_start(found.old, found.new, new) if found.old and found.new and new else None
        return replace(scale.change(found), line=None if known is None else line_at(new, known))
    parted = difference(old, new)
    return replace(
        scale.change(found, parted.start),
        offset=parted.start,
        before=excerpt(old, parted),
        after=excerpt(new, parted),
        line=line_at(new, parted.start) if found.within_text else None,
    )


def with_explanation(turn: Turn, explanation: Explanation) -> Turn:
    return replace(
        turn,
        changes=explanation.changes or turn.changes,
        pattern="repeated" if explanation.recurring else turn.pattern,
        findings=[*turn.findings, *explanation.reviews],
        opening=explanation.opening,
    )
