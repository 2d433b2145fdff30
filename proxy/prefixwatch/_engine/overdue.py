"""Turns whose clients have moved on before they were stored. A caller's next turn may be the child of one."""

import asyncio

from prefixwatch._lineage.query import Caller, Query

_LONGEST_WAIT_SECONDS = 1.0


class Overdue:
    def __init__(self) -> None:
        self._by_caller: dict[bytes, dict[asyncio.Task[None], float]] = {}  # each driver, and when its turn arrived

    def add(self, caller: Caller, arrived: float, driver: asyncio.Task[None]) -> None:
        whose = caller.scope + caller.thread
        drivers = self._by_caller.setdefault(whose, {})

        def forget(_: object) -> None:
            del drivers[driver]
            if not drivers:
                del self._by_caller[whose]

        if driver not in drivers:
            drivers[driver] = arrived
            driver.add_done_callback(forget)

    async def wait_for_possible_parents(self, query: Query, arrived: float) -> None:
        drivers = self._by_caller.get(query.caller.scope + query.caller.thread)
        earlier = [driver for driver, time in drivers.items() if time < arrived] if drivers else ()
        if earlier and (query.caller.thread or query.reply_count or query.prompt.envelope.previous):
            await asyncio.wait(earlier, timeout=_LONGEST_WAIT_SECONDS)
