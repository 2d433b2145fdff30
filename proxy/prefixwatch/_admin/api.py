"""The port that operators connect to: health, metrics, the API and the page. Nothing here changes anything."""

import asyncio
import hmac
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import get_args

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from prefixwatch._admin.advice import LiveAdvice
from prefixwatch._admin.page.views import Page
from prefixwatch._admin.parameters import listing_of, name_of, one_of, only, period_of, whole_number
from prefixwatch._admin.queries import ConversationRow, Queries
from prefixwatch._admin.recent_waste import RecentWaste
from prefixwatch._admin.releases import predecessor
from prefixwatch._advisor.presenting import advice_json
from prefixwatch._config import Config, is_loopback, names_loopback
from prefixwatch._report.breakdown import Dimension, rows_csv, rows_json
from prefixwatch._report.periods import DAY, cover
from prefixwatch._report.totals import totals_of
from prefixwatch._report.turn_json import turn_json
from prefixwatch._sinks.health import Health
from prefixwatch._sinks.metrics import Metrics
from prefixwatch._store.operations import StoreAway
from prefixwatch._text.strings import utf8

_HEALTH_CHECKS = ("/healthz", "/readyz")
_MAX_PAGE = 500
_RELEASES_LISTED = 200
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def _token_in(authorization: str) -> bytes:
    """Return the admin token, which a program sends as a bearer token, and a browser as any user's password."""
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return b64decode(given).partition(b":")[2]
    return utf8(given) if scheme.lower() == "bearer" else b""


class Admin:
    def __init__(
        self,
        config: Callable[[], Config],
        queries: Queries,
        advice: LiveAdvice,
        metrics: Metrics,
        health: Health,
        page: Page,
    ) -> None:
        self._live_advice, self._recent_waste = advice, RecentWaste(queries.store, metrics)
        self._config, self._queries, self._metrics, self._health, self._page = config, queries, metrics, health, page

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard])
        application.add_routes(
            [
                web.get("/healthz", self._alive),
                web.get("/readyz", self._ready),
                web.get("/metrics", self._scrape),
                web.get("/api/turns/{id}", self._turn),
                web.get("/api/conversations", self._conversations),
                web.get("/api/conversations/{id}", self._conversation),
                web.get("/api/releases", self._releases),
                web.get("/api/advice", self._advice),
                web.get("/api/report", self._report),
                *self._page.routes(),
            ]
        )
        application.on_cleanup.append(lambda _: self._recent_waste.close())
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            self._admit(request)
            response = await handler(request)
        except StoreAway:
            away = web.HTTPServiceUnavailable(text="The store is out of reach. Requests are still relayed, unjudged.")
            response = await self._error(request, away)
        except web.HTTPError as error:
            response = await self._error(request, error)
        response.headers.update(_HEADERS)
        return response

    def _admit(self, request: web.Request) -> None:
        config = self._config()
        token, local = config.admin_token, is_loopback(config.admin.host)
        if local and not names_loopback(request.host):
            raise web.HTTPForbidden(text="The admin port answers only to localhost and loopback addresses.")
        private = (local or config.admin_via_loopback) and names_loopback(request.host)
        if request.path in _HEALTH_CHECKS or (not token and (private or request.path == "/metrics")):
            return
        if not token:
            raise web.HTTPForbidden(
                text="The admin port is not on loopback: set admin_token to use the page and the API."
            )
        if not hmac.compare_digest(_token_in(request.headers.get("authorization", "")), utf8(token.get_secret_value())):
            challenge = {"www-authenticate": 'Basic realm="prefixwatch", charset="UTF-8"'}
            raise web.HTTPUnauthorized(
                text="Give admin_token as a bearer token, or as the password.", headers=challenge
            )

    async def _error(self, request: web.Request, error: web.HTTPError) -> web.Response:
        if request.path.startswith("/api/"):
            response = _json({"error": error.text})
        elif error.status in (401, 403):  # the page's style sheet would be refused too
            response = web.Response(text=f"{error.text}\n")
        else:
            response = await self._page.error(request, error)
        response.set_status(error.status)
        response.headers.update(
            {name: error.headers[name] for name in ("www-authenticate", "allow") if name in error.headers}
        )
        return response

    async def _alive(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _ready(self, _: web.Request) -> web.Response:
        return web.Response(status=503, text="draining\n") if self._health.draining else web.Response(text="ok\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        scraper = request.remote if "x-prometheus-scrape-timeout-seconds" in request.headers else None
        await self._recent_waste.renew()
        return web.Response(
            body=await self._metrics.render(scraper), headers={"content-type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def _turn(self, request: web.Request) -> web.Response:
        return _json(turn_json(await self._queries.turn(request.match_info["id"])))

    async def _conversations(self, request: web.Request) -> web.Response:
        query = request.query
        skip, limit = whole_number(query, "offset", 0), whole_number(query, "limit", 100, range(1, _MAX_PAGE + 1))
        rows = await self._queries.conversations(listing_of(query), skip, limit, period_of(query, time.time()))
        return await asyncio.to_thread(lambda: _json({"conversations": [row.json() for row in rows]}))

    async def _conversation(self, request: web.Request) -> web.Response:
        turns = await self._queries.conversation(request.match_info["id"])

        def shown() -> web.Response:
            summary = ConversationRow(turns[-1], totals_of(turns), turns[0].id).json()
            # Turns are encoded one by one, because a single call would hold the GIL and stall the relay.
            return _json(summary | {"turns": [msgspec.Raw(msgspec.json.encode(turn_json(turn))) for turn in turns]})

        return await asyncio.to_thread(shown)

    async def _releases(self, request: web.Request) -> web.Response:
        releases = await self._queries.releases(name_of(request.query, "agent"), _RELEASES_LISTED)
        rows = await self._queries.compared([(release, predecessor(release, releases)) for release in releases])
        return await asyncio.to_thread(lambda: _json({"releases": [row.json() for row in rows]}))

    async def _advice(self, request: web.Request) -> web.Response:
        only(request.query, ("agent", "release"))
        return _json(advice_json(await self._live_advice.now(listing_of(request.query))))

    async def _report(self, request: web.Request) -> web.Response:
        query, now = request.query, time.time()
        only(query, ("since", "until", "by", "format", "agent", "release", "team"))
        by: Dimension = one_of(query, "by", get_args(Dimension))
        as_csv, listing = one_of(query, "format", ("json", "csv")) == "csv", listing_of(query)
        covered = cover(period_of(query, now), now, DAY)
        history = await self._queries.history(covered, await self._queries.releases(listing.agent))
        tallies = history.only(agent=listing.agent, release=listing.release, team=listing.team).tallies
        since, until = (datetime.fromtimestamp(int(min(edge, now)), UTC) for edge in (covered.start, covered.end))
        if as_csv:
            name = f"prefixwatch-by-{by}-{since:%Y%m%dT%H%M}-{until:%Y%m%dT%H%M}.csv"
            file = {"content-disposition": f'attachment; filename="{name}"'}
            return web.Response(
                text=await asyncio.to_thread(rows_csv, tallies, by), content_type="text/csv", headers=file
            )
        return _json({"since": since, "until": until, "rows": await asyncio.to_thread(rows_json, tallies, by)})


def _json(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")
