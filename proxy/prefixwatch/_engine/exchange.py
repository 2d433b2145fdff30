"""One turn, from the verdict on its request to the record of its reply."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from prefixwatch._cache.prices import Prices
from prefixwatch._cache.sizes import Ratios
from prefixwatch._engine.assess import Expectation
from prefixwatch._engine.catalog import Terms
from prefixwatch._engine.gate import spending
from prefixwatch._engine.judge import HEAVY_CHARS
from prefixwatch._engine.patience import Patience, aside, in_background
from prefixwatch._engine.settle import note_usage, settle
from prefixwatch._lineage.compaction import quotable_lines
from prefixwatch._lineage.search import Ending, Keys
from prefixwatch._model.reply import Reply
from prefixwatch._model.turn import Record, Trace, Turn
from prefixwatch._policy.rules import LIMIT_NAMES
from prefixwatch._store.history import History
from prefixwatch._store.operations import StoreAway
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.codings import Decoder, is_encoded
from prefixwatch._wire.dialects.base import Dialect
from prefixwatch._wire.reader import PromptReader
from prefixwatch._wire.stream import MAX_PENDING_BYTES, ReplyReader
from prefixwatch._wire.values import Json

log = logging.getLogger(__name__)


class Refusal(NamedTuple):
    status: int
    body: Json


class Services(Struct, frozen=True):
    """What all exchanges share."""

    history: History
    reader: PromptReader
    ratios: Ratios
    completed: Callable[[Turn], None]
    failed: Callable[[str], None]  # counts a fault: "analysis" or "store"


class Filing(Struct):
    """What is needed to file a judged turn. It holds neither the body nor the prompt."""

    terms: Terms
    trace: Trace
    expected: Expectation
    keys: Keys
    ending: Ending
    latest_keys: list[bytes]
    delta: bytes
    carries_on: str | None
    about: str | None
    stored: bool
    reserved: int | None
    explaining: "asyncio.Task[None] | None" = None


class Exchange:
    def __init__(self, services: Services, turn: Turn, dialect: Dialect, patience: Patience) -> None:
        self._services, self.dialect, self.patience = services, dialect, patience
        self.turn = turn
        self.refusal: Refusal | None = None
        self.filing: Filing | None = None
        self.sent: bytes | None = None  # the decoded body, until the caller takes it
        self.rewritten = False  # whether `sent` is to be forwarded in place of the request's own body
        self._copy = bytearray()
        self._copy_to: Callable[[int | None, str, bytes], None] | None = None
        self._content_type = ""
        self._reader: ReplyReader | None = None
        self._decoder: Decoder | None = None
        self._finished = False

    def headers(self) -> dict[str, str]:
        turn = self.turn
        headers = {"turn": turn.id, "conversation": turn.conversation, "verdict": turn.verdict}
        if change := turn.first_break:
            headers |= {
                "changed": ",".join(one.section for one in turn.changes),
                "cause": change.cause,
                "path": change.path,
            }
        weightiest = sorted(turn.findings, key=lambda one: (one.action != "refused", one.rule == "large_item"))
        if limit := next((LIMIT_NAMES[one.rule] for one in weightiest if one.rule in LIMIT_NAMES), None):
            headers["limit"] = limit
        return {f"x-prefixwatch-{name}": value for name, value in headers.items()}

    def copy_reply_to(self, receiver: Callable[[int | None, str, bytes], None]) -> None:
        """`receiver` gets the reply's status, type and decoded body when the turn finishes."""
        self._copy_to = receiver

    def reply_began(self, status: int, headers: Mapping[str, str]) -> None:
        self.turn.status, self._content_type = status, headers.get("content-type", "")
        coding = headers.get("content-encoding", "")
        with suppress(Unreadable):
            self._decoder = Decoder(coding, MAX_PENDING_BYTES) if is_encoded(coding) else None
            self._reader = ReplyReader(self.dialect.parser(), self._content_type)

    def feed(self, chunk: bytes) -> bool:
        """Read a copy of the reply. Returns whether this chunk completes its last event. Never raises."""
        if self._reader is None:
            return False
        try:
            decoded = self._decoder.decode(chunk) if self._decoder else chunk
            if self._copy_to and len(self._copy) < MAX_PENDING_BYTES:
                self._copy += decoded
            return self._reader.feed(decoded)
        except (Unreadable, OutOfBounds):
            self._reader = None
        except Exception:
            self._reader = None
            self.fault()
        return False

    async def finish(self, *, abandoned: bool = False) -> None:
        """Complete and store the turn, once. `abandoned`: the client left, though the provider may have charged."""
        if self._finished:
            return
        self._finished = True
        if self._copy_to:
            self._copy_to(self.turn.status, self._content_type, bytes(self._copy))
        filing = in_background(self._complete(abandoned))
        try:
            with suppress(StoreAway):  # out of patience: the turn is still filed, only nobody waits for it
                await self.patience.wait_for(filing)
        finally:
            filing.add_done_callback(self._report)  # the log and the metrics can wait until the client has its reply

    def fault(self) -> None:
        """The boundary around analysis: a bug is logged and counted, and costs this turn's verdict at most."""
        log.exception("analysis failed for turn %s", self.turn.id)
        self.turn.notes.append("analysis_error")
        self._services.failed("analysis")

    async def _complete(self, abandoned: bool) -> None:
        try:
            await self._file(abandoned)
        except StoreAway:
            self._services.failed("store")
        except Exception:
            self.fault()

    def _report(self, _: object) -> None:
        try:
            self._services.completed(self.turn)
        except Exception:
            self.fault()

    async def _file(self, abandoned: bool) -> None:
        turn, filing, services = self.turn, self.filing, self._services
        reader, self._reader = self._reader, None
        succeeded = turn.status is not None and turn.status < 300
        reply = await aside(reader.pending > 8 * HEAVY_CHARS, reader.close) if reader and succeeded else Reply()
        if filing is None:
            note_usage(turn, reply.usage, Prices())
            await services.history.write(Record(turn, None), None, {}, None)
            return
        if filing.explaining:
            await filing.explaining
        trace, expected = filing.trace, filing.expected
        prices = filing.terms.prices(turn.time, reply.usage.input or trace.size, expected.if_processed.lifetime)
        note_usage(turn, reply.usage, prices)
        settle(turn, trace, expected, reply, prices, services.ratios)
        if turn.refusal:  # no model saw it, so nothing carries it on, and its repeat is judged afresh
            await services.history.write(Record(turn, None), None, {}, None)
            return
        heavy = sum(len(block.text) for block in reply.blocks) > HEAVY_CHARS
        trace.reply = await aside(heavy, lambda: services.reader.items(reply.blocks))
        if filing.reserved is not None:
            spent = spending(reply.usage, filing.terms.policy.limits.budget_weights)
            unreported = filing.reserved if reply.complete or abandoned else 0
            await services.history.settle(turn, unreported if spent is None else spent)
        await services.history.write(Record(turn, trace), filing.delta, self._index(filing, reply), filing.carries_on)

    def _index(self, filing: Filing, reply: Reply) -> dict[bytes, str]:
        keys = filing.keys
        own = [*filing.ending.keys(keys, filing.trace.reply), *filing.latest_keys]
        if not filing.trace.reply and (self.turn.status or 200) < 300:
            own += filing.ending.blind_keys(keys)
        if reply.id and filing.stored:
            own.append(keys.reply_id(reply.id))
        index = dict.fromkeys(own, self.turn.id)
        if all(block.kind != "call" for block in reply.blocks):
            # Should this be a summary, the window that it replaces is the one that the request was about.
            lines = quotable_lines("\n".join(block.text for block in reply.blocks if block.kind == "text"))
            index |= dict.fromkeys(map(keys.line, lines), filing.about or self.turn.id)
        return index
