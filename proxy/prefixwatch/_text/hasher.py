"""Keyed digests of users' text."""

import hashlib

from prefixwatch._text.strings import utf8


class Hasher:
    """Digests are stored, so replicas that share a store must share the secret."""

    def __init__(self, secret: str = "") -> None:
        key = hashlib.blake2b(utf8(f"prefixwatch {secret}")).digest()
        self.start = hashlib.blake2b(key=key, digest_size=16).copy

    def hash(self, *parts: bytes, size: int = 16) -> bytes:
        state = self.start()
        state.update(b"\xff".join(parts))
        return state.digest()[:size]

    def hash_if_set(self, text: str, size: int) -> bytes:
        return self.hash(utf8(text), size=size) if text else b""
