"""A TCP relay that stands for the network between a proxy and Redis. It runs on the test's own event loop."""

import asyncio
from contextlib import contextmanager, suppress


class DistantRedis:
    """Each command reaches Redis `seconds` late. A proxy connects to `url`."""

    def __init__(self, redis_server, seconds=0):
        self.seconds, self._port = seconds, redis_server.port
        self.holds_commands = False  # whether a pause is keeping some from Redis
        self._flowing, self._connections = asyncio.Event(), set()
        self._flowing.set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    @contextmanager
    def paused(self):
        """No command reaches Redis until the block ends."""
        self._flowing.clear()
        try:
            yield
        finally:
            self.holds_commands = False
            self._flowing.set()

    def _connect(self, reader, writer):
        self._connections.add(asyncio.create_task(self._relay(reader, writer)))

    async def _relay(self, from_proxy, to_proxy):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self._port)
        await asyncio.gather(self._copy(from_proxy, to_redis, delayed=True), self._copy(from_redis, to_proxy))

    async def _copy(self, source, sink, *, delayed=False):
        try:
            with suppress(OSError):
                while data := await source.read(1 << 20):
                    if delayed:
                        await asyncio.sleep(self.seconds)
                        self.holds_commands = not self._flowing.is_set()
                        await self._flowing.wait()
                    sink.write(data)
        finally:
            sink.close()
