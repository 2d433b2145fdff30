"""For each agent, what it has paid above each plan, summed over all replicas. See `_cache/plans.py`."""

from collections import Counter, defaultdict

from prefixwatch._cache.plans import PLANS, Charge, Standing
from prefixwatch._store import operations as op
from prefixwatch._store.keys import key

_TTL = 7 * 86_400
PERIOD_SECONDS = _TTL  # totals begin afresh each week, so that old savings cannot hide new waste for long
_FIELDS = {plan: f"{plan.marks} {'long' if plan.long else 'short'}".encode() for plan in PLANS}
_TURNS, _RETURNS, _BILL, _UNREAD_SINCE = b"turns", b"returns", b"bill", b"unread since"


class Standings:
    def __init__(self, backend: op.Backend) -> None:
        self._backend = backend
        self._pending: defaultdict[bytes, Counter[bytes]] = defaultdict(Counter)

    def add(self, name: bytes, charge: Charge) -> None:
        """The sums are written with the next batch of totals, or before they are read."""
        excess = {_FIELDS[plan]: amount for plan, amount in charge.excess.items()}
        self._pending[name].update({_TURNS: 1, _RETURNS: int(charge.returns), _BILL: charge.bill, **excess})

    def take_writes(self) -> list[op.Operation]:
        return [self._take(name) for name in list(self._pending)]

    def _take(self, name: bytes) -> op.Operation:
        return op.AddFields(key("w") + name, self._pending.pop(name), _TTL)

    async def with_charge(self, name: bytes, charge: Charge) -> Standing:
        self.add(name, charge)
        _, table, (booked,) = await self._backend.run(
            self._take(name), op.GetTable(key("w") + name), op.Get([key("wb") + name])
        )
        excess = {plan: int(table.get(field, 0)) for plan, field in _FIELDS.items()}
        since = float(table[_UNREAD_SINCE]) if _UNREAD_SINCE in table else None
        turns, returns, bill = (int(table.get(field, 0)) for field in (_TURNS, _RETURNS, _BILL))
        return Standing(turns, returns, bill, excess, int(booked or 0), since)

    async def book(self, name: bytes, total: int) -> int:
        """Raise the waste that has been reported to `total`. Returns by how much it rose, which no other turn gets."""
        (before,) = await self._backend.run(op.Swap(key("wb") + name, b"%d" % total, _TTL))
        if int(before or 0) > total:  # another turn has just booked more
            await self.book(name, int(before))
            return 0
        return total - int(before or 0)

    async def note_unread_since(self, name: bytes, since: float | None) -> None:
        table = key("w") + name
        await self._backend.run(
            op.DropFields(table, [_UNREAD_SINCE])
            if since is None
            else op.PutFields(table, {_UNREAD_SINCE: b"%f" % since}, _TTL, overwrite=False)
        )
