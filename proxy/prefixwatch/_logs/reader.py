"""The calls to a model in some files and folders, in the order in which they are to be replayed."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from prefixwatch._config import SetupError
from prefixwatch._logs import bedrock, recording
from prefixwatch._logs.cassette import read_cassette
from prefixwatch._logs.entry import LoggedCall, Skipped
from prefixwatch._logs.files import DamagedRecording, Progress, WrongFormat, head_of, unwatched
from prefixwatch._logs.formats import Format, Unusable, format_of
from prefixwatch._logs.har import read_har
from prefixwatch._logs.invocations import in_order, read_invocations

_Read = TypeVar("_Read")
_BY_SUFFIX = {".har": Format.HAR, ".yaml": Format.CASSETTE, ".yml": Format.CASSETTE}


class Logs:
    def __init__(self, paths: Sequence[Path], progress: Progress) -> None:
        self.skipped: dict[Path, str] = {}  # files in folders, with why if they look like a log of some kind
        self.damage: DamagedRecording | None = None  # the first, which does not keep the other files from being read
        self._paths, self._progress = paths, progress
        self._files: defaultdict[Format, list[Path]] = defaultdict(list)
        self._recordings: list[list[Path]] = []  # those of one folder belong together
        self._all_files: list[Path] = []

    def __iter__(self) -> Iterator[LoggedCall]:
        for path in self._paths:
            self._add(path)
        is_empty = True
        for call in self._calls():
            is_empty = False
            yield call
        if is_empty:
            where = self._paths[0] if len(self._paths) == 1 else "these files"
            why = next(filter(None, self.skipped.values()), f"no request to a model was found in {where}")
            raise self.damage or SetupError(why)

    def _add(self, path: Path) -> None:
        in_folder = path.is_dir()
        files = list(_files_in(path)) if in_folder else [path]
        self._all_files += files
        for file in self._tracked("Looking", [file for file in files if not bedrock.BESIDE_THE_LOGS.match(file.name)]):
            found = _format_of(file)
            if isinstance(found, Format):
                self._files[found].append(file)
            elif in_folder:
                self.skipped[file] = f"{file}: {found.value}" if found else ""
            elif found:
                raise SetupError(f"{file}: {found.value}")
            else:  # A reader will say what is wrong with it.
                named = (_BY_SUFFIX[suffix] for suffix in file.suffixes if suffix in _BY_SUFFIX)
                self._files[next(named, Format.RECORDING)].append(file)
        self._recordings.append(self._files.pop(Format.RECORDING, []))

    def _calls(self) -> Iterator[LoggedCall]:
        """Yield the calls. Cassettes, and recordings that are named singly, keep their order. The rest go by time."""
        for files in self._recordings:
            yield from self._recording(files[0], self._progress) if len(files) == 1 else self._merged(files)
        yield from self._each(Format.ARRAY, recording.read_array)
        yield from self._each(Format.CASSETTE, read_cassette)
        yield from self._tracked("Judging", _once_each(self._each(Format.HAR, read_har)))
        apart = bedrock.StoredApart(self._all_files)
        for invocation in in_order(self._each(Format.BEDROCK, read_invocations), self._progress):
            try:
                if call := bedrock.entry_of(invocation, apart):
                    yield call
            except DamagedRecording as error:
                self.damage = self.damage or error

    def _merged(self, files: list[Path]) -> Iterator[LoggedCall]:
        """Yield the calls of several recordings by time.

        Rotated files follow each other, and those of replicas overlap. A file is open only while its time lasts.
        """
        firsts = (next(self._recording(file, unwatched), None) for file in self._tracked("Looking", files))
        waiting: list[tuple[float, int, LoggedCall | None, Iterator[LoggedCall]]] = sorted(
            (first.time, at, None, self._recording(files[at], self._progress))
            for at, first in enumerate(firsts)
            if first
        )
        while waiting:
            _, at, call, rest = heapq.heappop(waiting)
            if call:
                yield call
            if following := next(rest, None):
                heapq.heappush(waiting, (following.time, at, following, rest))

    def _recording(self, file: Path, progress: Progress) -> Iterator[LoggedCall]:
        was_read = yield from self._guarded(file, recording.read_lines(file, progress))
        if not (was_read or self.damage) and file in self._paths:
            raise SetupError(f"{file}: no turns in this recording")

    def _each(self, kind: Format, read: Callable[[Path], Iterator[_Read]]) -> Iterator[_Read]:
        for file in self._tracked("Reading", self._files[kind]):
            yield from self._guarded(file, read(file))

    def _guarded(self, file: Path, reading: Iterator[_Read]) -> Generator[_Read, None, bool]:
        """Yield what a file holds, and return whether that was anything. One that only looked like a log is skipped."""
        was_read = False
        try:
            for found in reading:
                was_read = True
                yield found
        except DamagedRecording as error:
            if isinstance(error, WrongFormat) and not was_read and file not in self._paths:
                self.skipped[file] = str(error)
            else:
                self.damage = self.damage or error
        return was_read

    def _tracked(self, task: str, things: Sequence[_Read]) -> Iterator[_Read]:
        for done, thing in enumerate(things):
            self._progress(task, done, len(things))
            yield thing


def _once_each(calls: Iterable[LoggedCall]) -> list[LoggedCall]:
    """Sort the calls by time, and drop repeats. Two exports of one session hold the same exchanges."""
    return sorted({_identity(call): call for call in calls}.values(), key=lambda call: call.time)


def _identity(call: LoggedCall) -> Hashable:
    if isinstance(call, Skipped):
        return call.time, call.call
    return call.time, call.url, call.recorded.body, call.recorded.reply


def _format_of(file: Path) -> Format | Unusable | None:
    """Tell a file's format, or take it for a recording.

    A pipe cannot be read twice, and a file that cannot be opened gets its error from the reader of recordings.
    """
    try:
        return format_of(head_of(file)) if file.is_file() else Format.RECORDING
    except DamagedRecording:
        return Format.RECORDING


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield a folder's visible files by name. A link to a folder is not followed, since it may lead in a circle."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _files_in(path)
