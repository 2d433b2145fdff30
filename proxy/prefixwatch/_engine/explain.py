"""What can wait until the request is on its way: excerpts, the comparison of openings, first sightings, kept text."""

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.loss import Scale
from prefixwatch._engine.judge import HEAVY_CHARS, Judgement
from prefixwatch._engine.patience import aside
from prefixwatch._lineage.breaks import Break
from prefixwatch._lineage.openings import Family, opening_of, spot
from prefixwatch._lineage.search import Keys
from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Change, Opening, Turn
from prefixwatch._policy.rules import Policy
from prefixwatch._store.history import History
from prefixwatch._store.layouts import Delta
from prefixwatch._store.rollups import Fleet
from prefixwatch._text.excerpt import difference, excerpt
from prefixwatch._text.strings import utf8


class Explainer(Struct, frozen=True):
    history: History
    fleet: Fleet
    keeps_text: bool

    async def explain(
        self, turn: Turn, judgement: Judgement, scale: Scale, keys: Keys, policy: Policy, delta: Delta
    ) -> None:
        prompt = scale.prompt
        if self.keeps_text:
            listed = zip(judgement.breaks, turn.changes, strict=False)  # a compaction leaves out the last
            turn.changes = [await self._change(found, scale) for found, _ in listed]
        deployed = judgement.parent is not None and judgement.parent.turn.release != turn.release
        if turn.verdict == "new" or deployed:
            await self._compare_opening(turn, judgement, scale, keys)
        if policy.rules.review_action == "warn":
            large = policy.unreviewed(prompt)
            if unconfirmed := self.history.unconfirmed(turn.agent, large):
                first = await self.history.first_sightings(turn.agent, unconfirmed)
                turn.findings += policy.review_findings(prompt, {kind: large[kind] for kind in first})
        if self.keeps_text:
            await self._keep_texts(scale, delta)

    async def _change(self, found: Break, scale: Scale) -> Change:
        """The change with its offset and excerpts, if the old text is still kept."""
        if self.keeps_text and found.cause == "reordered" and found.section == "tools" and found.old and found.new:
            return replace(scale.change(found), offset=0, before=found.old.name, after=found.new.name)
        old = await self.history.text(found.old) if self.keeps_text else None
        if old is None:
            return scale.change(found)

        def compare() -> Change:
            new = (scale.prompt.text(found.at) or "") if found.new else ""
            parted = difference(old, new)
            change = scale.change(found, parted.start)
            return replace(change, offset=parted.start, before=excerpt(old, parted), after=excerpt(new, parted))

        return await aside(len(old) + (found.new.chars if found.new else 0) > 8 * HEAVY_CHARS, compare)

    async def _compare_opening(self, turn: Turn, judgement: Judgement, scale: Scale, keys: Keys) -> None:
        opening = opening_of(scale.prompt)
        items = opening.items[opening.starts[0] :]
        if not items:
            return
        kind, name = _family_of(turn, opening, keys)
        digest = keys.hasher.hash(*(item.digest for item in items), size=8)
        self.fleet.add_opening(turn, kind, opening)
        earlier = await self.history.family(name)
        family = earlier.after(opening, digest) if earlier else Family(opening, [digest])
        await self.history.keep_family(name, family)
        if turn.verdict == "bust" and family.volatile and not await self._was_volatile(judgement, keys):
            turn.pattern = "repeated"  # a canary sees few conversations twice, but every one of them breaks on it
        if turn.verdict == "new" and earlier:
            turn.opening = Opening(shared=not family.unshared)
            if family.volatile and (found := spot(earlier.latest, opening)):
                size = scale.size_of(len(opening.items))
                turn.opening.change = await self._change(found, replace(scale, old_size=size))

    async def _was_volatile(self, judgement: Judgement, keys: Keys) -> bool:
        """Whether the parent's release had volatile openings too, as an agent with a start time in its prompt does."""
        if not (judgement.parent and judgement.old):
            return False
        _, name = _family_of(judgement.parent.turn, opening_of(judgement.old), keys)
        family = await self.history.family(name)
        return family is not None and family.volatile

    async def _keep_texts(self, scale: Scale, delta: Delta) -> None:
        prompt = scale.prompt
        added = (item for _, _, items in delta.pieces for item in items)
        wanted = {item.digest: item.chars for item in (*prompt.head, *added) if self.history.lacks_text(item)}
        if wanted:
            await self.history.keep_texts(
                await aside(sum(wanted.values()) > 8 * HEAVY_CHARS, lambda: prompt.texts(wanted))
            )


def _family_of(turn: Turn, opening: Layout, keys: Keys) -> tuple[bytes, bytes]:
    """A digest of the opening without its volatile values, and the name that its family is stored under."""
    kind = keys.hasher.hash(*(item.steady for item in opening.items[opening.starts[0] :]), size=8)
    return kind, keys.make(b"opening", utf8(f"{turn.agent}\n{turn.release}\n{turn.model}"), kind)
