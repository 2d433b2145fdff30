"""The family that a client's ids put a request in. Some sub-agents name only the session that started them."""

from contextlib import suppress

from prefixwatch._lineage.query import Caller
from prefixwatch._model.client import Client
from prefixwatch._store.budgets import Budgets
from prefixwatch._store.operations import StoreAway
from prefixwatch._text.strings import utf8


async def family_of(client: Client, caller: Caller, budgets: Budgets) -> str:
    """Empty when the client sends no id."""
    session = client.parent_session or client.session
    if not session:
        return ""
    family = _digest(caller, session)
    with suppress(StoreAway):  # the look-ups that follow will fail too, and are counted
        if client.parent_session:
            family = await budgets.family_of(family)
        if client.own_session not in ("", session):
            await budgets.join(_digest(caller, client.own_session), family)
    return family


def _digest(caller: Caller, session: str) -> str:
    return caller.key(b"family", utf8(session))[:6].hex()
