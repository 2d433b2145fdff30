"""`check` and `advise` say what they judged and what they skipped."""

import json
import tomllib

import pytest

from prefixwatch._wire.skipped import skipped_call
from tests.logs.traffic import exchanges_of, har_entries, healthy, save_har
from tests.support import raw
from tests.support.agent import prose
from tests.support.raw import CHAT_PATH, assistant, chat_reply, chat_usage, user

CHAT = {"model": "m", "messages": []}
BATCH = raw.exchange("/v1/messages/batches", {"requests": []})
OLLAMA = raw.exchange("/api/chat", CHAT)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    save_har(folder / "healthy.har", har_entries(exchanges_of(healthy)))
    return folder


@pytest.mark.parametrize(
    ("request_line", "fields", "path", "word"),
    [
        ("POST /v1/messages/batches", ["requests"], "/v1/messages/batches", "batch"),
        ("POST /account-7/gateway/v1/batches", ["input_file_id"], "/v1/batches", "batch"),
        ("POST /v1beta/models/gemini-2.5-pro:batchGenerateContent", ["batch"], ":batchGenerateContent", "batch"),
        ("POST /api/generate", ["model", "prompt"], "/api/generate", "Ollama"),
        ("POST /api/chat", None, "/api/chat", "Ollama"),
        ("POST /v1/completions", ["model", "prompt"], "/v1/completions", "legacy"),
        ("POST /v1/complete", ["model", "prompt"], "/v1/complete", "legacy"),
        ("POST /model/meta.llama3-70b/invoke", [], "/model/meta.llama3-70b/invoke", "Bedrock"),
        ("POST /v1/threads/thread_1/runs", ["assistant_id"], "/runs", "assistant"),
        ("WS /v1/realtime", [], "/v1/realtime", "realtime"),
        ("POST /v2/chat", CHAT, "/chat", "not known"),
    ],
)
def test_a_call_in_no_dialect_has_a_path_and_a_reason(request_line, fields, path, word):
    call = skipped_call(*request_line.split(), fields)
    assert (call.path, word in call.reason) == (path, True)


@pytest.mark.parametrize(
    ("request_line", "fields"),
    [
        ("GET /v1/messages/batches", None),
        ("POST /v1/messages/batches/msgbatch_1/cancel", None),
        ("POST /v1/messages/count_tokens", CHAT),
        ("POST /v1beta/cachedContents", ["model", "contents"]),
        ("POST /v1/embeddings", ["model", "input"]),
        ("POST /model/amazon.titan-embed-text-v2:0/invoke", ["inputText"]),
        ("POST /api/chat", ["room", "text"]),
        ("POST /orders/7/complete", ["paid"]),
    ],
)
def test_other_requests_are_no_calls_to_a_model(request_line, fields):
    assert skipped_call(*request_line.split(), fields) is None


def test_clean_is_for_traffic_that_was_all_judged(folder, check):
    assert check(folder)[1].endswith("Judged 4 of 4 calls to a model.\n\nClean.\n")


def test_every_output_counts_the_calls_that_were_skipped(folder, tmp_path, command):
    for name in ("others.har", "the same again.har"):
        save_har(folder / name, har_entries([OLLAMA, BATCH, OLLAMA]))
    code, report, _ = command("check", "--markdown", markdown := tmp_path / "report.md", folder)
    assert (code, report.splitlines()[-1]) == (0, "Passed, but 3 calls to a model were skipped.")
    advice = command("advise", folder)[1]
    assert tomllib.loads(advice) == {}
    beside_json = [command(name, "--json", folder)[2] for name in ("check", "advise")]
    for text in (report, markdown.read_text(), advice, *beside_json):
        assert "Judged 4 of 7 calls to a model." in text
        assert "Skipped 2 calls to /api/chat: Ollama's own API" in text
        assert "Skipped 1 call to /v1/messages/batches: a batch" in text
        assert "Clean" not in text


@pytest.mark.parametrize("name", ["check", "advise"])
def test_with_nothing_else_they_are_named_and_nothing_passes(tmp_path, command, name):
    (file := tmp_path / "turns.jsonl").write_text(json.dumps({"path": "/api/chat", "body": CHAT}))
    code, out, err = command(name, file)
    assert (code, out) == (2, "")
    assert "Skipped 1 call to /api/chat" in err


def test_a_turn_without_its_reply_is_not_clean(folder, check):
    entries = har_entries(exchanges_of(healthy))
    del entries[-1]["response"]["content"]["text"]
    save_har(folder / "healthy.har", entries)
    assert check(folder)[1].endswith("1 turn whose usage is unknown.\n\nPassed, but the usage of 1 turn is unknown.\n")


@pytest.mark.parametrize(
    ("reads", "conclusion"),
    [
        ([None, 3000, 3030], "Clean."),
        ([None, None, None, 3060], "Passed, but the provider gave no cache figures for 2 turns."),
    ],
)
def test_turns_that_do_not_say_what_they_read_are_not_clean(tmp_path, check, reads, conclusion):
    messages, lines = [user(prose(3000))], []
    for number, read in enumerate(reads):
        usage = chat_usage(3000 + 30 * number, read) if read else {"prompt_tokens": 3000 + 30 * number}
        response = {"content_type": "application/json", "body": chat_reply(usage, answer := prose(12))}
        body = {"model": "gpt-4.1", "messages": messages}
        lines.append(json.dumps({"path": CHAT_PATH, "body": body, "response": response}))
        messages += [assistant(answer), user(prose(10))]
    (file := tmp_path / "turns.jsonl").write_text("\n".join(lines))
    assert check(file)[1].splitlines()[-1] == conclusion


FOREIGN = {
    "container.log": '{"log": "started\\n", "stream": "stdout"}\n{"log": "stopped\\n", "stream": "stdout"}\n',
    "settings.json": '{"log": {"level": "debug"}}',
    "access.jsonl": '{"method": "POST", "path": "/login", "status": 200}\n',
    "route.json": '{\n  "method": "GET",\n  "path": "/users"\n}\n',
    "routes.json": '[{"method": "POST", "path": "/users"}]',
    "calendar.json": '{"events": [{"title": "Lunch"}]}',
    "counts.yaml": "interactions: 5\n",
    "trace.json": '{"trace": {"id": "t"}, "observations": []}',
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_that_only_looks_like_a_log_is_named_and_costs_no_report(folder, command, name):
    (folder / name).write_text(FOREIGN[name])
    code, out, err = command("check", folder)
    assert (code, "4 turns" in out, out.splitlines()[-1]) == (0, True, "Passed, but 1 file could not be read.")
    assert err.startswith(f"prefixwatch: skipped {folder / name}")
    assert command("advise", folder)[0] == 0


def test_a_readme_that_quotes_a_cassette_is_no_cassette(folder, check):
    (folder / "README.md").write_text("# Cassettes\n\nThey look like this.\n\n```\ninteractions:\n- request: [\n```\n")
    code, out, err = check(folder)
    assert (code, out.splitlines()[-1], "README.md" in err) == (0, "Clean.", True)


@pytest.mark.parametrize(("name", "shown"), [("check", "4 turns"), ("advise", "Judged 4 of 4")])
def test_a_file_that_cannot_be_opened_fails_the_command_after_its_report(folder, command, name, shown):
    (folder / "archive.gz").write_text("This is not gzip.")
    code, out, err = command(name, folder)
    assert (code, shown in out, "Clean" in out, "archive.gz" in err) == (2, True, False, True)
