"""Redis' errors, and how to name them safely.

The text of an error is never kept or logged. It may quote a key or an argument, and those hold names and passwords.
"""

import re
from typing import Any

from redis.exceptions import RedisError

from prefixwatch._store.redis.commands import Command

# These codes describe the state of the server. Any other describes one command or one key.
_OUTAGES = {"BUSY", "CLUSTERDOWN", "LOADING", "MASTERDOWN", "MISCONF", "NOAUTH", "NOREPLICAS", "OOM", "READONLY"}
_KIND_OF_KEY = re.compile(rb"pw\d+:\w+:")


class ErrorReply:
    """Stands in a list of replies for a command that Redis rejected."""

    def __init__(self, message: str) -> None:
        self.code = message.partition(" ")[0]


class Rejected(Exception):
    """Redis rejected a command. The message is such as `WRONGTYPE for HMGET on pw1:t:*`."""

    def __init__(self, command: Command, reply: ErrorReply) -> None:
        self.code, self.command = reply.code, command[0]
        self.is_outage = self.code in _OUTAGES
        key = command[3 if self.command == "EVAL" else 1]
        kind = isinstance(key, bytes) and _KIND_OF_KEY.match(key)
        super().__init__(f"{self.code} for {self.command}" + (f" on {kind[0].decode()}*" if kind else ""))


def rejections(commands: list[Command], replies: list[Any]) -> list[Rejected]:
    pairs = zip(commands, replies, strict=True)
    return [Rejected(command, reply) for command, reply in pairs if isinstance(reply, ErrorReply)]


def describe(failure: BaseException) -> str:
    """Name the root cause of a failure for the log."""
    if isinstance(failure, Rejected | OSError):
        return str(failure) or type(failure).__name__
    if isinstance(failure, RedisError) and failure.status_code:
        return failure.status_code
    cause = failure.__cause__ or failure.__context__
    return describe(cause) if cause else type(failure).__name__
