"""The engine. `Watch.begin` is the request path: read, find the parent, judge, weigh, limit."""

import asyncio
import secrets
from collections.abc import Callable
from typing import Self

import msgspec
from cachetools import FIFOCache

from prefixwatch._cache.loss import Scale
from prefixwatch._cache.sizes import Ratios
from prefixwatch._config import Config
from prefixwatch._engine.assess import assess
from prefixwatch._engine.catalog import Catalog
from prefixwatch._engine.exchange import Exchange, Filing, Refusal, Services
from prefixwatch._engine.explain import Explainer
from prefixwatch._engine.gate import Gate
from prefixwatch._engine.intake import Intake, Overloaded, Request
from prefixwatch._engine.judge import HEAVY_ITEMS, Judge, Judgement
from prefixwatch._engine.patience import Patience, aside, background_done, in_background
from prefixwatch._lineage.compaction import asks_for_summary
from prefixwatch._lineage.search import Keys
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.turn import Finding, Turn
from prefixwatch._policy.rules import Policy
from prefixwatch._sinks.health import Health
from prefixwatch._store.history import History
from prefixwatch._store.layouts import Delta
from prefixwatch._store.memory import MemoryBackend
from prefixwatch._store.operations import Backend, StoreAway
from prefixwatch._store.redis import RedisBackend
from prefixwatch._store.rollups import Fleet
from prefixwatch._text.strings import utf8
from prefixwatch._text.tokens import encoding
from prefixwatch._wire.body import Unreadable
from prefixwatch._wire.bounds import OutOfBounds
from prefixwatch._wire.clients import Client, identify
from prefixwatch._wire.dialects.base import Overflow
from prefixwatch._wire.fingerprint import Fingerprinter
from prefixwatch._wire.reader import PromptReader

_RECENT_TURNS = 2048


class Watch:
    """With `shadow`, every rule only reports: for traffic that has already been sent."""

    def __init__(self, config: Config, *, shadow: bool = False) -> None:
        self.config = config
        store, ttl = config.store, max(1, round(config.store.retention_hours * 3600))
        self.backend: Backend = (
            RedisBackend(config.redis.get_secret_value()) if config.redis else MemoryBackend(store.memory_bytes)
        )
        self.history, self.fleet = History(self.backend, ttl), Fleet(self.backend, ttl)
        self.observers: list[Callable[[Turn], None]] = [self.fleet.add]
        self.recent: FIFOCache[str, Turn] = FIFOCache(_RECENT_TURNS)
        self.health = Health()
        self._wait_seconds = store.wait_ms / 1000 if config.redis else None
        self._hasher = Fingerprinter(store.secret.get_secret_value())
        self._catalog = Catalog(config, shadow=shadow)
        reader = PromptReader(self._hasher)
        self._intake = Intake(reader, self._catalog, config.network.max_body_bytes)
        self._explainer = Explainer(self.history, self.fleet, config.keeps_text)
        self._services = Services(self.history, reader, Ratios(), self._completed, self._failed)

    async def __aenter__(self) -> Self:
        encoding()  # half a second, which the first request should not pay
        await self.backend.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await background_done()
        await self.fleet.close()
        await self.backend.close()

    async def begin(self, request: Request, unread: OutOfBounds | None = None) -> Exchange:
        """Judge a request, or with `unread` refuse one that was too large to take in. Raises only `Overloaded`."""
        client = identify(request.headers, self.config.agent, self.config.release)
        turn = Turn(_turn_id(), request.time, client.agent, client.release, request.route.name, request.dialect.name)
        exchange = Exchange(self._services, turn, request.dialect, Patience(self._wait_seconds))
        overflow = None
        try:
            if unread:
                raise unread
            overflow = await self._judge(request, client, exchange)
        except OutOfBounds as error:
            turn.findings = [Finding("bounds", f"The request is refused because {error}.", action="refused")]
        except Unreadable as error:
            turn.notes.append("unreadable_body")
            policy = self._catalog.terms(request.route, request.dialect.profile, "", client.agent).policy
            turn.lost_tokens_floor = policy.rules.lost_tokens_floor
            turn.findings += policy.unreadable_findings(str(error))
        except Overloaded:
            raise
        except Exception:
            turn.verdict, turn.changes, turn.findings, exchange.filing = "unknown", [], [], None
            exchange.fault()
        if finding := turn.refusal:
            turn.status = 400 if overflow else client.final_status
            body = request.dialect.error(turn.status, f"prefixwatch: {finding.message}", overflow)
            exchange.refusal = Refusal(turn.status, body)
        self.recent[turn.id] = turn
        return exchange

    async def _judge(self, request: Request, client: Client, exchange: Exchange) -> Overflow | None:
        turn, patience = exchange.turn, exchange.patience
        reading = await self._intake.read(request, client.agent)
        terms, envelope = reading.terms, reading.prompt.envelope
        exchange.sent, exchange.rewritten = reading.decoded, bool(reading.findings)
        turn.model, turn.cache_profile, turn.findings = envelope.model or None, terms.profile.name, reading.findings
        turn.lost_tokens_floor = terms.policy.rules.lost_tokens_floor

        keys, window = self._keys(request, client), self._digest(client.window)
        judge = Judge(self.history, patience, reading.prompt, keys, window=window, compacted=client.compacted)
        try:
            judgement = await judge.judge()
        except Exception:  # the limits need no verdict
            exchange.fault()
            judgement = Judgement("unknown")
        prompt, parent = judge.prompt, judgement.parent
        continues = self._place(turn, judgement, client, keys)

        routing = self._digest(f"{request.credential}\n{envelope.cache_key}\n{client.affinity}")
        trace, scale, expected = assess(turn, prompt, judge.search, judgement, terms, self._services.ratios, routing)
        trace.window, trace.compacting = window, client.compacting or asks_for_summary(prompt)

        delta = await self._delta(turn, prompt, judgement, continues)

        gate = Gate(self.history, patience, terms.policy, client, turn)
        overflow = await gate.check(prompt, trace, parent)  # the last wait: the exchange then owns the reservation
        exchange.filing = Filing(
            terms=terms,
            trace=trace,
            expected=expected,
            keys=keys,
            ending=judge.search.ending,
            latest_keys=keys.latest(prompt),
            delta=msgspec.msgpack.encode(delta),
            carries_on=turn.parent if continues and turn.verdict != "retry" else None,
            about=judgement.about,
            stored=envelope.stored,
            reserved=gate.reserved,
            explaining=in_background(self._explain(exchange, judgement, scale, keys, terms.policy, delta)),
        )
        return overflow

    def _keys(self, request: Request, client: Client) -> Keys:
        credential = request.credential if request.route.scope == "credential" else ""
        scope = self._hasher.hash(utf8(request.route.name), utf8(credential))
        return Keys(self._hasher, scope, self._digest(client.thread, size=8))

    def _digest(self, text: str, size: int = 4) -> bytes:
        return self._hasher.hash(utf8(text), size=size) if text else b""

    def _place(self, turn: Turn, judgement: Judgement, client: Client, keys: Keys) -> bool:
        """Give the turn its verdict, conversation and family. Returns whether the conversation is its parent's."""
        parent = judgement.parent
        continues = parent is not None and parent.trace.thread == keys.thread
        turn.verdict, turn.notes, turn.sub_agent = judgement.verdict, judgement.notes, client.sub_agent
        if "store_away" in turn.notes:
            self.health.store_errors += 1
        if parent:
            turn.parent, turn.family = parent.turn.id, parent.turn.family
            turn.id = _turn_id(parent.turn.conversation) if continues else turn.id
        if session := client.parent_session or client.session:
            turn.family = keys.make(b"family", utf8(session))[:6].hex()
        turn.family = turn.family or turn.conversation
        return continues

    async def _delta(self, turn: Turn, prompt: Prompt, judgement: Judgement, continues: bool) -> Delta:
        parent, old = judgement.parent, judgement.old
        if old or prompt.envelope.previous:  # the next turn will probably need this one's layout too
            self.history.layouts[turn.id] = Layout(prompt.items, prompt.starts)
        if not (parent and continues):
            return Delta.extending("", 0, prompt)
        if old is None:
            return Delta.extending(parent.turn.id, parent.trace.length, prompt)
        return await aside(len(old.items) > HEAVY_ITEMS, lambda: Delta.between(parent.turn.id, old, prompt))

    async def _explain(
        self, exchange: Exchange, judgement: Judgement, scale: Scale, keys: Keys, policy: Policy, delta: Delta
    ) -> None:
        await asyncio.sleep(0)  # the request leaves first
        try:
            await self._explainer.explain(exchange.turn, judgement, scale, keys, policy, delta)
        except StoreAway:
            pass  # the turn goes without these details
        except Exception:
            exchange.fault()

    def _failed(self, kind: str) -> None:
        self.health.store_errors += kind == "store"
        self.health.analysis_errors += kind == "analysis"

    def _completed(self, turn: Turn) -> None:
        for observe in self.observers:
            observe(turn)


def _turn_id(conversation: str = "") -> str:
    return f"{conversation or secrets.token_hex(6)}-{secrets.token_hex(4)}"
