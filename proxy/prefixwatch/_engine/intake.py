"""Reading a request: from its bytes to the prompt that will be forwarded."""

import logging
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.profiles import PROFILES
from prefixwatch._engine.catalog import Catalog, TurnConfig
from prefixwatch._engine.exchange import Decision, Request
from prefixwatch._engine.workers import MUCH_NEW_TEXT, ClientLeft, Worker
from prefixwatch._model.items import MESSAGE_TOKENS
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Finding, RepairName
from prefixwatch._policy.cutting import cap_to_try_after, results_above
from prefixwatch._policy.screening import needs_counting
from prefixwatch._repair.history import AbridgedBody
from prefixwatch._repair.repairer import Repaired, Repairer
from prefixwatch._text.tokens import count_tokens
from prefixwatch._wire.body import Body, Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.document import Document
from prefixwatch._wire.draft import Draft
from prefixwatch._wire.reader import PromptReader
from prefixwatch._wire.truncation import Truncator

log = logging.getLogger(__name__)


class Reading(Struct, frozen=True):
    text: bytes  # what the model is sent, without its content coding
    config: TurnConfig
    draft: Draft
    prompt: Prompt | None = None  # set once the draft's new text has been counted
    truncation: Finding | None = None
    next_cap: int | None = None  # the cap on tool results to try if the provider rejects the signed thinking
    repairs: Sequence[RepairName] = ()  # those that changed the text, or would have
    unrepaired: bytes = b""  # the text before they did
    repair_failed: bool = False
    moved: bytes = b""  # the lines that are in the text and not in the prompt, as a JSON string

    @property
    def is_slow_to_count(self) -> bool:
        return not self.prompt and self.draft.work > MUCH_NEW_TEXT

    @property
    def moved_o200k_tokens(self) -> int:
        return count_tokens(Document(self.moved).root.string) + MESSAGE_TOKENS if self.moved else 0

    def decision(self) -> Decision:
        """Return the decision to forward the request."""
        return Decision(None, self.text, bool(self.truncation or self.unrepaired), self.unrepaired, self.next_cap)


class BodyTools(NamedTuple):
    """What reads, cuts and repairs bodies. All turns share these, because each remembers what it has seen."""

    reader: PromptReader
    truncator: Truncator
    repairer: Repairer


class Intake:
    """Reads one request."""

    def __init__(self, tools: BodyTools, catalog: Catalog, request: Request, agent: str, worker: Worker) -> None:
        self._reader, self._truncator, self._repairer = tools
        self._catalog, self._request, self._agent, self._worker = catalog, request, agent, worker

    async def read(self) -> Reading:
        """Parse, cut and repair the request, and count it only if an item may be too large.

        Raises `Unreadable` and `OutOfBounds`.
        """
        request = self._request
        if request.error:
            raise copy(request.error)  # Raising the request's own would tie the body into a cycle with the traceback.
        self._worker.expect(body=len(request.body))
        if request.repair_action or not self._catalog.may_edit(request.route.name, self._agent):
            return await self._as_it_came()
        try:
            return await self._repaired()
        except Exception as error:
            reading = await self._as_it_came()  # raises if the fault is the request's
            if not isinstance(error, Unreadable | OutOfBounds | ClientLeft):
                log.exception("a repair failed, so the request goes out as it came")
            return replace(reading, repair_failed=True)

    async def count(self, reading: Reading, *, forwarded: bool = False) -> Prompt:
        """Return the request's prompt. Raises `ClientLeft` before it is forwarded, and `BacklogFull` afterwards."""
        count, draft = self._worker.count_for_verdict if forwarded else self._worker.count_for_limits, reading.draft
        return reading.prompt or await count(partial(self._reader.finish, draft), draft.work, len(reading.text))

    async def count_unrepaired(self, reading: Reading) -> Prompt:
        """Return the prompt that a forwarded request had before its repairs."""
        text = reading.unrepaired
        return await self.count(await self._draft(text, await self._split(text), reading.config), forwarded=True)

    async def _as_it_came(self) -> Reading:
        body = await self._split(self._request.body)
        return await self._within_limits(self._request.body, body, self._config_for(body))

    async def _repaired(self) -> Reading:
        text, dialect = self._request.body, self._request.dialect
        abridged = await self._worker.run(self._repairer.abridge, text, dialect)
        outline = await self._split(abridged.text)
        config, truncation, next_cap = self._config_for(outline), None, None
        repaired = await self._repair(abridged, outline, config) if config.repairs.edits_body else None
        if not repaired or config.policy.rules.shadow:
            reading = await self._within_limits(text, await self._split(text) if abridged.known else outline, config)
            return replace(reading, repairs=repaired.names) if repaired else reading
        if config.policy.cuts_to:  # first, so that the recording holds what was cut as cut
            plain = await self._as_it_came()
            await self.count(plain)  # only what has been counted is remembered for the next turn
            next_cap = plain.next_cap
            if plain.truncation:
                text, truncation = plain.text, plain.truncation
                shorter = await self._worker.run(self._repairer.abridge, text, dialect)
                repaired = await self._repair(shorter, outline, config) or Repaired([], text, text)
        reading = await self._within_limits(repaired.judged, await self._split(repaired.judged), config)
        return replace(
            reading,
            text=repaired.text,
            truncation=truncation,
            next_cap=next_cap,
            repairs=repaired.names,
            unrepaired=text,
            moved=repaired.moved,
        )

    async def _repair(self, abridged: AbridgedBody, body: Body, config: TurnConfig) -> Repaired | None:
        return await self._worker.run(self._repairer.repair, abridged, body, config.profile, config.repairs)

    def _config_for(self, body: Body) -> TurnConfig:
        request = self._request
        config = self._catalog.config_for(request.route, request.dialect.name, body.envelope.model, self._agent)
        if request.former_cap:
            return replace(config, policy=replace(config.policy, former_cap=request.former_cap))
        return config

    async def _within_limits(self, text: bytes, body: Body, config: TurnConfig) -> Reading:
        reading, policy = await self._draft(text, body, config), config.policy
        if not needs_counting(policy, reading.draft.extent):
            return reading

        prompt = await self.count(reading)
        if not (cap := policy.cuts_to):
            return replace(reading, prompt=prompt)
        next_cap = cap_to_try_after(cap, policy.limits, prompt)
        if oversized := [at for at in results_above(prompt, cap) if prompt.items[at].tokens > prompt.items[at].media]:
            self._worker.expect(new_text=sum(prompt.items[at].chars for at in oversized))
            cut, places = await self._worker.run(self._truncator.cut, text, body, prompt, oversized, cap)
            if places:
                reading = await self._draft(cut, await self._split(cut), config)
                reading = replace(reading, truncation=policy.truncated(prompt, places))
                prompt = await self.count(reading)
        return replace(reading, prompt=prompt, next_cap=next_cap)

    async def _split(self, text: bytes) -> Body:
        request = self._request
        hosted = PROFILES[request.route.cache_profile or "openai"].hosted
        return await self._worker.run(partial(self._reader.split, request.dialect, text, request.path, hosted=hosted))

    async def _draft(self, text: bytes, body: Body, config: TurnConfig) -> Reading:
        return Reading(text, config, await self._worker.run(self._reader.draft, body, config.profile))
