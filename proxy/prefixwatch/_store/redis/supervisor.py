"""Keeps a link to Redis, and decides when Redis is away. While it is, round trips fail at once."""

import asyncio
import logging

from prefixwatch._store.redis.connect import connect
from prefixwatch._store.redis.errors import describe
from prefixwatch._store.redis.link import Link, Trip
from prefixwatch._store.redis.silence import unless_silent

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2


class Supervisor:
    def __init__(self, url: str) -> None:
        self._url = url
        self.link: Link | None = None  # None while Redis is away. A closed link stays here while it is being replaced
        self.allows_scripts = True
        self._backlog: list[Trip] = []  # round trips that wait for the replacement
        self._reasons: set[str] = set()  # what has been logged about the present outage
        self._tried = asyncio.Event()
        self._closing_a_link = asyncio.Lock()  # stopping halfway through that would leave sockets open
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Return once the first attempt to connect has succeeded or failed."""
        self._task = asyncio.create_task(self._keep_connected())
        await self._tried.wait()

    async def stop(self) -> None:
        if self._task:
            async with self._closing_a_link:
                self._task.cancel()
            await asyncio.wait([self._task])
        self._use(None)

    def send(self, trip: Trip) -> None:
        if self.link is None:
            trip.deliver(trip, None)
        elif self.link.is_open():
            self.link.send(trip)
        else:
            self._backlog.append(trip)

    async def _keep_connected(self) -> None:
        while True:
            try:
                link, self.allows_scripts = await connect(self._url)
            except Exception as failure:
                self._declare_away(failure)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await self._serve(link)

    async def _serve(self, link: Link) -> None:
        if self._reasons:
            self._reasons.clear()
            log.warning("Redis is back")
        self._use(link)
        try:
            if failure := await unless_silent(link.ended, link.progress):
                self._declare_away(failure)
        except TimeoutError as silence:
            self._declare_away(silence)
        finally:
            async with self._closing_a_link:
                await link.close()

    def _declare_away(self, failure: Exception) -> None:
        if (reason := describe(failure)) not in self._reasons:
            self._reasons.add(reason)
            log.warning("Redis is away, so verdicts are unknown and budgets cannot be checked: %s", reason)
        self._use(None)

    def _use(self, link: Link | None) -> None:
        self.link = link
        self._tried.set()
        backlog, self._backlog = self._backlog, []
        for trip in backlog:
            self.send(trip)
