"""`prefixwatch run`."""

import os
import signal
import subprocess
import sys

import pytest
from aiohttp import web

from tests.support.raw import chat_reply, chat_usage
from tests.support.servers import PREFIXWATCH

# Two turns, with a system prompt that changes if the first argument says so. The second is the exit status.
AGENT = """
import json, os, sys, urllib.request
messages = [{"role": "user", "content": "Where is my parcel? It should have come on the day before yesterday."}]
for second in (1, 2 if sys.argv[1] == "clock" else 1):
    system = {"role": "system", "content": f"It is 09:41:0{second}. " + "Be kind. " * 900}
    body = json.dumps({"model": "gpt-4.1", "messages": [system, *messages]}).encode()
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
    messages += [{"role": "assistant", "content": "It is on its way."}, {"role": "user", "content": "Thanks."}]
print("the agent's own output")
sys.exit(int(sys.argv[2]))
"""


@pytest.fixture
def run(provider):
    def run(*arguments):
        # Every upstream is the test's own, so that nothing can leave this machine.
        urls = {"OPENAI_BASE_URL": "/gateway/v1", "ANTHROPIC_BASE_URL": "", "GOOGLE_GEMINI_BASE_URL": ""}
        variables = os.environ | {name: provider.url + path for name, path in urls.items()}
        return subprocess.run(
            (*PREFIXWATCH, "run", *arguments), env=variables, input="", capture_output=True, text=True
        )

    return run


def test_an_existing_base_url_becomes_the_upstream_and_the_report_follows_the_command(run, provider):
    done = run("--", sys.executable, "-c", AGENT, "clock", "0")
    assert (done.returncode, done.stdout) == (0, "the agent's own output\n")
    assert done.stderr.startswith("Input bill unknown, waste unknown\n2 turns in 1 conversation: 1 new, 1 bust\n")
    assert "Fix: Move the clock" in done.stderr
    assert [one.target for one in provider.received] == ["/gateway/v1/chat/completions"] * 2


@pytest.mark.parametrize(("habit", "own_status", "status"), [("steady", 0, 0), ("clock", 0, 1), ("clock", 7, 7)])
def test_fail_on_bust(run, habit, own_status, status):
    assert run("--fail-on-bust", "--", sys.executable, "-c", AGENT, habit, str(own_status)).returncode == status


def test_a_command_that_sends_nothing_is_no_pass(run):
    done = run("--fail-on-bust", "--", sys.executable, "-c", "")
    assert (done.returncode, done.stderr) == (2, "prefixwatch: no turns went through the proxy.\n")


def test_a_run_in_which_no_turn_succeeded_could_not_check(run, provider):
    async def refuses(_):
        return web.json_response({"error": "bad key"}, status=401)

    provider.answer = refuses
    stubborn = f"try: exec({AGENT!r})\nexcept OSError: pass"
    done = run("--fail-on-bust", "--", sys.executable, "-c", stubborn, "steady", "0")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, "prefixwatch: could not check: no turn succeeded")


def test_a_limit_on_waste_needs_usage(run, tmp_path):
    markdown = tmp_path / "summary.md"
    done = run("--max-waste", "5", "--markdown", markdown, "--", sys.executable, "-c", AGENT, "clock", "0")
    assert done.returncode == 2
    assert "**Could not check:** --max-waste needs replies that report their usage" in markdown.read_text()


def test_a_missing_command_is_named(run):
    done = run("--", "no-such-program")
    assert (done.returncode, done.stderr) == (
        127,
        "prefixwatch: cannot run 'no-such-program': No such file or directory\n",
    )


def test_turns_that_could_not_be_judged_are_no_pass(run):
    unreadable = "import os, urllib.request as u; u.urlopen(os.environ['OPENAI_BASE_URL'] + '/responses', b'?')"
    done = run("--fail-on-bust", "--", sys.executable, "-c", unreadable)
    assert done.returncode == 2
    assert "lost unknown" in done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP"])
def test_a_signal_is_passed_on_to_the_command(run, name):
    # The parent is noted first: should it end early, the signal must not go to the process that adopts the command.
    signalling = (
        "import os, signal, time; parent = os.getppid(); "
        f"time.sleep(0.3); os.kill(parent, signal.{name}); time.sleep(60)"
    )
    assert run("--", sys.executable, "-c", signalling).returncode == 128 + signal.Signals[name]


def test_a_batch_is_counted_in_the_report_and_in_the_recording(run, provider, command, tmp_path):
    async def answers(_):
        return web.json_response(chat_reply(chat_usage(2800, 2800), "It is on its way."))

    provider.answer, recording = answers, tmp_path / "turns.jsonl"
    batch = """urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/batches", b'{"input_file_id": "f"}')"""
    agent = AGENT.replace("sys.exit", f"{batch}\nsys.exit")
    done = run("--max-waste", "5", "--record", recording, "--", sys.executable, "-c", agent, "steady", "0")
    for report in (done.stderr, command("check", recording)[1]):
        assert "Judged 2 of 3 calls to a model." in report
        assert report.endswith("Passed, but 1 call to a model was skipped.\n")
