"""A memo bounded in bytes, whose hits cost one dictionary look-up."""

from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Memo(Generic[V]):
    """Two generations: when the young one is full it becomes the old one, and the old one is dropped.

    A request looks up each of its messages, from the event loop or from a worker thread. An LRU cache would need a
    lock and a reordering for every hit; here a race can only lose an entry.
    """

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._young: dict[Hashable, tuple[V, int]] = {}
        self._old: dict[Hashable, tuple[V, int]] = {}
        self._young_bytes = 0

    def get(self, key: Hashable) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.get(key):
            return self.put(key, *entry)
        return None

    def put(self, key: Hashable, value: V, size: int) -> V:
        if size <= self._generation_bytes:
            if self._young_bytes + size > self._generation_bytes:
                self._old, self._young, self._young_bytes = self._young, {}, 0
            self._young[key] = (value, size)
            self._young_bytes += size
        return value
