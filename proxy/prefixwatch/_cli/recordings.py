"""Running recordings and other logs through an engine of their own, for `check` and `advise`."""

import logging
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import rich.progress

from prefixwatch._cli.configuration import load_config
from prefixwatch._cli.report import console
from prefixwatch._config import Config, SetupError
from prefixwatch._engine.engine import Engine
from prefixwatch._engine.replay import Replay
from prefixwatch._logs.entry import Place, Skipped
from prefixwatch._logs.files import Progress, unwatched
from prefixwatch._logs.reader import Logs
from prefixwatch._model.turn import Turn
from prefixwatch._report.coverage import Coverage
from prefixwatch._report.wording import plural
from prefixwatch._text.strings import label, visible

_MEMORY_BYTES = 2 << 30  # large, because evicting a parent in mid-file would hide a bust
_SECONDS_WITHOUT_A_BAR = 1.0
_MOST_FILES_NAMED = 10


class _StderrHandler(logging.Handler):
    """Prints to standard error, which it looks up each time because the progress bar takes that over."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def offline_config(files: Sequence[Path]) -> Config:
    """Load the settings for a replay, which must neither read nor disturb the state of a live proxy."""
    logging.basicConfig(format="prefixwatch: %(message)s", handlers=[_StderrHandler()])
    return load_config(*files).with_store(path=None, memory_bytes=_MEMORY_BYTES).model_copy(update={"redis": None})


async def replayed(engine: Engine, paths: Sequence[Path], coverage: Coverage) -> AsyncIterator[tuple[Place, Turn]]:
    """Each turn in these files and folders, counted in `coverage`. What they leave out is said on standard error."""
    replay = Replay(engine)
    turns: Counter[str] = Counter()  # for each sentence on what is left out
    first: dict[str, Place] = {}
    with _progress_bar(shown=sys.stderr.isatty()) as progress:
        for call in (logs := Logs(paths, progress)):
            if isinstance(call, Skipped):
                coverage.skipped[call.call] += 1
                continue
            if sentence := call.gap or call.caveat:
                turns[sentence] += 1
                first.setdefault(sentence, call.place)
            coverage.add(turn := await replay.turn(call))
            yield call.place, turn
    coverage.unread_logs = sum(map(bool, logs.skipped.values()))
    for sentence, place in first.items():
        _say(f"{place}: {sentence} ({plural(turns[sentence], 'turn')})")
    _name_files(logs.skipped)
    if logs.damage:
        raise logs.damage
    if coverage.skipped and coverage.skipped.total() == coverage.calls:
        say_skipped(coverage)
        raise SetupError("no call to a model could be judged")


def say_skipped(coverage: Coverage) -> None:
    """Say on standard error which calls were skipped."""
    for line in coverage.lines() if coverage.skipped else ():
        _say(line)


def _name_files(skipped: dict[Path, str]) -> None:
    """Name the files that were skipped, beginning with those that look like logs."""
    files = sorted(skipped, key=lambda file: not skipped[file])
    for file in files[:_MOST_FILES_NAMED]:
        _say(f"skipped {skipped[file] or f'{file}: it is in no format that can be checked'}")
    if others := len(files[_MOST_FILES_NAMED:]):
        _say(f"skipped {plural(others, 'more file')}")


def _say(message: str) -> None:
    click.echo(f"prefixwatch: {visible(message)}", err=True)


@contextmanager
def _progress_bar(*, shown: bool) -> Iterator[Progress]:
    """Show a progress bar once the work has turned out to be long. It leaves nothing behind."""
    name = rich.progress.TextColumn("{task.description}", markup=False)
    columns = name, rich.progress.BarColumn(), rich.progress.TaskProgressColumn()
    bar = rich.progress.Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False)
    row, due = bar.add_task(""), time.monotonic() + _SECONDS_WITHOUT_A_BAR

    def advance(task: str, done: int, total: int) -> None:
        bar.update(row, description=label(task), completed=done, total=total)
        if not bar.live.is_started and time.monotonic() > due:
            started.enter_context(bar)

    with ExitStack() as started:
        yield advance if shown else unwatched
