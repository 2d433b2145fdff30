"""What any replica has seen of an agent before: its openings, and its kinds of large item."""

from collections.abc import Iterable

from prefixwatch._lineage.openings import Sightings
from prefixwatch._store import codec
from prefixwatch._store import operations as op
from prefixwatch._store.keys import RELEASE_TTL, key, recently_written


class Seen:
    def __init__(self, backend: op.Backend, ttl: int) -> None:
        self._backend, self._ttl = backend, ttl
        self._written = recently_written(ttl)

    async def openings(self, name: bytes) -> Sightings | None:
        ((found,),) = await self._backend.run(op.Get([key("o") + name]))
        return codec.decode(found, Sightings) if found else None

    async def keep_openings(self, name: bytes, sightings: Sightings) -> None:
        await self._backend.run(op.Put(key("o") + name, codec.encode(sightings), self._ttl))

    async def new_kinds(self, agent: str, kinds: Iterable[str]) -> list[str]:
        """Of these kinds of item, the ones that no replica has seen from the agent. Each is returned only once."""
        keys = {kind: name for kind in kinds if (name := key("k", agent, kind)) not in self._written}
        if not keys:
            return []
        seen = await self._backend.run(*(op.Swap(name, b"1", RELEASE_TTL) for name in keys.values()))
        self._written.update(dict.fromkeys(keys.values(), b""))
        return [kind for kind, earlier in zip(keys, seen, strict=True) if earlier is None]
