import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import RedisServer, Served

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _own_environment():
    """The developer's own settings, keys and proxies reach no test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("PREFIXWATCH_", "OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_")):
                patch.delenv(name)
            elif name.upper().endswith("_PROXY"):
                patch.delenv(name)
        yield


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server.start()


@pytest.fixture
def serve(tmp_path):
    """Starts `prefixwatch serve` processes, which end with the test."""
    with ExitStack() as stack:
        yield lambda *flags, **settings: stack.enter_context(Served(tmp_path, *flags, **settings))
