"""The two servers that the benchmark brings along: `python -m bench.servers PORT [UPSTREAM]`.

Without an upstream it is one. With one it is the bare relay: the least that an aiohttp proxy can do.
"""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from bench.work import answer


def bare_relay(upstream: str) -> Handler:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)

    async def relay(request: web.Request) -> web.StreamResponse:
        headers = {name: value for name, value in request.headers.items() if name.lower() != "host"}
        async with session.post(upstream + request.path_qs, data=await request.read(), headers=headers) as reply:
            response = web.StreamResponse(status=reply.status, headers=reply.headers)
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
        return response

    return relay


async def serve(port: int, upstream: str = "") -> None:
    application = web.Application(client_max_size=1 << 28)
    application.router.add_post("/{path:.*}", bare_relay(upstream) if upstream else answer)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), *sys.argv[2:]))
