"""The page's routes: the overview, a conversation, a turn and the search."""

import asyncio
from contextlib import suppress
from importlib.resources import files
from urllib.parse import quote

from aiohttp import web

from prefixwatch._admin.advice import LiveAdvice
from prefixwatch._admin.page.links import Links
from prefixwatch._admin.page.overview import Overview
from prefixwatch._admin.page.prefix_map import PrefixMap
from prefixwatch._admin.page.render import render
from prefixwatch._admin.parameters import QueryString
from prefixwatch._admin.queries import Queries
from prefixwatch._model.turn import Turn
from prefixwatch._report.totals import totals_of
from prefixwatch._store.operations import StoreAway

_STATIC = {"page.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_RELATIVES_MARKED = 100
_FOUND = 100


class Page:
    def __init__(self, queries: Queries, advice: LiveAdvice, base_urls: dict[str, str]) -> None:
        self._queries, self._overview, self._base_urls = queries, Overview(queries, advice), base_urls

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._home),
            web.get("/conversations/{id}", self._conversation),
            web.get("/turns/{id}", self._turn),
            web.get("/search", self._search),
            web.get("/static/{name}", self._static),
        ]

    async def error(self, request: web.Request, error: web.HTTPError) -> web.Response:
        """Render an error. After a 400 its links keep no range, which may be what was wrong."""
        return await self._render("error.html", {} if error.status == 400 else request.query, error=error)

    async def _render(self, template: str, query: QueryString, /, **values: object) -> web.Response:
        return await render(template, query, notices=self._queries.notices(), **values)

    async def _static(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in _STATIC:
            raise web.HTTPNotFound(text="No such file.")
        return web.Response(text=(files(__package__) / "static" / name).read_text("utf-8"), content_type=_STATIC[name])

    async def _home(self, request: web.Request) -> web.Response:
        query = {name: value for name, value in request.query.items() if value}  # a form sends its empty fields too
        if values := await self._overview.values(query):
            return await self._render("overview.html", query, **values)
        return await self._render("welcome.html", query, base_urls=self._base_urls)

    async def _conversation(self, request: web.Request) -> web.Response:
        turns = await self._queries.conversation(request.match_info["id"])
        relatives = await self._queries.relatives(turns[0], _RELATIVES_MARKED)
        return await self._render(
            "conversation.html",
            request.query,
            map=await asyncio.to_thread(PrefixMap, turns, relatives, request.query.get("at", "")),
            totals=await asyncio.to_thread(totals_of, turns),
            relatives=[row for row, _ in relatives],
        )

    async def _turn(self, request: web.Request) -> web.Response:
        turn = await self._queries.turn(request.match_info["id"])
        turns: list[Turn] = []
        with suppress(StoreAway, web.HTTPNotFound):  # a turn that the store did not take is known only to its replica
            turns = await self._queries.conversation(turn.conversation)
        at = next((at for at, other in enumerate(turns) if other.address == turn.address), None)
        return await self._render("turn.html", request.query, turn=turn, turns=turns, at=at)

    async def _search(self, request: web.Request) -> web.Response:
        """Find what has this id. Ours are in lower case. A client's may be anything, even the same as one of ours."""
        given, links = request.query.get("id", "").strip().strip("\"'"), Links(request.query)
        if not given:
            raise web.HTTPSeeOther(links.overview())
        for kind, find in (("turns", self._queries.turn), ("conversations", self._queries.conversation)):
            with suppress(web.HTTPNotFound):
                await find(given.lower())
                raise web.HTTPSeeOther(links.to(f"/{kind}/{quote(given.lower())}"))
        for name in dict.fromkeys((given, given.lower())):
            match await self._queries.store.turns.with_outside_id(name):
                case [turn]:
                    raise web.HTTPSeeOther(links.to(f"/turns/{turn.id}"))
                case [_, *_] as turns:
                    return await self._render("trace.html", request.query, given=name, turns=turns)
        match await self._queries.of_session(given, _FOUND):
            case []:
                raise self._queries.not_found("turn, conversation or client's id")
            case [row]:
                raise web.HTTPSeeOther(links.to(f"/conversations/{row.latest.conversation}"))
            case rows:
                return await self._render("found.html", request.query, given=given, rows=rows)
