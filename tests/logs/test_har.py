"""HAR files."""

import asyncio
import gzip
import json
from base64 import b64encode
from pathlib import Path

import brotli
import pytest
from playwright.async_api import async_playwright

from prefixwatch._logs.har import read_har
from tests.logs.traffic import BUSTED, KEY, answer_in_turn, edited, exchanges_of, har_entries, healthy, save_har, values
from tests.page.browser.conftest import FLAGS
from tests.support.programs import need
from tests.support.wires import CHAT, WIRES

MITMPROXY = Path(__file__).with_name("mitmproxy.har")  # See make_mitmproxy_har.py.


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traffic.har"


def test_what_mitmproxy_wrote(turns_in):
    turns = turns_in(MITMPROXY)
    assert values(turns, "verdict") == ["new", "append", "bust", "new"]
    assert values(turns, "outcome")[1] == "hit"
    assert values(turns, "tokens", "input")[3] == 17
    assert "Zürich".encode() in next(read_har(MITMPROXY)).recorded.reply


def test_what_chromium_wrote(provider, file, turns_in):
    exchanges = exchanges_of(edited, stream=True)
    answer_in_turn(provider, exchanges, compress=True)

    async def browse():
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(executable_path=need("chromium"), args=FLAGS)
            page = await browser.new_page(record_har_path=file)
            await page.goto(provider.url)
            for sent in exchanges:
                script = "([path, body]) => fetch(path, {method: 'POST', body}).then(reply => reply.text())"
                await page.evaluate(script, [sent.path, sent.body.decode()])
            await page.context.close()

    asyncio.run(browse())
    turns = turns_in(file)
    assert values(turns, "verdict") == BUSTED
    assert values(turns, "outcome")[1] == "hit"


@pytest.mark.parametrize("wire", WIRES, ids=lambda wire: wire.name)
def test_entries_are_judged_by_their_times_across_files(tmp_path, turns_in, wire):
    entries = har_entries(exchanges_of(edited, wire))
    save_har(tmp_path / "a.har", [entries[3], entries[1]])
    save_har(tmp_path / "b.har", [entries[2], entries[0]])
    assert values(turns_in(tmp_path), "verdict") == BUSTED


def test_the_report_names_the_entry(check, file):
    code, out, err = check(save_har(file, har_entries(exchanges_of(edited))))
    assert (code, err) == (1, "")
    assert "traffic.har, entry 3" in out


@pytest.mark.parametrize(
    ("url", "post_data"),
    [
        ("https://chat.example/channels/1/messages", {"mimeType": "application/json", "text": '{"content": "hi"}'}),
        ("https://survey.example/responses", {"mimeType": "application/x-www-form-urlencoded", "text": "a=1"}),
        ("https://api.anthropic.com/v1/messages/count_tokens", {"text": '{"model": "m", "messages": []}'}),
        ("http://[broken/v1/messages", {}),
    ],
)
def test_other_traffic_is_skipped(check, file, url, post_data):
    other = {"request": {"method": "POST", "url": url, "postData": post_data}, "startedDateTime": "2026-01-01T00:00Z"}
    code, out, err = check(save_har(file, [other, *har_entries(exchanges_of(healthy))]))
    assert (code, out.splitlines()[-1], err) == (0, "Clean.", "")


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("br", brotli.compress), ("br", bytes)])
def test_a_body_in_base64_is_read_whether_or_not_it_was_decoded(file, turns_in, coding, compress):
    entries = har_entries(exchanges_of(edited))
    for entry in entries:
        for message, key in ((entry["request"], "postData"), (entry["response"], "content")):
            message[key] |= {"encoding": "base64", "text": b64encode(compress(message[key]["text"].encode())).decode()}
            message["headers"] = [{"name": "Content-Encoding", "value": coding}]
    turns = turns_in(save_har(file, entries))
    assert (values(turns, "verdict"), turns[1]["outcome"]) == (BUSTED, "hit")


def test_a_status_may_be_text_and_a_method_padded(file, turns_in):
    (entry,) = har_entries(exchanges_of(healthy)[:1])
    entry["request"]["method"], entry["response"]["status"] = " post ", "200"
    assert values(turns_in(save_har(file, [entry])), "status") == [200]


def test_a_request_that_got_no_reply_is_retried(file, turns_in):
    first, second = har_entries(exchanges_of(healthy)[:2])
    turns = turns_in(save_har(file, [first, second | {"response": {"status": 0, "content": {}}}, second]))
    assert [(turn["verdict"], turn["status"]) for turn in turns] == [("new", 200), ("append", None), ("retry", 200)]


@pytest.mark.parametrize("kept", [0, 500], ids=["missing", "cut short"])
def test_a_lost_request_is_neither_a_bust_nor_clean(check, file, tmp_path, kept):
    (config := tmp_path / "strict.toml").write_text('limits.unreadable_action = "refuse"')
    entries = har_entries(exchanges_of(healthy))
    entries[1]["request"]["postData"]["text"] = entries[1]["request"]["postData"]["text"][:kept]
    code, out, err = check("--config", config, save_har(file, entries))
    assert (code, out.splitlines()[-1]) == (0, "Passed, but 1 turn could not be judged.")
    assert "traffic.har, entry 2: The request's body is missing or cut short" in err


def test_a_change_that_came_with_a_lost_request_is_not_blamed_on_its_retry(file, turns_in):
    async def story(agent):
        await agent.read()
        agent.instructions = f"Be brief. {agent.instructions}"
        await agent.ask(status=529)
        await agent.turn(read=0)
        agent.instructions = f"Be kind. {agent.instructions}"
        await agent.ask(read=0)

    entries = har_entries(exchanges_of(story))
    del entries[2]["request"]["postData"]
    assert values(turns_in(save_har(file, entries)), "verdict") == ["new", "append", "unknown", "unknown", "bust"]


def test_a_websocket_without_its_frames_is_not_clean(check, file):
    entries = har_entries(exchanges_of(healthy))
    socket = {"request": {"method": "GET", "url": "wss://api.openai.com/v1/responses"}, "response": {"status": 101}}
    _, out, err = check(save_har(file, [*entries, entries[0] | socket]))
    assert "could not be judged" in out
    assert "WebSocket" in err


def test_without_replies_the_prompts_are_still_judged(check, file):
    entries = har_entries(exchanges_of(edited))
    for entry in entries:
        del entry["response"]["content"]["text"]
    code, out, err = check(save_har(file, entries))
    assert (code, out.splitlines()[0]) == (1, "Input bill unknown, waste unknown")
    assert "The reply's body is missing" in err


def test_the_host_decides_the_upstream_and_its_prices(file, turns_in):
    async def story(agent):
        agent.model = "openai/gpt-oss-120b"
        await edited(agent)

    exchanges, costs = exchanges_of(story, CHAT), set()
    for host in ("api.groq.com", "openrouter.ai"):
        first = turns_in(save_har(file, har_entries(exchanges, f"https://user:{KEY}@{host}/api")))[0]
        assert first["upstream"] == host
        costs.add(first["cost_usd"])
    assert len(costs - {None}) == 2


def test_a_configured_upstream_gives_its_cache_profile(file, tmp_path, turns_in):
    (config := tmp_path / "config.toml").write_text('upstreams.gpu = {url = "http://gpu:8000", cache_profile = "vllm"}')
    exchanges = exchanges_of(healthy, CHAT)[:1]
    entries = har_entries(exchanges, "http://gpu:8000") + har_entries(exchanges, "https://api.openai.com")
    turns = turns_in("--config", config, save_har(file, entries))
    assert (values(turns, "upstream"), turns[0]["cache_profile"]) == (["gpu", "openai"], "vllm")


def test_credentials_are_never_printed(command, file):
    tokens = ["mcp-dummy-token-0001", "mcp-dummy-token-0002"]

    async def story(agent):
        for token in tokens:
            agent.instructions = f"{token[-1]} The key is {KEY}. {agent.instructions}"
            server = {"type": "mcp", "server_label": "files", "authorization": token}
            agent.rewrite = lambda body, server=server: body["tools"].append(server)
            await agent.ask(read=0)

    save_har(file, har_entries(exchanges_of(story)))
    printed = json.dumps([command(*words, file) for words in (["check"], ["check", "--json"], ["advise"])])
    assert "The key is [redacted]" in printed
    assert "dummy" not in printed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-200], "traffic.har: not valid JSON: Unterminated string"),
        (lambda text: "", "traffic.har: not valid JSON"),
        (lambda text: text.replace("entries", "rows"), "traffic.har: a HAR file needs the list `log.entries`"),
        (lambda text: text.replace("2026-", "26/"), "traffic.har, entry 1: `startedDateTime` must be a time"),
        (lambda text: text.replace('"status": 200', '"status": "OK"'), "entry 1: the reply's status must be a number"),
        (lambda text: text.replace("POST", "GET"), "no request to a model was found in"),
    ],
)
def test_damage_is_exit_2_with_its_cause(check, file, damage, message):
    file.write_text(damage(save_har(file, har_entries(exchanges_of(healthy))).read_text()))
    code, out, err = check(file)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_two_exports_of_one_session_count_each_turn_once(tmp_path, turns_in):
    entries = har_entries(exchanges_of(edited))
    save_har(tmp_path / "early.har", entries[:2])
    save_har(tmp_path / "whole.har", entries)
    assert values(turns_in(tmp_path, tmp_path / "whole.har"), "verdict") == BUSTED
