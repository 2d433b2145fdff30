"""The stage after the reply has gone out: waste that only the agent's traffic as a whole can show."""

from prefixwatch._cache.plans import choose
from prefixwatch._engine.progress import Progress
from prefixwatch._engine.settlement import Settlement, with_share
from prefixwatch._lineage.query import Caller
from prefixwatch._store.standings import PERIOD_SECONDS
from prefixwatch._store.store import Store
from prefixwatch._text.strings import utf8

_USUAL_WAIT_SECONDS = 1.0  # for a reply to begin, where a recording does not say


async def book(store: Store, caller: Caller, progress: Progress) -> Settlement:
    """A healthy turn only adds to sums in this process. Raises `StoreAway`."""
    settled, client, now = progress.settlement, progress.client, progress.time
    if slot := progress.explanation.slot:
        processed = progress.forwarded and progress.status and not progress.failed
        await store.samples.note_reply(slot, (progress.began or now + _USUAL_WAIT_SECONDS) if processed else None)
    if not (charge := settled.charge):
        return settled
    name = caller.key(b"standing", utf8(f"{client.agent}\n{client.release}\n{progress.model}\n{now // PERIOD_SECONDS}"))
    if not charge.may_reveal:
        store.standings.add(name, charge)
        return settled
    standing = await store.standings.with_charge(name, charge)
    choice = choose(standing, charge, now)
    amount = await store.standings.book(name, choice.total) if choice.total > standing.booked else 0
    if choice.unread_since != standing.unread_since:
        await store.standings.note_unread_since(name, choice.unread_since)
    return with_share(settled, choice, amount) if amount or charge.open else settled
