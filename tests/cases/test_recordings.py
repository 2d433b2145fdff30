"""Each labelled recording, replayed by `prefixwatch check`, misses exactly the labels that it is known to miss."""

import json
import lzma
import tomllib
from pathlib import Path

import pytest

from tests.cases.labels import misses

FOLDER = Path(__file__).parent
SUFFIX = ".jsonl.xz"
RECORDINGS = sorted(file.relative_to(FOLDER).as_posix().removesuffix(SUFFIX) for file in FOLDER.glob(f"*/*{SUFFIX}"))
KNOWN_MISSES = tomllib.loads((FOLDER / "known_misses.toml").read_text())


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_judged_as_labelled(name, check, monkeypatch):
    # A refused turn would have no reply, and the turns after it were recorded with one.
    monkeypatch.setenv("PREFIXWATCH_LIMITS__ITEM_ACTION", "warn")
    monkeypatch.setenv("PREFIXWATCH_LIMITS__WINDOW_ACTION", "warn")
    file = FOLDER / f"{name}{SUFFIX}"
    lines = [json.loads(line) for line in lzma.decompress(file.read_bytes()).splitlines()]

    _, printed, errors = check("--json", file)

    turns = [json.loads(line) for line in printed.split("\n")[:-1]]
    assert len(turns) == len(lines), errors
    missed, known = {miss.name: miss for miss in misses(lines, turns)}, KNOWN_MISSES.get(name, [])
    new = [f"line {key}: got {miss.got!r}, wanted {miss.wanted}" for key, miss in missed.items() if key not in known]
    assert not new, "\n".join(new)
    mended = [key for key in known if key not in missed]
    assert not mended, f"These are no longer missed. Take them out of known_misses.toml: {mended}"


def test_known_misses_name_recordings_that_exist_and_none_of_agents_or_reports():
    assert {name.partition("/")[0] for name in RECORDINGS} == {"agents", "frameworks", "providers", "reports"}
    assert KNOWN_MISSES.keys() <= {name for name in RECORDINGS if not name.startswith(("agents/", "reports/"))}
