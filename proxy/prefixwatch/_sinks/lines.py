"""Writing lines so that one which is cut short, as by a full disk, does not spoil the next."""

import errno
import os
import threading
from pathlib import Path


class LineStream:
    """A pipe, a terminal or an inherited file. What was written cannot be taken back, so a partial line is ended."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._mid_line = False
        self._lock = threading.Lock()

    def write(self, line: bytes) -> None:
        with self._lock:
            rest = memoryview(b"\n" + line if self._mid_line else line)
            while rest:
                written = os.write(self._descriptor, rest)
                self._mid_line, rest = rest[written - 1] != ord("\n"), rest[written:]


class LineFile:
    """A regular file that other processes may append to as well.

    Each line is one atomic append. A partial line is overwritten with spaces, which JSON ignores. Truncating the file
    instead could remove a line that another process has just added.
    """

    def __init__(self, descriptor: int, path: Path) -> None:
        """`descriptor` is `path` opened for appending. It cannot overwrite, so the file is opened a second time."""
        self._descriptor, self._file = descriptor, path.open("r+b", buffering=0)
        self._blanked_until = 0

    def write(self, line: bytes) -> None:
        ending = b"\n" if self._ends_mid_line() else b""
        written = os.write(self._descriptor, ending + line) - len(ending)
        if written < len(line):
            self._blank_last(written)
            raise OSError(errno.ENOSPC, "the disk is full, or the file has reached its size limit")

    def _ends_mid_line(self) -> bool:
        """Whether some writer was killed in mid-line, or could not blank what it had written."""
        size = self._file.seek(0, os.SEEK_END)
        if size in (0, self._blanked_until):
            return False
        self._file.seek(size - 1)
        return self._file.read(1) != b"\n"

    def _blank_last(self, size: int) -> None:
        end = os.lseek(self._descriptor, 0, os.SEEK_CUR)
        self._file.seek(end - size)
        if self._file.write(b" " * size) == size:
            self._blanked_until = end

    def close(self) -> None:
        self._file.close()
