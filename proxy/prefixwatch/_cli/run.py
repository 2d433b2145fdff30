import asyncio
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefixwatch._cli.configuration import load_config
from prefixwatch._cli.markdown import append_markdown
from prefixwatch._cli.process import run_to_end, tune_for_serving
from prefixwatch._cli.report import conclusion, console, print_report
from prefixwatch._config import ANY_PORT, Config, SetupError, Upstream, http_url
from prefixwatch._model.turn import Turn
from prefixwatch._proxy import BASE_URL_VARIABLES, running
from prefixwatch._report.coverage import Coverage
from prefixwatch._report.summary import Summary

_ALSO_READ = {"OPENAI_API_BASE": "OPENAI_BASE_URL"}  # by LangChain and LiteLLM, which may prefer it


def run(
    config_files: Sequence[Path],
    flags: dict[str, Any],
    command: tuple[str, ...],
    *,
    fail_on_bust: bool,
    max_waste: float | None,
    markdown: Path | None,
) -> int:
    async def main() -> int:
        inherited = {new: os.environ[old] for old, new in _ALSO_READ.items() if os.environ.get(old)}
        inherited |= {name: os.environ[name] for name, _, _ in BASE_URL_VARIABLES if os.environ.get(name)}
        ports = {name: flags[name] or ANY_PORT for name in ("listen", "admin")}
        config = _through(load_config(*config_files, **flags | ports).with_store(path=None), inherited)
        if not flags["listen"]:  # the command is given only a base URL, on loopback
            config = config.model_copy(update={"client_tokens": None, "tls": None})
        logging.disable()  # the terminal belongs to the command
        turns: list[Turn] = []
        coverage = Coverage()
        async with running(config) as proxy:
            proxy.engine.sinks.add(turns.append)
            proxy.engine.sinks.add(coverage.add)
            proxy.engine.on_skipped = lambda call: coverage.skipped.update([call])
            tune_for_serving()
            urls = proxy.base_urls()
            if not config.upstream:  # an inherited URL already ends with whatever path its SDK expects
                urls |= {
                    variable: f"{proxy.url}/{name}" for variable, name, _ in BASE_URL_VARIABLES if variable in inherited
                }
            urls |= {old: urls[new] for old, new in _ALSO_READ.items() if old in os.environ}
            try:
                process = await asyncio.create_subprocess_exec(*command, env=os.environ | urls)
            except OSError as error:
                console(stderr=True).print(f"prefixwatch: cannot run {command[0]!r}: {error.strerror}")
                return 127 if isinstance(error, FileNotFoundError) else 126
            status = await _status_of(process)
        summary = Summary(turns, max_waste=max_waste)
        print_report(out := console(stderr=True), summary)
        if coverage.calls:
            out.print("", *coverage.lines(), sep="\n")
        failed, unchecked = summary.busted if max_waste is None else summary.failed, _why_unchecked(summary)
        if markdown:
            append_markdown(markdown, summary, None if failed else unchecked, coverage)
        if status or not (fail_on_bust or max_waste is not None):
            return status
        if unchecked and not failed:
            if summary.totals.turns:
                out.print(f"\nprefixwatch: could not check: {unchecked}")
            return 2
        if max_waste is not None:
            out.print("\n", conclusion(summary, coverage), sep="")
        return int(failed)

    return run_to_end(main())


def _why_unchecked(summary: Summary) -> str | None:
    succeeded = any(200 <= (turn.status or 0) < 300 for turn in summary.turns)
    return summary.unchecked if succeeded else "no turn succeeded"


def _through(config: Config, inherited: dict[str, str]) -> Config:
    """Return the configuration with each base URL that was already set as an upstream."""
    upstreams = dict(config.upstreams)
    for variable, name, _ in BASE_URL_VARIABLES:
        if variable in inherited:
            try:
                url = http_url(inherited[variable])
            except ValueError as error:
                raise SetupError(f"{variable}: {error}") from None
            upstreams[name] = upstreams.get(name, Upstream()).model_copy(update={"url": url})
    return config.model_copy(update={"upstreams": upstreams})


async def _status_of(process: asyncio.subprocess.Process) -> int:
    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            process.send_signal(number)

    signal.signal(signal.SIGINT, (lambda *_: None) if os.isatty(0) else pass_on)  # a terminal sends Ctrl-C to both
    signal.signal(signal.SIGTERM, pass_on)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, pass_on)
    status = await process.wait()
    return status if status >= 0 else 128 - status
