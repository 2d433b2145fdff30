"""What recent turns left in the provider's cache with the repairs, and would have left without them."""

from collections.abc import Awaitable, Sequence
from zlib import crc32

from prefixwatch._cache.counterfactual import Footprint
from prefixwatch._model.turn import Turn
from prefixwatch._store import codec
from prefixwatch._store import operations as op
from prefixwatch._store.keys import key

# For each agent, model and version. Requests that open alike take the same slot. The versions have slots of their own,
# since a clock would otherwise fill them all, and push out the openings that its repair has made stable.
_SLOTS = 16


class Footprints:
    def __init__(self, backend: op.Backend, ttl: int) -> None:
        self._backend, self._ttl = backend, ttl

    async def before(self, turn: Turn) -> list[Footprint | None]:
        """Return the latest footprint of the conversation that the turn carries on, and then some of its agent's."""
        (own,), others = await self._backend.run(
            op.Get([key("g", turn.parent_conversation)]), op.GetTable(_agents(turn))
        )
        return [codec.decode(encoded, Footprint) if encoded else None for encoded in (own, *others.values())]

    def add(self, turn: Turn, opening: Sequence[bytes], footprint: Footprint) -> Awaitable[object]:
        """`opening` has that of each version of the request. If they are the same, they take one slot."""
        encoded = codec.encode(footprint)
        slots = (version * _SLOTS + crc32(own) % _SLOTS for version, own in enumerate(dict.fromkeys(opening)))
        return self._backend.run(
            op.Put(key("g", turn.conversation), encoded, self._ttl),
            op.PutFields(_agents(turn), {b"%d" % slot: encoded for slot in slots}, self._ttl),
        )


def _agents(turn: Turn) -> bytes:
    return key("g", turn.agent, turn.model or "")
