"""The engine as a whole: it opens the store, begins turns, and finishes them all before it closes."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Self

from cachetools import FIFOCache

from prefixwatch._config import Config, Route
from prefixwatch._engine.advising import Advisor
from prefixwatch._engine.exchange import Exchange, Request
from prefixwatch._engine.owners import Owners
from prefixwatch._engine.services import Services
from prefixwatch._engine.turn import TurnRunner
from prefixwatch._model.turn import Turn
from prefixwatch._report.problems import Problem
from prefixwatch._report.tallies import Labels
from prefixwatch._text.tokens import encoding
from prefixwatch._wire.clients import identify
from prefixwatch._wire.skipped import SkippedCall

_RECENT_TURNS = 2048
_STORING_SECONDS = 1.0


class Engine:
    """Takes turns. With `shadow`, every rule only reports, which is for traffic that has already been sent."""

    def __init__(self, config: Config, *, shadow: bool = False) -> None:
        self._services = services = Services(config, shadow=shadow)
        self.store, self.sinks, self.health = services.store, services.sinks, services.health
        self.configure = services.configure
        self.advisor = Advisor(services)
        self.on_skipped: Callable[[SkippedCall], None] = lambda _: None
        self._running: dict[asyncio.Task[None], Exchange] = {}
        self._recent: FIFOCache[str, Turn] = FIFOCache(_RECENT_TURNS)
        self.sinks.add(lambda turn: self._recent.update({turn.id: turn}))

    @property
    def config(self) -> Config:
        return self._services.config

    @property
    def routes(self) -> Mapping[str, Route]:
        return self._services.routes

    @property
    def owners(self) -> Owners:
        return self._services.owners

    async def __aenter__(self) -> Self:
        encoding()  # this takes half a second, which the first request should not pay
        await self.store.backend.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        for exchange in self._running.values():
            exchange.abandon()
        await self.idle()
        await self.store.close()

    def begin(self, request: Request) -> Exchange:
        """Start a turn. It runs until the caller has finished or abandoned the exchange."""
        runner = TurnRunner(self._services, request)
        task = asyncio.create_task(runner.run(request))
        self._running[task] = runner.exchange
        task.add_done_callback(self._running.pop)
        return runner.exchange

    def note_denial(self, headers: Mapping[str, str], status: int) -> None:
        """Count a call to a model that the proxy answered with this error before it became a turn."""
        client = identify(headers, self.config.agent, self.config.release)
        self.store.rollups.add_call(Labels(client.agent, client.release, problems=(Problem("denial", str(status)),)))

    def note_skipped(self, call: SkippedCall, route: Route, headers: Mapping[str, str], credential: str) -> None:
        """Count a call to a model that is relayed, and is in no dialect."""
        client = identify(headers, self.config.agent, self.config.release)
        team = self.owners.of(route, headers, credential, client).team
        self.store.rollups.add_call(Labels(client.agent, client.release, team, skipped=call))
        self.on_skipped(call)

    async def idle(self) -> None:
        """Wait until every turn whose reply has ended is stored, and has reached the sinks."""
        while finishing := [task for task, exchange in self._running.items() if exchange.ending.done()]:
            await asyncio.wait(finishing)

    async def turn(self, turn_id: str) -> Turn | None:
        """Find a turn. One that is still streaming, or that the store could not take, is known to its own replica."""
        for task, exchange in self._running.items():
            if exchange.turn.id == turn_id:
                if exchange.ending.done():
                    await asyncio.wait([task], timeout=_STORING_SECONDS)
                return exchange.turn
        return self._recent.get(turn_id) or await self.store.turns.with_id(turn_id)
