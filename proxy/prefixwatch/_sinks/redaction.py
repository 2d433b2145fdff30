"""Keeping credentials out of a recording. A reply may repeat one: in an error, or in its echo of the tools."""

import json
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from prefixwatch._text.strings import utf8
from prefixwatch._wire.values import obj, objects, string

_REDACTED = "[redacted]"
_CREDENTIAL_NAME = re.compile("key|token|auth|secret|cookie|password", re.IGNORECASE)
_URL = re.compile(r"(?P<scheme>\w+://)?(?:(?P<user>[^/?@]*)@)?(?P<place>[^?]*)\??(?P<query>.*)", re.DOTALL)
_SHORTEST_SECRET = 12  # A shorter one is a dummy, such as "k", and replacing it would damage the prompt.


def credentials_among(named_values: Iterable[tuple[str, str]]) -> list[str]:
    """The credentials in these headers or query parameters, without a scheme such as "Bearer"."""
    return [value.rpartition(" ")[2] for name, value in named_values if _CREDENTIAL_NAME.search(name)]


def without_credentials(body: bytes) -> tuple[bytes, list[str]]:
    """The body without the credentials that remote MCP tools carry for their servers, and those credentials."""
    if b'"mcp' not in body:
        return body, []
    parsed, found = json.loads(body), []
    holders = (parsed, *(item for _, item in objects(parsed.get("input"))))
    lists = (holder.get(field) for holder in holders for field in ("tools", "mcp_servers"))
    for tool in (tool for tools in lists for _, tool in objects(tools)):
        for field in tool.keys() & {"authorization", "authorization_token", "headers"}:
            found += [string(value).rpartition(" ")[2] for value in (tool[field], *obj(tool[field]).values())]
            tool[field] = _REDACTED
        for field in tool.keys() & {"url", "server_url"}:
            if url := _URL.fullmatch(string(tool[field])):
                found += [url["user"] or "", *(value for _, value in parse_qsl(url["query"]))]
                tool[field] = (url["scheme"] or "") + url["place"]
    return json.dumps(parsed).encode(), found


def redacted(line: bytes, secrets: Iterable[str]) -> bytes:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            line = line.replace(utf8(json.dumps(secret)[1:-1]), utf8(_REDACTED))
    return line
