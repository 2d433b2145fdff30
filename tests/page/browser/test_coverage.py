"""What the overview says of the calls that it did not judge."""

import json
from unittest.mock import Mock

import pytest
from playwright.async_api import expect

from prefixwatch._engine.workers import Backlog, BacklogFull
from tests.support.agent import Exchange, prose
from tests.support.delivery import post
from tests.support.site import PATIENT_STORE, Site

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def send(site, path, count=1, **headers):
    body = json.dumps({"model": "llama3", "prompt": "Hello?"}).encode()
    headers = {f"x-prefixwatch-{name}": value for name, value in headers.items()}
    for _ in range(count):
        await post(site.provider, site.proxy, Exchange(path, headers, body, 200, "application/json", b"{}"))
    await site.api("report")  # This replica writes what it has counted.


async def test_only_traffic_that_was_all_judged_has_no_problems(page, site):
    await site.agent().steps(2)
    await send(site, "/v1/embeddings")
    await send(site, "/v1/messages/count_tokens")
    await page.goto(site.url)
    await expect(page.locator("#coverage")).to_have_text("Judged 2 of 2 calls to a model.")
    await expect(page.locator("#problems")).to_contain_text("None in this range.")

    await send(site, "/v1/messages/batches")
    await page.reload()
    await expect(page.locator("#problems")).to_contain_text("Nothing is known of the other 1.")


async def test_calls_that_every_replica_skipped_are_listed_by_path_and_reason(
    page, provider, redis_server, start_proxy
):
    first, second = [Site(provider, await start_proxy(redis=redis_server.url, store=PATIENT_STORE)) for _ in range(2)]
    await send(first, "/api/chat", 2, agent="notes", team="growth")
    await page.goto(first.url)
    await expect(page.locator("#coverage")).to_contain_text("Judged 0 of 2 calls")

    await send(second, "/api/chat", agent="notes", team="growth")
    await send(second, "/v1/completions", agent="helpdesk")
    await first.agent().step()
    await first.send_unreadable()
    await page.reload()

    await expect(page.locator("#coverage p")).to_contain_text(
        [
            "Judged 1 of 6 calls to a model.",
            "No verdict on 1 turn. The body could not be read",
            "Skipped 3 calls to /api/chat: Ollama's own API is not read",
            "Skipped 1 call to /v1/completions: legacy text completions are not read.",
        ]
    )
    for query, counted in (("agent=helpdesk", "1 of 2"), ("team=growth", "0 of 3")):
        await page.goto(f"{second.url}/?{query}")
        await expect(page.locator("#coverage")).to_contain_text(f"Judged {counted} calls")


async def test_turns_that_overload_left_unjudged_are_counted(page, site, monkeypatch):
    await site.agent().step()
    monkeypatch.setattr(Backlog, "after_relaying", Mock(side_effect=BacklogFull))
    await site.agent().ask(prose(15_000) * 2)
    await page.goto(site.url)
    await expect(page.locator("#coverage p")).to_contain_text(["Judged 1 of 2 calls", "too busy to judge"])
