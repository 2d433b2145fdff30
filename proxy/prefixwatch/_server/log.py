"""One line for each turn: readable on a terminal, JSON anywhere else."""

import logging
import sys
import time

import msgspec
from cachetools import LRUCache
from rich.console import Console
from rich.text import Text

from prefixwatch._core import advice
from prefixwatch._core.shown import turn_json
from prefixwatch._core.text import visible
from prefixwatch._core.turn import Turn
from prefixwatch._wording import VERDICT_STYLES, turn_summary

_SPARED = ("ledger", "lost_tokens_floor", "family", "cache_profile")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": record.created, "level": record.levelname.lower(), "message": super().format(record)}
        return msgspec.json.encode(line).decode()


def set_up_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("prefixwatch: %(message)s") if sys.stderr.isatty() else _JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("prefixwatch").setLevel(logging.INFO)


class TurnLog:
    def __init__(self) -> None:
        self._console = Console(soft_wrap=True, highlight=False) if sys.stdout.isatty() else None
        self._openings_reported: LRUCache[tuple[str, str], bool] = LRUCache(1000)

    def write(self, turn: Turn) -> None:
        release = (turn.agent, turn.release)
        if turn.volatile_opening:
            if release in self._openings_reported:
                turn = msgspec.structs.replace(turn, opening=None)
            self._openings_reported[release] = True
        if self._console:
            self._console.print(_readable(turn))
        else:
            fields = {name: value for name, value in turn_json(turn).items() if name not in _SPARED}
            sys.stdout.buffer.write(msgspec.json.encode(fields) + b"\n")
            sys.stdout.buffer.flush()


def _readable(turn: Turn) -> Text:
    line = Text(time.strftime("%H:%M:%S ", time.localtime(turn.time)), "dim")
    line = Text.assemble(line, (f"{turn.verdict:<10} ", VERDICT_STYLES[turn.verdict]))
    line.append(f"{turn.agent} {turn.release}  {turn.id}  ", "dim")
    line.append(visible(turn_summary(turn)))
    if fix := advice.fix_of(turn) if turn.verdict != "compaction" else None:
        line.append(f"  {fix}", "italic")
    return line
