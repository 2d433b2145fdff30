"""The first stage: from a request's bytes to the prompt that will be forwarded."""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.profiles import PROFILES
from prefixwatch._config import Route
from prefixwatch._engine.catalog import Catalog, TurnConfig
from prefixwatch._engine.workers import COPY_SPEED, HEAVY, Workers
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Finding
from prefixwatch._policy.screening import needs_counting
from prefixwatch._wire.codings import Decoder, is_encoded
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.draft import Draft
from prefixwatch._wire.reader import PromptReader
from prefixwatch._wire.splice import Truncator

_PARSE_WORK = 100  # parsing a short message takes as long as counting this many bytes
_SPLIT_SPEED = 32  # splitting a body is this many times faster than counting it


class Overloaded(Exception):
    """There is no room for another body."""


class Lease(Protocol):
    """A request's share of the memory for bodies."""

    def hold(self, size: int) -> None:
        """Take so many more bytes, or raise `Overloaded`."""

    def retain(self) -> None: ...

    def release(self) -> None:
        """The bytes are given back when this has been called for each `retain`."""


class Request(Struct, frozen=True):
    route: Route
    dialect: Dialect
    path: str
    headers: Mapping[str, str]  # with lower-case names
    body: bytes
    time: float
    credential: str = ""
    lease: Lease | None = None


class Reading(Struct, frozen=True):
    text: bytes  # what the model is sent, without its content coding
    config: TurnConfig
    draft: Draft
    prompt: Prompt | None = None  # set once the draft's new text has been counted
    truncation: Finding | None = None

    def counted(self, prompt: Prompt) -> "Reading":
        return replace(self, prompt=prompt)


class Intake:
    def __init__(self, reader: PromptReader, catalog: Catalog, max_body_bytes: int) -> None:
        self._reader, self._catalog, self._max_body_bytes = reader, catalog, max_body_bytes
        self._truncator = Truncator()

    async def read(self, request: Request, agent: str, workers: Workers) -> Reading:
        """Counts tokens only if an item may be too large. Raises `Unreadable`, `OutOfBounds` and `Overloaded`."""
        text, coding = request.body, request.headers.get("content-encoding", "")
        if is_encoded(coding):
            text = await workers.run(2 * HEAVY, lambda: Decoder(coding, self._max_body_bytes).decode(request.body))
            if request.lease:
                request.lease.hold(len(text))
        reading = await self._draft(request, text, agent, workers)
        policy = reading.config.policy
        if not needs_counting(policy, reading.draft.extent):
            return reading

        prompt = await self.count(reading, workers)
        oversized = [at for at in policy.to_truncate(prompt) if prompt.items[at].tokens > prompt.items[at].media]
        if oversized:
            body, (cap, _) = reading.draft.body, policy.limits.result_cap
            cut = await workers.run(2 * HEAVY, lambda: self._truncator.cut(text, body, prompt, oversized, cap))
            if cut != text:
                shorter = await self._draft(request, cut, agent, workers)
                finding = policy.truncated(prompt, oversized)
                return replace(shorter, prompt=await self.count(shorter, workers), truncation=finding)
        return reading.counted(prompt)

    async def count(self, reading: Reading, workers: Workers) -> Prompt:
        return reading.prompt or await workers.run(
            reading.draft.work, lambda: self._reader.finish(reading.draft), counts=True
        )

    async def _draft(self, request: Request, text: bytes, agent: str, workers: Workers) -> Reading:
        route, dialect = request.route, request.dialect
        hosted = PROFILES[route.cache_profile or dialect.profile].hosted
        body = await workers.run(
            len(text) / _SPLIT_SPEED, lambda: self._reader.split(dialect, text, request.path, hosted=hosted)
        )
        config = self._catalog.config_for(route, dialect.profile, body.envelope.model, agent)
        unknown = (len(text) - body.rest_at) / COPY_SPEED + _PARSE_WORK * len(body.elements(dialect.sources[-1].field))
        draft = await workers.run(unknown, lambda: self._reader.draft(body, config.profile))
        return Reading(text, config, draft)
