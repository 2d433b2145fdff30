"""What every measure needs: to time a request, and to print a Markdown table."""

import time
from collections import Counter
from collections.abc import Sequence

import aiohttp

from bench.targets import Target

PATH = "/v1/chat/completions"
HEADERS = {"content-type": "application/json", "authorization": "Bearer sk-dummy-bench"}


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *cells)]
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)


async def send(
    http: aiohttp.ClientSession, target: Target, body: bytes, verdicts: Counter[str] | None = None
) -> list[float]:
    """Milliseconds from the start to each chunk of the reply."""
    started = time.perf_counter()
    async with http.post(target.url + PATH, data=body, headers=HEADERS) as reply:
        reply.raise_for_status()
        if verdicts is not None and "x-prefixwatch-verdict" in reply.headers:
            verdicts[reply.headers["x-prefixwatch-verdict"]] += 1
        return [1000 * (time.perf_counter() - started) async for _ in reply.content.iter_any()]
