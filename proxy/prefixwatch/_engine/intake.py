"""The first step: from a request's bytes to the prompt that will be forwarded."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from msgspec import Struct, field

from prefixwatch._config import Route
from prefixwatch._engine.catalog import Catalog, Terms
from prefixwatch._engine.patience import aside, in_the_slow_lane
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Finding
from prefixwatch._wire.body import Body
from prefixwatch._wire.codings import Decoder, is_encoded
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.reader import PromptReader, TooMuchWork
from prefixwatch._wire.splice import Truncator

_HEAVY_BODY_BYTES = 1 << 20  # merely to split
_HEAVY_NEW_BYTES = 32 << 10  # to parse and tokenise: a few milliseconds
_HUGE_NEW_BYTES = 512 << 10


class Overloaded(Exception):
    """There is no room for another body."""


class Request(Struct):
    route: Route
    dialect: Dialect
    path: str
    headers: Mapping[str, str]  # with lower-case names
    body: bytes
    time: float
    credential: str = ""
    hold: Callable[[int], None] | None = None  # takes room for so many more bytes, or raises `Overloaded`


class Reading(Struct):
    prompt: Prompt
    terms: Terms
    decoded: bytes  # what the model is sent, without its content coding
    findings: list[Finding] = field(default_factory=list)  # not empty when results were truncated


class Intake:
    def __init__(self, reader: PromptReader, catalog: Catalog, max_body_bytes: int) -> None:
        self._reader, self._catalog, self._max_body_bytes = reader, catalog, max_body_bytes
        self._truncator = Truncator()

    async def read(self, request: Request, agent: str) -> Reading:
        """Raises `Unreadable`, `OutOfBounds` and `Overloaded`."""
        text, coding = request.body, request.headers.get("content-encoding", "")
        if is_encoded(coding):
            text = await aside(True, lambda: Decoder(coding, self._max_body_bytes).decode(request.body))
            if request.hold:
                request.hold(len(text))
        body, reading = await self._read(request, text, agent)
        policy = reading.terms.policy
        oversized = [at for at in policy.to_truncate(reading.prompt) if reading.prompt.items[at].chars]
        if not oversized:
            return reading
        prompt, (cap, _) = reading.prompt, policy.limits.result_cap
        cut = await aside(True, lambda: self._truncator.cut(text, body, prompt, oversized, cap))
        if cut == text:
            return reading
        _, forwarded = await self._read(request, cut, agent)
        forwarded.findings.append(policy.truncated(prompt, oversized))
        return forwarded

    async def _read(self, request: Request, text: bytes, agent: str) -> tuple[Body, Reading]:
        heavy = len(text) > _HEAVY_BODY_BYTES
        body = await aside(heavy, lambda: self._reader.open(request.dialect, text, request.path))
        terms = self._catalog.terms(request.route, request.dialect.profile, body.envelope.model, agent)
        read = partial(self._reader.read, body, terms.profile)
        # How much is new shows only in the reading. What one attempt has read, the next finds memoised.
        if not heavy:
            with suppress(TooMuchWork):
                return body, Reading(read(_HEAVY_NEW_BYTES), terms, text)
        with suppress(TooMuchWork):
            return body, Reading(await aside(True, partial(read, _HUGE_NEW_BYTES)), terms, text)
        return body, Reading(await in_the_slow_lane(read), terms, text)
