"""The names of keys. Each begins with the version of the stored format."""

from prefixwatch._text.strings import utf8

_PREFIX = b"pw1:"
RELEASE_TTL = 30 * 86_400  # releases are compared long after their turns have expired


def key(kind: str, *parts: str | bytes) -> bytes:
    """Parts are joined by a character that no label holds."""
    return b"%b%b:%b" % (_PREFIX, kind.encode(), b"\n".join(p if isinstance(p, bytes) else utf8(p) for p in parts))
