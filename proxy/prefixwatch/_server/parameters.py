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
    if query.get("release") and not query.get("agent"):
        raise web.HTTPBadRequest(text="`release` needs an `agent`.")
    return Listing(
        query.get("agent", ""), query.get("release", ""), query.get("problems", "") not in ("", "0", "false")
    )
