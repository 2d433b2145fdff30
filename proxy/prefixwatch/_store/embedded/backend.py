"""The embedded backend: an SQLite database in memory, and a file from which the next process starts.

Operations run in memory, at once. A thread repeats the writes in the file a moment later, without prompt text. So no
request waits for the disk, and a disk that fails costs only what the next process remembers. Several processes can
repeat their writes in one file, where they add up as those of replicas do in Redis.
"""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from prefixwatch._store import codec
from prefixwatch._store import operations as op
from prefixwatch._store.embedded.database import Database, is_locked
from prefixwatch._store.embedded.file import StoreFile, UnsavedWrites
from prefixwatch._store.eviction import Evictions, Tier, tier_of

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.5
_EXPIRE_SECONDS = 60  # expired keys go this often even without traffic
_MAX_UNSAVED_BYTES = 16 << 20
_MAX_UNCHECKED_BYTES = 32 << 10  # the size of the database is checked after this much has been written


class EmbeddedBackend:
    answers = 0
    writes_at_once = True

    def __init__(self, max_bytes: int, path: Path | None = None) -> None:
        """Without a `path`, nothing outlives the process."""
        self.up = True  # until it is closed
        self.evictions = Evictions("Raise store.memory_bytes, or lower store.retention_hours")
        self._memory = Database(max_bytes)
        self._file = path and StoreFile(path, max_bytes)
        self._disk_thread = ThreadPoolExecutor(1, "store")  # its own, so that a stuck disk holds up no other work
        self._unsaved: list[UnsavedWrites] = []
        self._unsaved_bytes = self._unchecked_bytes = 0
        self._warned = False
        self._closing = asyncio.Event()
        self._upkeep: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if self._file:
            try:
                if loaded := await asyncio.wrap_future(self._disk_thread.submit(self._file.load)):
                    self._memory.close()
                    self._memory = loaded
            except (OSError, sqlite3.Error) as error:
                self._warn(error)
        self._memory.prepare()
        self._memory.stop_committing()
        self._memory.run((), time.time())
        self._evict()  # the bound may have been lowered
        await self._save()  # so that a disk that takes no writes is reported at the start
        self._upkeep = asyncio.create_task(self._keep_up())

    async def close(self) -> None:
        self._closing.set()
        if self._upkeep:
            await self._upkeep
        self.up = False
        if self._unsaved:
            await self._save()
        self._disk_thread.shutdown(wait=False)
        self._memory.close()

    def run(self, *operations: op.Operation) -> op.Results:
        """Run the operations now. As with Redis, they take effect whether or not the future is awaited."""
        if not self.up:
            return op.complete(asyncio.get_running_loop().create_future(), None)
        now, writes = time.time(), [write for write in operations if not isinstance(write, op.Read)]
        results = self._memory.run(operations, now)
        self._unchecked_bytes += len(codec.encode(writes))
        if self._unchecked_bytes > _MAX_UNCHECKED_BYTES:
            self._evict()
        if self._file and writes:
            self._queue(writes, now)
        return op.complete(asyncio.get_running_loop().create_future(), results)

    def _evict(self) -> None:
        self._unchecked_bytes = 0
        for tier, keys in self._memory.evict().items():
            self.evictions.add(tier, keys)

    def _queue(self, writes: Sequence[op.Write], now: float) -> None:
        if self._unsaved_bytes > _MAX_UNSAVED_BYTES:
            self._warn("the disk is too far behind")
        elif lasting := [_without_text(write) for write in writes if tier_of(write.key) != Tier.TEXT]:
            self._unsaved.append(UnsavedWrites(lasting, now))
            self._unsaved_bytes += len(codec.encode(lasting))

    async def _keep_up(self) -> None:
        saved_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _SAVE_SECONDS)
                return
            if self._unsaved or time.monotonic() - saved_at >= _EXPIRE_SECONDS:
                saved_at = time.monotonic()
                self._memory.run((), time.time())
                await self._save()

    async def _save(self) -> None:
        """Save the waiting writes. If the file does not take them, they are given up unless it was only locked."""
        batch, size = self._unsaved, self._unsaved_bytes
        self._unsaved, self._unsaved_bytes = [], 0
        if self._file:
            try:
                await asyncio.wrap_future(self._disk_thread.submit(self._file.save, batch))
            except (OSError, sqlite3.Error) as error:
                self._warn(error)
                if is_locked(error) and batch:
                    self._unsaved[:0] = batch
                    self._unsaved_bytes += size

    def _warn(self, cause: object) -> None:
        if self._file and not self._warned:
            self._warned = True
            log.warning(
                "cannot save to %s (store.path): %s. Requests are still judged and limited, but a restart may forget "
                "them. This is logged only once",
                self._file.path,
                getattr(cause, "strerror", None) or cause,
            )


def _without_text(write: op.Write) -> op.Write:
    if isinstance(write, op.PutFields) and write.without_text:
        return op.PutFields(write.key, write.without_text, write.ttl, write.overwrite)
    return write
