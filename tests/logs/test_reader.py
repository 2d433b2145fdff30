"""What holds for every format: folders, baselines, advice, progress, and the files that cannot be used."""

import asyncio
import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.logs.traffic import BUSTED, edited, exchanges_of, har_entries, healthy, save_har, values
from tests.support.agent import Agent
from tests.support.delivery import Tape
from tests.support.servers import PREFIXWATCH
from tests.support.wires import ANTHROPIC


@pytest.fixture
def tape():
    agent = Agent(ANTHROPIC, Tape())
    asyncio.run(edited(agent))
    return agent.via


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_recorded_lines(tape, tmp_path, turns_in, indent):
    (file := tmp_path / "turns.json").write_text(json.dumps(list(map(json.loads, tape.lines)), indent=indent))
    assert values(turns_in(file), "verdict") == BUSTED


def test_a_bad_element_of_an_array_is_named(tape, tmp_path, check):
    (file := tmp_path / "turns.json").write_text(f"[{tape.lines[0]}, 5]")
    code, _, err = check(file)
    assert (code, err) == (2, f"prefixwatch: {file}, entry 2: expected an object with `path` and `body`\n")


def test_a_recording_may_have_the_keys_of_other_formats(tape, tmp_path, turns_in):
    tape.lines = ['{"log": {}, "events": [], "call_type": "", ' + line[1:] for line in tape.lines]
    assert values(turns_in(tape.save(tmp_path / "turns.har")), "verdict") == BUSTED


def test_a_recording_can_come_through_a_pipe(tape):
    done = subprocess.run(
        (*PREFIXWATCH, "check", "/dev/stdin"), input="\n".join(tape.lines).encode(), stdout=subprocess.PIPE
    )
    assert b"1 new, 2 append, 1 bust" in done.stdout


def test_a_folder_may_mix_formats_and_says_what_it_skipped(tape, tmp_path, check):
    tape.save(tmp_path / "turns.jsonl")
    save_har(tmp_path / "browser.json", har_entries(exchanges_of(healthy)))
    for name in ("\x1b[2Jnotes.md", "settings.yaml", ".DS_Store"):
        (tmp_path / name).write_text("a: b")
    (tmp_path / "circle").symlink_to(tmp_path)
    code, out, err = check(tmp_path)
    assert (code, "8 turns in 2 conversations" in out) == (1, True)
    assert "\\x1b[2Jnotes.md: it is in no format that can be checked" in err
    assert (err.count("\n"), "settings.yaml" in err) == (2, True)


def test_a_damaged_file_does_not_hide_the_others_and_does_not_pass(tmp_path, check):
    whole = save_har(tmp_path / "b.har", har_entries(exchanges_of(healthy)))
    (tmp_path / "a.har").write_text(whole.read_text()[:5000])
    code, out, err = check(tmp_path)
    assert (code, "4 turns" in out, "Clean" in out) == (2, True, False)
    assert "a.har: not valid JSON" in err


def test_an_empty_folder_cannot_be_checked(tmp_path, check):
    assert check(tmp_path) == (2, "", f"prefixwatch: no request to a model was found in {tmp_path}\n")


def test_a_document_past_the_limit_is_refused(tmp_path, check, monkeypatch):
    monkeypatch.setattr("prefixwatch._logs.files._MAX_DOCUMENT_CHARS", 1000)
    code, _, err = check(save_har(tmp_path / "large.har", har_entries(exchanges_of(healthy))))
    assert (code, "longer than 1,000 characters" in err) == (2, True)


def test_a_baseline_may_be_a_folder_in_another_format(tape, tmp_path, check):
    (before := tmp_path / "before").mkdir()
    save_har(before / "release.har", har_entries(exchanges_of(healthy)))
    code, out, _ = check("--max-waste", 5, "--baseline", before, tape.save(tmp_path / "turns.jsonl"))
    assert code == 1
    assert "The baseline's was $" in out


def test_advice_from_a_folder(tmp_path, command):
    async def clock(agent):
        rest = agent.instructions
        for second in range(6):
            agent.instructions = f"The time is 09:41:0{second}.\n{rest}"
            await agent.ask(read=0)

    save_har(tmp_path / "clock.har", har_entries(exchanges_of(clock)))
    code, out, _ = command("advise", tmp_path)
    assert code == 0
    assert "^The time is " in json.dumps(tomllib.loads(out))


@pytest.mark.parametrize(
    ("content", "sentence"),
    [
        (
            '{"parentUuid": null, "sessionId": "s", "type": "user", "message": {"path": "a"}}',
            "run --record",
        ),
        ('{"type": "summary", "summary": "A fix", "leafUuid": "u"}', "Claude Code's session files"),
        ('{"type": "file-history-snapshot", "messageId": "m", "snapshot": {}}', "Claude Code's session files"),
        ('[\n {"request_id": "r", "call_type": "acompletion", "spend": 0.1}]', "LiteLLM's logs"),
        ('{"time": 1.5, "level": "info", "message": "listening"}', "prefixwatch's own log"),
        ('{"trace": {"id": "t", "sessionId": null}, "observations": []}', "Langfuse"),
        ('[{"id": "o", "traceId": "t", "type": "GENERATION", "sessionId": "s"}]', "Langfuse"),
        ('{"resourceSpans": []}', "OpenTelemetry"),
        ('{"timestamp": "2026-12-25T12:00:00Z", "type": "session_meta", "payload": {}}', "session files"),
        ("2761:9:websocket;0:~8:response;", "mitmdump -nr"),
    ],
)
@pytest.mark.parametrize("name", ["check", "advise"])
def test_a_format_that_cannot_be_used_gets_one_sentence(tmp_path, command, name, content, sentence):
    (file := tmp_path / "log.jsonl").write_text(content)
    for path in (file, tmp_path):
        code, out, err = command(name, path)
        assert (code, out, err.count("\n")) == (2, "", 1)
        assert sentence in err


def test_our_own_turns_are_not_a_recording(tape, tmp_path, check):
    (file := tmp_path / "log.jsonl").write_text(check("--json", tape.save(tmp_path / "turns.jsonl"))[1])
    assert "own log holds verdicts and not the exact request" in check(file)[2]


@pytest.mark.parametrize(
    ("on_terminal", "delay", "is_shown"), [(True, 0, True), (True, 3600, False), (False, 0, False)]
)
def test_the_bar_is_only_for_long_work_on_a_terminal(tape, tmp_path, on_terminal, delay, is_shown):
    script = f"from prefixwatch._cli import main, recordings; recordings._SECONDS_WITHOUT_A_BAR = {delay}; main.main()"
    reading, writing = os.openpty() if on_terminal else os.pipe()
    arguments = (sys.executable, "-c", script, "check", "--json", tape.save(tmp_path / "[red].jsonl"))
    environment = os.environ | {"TERM": "xterm", "FORCE_COLOR": "1"}
    with os.fdopen(reading, "rb", buffering=0) as errors, os.fdopen(writing, "wb", buffering=0) as into:
        done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=into, env=environment)
        into.write(b".")
        shown = errors.read(1 << 16)
    assert b"[red].jsonl" in shown if is_shown else shown == b"."
    assert values(map(json.loads, done.stdout.splitlines()), "verdict") == BUSTED


@pytest.mark.parametrize("split", [lambda at: at < 2, lambda at: at % 2], ids=["rotated", "two replicas"])
def test_the_recordings_in_a_folder_are_merged_by_time(tape, tmp_path, turns_in, split):
    for at, line in enumerate(tape.lines):
        with (tmp_path / ("turns.jsonl.1" if split(at) else "turns.jsonl")).open("a") as file:
            print(json.dumps(json.loads(line) | {"time": 1_790_000_000 + at}), file=file)
    assert values(turns_in(tmp_path), "verdict") == BUSTED


def test_our_own_log_is_known_by_its_greeting_too(tmp_path, check):
    (file := tmp_path / "serve.log").write_text("prefixwatch is running. Point an agent at it:\n")
    code, _, err = check(file)
    assert code == 2 and "own log" in err
