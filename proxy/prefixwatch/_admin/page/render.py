"""The templates, and all that they may call."""

import asyncio
from datetime import UTC, datetime
from urllib.parse import urlencode

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined

from prefixwatch._admin.page import bars, diff
from prefixwatch._admin.queries import leading_causes
from prefixwatch._cache import advice, fixes
from prefixwatch._report import totals, wording


def _overview_url(agent: str = "", release: str = "", problems: bool = False, page: int = 1) -> str:
    given = {"agent": agent, "release": release, "problems": int(problems), "page": page > 1 and page}
    query = urlencode({name: value for name, value in given.items() if value})
    return f"/?{query}" if query else "/"


_templates = Environment(
    loader=PackageLoader("prefixwatch._admin.page"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    dollars=wording.dollars,
    percent=wording.percent,
    number=wording.number,
    plural=wording.plural,
    figures=totals.figures,
    lost_usd=totals.lost_usd,
    utc=lambda seconds: datetime.fromtimestamp(int(seconds), UTC),
    words=lambda name: name.replace("_", " "),
)
_templates.globals.update(
    advice=advice,
    fixes=fixes,
    bars=bars,
    wording=wording,
    is_heavy=totals.is_heavy,
    loss_of=totals.loss_of,
    leading_causes=leading_causes,
    pieces=diff.pieces,
    overview_url=_overview_url,
)


async def render(template: str, /, **values: object) -> web.Response:
    """Rendering runs in the default thread pool, so that it holds up neither the relay nor the analysis."""
    text = await asyncio.to_thread(lambda: _templates.get_template(template).render(values))
    return web.Response(text=text, content_type="text/html")
