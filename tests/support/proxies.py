"""The one way to start a proxy. Tests reach it through the `start_proxy` fixture."""

import os
from contextlib import AsyncExitStack

import pytest

from prefixwatch._config import ANY_PORT, Config
from prefixwatch._proxy import running
from tests.support.servers import Served


class Proxies(AsyncExitStack):
    """Proxies on free ports, which all end with the block."""

    def __init__(self, provider, folder):
        super().__init__()
        self._provider, self._folder = provider, folder

    async def start(self, *, process=False, flags=(), stdout=None, **settings):
        """A proxy in front of the provider, unless `upstream` says otherwise. It has a `url` and an `admin_url`.

        `settings` are those of the configuration file, such as `limits={"window_tokens": 4000}`.

        The proxy runs on the test's own event loop. `process=True` runs `prefixwatch serve` instead, which is slower,
        and returns a `Served`. That is for a test of signals, memory or what the command prints, and only that takes
        `flags` and `stdout`.
        """
        settings = {"upstream": self._provider.url} | settings
        if process:
            return self.enter_context(Served(self._folder, settings, flags, stdout))
        assert not flags and stdout is None, "flags and stdout need process=True"
        defaults = {"listen": ANY_PORT, "admin": ANY_PORT, "network": {"drain_seconds": 0}}
        with pytest.MonkeyPatch.context() as patch:
            if str(settings["upstream"]).startswith("http://"):
                patch.setenv("SSL_CERT_FILE", os.devnull)  # loading the system's certificates is most of a start
            return await self.enter_async_context(running(Config.model_validate(defaults | settings)))
