"""The questions that matching asks of the store, each as a generator that yields its needs and is sent the answers."""

from collections.abc import Iterable, Sequence

from prefixwatch._lineage import quotations
from prefixwatch._lineage.match import Asking, Find, Load
from prefixwatch._lineage.query import Query
from prefixwatch._lineage.quotations import Quotation
from prefixwatch._model.trace import Earlier


def look_up(keys: list[bytes], nominees: Sequence[str] = ()) -> Asking[list[Earlier]]:
    addresses = yield Find(keys)
    return (yield from load([*addresses, *nominees]))


def load(addresses: Iterable[str | None]) -> Asking[list[Earlier]]:
    distinct = list(dict.fromkeys(filter(None, addresses)))
    found: list[Earlier] = (yield Load(distinct)) if distinct else []
    return found


def quotations_in(query: Query) -> Asking[list[Quotation]]:
    places = quotations.keys_to_look_up(query.caller, query.prompt)
    addresses: list[str | None] = (yield Find(list(places))) if places else []
    sources = {one.turn.address: one for one in (yield from load(addresses))}
    found = zip(places.items(), addresses, strict=True)
    return [Quotation(key, at, sources[address]) for (key, at), address in found if address in sources]
