"""One line for each turn: readable on a terminal, JSON anywhere else."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import msgspec
from cachetools import LRUCache
from rich.console import Console
from rich.text import Text

from prefixwatch._cache import advice
from prefixwatch._model.turn import Turn
from prefixwatch._report.turn_json import turn_json
from prefixwatch._report.wording import VERDICT_STYLES, turn_summary
from prefixwatch._sinks.outlet import Outlet
from prefixwatch._text.strings import utf8, visible

_STDOUT, _STDERR = 1, 2
_SPARED = ("ledger", "lost_tokens_floor", "family", "cache_profile")


class _Messages(logging.Handler):
    def __init__(self, outlet: Outlet) -> None:
        super().__init__()
        self._outlet, self._readable = outlet, os.isatty(_STDERR)

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"time": record.created, "level": record.levelname.lower(), "message": self.format(record)}
        line = f"prefixwatch: {fields['message']}" if self._readable else json.dumps(fields)
        self._outlet.write(utf8(f"{line}\n"))


@contextmanager
def logging_turns() -> Iterator[Callable[[Turn], None]]:
    """Turns go to standard output, and every other message to standard error."""
    with closing(Outlet("standard error", _STDERR)) as messages, closing(Outlet("the turn log", _STDOUT)) as turns:
        logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_Messages(messages)])
        logging.getLogger("prefixwatch").setLevel(logging.INFO)
        yield _TurnLog(turns).write


class _TurnLog:
    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._console = Console(soft_wrap=True, highlight=False) if os.isatty(_STDOUT) else None
        self._openings_reported: LRUCache[tuple[str, str], bool] = LRUCache(1000)

    def write(self, turn: Turn) -> None:
        release = (turn.agent, turn.release)
        if turn.volatile_opening:
            if release in self._openings_reported:
                turn = msgspec.structs.replace(turn, opening=None)
            self._openings_reported[release] = True
        if self._console:
            with self._console.capture() as line:
                self._console.print(_readable(turn))
            self._outlet.write(utf8(line.get()))
        else:
            fields = {name: value for name, value in turn_json(turn).items() if name not in _SPARED}
            self._outlet.write(msgspec.json.encode(fields) + b"\n")


def _readable(turn: Turn) -> Text:
    line = Text(time.strftime("%H:%M:%S ", time.localtime(turn.time)), "dim")
    line = Text.assemble(line, (f"{turn.verdict:<10} ", VERDICT_STYLES[turn.verdict]))
    line.append(f"{turn.agent} {turn.release}  {turn.id}  ", "dim")
    line.append(visible(turn_summary(turn)))
    if fix := advice.fix_of(turn) if turn.verdict != "compaction" else None:
        line.append(f"  {fix}", "italic")
    return line
