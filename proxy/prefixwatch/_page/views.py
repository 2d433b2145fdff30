"""The three views: the overview, a conversation and a turn."""

from collections import defaultdict
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from prefixwatch import _wording
from prefixwatch._core import advice
from prefixwatch._core.excerpt import split_excerpts
from prefixwatch._core.totals import figures, lost_usd, totals_of
from prefixwatch._engine.patience import aside
from prefixwatch._page import bars
from prefixwatch._server.parameters import listing_of, whole_number
from prefixwatch._server.queries import ConversationRow, Queries, added_up, leading_causes
from prefixwatch._store.fleet import Listing

_STATIC = {"page.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_CONVERSATIONS_A_PAGE = 25
_TURNS_A_PAGE = 250
_RELEASES_SHOWN = 12
_EXCERPTS_SHOWN = 5
_RELATIVES_SHOWN = 50


def _overview_url(listing: Listing, page: int = 1) -> str:
    given = {
        "agent": listing.agent,
        "release": listing.release,
        "problems": int(listing.troubled),
        "page": page > 1 and page,
    }
    query = urlencode({name: value for name, value in given.items() if value})
    return f"/?{query}" if query else "/"


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("prefixwatch._page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        dollars=_wording.dollars,
        percent=_wording.percent,
        number=_wording.number,
        plural=_wording.plural,
        figures=figures,
        lost_usd=lost_usd,
        utc=lambda seconds: datetime.fromtimestamp(seconds, UTC),
    )
    environment.globals.update(
        advice=advice,
        bars=bars,
        wording=_wording,
        leading_causes=leading_causes,
        split_excerpts=split_excerpts,
        overview_url=_overview_url,
        Listing=Listing,
    )
    return environment


class Page:
    def __init__(self, queries: Queries, base_urls: dict[str, str]) -> None:
        self._queries, self._base_urls = queries, base_urls
        self._environment = _environment()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/", self._overview),
            web.get("/conversations/{id}", self._conversation),
            web.get("/turns/{id}", self._turn),
            web.get("/static/{name}", self._static),
        ]

    def problem(self, message: str) -> web.Response:
        return self._render("problem.html", {"message": message})

    def _render(self, template: str, values: dict[str, Any]) -> web.Response:
        return web.Response(text=self._environment.get_template(template).render(values), content_type="text/html")

    async def _static(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in _STATIC:
            raise web.HTTPNotFound(text="No such file.")
        return web.Response(text=(files(__package__) / "static" / name).read_text("utf-8"), content_type=_STATIC[name])

    async def _overview(self, request: web.Request) -> web.Response:
        listing, page = listing_of(request), whole_number(request, "page", 1, range(1, 10_000))
        everything = await self._queries.releases()
        releases = [
            one for one in everything if listing.agent in ("", one.agent) and listing.release in ("", one.release)
        ]
        rows = await self._queries.compared(releases[:_RELEASES_SHOWN], everything)
        focus = rows[0] if listing.release and rows else None
        skip = (page - 1) * _CONVERSATIONS_A_PAGE
        conversations = await self._queries.conversations(listing, skip, _CONVERSATIONS_A_PAGE + 1)
        values = {
            "base_urls": self._base_urls,
            "everything": everything,
            "listing": listing,
            "totals": added_up(releases),
            "problems": await self._queries.problems(releases),
            "releases": rows,
            "more_releases": len(releases) - len(rows),
            "focus": focus,
            "excerpts": [await self._queries.excerpts(one) for one in focus.revisions[:_EXCERPTS_SHOWN]]
            if focus
            else [],
            "conversations": conversations[:_CONVERSATIONS_A_PAGE],
            "page": page,
            "has_next": len(conversations) > _CONVERSATIONS_A_PAGE,
        }
        return await aside(True, lambda: self._render("overview.html" if everything else "welcome.html", values))

    async def _conversation(self, request: web.Request) -> web.Response:
        turns = await self._queries.conversation(request.match_info["id"])
        if not turns:
            raise web.HTTPNotFound(text="No such conversation. It may have expired.")
        pages = -(-len(turns) // _TURNS_A_PAGE)
        page = whole_number(request, "page", pages, range(1, pages + 1))
        first = turns[0]
        family = await self._queries.conversations(Listing(family=first.family), 0, _RELATIVES_SHOWN)
        relatives = [row for row in family if row.latest.conversation != first.conversation]
        # A sub-agent hangs from the turn that it forked from or, if it inherits nothing, the last one before it began.
        offshoots: defaultdict[str, list[ConversationRow]] = defaultdict(list)
        for row, start in zip(relatives, await self._queries.first_turns(relatives), strict=True):
            if start and (start.parent or (start.sub_agent and not first.sub_agent)):
                before = next((turn.id for turn in reversed(turns) if turn.time <= start.time), "")
                offshoots[start.parent or before].append(row)
        values = {
            "turns": turns,
            "shown": range((page - 1) * _TURNS_A_PAGE, min(len(turns), page * _TURNS_A_PAGE)),
            "numbers": {turn.id: number for number, turn in enumerate(turns, 1)},
            "widest": max(map(bars.size_of, turns)),
            "totals": totals_of(turns),
            "relatives": relatives,
            "offshoots": offshoots,
            "page": page,
            "pages": pages,
        }
        return await aside(True, lambda: self._render("conversation.html", values))

    async def _turn(self, request: web.Request) -> web.Response:
        turn = await self._queries.turn(request.match_info["id"])
        if turn is None:
            raise web.HTTPNotFound(text="No such turn. It may have expired.")
        return self._render("turn.html", {"turn": turn})
