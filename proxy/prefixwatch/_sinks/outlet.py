"""Writing lines from a thread, so that a request never waits for a slow pipe or disk."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 5


class Outlet:
    """A bounded queue of lines, which are written in order. While the writer stalls or fails, lines are dropped.

    Waking a thread costs more than writing a line. So after it has emptied the queue, the thread can pause for
    `pause_seconds`, and then write all that has come in the meantime.
    """

    def __init__(
        self, name: str, write: Callable[[bytes], None], max_pending_bytes: int = 8 << 20, pause_seconds: float = 0
    ) -> None:
        self._name, self._write = name, write
        self._max_pending_bytes, self._pause_seconds = max_pending_bytes, pause_seconds
        self._lines: SimpleQueue[tuple[Callable[[], bytes], int] | None] = SimpleQueue()
        self._queued_bytes = self._done_bytes = 0  # The caller changes only the first, and the thread only the second.
        self._dropping = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_all, name=name, daemon=True)
        self._thread.start()

    def write(self, line: bytes) -> None:
        self.write_later(lambda: line, len(line))

    def write_later(self, make_line: Callable[[], bytes], size: int) -> None:
        """Queue a line that the thread is to make. `size` is about how many bytes `make_line` keeps in memory."""
        if self._queued_bytes - self._done_bytes > self._max_pending_bytes:
            self._report_drop("it is not keeping up")
        else:
            self._queued_bytes += size
            self._lines.put((make_line, size))

    def close(self) -> None:
        """Write what is queued, and give up only if the writer makes no progress."""
        self._lines.put(None)
        self._closing.set()
        done = -1
        while self._thread.is_alive() and self._done_bytes > done:
            done = self._done_bytes
            self._thread.join(_CLOSE_SECONDS)

    def _write_all(self) -> None:
        for make_line, size in iter(self._lines.get, None):
            try:
                self._write(make_line())
                self._dropping = False
            except Exception as error:  # The thread must outlive any one line.
                self._report_drop(getattr(error, "strerror", None) or type(error).__name__)
            self._done_bytes += size
            if self._pause_seconds and self._lines.empty():
                self._closing.wait(self._pause_seconds)

    def _report_drop(self, why: str) -> None:
        if not self._dropping:
            self._dropping = True
            log.error("lines are missing from %s: %s", self._name, why)
