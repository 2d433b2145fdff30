"""Outside programs, on loopback."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import count

import pytest

_INSTALL = {
    "redis-server": "apt-get install redis-server",
    "prometheus": "apt-get install prometheus",
    "promtool": "apt-get install prometheus",
    "prometheus-alertmanager": "apt-get install prometheus-alertmanager",
    "amtool": "apt-get install prometheus-alertmanager",
    "chromium": "apt-get install chromium",
    "docker-compose": "micromamba install -c conda-forge docker-compose",
}
_ports = count(os.getpid() * 499)
PATIENCE_SECONDS = 60  # how long a test waits for something that must happen; never a claim about speed


def need(program):
    """The program's path. Without it the test is skipped, or in CI fails."""
    if path := shutil.which(program):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{program} is missing: {_INSTALL[program]}")


def free_port():
    """Below the range that the system hands out, so that no connection takes it before its server starts."""
    while True:
        port = 20_000 + next(_ports) % 12_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, seconds=PATIENCE_SECONDS):
    """The condition's first true value. A refused connection counts as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.02)
    return pytest.fail(f"still not so after {seconds} seconds: {condition}")


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def started(*command, port, **options):
    """A server process, from when it listens on `port` until the block ends. `options` go to Popen."""
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            eventually(lambda: process.poll() is not None or listens(port))
            assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
            yield process
        finally:
            process.kill()
