"""Query parameters of the admin port."""

from aiohttp import web

from prefixwatch._store.fleet import Listing


def whole_number(request: web.Request, name: str, default: int, allowed: range = range(1_000_000)) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) in allowed):
        raise web.HTTPBadRequest(text=f"`{name}` must be a whole number from {allowed[0]} to {allowed[-1]}.")
    return int(text)


def listing_of(request: web.Request) -> Listing:
    query = request.query
    agent = query.get("agent", "")  # a release has no meaning without its agent
    return Listing(agent, agent and query.get("release", ""), query.get("problems", "") not in ("", "0", "false"))
