"""What a request to the admin port names, in its path and its query."""

from aiohttp import web

from prefixwatch._admin.queries import Queries
from prefixwatch._model.turn import Turn
from prefixwatch._store.rollups import Listing
from prefixwatch._text.strings import label


def whole_number(request: web.Request, name: str, default: int, allowed: range = range(1_000_000)) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) in allowed):
        raise web.HTTPBadRequest(text=f"`{name}` must be a whole number from {allowed[0]} to {allowed[-1]}.")
    return int(text)


def name_of(request: web.Request, parameter: str) -> str:
    """An agent's or a release's name, cut and escaped as it was when it was stored."""
    return label(request.query.get(parameter, ""))


def listing_of(request: web.Request) -> Listing:
    agent, release = name_of(request, "agent"), name_of(request, "release")
    if release and not agent:
        raise web.HTTPBadRequest(text="`release` needs an `agent`.")
    return Listing(agent, release, bool(whole_number(request, "problems", 0, range(2))))


async def turn_in(request: web.Request, queries: Queries) -> Turn:
    if turn := await queries.turn(request.match_info["id"]):
        return turn
    raise web.HTTPNotFound(text="No such turn. It may have expired.")


async def conversation_in(request: web.Request, queries: Queries) -> list[Turn]:
    if turns := await queries.conversation(request.match_info["id"]):
        return turns
    raise web.HTTPNotFound(text="No such conversation. It may have expired.")
