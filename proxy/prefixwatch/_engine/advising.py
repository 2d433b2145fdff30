"""Reading stored conversations for the advisor. `prefixwatch advise` and the live API both come through here."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import dropwhile
from math import inf

from msgspec.structs import replace

from prefixwatch._advisor.advice import Advice, advise, largest_saving_first
from prefixwatch._advisor.instructions import blocks_of
from prefixwatch._advisor.traffic import Observed
from prefixwatch._cache.prices import TYPICAL
from prefixwatch._engine.services import Services
from prefixwatch._model.prompt import Layout
from prefixwatch._model.trace import Record
from prefixwatch._store.layouts import rebuild_all


class Advisor:
    def __init__(self, services: Services) -> None:
        self._services, self._store = services, services.store

    async def advise(
        self, conversations: Iterable[str], agent: str = "", release: str = "", most_items: float = inf
    ) -> list[Advice]:
        """Return the advice for each agent and model, the largest saving first. Reading stops after `most_items`."""
        groups: defaultdict[tuple[str, str], list[Observed]] = defaultdict(list)
        for conversation in conversations:
            for observed in await self._traffic(conversation):
                most_items -= len(observed.layout.items)
                if agent in ("", observed.turn.agent) and release in ("", observed.turn.release):
                    groups[observed.turn.agent, observed.turn.model or ""].append(observed)
            if most_items <= 0:
                break
        advices = [
            await self._advise(sorted(group, key=lambda observed: observed.turn.time)) for group in groups.values()
        ]
        return largest_saving_first(advices)

    async def _traffic(self, conversation: str) -> list[Observed]:
        records = await self._store.turns.records_of(conversation)
        deltas = await self._store.layouts.deltas_around(conversation)
        return list(self._observed(records, await asyncio.to_thread(rebuild_all, deltas)))

    def _observed(self, records: Sequence[Record], layouts: Mapping[str, Layout]) -> Iterator[Observed]:
        """Yield the turns that can be replayed.

        A turn that failed was not billed. One whose history the provider holds unseen cannot be simulated.
        """
        for record in records:
            turn, trace, layout = record.turn, record.trace, layouts.get(record.turn.address)
            if trace and trace.cache_options and trace.cache and trace.answered and trace.whole and layout:
                route, model = self._services.config.route(turn.upstream), turn.model or ""
                config = self._services.catalog.config_for(route, turn.dialect, model, turn.agent)
                size = trace.provider_tokens
                listed = config.price_list(model).at(turn.time, size)
                rates = TYPICAL if listed.input is None or listed.cache_read is None else listed
                yield Observed(turn, layout, size, trace.cache, trace.cache_options, config.profile, rates)

    async def _advise(self, traffic: list[Observed]) -> Advice:
        """Return the advice for one agent on one model.

        Live turns are stored as they were forwarded, so once repairs are on, the advice is what to add to them.
        Turns that had a repair which has been turned off since are left out.
        """
        latest = traffic[-1].turn
        names = (latest.upstream, latest.model or "", latest.agent)
        *_, current = self._services.config.policy_for(*names)
        on = current.turned_on
        traffic = [seen for seen in traffic if not _was_repaired(seen) or on.issuperset(seen.turn.repairs)] or traffic
        repaired = list(dropwhile(lambda observed: not _was_repaired(observed), traffic))
        traffic = repaired or traffic
        blocks = blocks_of(traffic)
        needs_texts = len(blocks) > 1 and self._services.config.keeps_text(*names)
        texts = await self._store.texts.kept(list(blocks)) if needs_texts else {}
        advice = await asyncio.to_thread(advise, traffic, texts, self._services.fingerprinter.items)
        if not (repaired and advice.repairs.move_lines):
            return advice
        patterns = (*current.move_lines, *advice.repairs.move_lines)
        return replace(advice, repairs=advice.repairs.model_copy(update={"move_lines": patterns}))


def _was_repaired(observed: Observed) -> bool:
    """Whether the stored prompt is the repaired one. A recording holds the request as it was before."""
    return observed.turn.repaired and "simulated_usage" not in observed.turn.notes
