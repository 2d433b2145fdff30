import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from prefixwatch._cli import report
from prefixwatch._cli.markdown import append_markdown
from prefixwatch._cli.process import run_to_end
from prefixwatch._cli.recordings import offline_config, replayed, say_skipped
from prefixwatch._config import Config, SetupError
from prefixwatch._engine.engine import Engine
from prefixwatch._logs.files import DamagedRecording
from prefixwatch._model.openings import SentOpenings
from prefixwatch._model.turn import Turn
from prefixwatch._report.coverage import Coverage
from prefixwatch._report.differences import differences, wanted_texts
from prefixwatch._report.summary import Baseline, Summary
from prefixwatch._report.turn_json import turn_json


def check(
    files: Sequence[Path],
    config_files: Sequence[Path],
    baseline: Path | None,
    *,
    as_json: bool,
    max_waste: float | None,
    markdown: Path | None,
) -> int:
    async def main() -> int:
        config = offline_config(config_files)
        turns: list[Turn] = []
        places: list[str] = []
        coverage = Coverage()
        async with Engine(config, shadow=True) as engine:
            try:
                async for place, turn in replayed(engine, files, coverage):
                    turns.append(turn)
                    places.append(str(place))
            except DamagedRecording:  # what could be read is reported, but is neither passed nor failed
                if turns:
                    _show(Summary(turns, places, max_waste), coverage, as_json=as_json)
                raise
            summary = Summary(turns, places, max_waste)
            if baseline:
                summary.baseline = await _compare(engine, config, baseline)
        unchecked = None if summary.failed else summary.unchecked
        if as_json and baseline:
            report.print_sections(report.console(stderr=True), report.comparison(summary))
        if as_json or summary.judged or summary.failed:
            _show(summary, coverage, as_json=as_json)
        else:
            say_skipped(coverage)
        if markdown:
            append_markdown(markdown, summary, unchecked, coverage)
        if unchecked:
            raise SetupError(unchecked)
        if not as_json:
            report.console().print("\n", report.conclusion(summary, coverage), sep="")
        return int(summary.failed)

    return run_to_end(main())


def _show(summary: Summary, coverage: Coverage, *, as_json: bool) -> None:
    if as_json:
        sys.stdout.buffer.writelines(msgspec.json.encode(turn_json(turn)) + b"\n" for turn in summary.turns)
        say_skipped(coverage)
    else:
        report.print_report(out := report.console(), summary)
        out.print("", *coverage.lines(), sep="\n")


async def _compare(engine: Engine, config: Config, baseline: Path) -> Baseline:
    coverage = Coverage()
    async with Engine(config, shadow=True) as earlier:
        summary = Summary([turn async for _, turn in replayed(earlier, [baseline], coverage)])
        say_skipped(coverage)
        found = differences(await _openings(earlier), await _openings(engine))
        wanted = wanted_texts([*found.changes, *found.doubts])
        return Baseline(summary, found, await earlier.store.texts.kept(wanted) | await engine.store.texts.kept(wanted))


async def _openings(engine: Engine) -> SentOpenings:
    """Return those of all the releases in a recording, as if they were one."""
    releases = [
        details.openings for details in await engine.store.rollups.details(await engine.store.rollups.releases())
    ]
    known = [opening for release in releases for opening in release.known]
    return SentOpenings(known, any(release.has_gaps for release in releases))
