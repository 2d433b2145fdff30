import logging
import sys
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import msgspec

from prefixwatch._cli import report
from prefixwatch._cli.markdown import append_markdown
from prefixwatch._cli.process import run_to_end
from prefixwatch._config import ROOT_UPSTREAM, Config, Route, SetupError, load_config
from prefixwatch._engine.engine import Engine
from prefixwatch._engine.intake import Request
from prefixwatch._engine.replay import replay
from prefixwatch._lineage.revisions import revisions
from prefixwatch._model.prompt import Layout
from prefixwatch._model.turn import Turn
from prefixwatch._report.summary import Baseline, Summary
from prefixwatch._report.turn_json import turn_json
from prefixwatch._sinks.recording import DamagedRecording, read_recording
from prefixwatch._text.excerpt import excerpts
from prefixwatch._wire.dialects import dialect_of

_MEMORY_BYTES = 2 << 30  # large, because evicting a parent in mid-file would hide a bust


def check(
    files: Sequence[Path],
    config_file: Path | None,
    baseline: Path | None,
    *,
    as_json: bool,
    max_waste: float | None,
    markdown: Path | None,
) -> int:
    async def main() -> int:
        logging.basicConfig(format="prefixwatch: %(message)s")
        config = load_config(config_file)
        # A check stands alone: it must neither read nor disturb the state of a live proxy.
        store = config.store.model_copy(update={"memory_bytes": _MEMORY_BYTES})
        config = config.model_copy(update={"redis": None, "store": store})
        summary, damage = Summary(max_waste), None
        async with Engine(config, shadow=True) as engine:
            for file in files:
                try:
                    async for number, turn in judged(engine, file):
                        summary.add(turn, f"{file}:{number}")
                        if as_json:
                            sys.stdout.buffer.write(msgspec.json.encode(turn_json(turn)) + b"\n")
                except DamagedRecording as error:
                    damage = damage or error
            if damage:  # what could be read is reported, but is neither passed nor failed
                if summary.totals["turns"] and not as_json:
                    report.print_report(report.console(), summary)
                raise damage
            if baseline:
                summary.baseline = await _compare(engine, config, baseline)
        unchecked = None if summary.failed else summary.unchecked
        if as_json and baseline:
            report.print_sections(report.console(stderr=True), report.comparison(summary))
        if not as_json and (summary.judged or summary.failed):
            report.print_report(report.console(), summary)
        if markdown:
            append_markdown(markdown, summary, unchecked)
        if unchecked:
            raise SetupError(unchecked)
        if not as_json:
            report.console().print("\n", report.conclusion(summary), sep="")
        return int(summary.failed)

    return run_to_end(main())


async def judged(engine: Engine, file: Path) -> AsyncIterator[tuple[int, Turn]]:
    """Each turn of a recording, with the number of its line."""
    routes, config = engine.config.routes(), engine.config
    now = None
    for number, recorded in read_recording(file):
        path = unquote(recorded.path.partition("?")[0])
        if dialect := dialect_of(recorded.method, path):
            now = recorded.time or (now + 0.001 if now else time.time())
            name = recorded.upstream or ROOT_UPSTREAM
            route = routes.get(name) or Route(name, "", config.cache_profile, config.scope)
            request = Request(route, dialect, path, recorded.headers, recorded.body, now)
            yield number, await replay(engine, request, recorded)
    if now is None:
        raise SetupError(f"{file}: no turns in this recording")


async def _compare(engine: Engine, config: Config, baseline: Path) -> Baseline:
    summary = Summary()
    async with Engine(config, shadow=True) as earlier:
        async for _, turn in judged(earlier, baseline):
            summary.add(turn)
        shown = [
            (one, excerpts(await earlier.store.texts.of(one.old), await engine.store.texts.of(one.new)))
            for one in revisions(await _openings(earlier), await _openings(engine))
        ]
    return Baseline(summary, shown)


async def _openings(engine: Engine) -> list[Layout]:
    details = await engine.store.rollups.details(await engine.store.rollups.releases())
    return [opening for openings, _ in details for opening in openings]
