"""The one mutable thing that a turn has: its latest `Progress`, and the points that the relay may be waiting for."""

import logging
from typing import Self

from msgspec.structs import replace

from prefixwatch._engine.progress import Progress
from prefixwatch._engine.waiting import Milestone
from prefixwatch._sinks.health import Health
from prefixwatch._store.operations import StoreAway

log = logging.getLogger(__name__)


class State:
    def __init__(self, progress: Progress, health: Health) -> None:
        self.progress, self._health = progress, health
        self.counted = False  # whether the prompt has been counted, which is the only stage that can take long
        self.ruled = Milestone()  # it is known whether the request may be forwarded
        self.judged = Milestone()  # the verdict is final
        self.replied = Milestone()  # the reply has ended, or there will be none
        self.stored = Milestone()  # any replica can carry the turn on

    def update(self, **results: object) -> None:
        self.progress = replace(self.progress, **results)

    def fault(self) -> None:
        """Log and count the exception that is being handled, and note it on the turn."""
        log.exception("analysis failed for turn %s", self.progress.id)
        self._health.analysis_errors += 1
        self.update(notes=list(dict.fromkeys([*self.progress.notes, "analysis_error"])))

    def boundary(self) -> Self:
        """For a `with` block, at whose end any fault stops. It then costs this turn's verdict at most."""
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, StoreAway):
            self._health.store_errors += 1
        elif isinstance(error, Exception):
            self.fault()
        return isinstance(error, Exception)
