"""Configuration: where it comes from, and what a mistake in it looks like."""

import re
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
from pydantic import BaseModel

from prefixwatch._cli.configuration import load_config
from prefixwatch._config import Config, SetupError
from tests.support.servers import PREFIXWATCH

EXAMPLE = Path(__file__).parents[2] / "config" / "prefixwatch.toml"


def load(tmp_path, content, **flags):
    (file := tmp_path / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(file, **flags)


def test_the_example_holds_the_defaults():
    assert load_config(EXAMPLE) == Config()


def test_the_example_uncommented_is_valid_and_shows_every_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("company-ca.pem", "proxy.pem", "proxy.key"):
        (tmp_path / name).touch()
    text = re.sub(r"^# (?=\w+ = |\[)", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    config = Config.model_validate(tomllib.loads(text))

    def names(value):
        if isinstance(value, BaseModel):
            yield from type(value).model_fields
            value = [getattr(value, name) for name in type(value).model_fields]
        for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from names(inner)

    assert [name for name in names(config) if not re.search(rf"\b{name}( =|[].])", text)] == []


def test_flags_win_over_the_environment_and_that_over_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFIXWATCH_AGENT", "environment")
    monkeypatch.setenv("PREFIXWATCH_RELEASE", "2")
    monkeypatch.setenv("PREFIXWATCH_LIMITS__ITEM_MAX_TOKENS", "7")
    text = 'agent = "file"\nrelease = "1"\n[limits]\nitem_max_tokens = 5\nwindow_tokens = 6'
    config = load(tmp_path, text, agent="flag", release=None)
    assert (config.agent, config.release) == ("flag", "2")
    assert (config.limits.item_max_tokens, config.limits.window_tokens) == (7, 6)


@pytest.mark.parametrize("broken_at", [0, 1])
@pytest.mark.parametrize(
    "broken", ["[limits]\nwindow_token = 5", "[rules]\nshadow = 7", "[[overrides]]\nagent = 'b'\nrules.shadow = 7"]
)
def test_an_error_names_the_one_of_several_files_that_has_it(tmp_path, broken, broken_at):
    files = [tmp_path / "base.toml", tmp_path / "team.toml"]
    files[broken_at].write_text(broken)
    files[1 - broken_at].write_text("[[overrides]]\nagent = 'a'\nrules.shadow = true")
    with pytest.raises(SetupError, match=f"^{re.escape(str(files[broken_at]))}: "):
        load_config(*files)


def test_several_files_are_merged_in_order(tmp_path):
    (first := tmp_path / "first.toml").write_text("""
        client_tokens = ["dummy"]
        agent = "first"
        limits = { item_max_tokens = 500, window_tokens = 600 }
        rules.reviewed = ["a"]
        overrides = [{ agent = "a" }]
        models = [{ match = "a" }]
    """)
    (second := tmp_path / "second.toml").write_text("""
        agent = "second"
        limits.window_tokens = 700
        rules.reviewed = ["b"]
        overrides = [{ agent = "b" }]
        models = [{ match = "b" }]
    """)
    config = load_config(first, second)
    assert (len(config.client_tokens), config.agent, list(config.rules.reviewed)) == (1, "second", ["b"])
    assert (config.limits.item_max_tokens, config.limits.window_tokens) == (500, 700)
    assert [override.agent for override in config.overrides] == [model.match for model in config.models] == ["a", "b"]


@pytest.mark.parametrize("arguments", [("serve",), ("run", "true"), ("check", "turns"), ("advise", "turns")])
def test_every_command_reads_the_first_of_two_files(tmp_path, command, arguments):
    (first := tmp_path / "first.toml").write_text("mistake = 1")
    code, _, error = command(arguments[0], "--config", first, "--config", EXAMPLE, *arguments[1:])
    assert (code, error) == (2, f"prefixwatch: {first}: mistake: unknown setting\n")


def test_a_byte_order_mark_and_crlf_are_fine(tmp_path):
    assert load(tmp_path, '\ufeffagent = "café"\r\n\r\n[limits]\r\nwindow_tokens = 6').agent == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\nwindow_token = 5", "limits.window_token: unknown setting"),
        ("[limits]\nwindow_tokens = 0", "limits.window_tokens: Input should be greater than 0, not 0"),
        ("[limits]\nwindow_tokens = true", "limits.window_tokens: cannot be true"),
        ('[limits]\nitem_action = "cut"', "limits.item_action: Input should be 'off', 'warn', 'refuse' or 'truncate'"),
        ('[limits]\nitem_action = "truncate"\nitem_max_tokens = 5', "needs caps of at least 64 tokens"),
        ('[limits]\nitem_max_tokens = 5\n[[overrides]]\nlimits.item_action = "truncate"', "at least 64 tokens"),
        ('[repair]\nmove_lines = ["(a"]', "repair.move_lines: "),
        ('[repair]\nmove_lines = [""]', "repair.move_lines: a pattern cannot be empty"),
        ('[[overrides]]\nrepair.markers = "all"', "overrides.0.repair.markers: Input should be 'keep'"),
        ('admin_token = ""', "admin_token: is empty"),
        ('admin_token = " \\n"', "admin_token: is empty"),
        ("client_tokens = []", "client_tokens: List should have at least 1 item"),
        ('client_tokens = "hunter2"', "client_tokens: Input should be a valid list"),
        ('client_tokens = ["hunter2 "]', "client_tokens.0: a token must be printable ASCII with no spaces"),
        ('teams.a = ["sk-hunter2"]', "teams.a.0: expected a key's SHA-256 digest"),
        ('teams.a = "sk-hunter2"', "teams.a: Input should be a valid list"),
        (f'teams.a = ["{"f" * 12}"]\nteams.b = ["{"F" * 64}"]', "teams.b: ffffffffffff is also listed for a"),
        ('tls = {certificate = "missing.pem", key = "k"}', "tls.certificate: Path does not point to a file"),
        ('aws_region = "us-east-1"', "aws_region: needs `upstream`"),
        (
            'listen = "0.0.0.0:1"\nupstreams.aws = {url = "https://example.com", aws_region = "us-east-1"}',
            "set client_tokens, or listen on loopback",
        ),
        ('listen = "8787"', "listen: expected HOST:PORT, not '8787'"),
        ('upstream = "api.example.com"', "upstream: expected a URL"),
        ('upstream = "https://user:hunter2@example.com"', "cannot hold a user name"),
        ('upstream = "https://:hunter2@example.com"', "cannot hold a user name"),
        ('redis = "http://:hunter2@cache"', "redis: expected a URL such as redis://host:6379"),
        ('redis = "redis://:hunter2@cache:99999"', "redis: expected a URL such as redis://host:6379"),
        ('redis = "redis://:hunter2@cache?no_such_option=1"', "redis: expected a URL such as redis://host:6379"),
        ('upstreams.local = "https://user:hunter2@example.com"', "upstreams.local: Input should be a valid dictionary"),
        ('[[overrides]]\nupstream = "antropic"', "overrides.0.upstream: 'antropic' matches none of default, openai"),
        ("[upstreams.local]", "upstreams.local.url: is required"),
        ('"\\u001b[2J" = 1', r"\x1b[2J: unknown setting"),
        ("a = \nb = 1", "config.toml: Invalid value (at line 1, column 5)"),
        ('agent = "café"'.encode("utf-16"), "config.toml: 'utf-8' codec can't decode"),
    ],
)
def test_a_mistake_is_named_in_one_line_without_secrets(tmp_path, text, message):
    with pytest.raises(SetupError) as raised:
        load(tmp_path, text)
    assert message in str(raised.value)
    assert not re.search("\n|hunter2", str(raised.value))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("LIMITS__ITEM_MAX", "limits.item_max: unknown setting"),
        ("LIMIT__ITEM_MAX_TOKENS", "PREFIXWATCH_LIMIT__ITEM_MAX_TOKENS: unknown setting"),
        ("RULES__REVIEWED", "PREFIXWATCH_RULES: a list or a table must be JSON"),
    ],
)
def test_a_mistake_in_the_environment_is_named(monkeypatch, name, message):
    monkeypatch.setenv(f"PREFIXWATCH_{name}", "seven")
    with pytest.raises(SetupError, match=message):
        load_config()


@pytest.mark.parametrize("name", ["PREFIXWATCH_CLIENT_TOKENS", "PREFIXWATCH_ADMIN_TOKEN"])
def test_an_empty_secret_does_not_let_everyone_in(monkeypatch, name):
    monkeypatch.setenv(name, "")
    with pytest.raises(SetupError, match=f"{name} is empty"):
        load_config()


def test_a_variable_that_may_be_the_users_own_only_draws_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("PREFIXWATCH_REDIS_URL", "redis://cache")
    monkeypatch.setenv("PREFIXWATCH_SERVICE_HOST", "set by Kubernetes")
    assert load_config() == Config()
    assert caplog.messages == ["PREFIXWATCH_REDIS_URL is not a setting, and has no effect"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--listen", "{busy}"), "cannot listen on {busy} (--listen): Address already in use"),
        (("--record", "t.gz"), "cannot record to t.gz: a recording is written as plain text. Compress it afterwards"),
        (("--config", "missing.toml"), "missing.toml: No such file or directory"),
        (("--record", "missing/turns.jsonl"), "cannot record to missing/turns.jsonl: No such file or directory"),
    ],
)
def test_serve_stops_with_one_line(tmp_path, flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = f"127.0.0.1:{taken.getsockname()[1]}"
        ports = ("--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0")
        command = (*PREFIXWATCH, "serve", *ports, *(flag.format(busy=busy) for flag in flags))
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (2, f"prefixwatch: {message.format(busy=busy)}\n")
