import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from prefixwatch._advisor.presenting import advice_json, advice_toml
from prefixwatch._cli.process import run_to_end
from prefixwatch._cli.recordings import offline_config, replayed, say_skipped
from prefixwatch._config import SetupError
from prefixwatch._engine.engine import Engine
from prefixwatch._logs.files import DamagedRecording
from prefixwatch._report.coverage import Coverage

_NOTHING = "nothing to advise on: no turn has both a prompt that can be read and a successful reply"


def advise(files: Sequence[Path], config_files: Sequence[Path], *, as_json: bool) -> int:
    async def main() -> int:
        conversations: dict[str, None] = {}
        coverage, damage = Coverage(), None
        async with Engine(offline_config(config_files), shadow=True) as engine:
            try:
                async for _, turn in replayed(engine, files, coverage):
                    conversations[turn.conversation] = None
            except DamagedRecording as error:  # what could be read is advised on, and the command still fails
                damage = error
            advices = await engine.advisor.advise(conversations)
        if as_json or not advices:
            say_skipped(coverage)
        if not advices:
            raise damage or SetupError(_NOTHING)
        covered = "".join(f"# {line}\n" for line in coverage.lines())
        # TOML is always UTF-8, whatever the locale.
        sys.stdout.buffer.write(
            msgspec.json.encode(advice_json(advices)) + b"\n"
            if as_json
            else f"{advice_toml(advices)}\n{covered}".encode()
        )
        if damage:
            raise damage
        return 0

    return run_to_end(main())
