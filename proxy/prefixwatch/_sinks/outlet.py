"""Writing that a request never waits for."""

import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 5


class Outlet:
    """A file that is written in order from a thread of its own. While it stalls or fails, lines are dropped."""

    def __init__(self, name: str, descriptor: int, max_pending_bytes: int = 8 << 20) -> None:
        self._name, self._descriptor, self._max_pending_bytes = name, descriptor, max_pending_bytes
        self._lines: SimpleQueue[tuple[Callable[[], bytes], int] | None] = SimpleQueue()
        self._taken = self._done = 0  # bytes; each is changed by one side only
        self._dropping = False
        self._thread = threading.Thread(target=self._write_all, name=name, daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        self.write_later(lambda: line, len(line))

    def write_later(self, make_line: Callable[[], bytes], size: int) -> None:
        """For a line that takes time to make. `size` is about how many bytes it keeps alive until then."""
        if self._taken - self._done > self._max_pending_bytes:
            self._drop("it is not keeping up")
        else:
            self._taken += size
            self._lines.put((make_line, size))

    def close(self) -> None:
        """Wait for as long as lines are still going out."""
        self._lines.put(None)
        done = -1
        while self._thread.is_alive() and self._done > done:
            done = self._done
            self._thread.join(_CLOSE_SECONDS)

    def _write_all(self) -> None:
        for make_line, size in iter(self._lines.get, None):
            try:
                rest = memoryview(make_line())
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
                self._dropping = False
            except Exception as error:  # the thread must outlive any one line
                self._drop(getattr(error, "strerror", None) or type(error).__name__)
            self._done += size

    def _drop(self, why: str) -> None:
        if not self._dropping:
            self._dropping = True
            log.error("lines are missing from %s: %s", self._name, why)
