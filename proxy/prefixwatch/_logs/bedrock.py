"""From a record of Bedrock's invocation log to the exchange that it describes."""

import re
from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from prefixwatch._logs.entry import Entry, LoggedCall, Skipped, as_bytes, endpoint_of
from prefixwatch._logs.files import read_json
from prefixwatch._logs.invocations import Invocation
from prefixwatch._sinks.recording import Recorded
from prefixwatch._wire.skipped import SkippedCall
from prefixwatch._wire.values import Json, obj, objects, string

# Bedrock and CloudWatch put these beside the logs: the bodies that are stored apart, and tests of their permissions.
BESIDE_THE_LOGS = re.compile(r"[0-9a-f-]{36}_(?:in|out)put|amazon-bedrock-logs-permission-check|aws-logs-write-test")

_ACTIONS = {
    "Converse": "converse",
    "ConverseStream": "converse-stream",
    "InvokeModel": "invoke",
    "InvokeModelWithResponseStream": "invoke-with-response-stream",
}
# Each count of a record, with its name in the usage of Converse and of InvokeModel.
_COUNTS = (
    ("inputTokenCount", "inputTokens", "input_tokens"),
    ("cacheReadInputTokenCount", "cacheReadInputTokens", "cache_read_input_tokens"),
    ("cacheWriteInputTokenCount", "cacheWriteInputTokens", "cache_creation_input_tokens"),
    ("outputTokenCount", "outputTokens", "output_tokens"),
)
_IN_THE_LOGS = re.compile(r's3://[^"]*/BedrockModelInvocationLogs/[^"]+')
_FAILED = 500  # A record has an error's name, and not its status.
_NOT_LOGGED = "The log has no request body, so the turn is not judged. Turn on the delivery of text data in Bedrock."
_NOT_FOUND = (
    "Bedrock stored the request or its media apart, in a file that is missing here, so the turn is not judged. "
    "Download the bucket's `data` folders too."
)


class StoredApart:
    """The bodies above 100 KB, and the media, to which a record refers by an S3 address."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_name = {file.name: file for file in files}

    def find(self, address: str, log: Path) -> Path:
        """Find a file among those that were given, or else where Bedrock puts it. Raises `FileNotFoundError`."""
        stored = address.rpartition("/")[2]
        for name in (stored, stored.removesuffix(".gz")):
            if (file := self._by_name.get(name, log.parent / "data" / Path(name).name)).is_file():
                return file
        raise FileNotFoundError(address)


def entry_of(invocation: Invocation, apart: StoredApart) -> LoggedCall | None:
    """Return the call that a record describes, or None if no prompt cache serves it, as with an embedding."""
    place, time, record = invocation
    path = f"/model/{string(record['modelId'])}/{_ACTIONS.get(string(record.get('operation')))}"
    if not (endpoint := endpoint_of("POST", path, b"")):
        return None
    if isinstance(endpoint, SkippedCall):
        return Skipped(place, time, endpoint)
    is_converse = endpoint.dialect.name == "converse"
    try:
        body = _body(record, "input", apart, place.file)
        if is_converse:
            _restore_media(obj(body).get("messages"), apart, place.file)
        gap = "" if body else _NOT_LOGGED
    except FileNotFoundError:
        body, gap = None, _NOT_FOUND
    try:
        output = _body(record, "output", apart, place.file)
    except FileNotFoundError:
        output = None  # The record's own counts say what the cache did.

    region, caller = string(record.get("region")), string(obj(record.get("identity")).get("arn"))
    recorded = Recorded(
        time,
        "POST",
        path,
        {"user-agent": _role_in(caller)},
        b"" if gap else as_bytes(body),
        _FAILED if record.get("errorCode") else 200,
        reply=as_bytes(_reply(output, record, is_converse=is_converse)),
    )
    url = f"https://bedrock-runtime.{region}.amazonaws.com{path}"
    return Entry(place, time, endpoint, recorded, url, scope=f"{record.get('accountId')} {region}", gap=gap)


def _body(record: Json, side: str, apart: StoredApart, log: Path) -> Any:
    fields = obj(record.get(side))
    inline, address = fields.get(f"{side}BodyJson"), string(fields.get(f"{side}BodyS3Path"))
    return read_json(apart.find(address, log)) if address and not inline else inline


def _restore_media(holders: object, apart: StoredApart, log: Path) -> None:
    """Put the media back into the messages.

    The log has an address in place of Converse's media. If each request got its own, every turn would be a bust.
    """
    for _, holder in objects(holders):
        for _, block in objects(holder.get("content")):
            _restore_media([block.get("toolResult")], apart, log)
            for medium in map(obj, block.values()):
                if "source" in medium and (address := _IN_THE_LOGS.search(as_bytes(medium["source"]).decode())):
                    medium["source"] = {"bytes": b64encode(apart.find(address[0], log).read_bytes()).decode()}


def _reply(output: object, record: Json, *, is_converse: bool) -> object:
    """Return a record's reply. A stream of InvokeModel is logged as its events, and one of Converse whole."""
    if isinstance(output, list | str) and output:
        return output
    counts = obj(record.get("input")) | obj(record.get("output"))
    usage = {converse if is_converse else invoke: counts[name] for name, converse, invoke in _COUNTS if name in counts}
    reply = obj(output) or ({"output": {}} if is_converse else {"content": []})
    return reply | {"usage": usage | obj(reply.get("usage"))}


def _role_in(arn: str) -> str:
    """Return the role or user that made the call, which is all that tells an account's agents apart."""
    kind, *names = arn.split("/")
    return "" if not names else names[0] if kind.endswith("assumed-role") else names[-1]
