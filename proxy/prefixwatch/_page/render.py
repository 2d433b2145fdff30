"""The templates, and all that they may call."""

import asyncio
from datetime import UTC, datetime
from urllib.parse import urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from prefixwatch import _wording
from prefixwatch._core import advice, totals
from prefixwatch._page import bars, diff
from prefixwatch._server.queries import leading_causes


def _overview_url(agent: str = "", release: str = "", problems: bool = False, page: int = 1) -> str:
    given = {"agent": agent, "release": release, "problems": int(problems), "page": page > 1 and page}
    query = urlencode({name: value for name, value in given.items() if value})
    return f"/?{query}" if query else "/"


_templates = Environment(
    loader=PackageLoader("prefixwatch._page"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    dollars=_wording.dollars,
    percent=_wording.percent,
    number=_wording.number,
    plural=_wording.plural,
    figures=totals.figures,
    lost_usd=totals.lost_usd,
    utc=lambda seconds: datetime.fromtimestamp(int(seconds), UTC),
    words=lambda name: name.replace("_", " "),
)
_templates.globals.update(
    advice=advice,
    bars=bars,
    wording=_wording,
    is_heavy=totals.is_heavy,
    loss_of=totals.loss_of,
    leading_causes=leading_causes,
    stretches=diff.stretches,
    overview_url=_overview_url,
)


async def render(template: str, /, **values: object) -> web.Response:
    """In a thread, so that the relay goes on, and not in one of those that requests wait for."""
    text = await asyncio.to_thread(lambda: _templates.get_template(template).render(values))
    return web.Response(text=text, content_type="text/html")
