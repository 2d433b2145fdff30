import logging
import sys
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import msgspec

from prefixwatch._cli.process import run_to_end
from prefixwatch._cli.report import Report, console
from prefixwatch._config import ROOT_UPSTREAM, Config, Route, SetupError, load_config
from prefixwatch._engine.intake import Request
from prefixwatch._engine.patience import background_done
from prefixwatch._engine.watch import Watch
from prefixwatch._lineage.openings import revisions
from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Turn
from prefixwatch._report.turn_json import turn_json
from prefixwatch._sinks.recording import read_recording
from prefixwatch._text.excerpt import excerpts
from prefixwatch._wire.dialects import dialect_of

_MEMORY_BYTES = 2 << 30  # a parent evicted in mid-file would be a bust missed


def check(files: Sequence[Path], config_file: Path | None, baseline: Path | None, *, as_json: bool) -> int:
    async def main() -> int:
        logging.basicConfig(format="prefixwatch: %(message)s")
        config = load_config(config_file)
        # A check stands alone: it must neither read nor disturb the state of a live proxy.
        store = config.store.model_copy(update={"memory_bytes": _MEMORY_BYTES})
        config = config.model_copy(update={"redis": None, "store": store})
        report = Report()
        async with Watch(config, shadow=True) as watch:
            async for where, turn in _judge(watch, files):
                report.add(turn, where)
                if as_json:
                    sys.stdout.buffer.write(msgspec.json.encode(turn_json(turn)) + b"\n")
            if baseline:
                await _compare(watch, config, baseline, report)
        if not (report.judged or report.failed):
            raise SetupError("no turn could be judged: each body is unreadable, or the provider holds its history")
        if not as_json:
            report.print(console())
            report.print_conclusion(console())
        elif baseline:
            report.print_comparison(console(stderr=True))
        return int(report.failed)

    return run_to_end(main())


async def _judge(watch: Watch, files: Sequence[Path]) -> AsyncIterator[tuple[str, Turn]]:
    routes, config = watch.config.routes(), watch.config
    for file in files:
        turns, now = 0, None
        for number, recorded in read_recording(file):
            path = unquote(recorded.path.partition("?")[0])
            dialect = dialect_of(recorded.method, path)
            if dialect is None:
                continue
            turns += 1
            now = recorded.time or (now + 0.001 if now else time.time())
            name = recorded.upstream or ROOT_UPSTREAM
            route = routes.get(name) or Route(name, "", config.cache_profile, config.scope)
            exchange = await watch.begin(Request(route, dialect, path, recorded.headers, recorded.body, now))
            if recorded.status is not None:
                exchange.reply_began(recorded.status, {"content-type": recorded.content_type})
                exchange.feed(recorded.reply)
            await exchange.finish(abandoned=recorded.status is None)
            await background_done()
            yield f"{file}:{number}", exchange.turn
        if not turns:
            raise SetupError(f"{file}: no turns in this recording")


async def _compare(watch: Watch, config: Config, baseline: Path, report: Report) -> None:
    async with Watch(config, shadow=True) as earlier:
        known = {
            one.kind async for _, turn in _judge(earlier, [baseline]) for one in turn.findings if one.rule == "review"
        }
        changed = revisions(await _openings(earlier), await _openings(watch))
        shown = [
            (one, excerpts(await earlier.history.text(one.old), await watch.history.text(one.new))) for one in changed
        ]
    report.compare(shown, known)


async def _openings(watch: Watch) -> list[Layout]:
    details = await watch.fleet.details(await watch.fleet.releases())
    return [opening for openings, _ in details for opening in openings]
