"""The stored form of values, which replicas of different releases share during a rolling deploy.

Reading is tolerant: a field or an enumeration's value that only a later release knows is ignored.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from prefixwatch._model.trace import Record, Trace
from prefixwatch._model.turn import Turn
from prefixwatch._report.totals import Totals
from prefixwatch._store.earlier_releases import HIDDEN_TOTAL, StoredRecord

T = TypeVar("T")

# What stands in for an unknown value in a field that has no default.
_SUBSTITUTES = {"kind": "other", "role": "user", "hint": "", "cause": "edited"}

encode = msgspec.msgpack.Encoder().encode


class _UnknownValue(Exception):
    pass


def encode_record(record: Record) -> bytes:
    return encode((record.turn, record.trace))


def decode_record(encoded: bytes) -> Record:
    stored = decode(encoded, StoredRecord[Trace | None])
    return Record(stored.whole_turn, stored.trace)


def decode_turn(encoded: bytes) -> Turn:
    """Decode only the turn of a record, which is much quicker."""
    try:
        stored: StoredRecord[msgspec.Raw] = _decoder(StoredRecord[msgspec.Raw]).decode(encoded)
    except msgspec.ValidationError:
        return decode_record(encoded).turn
    return stored.whole_turn


def decode(encoded: bytes, kind: type[T]) -> T:
    """Decode a value. Raises `ValueError` if the bytes are damaged, or it cannot do without its unknown part."""
    try:
        value: T = _decoder(kind).decode(encoded)
        return value
    except msgspec.ValidationError as error:
        try:
            return msgspec.convert(_known_part(msgspec.msgpack.decode(encoded), inspect.type_info(kind)), kind)
        except _UnknownValue:
            raise error from None


def encode_totals(totals: Totals, prefix: str = "") -> dict[bytes, int]:
    """Return the fields of a table to which these totals are added."""
    return {f"{prefix}{name}".encode(): amount for name, amount in msgspec.to_builtins(totals).items()}


def decode_totals(table: dict[bytes, bytes]) -> dict[str, Totals]:
    """Return the totals in a table by their prefixes. A field whose name begins with "=" is a plain value."""
    amounts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for field, value in table.items():
        if not (name := field.decode().removeprefix(HIDDEN_TOTAL)).startswith("=") and value.isdigit():
            prefix, _, total = name.rpartition("/")
            amounts[prefix][total] = amounts[prefix].get(total, 0) + int(value)
    return {"": Totals()} | {prefix: Totals.named(named) for prefix, named in amounts.items()}


_decoder: Callable[[Any], Any] = cache(msgspec.msgpack.Decoder)


def _known_part(value: Any, shape: inspect.Type) -> Any:
    """Return the part of a value that this release knows. The rest becomes None or a default, or leaves its list."""
    match shape:
        case inspect.LiteralType(values=values) if value not in values:
            raise _UnknownValue
        case inspect.UnionType(types=types) if value is not None:
            return next(iter(_known_elements([value], types[0])), None)
        case inspect.CollectionType(item_type=element) if isinstance(value, list):
            return _known_elements(value, element)
        case inspect.TupleType(item_types=elements) if isinstance(value, list):
            return list(map(_known_part, value, elements))
        case inspect.StructType(fields=fields) if isinstance(value, list):
            return list(map(_known_field, value, fields))
    return value


def _known_elements(values: list[Any], shape: inspect.Type) -> list[Any]:
    known = []
    for value in values:
        try:
            known.append(_known_part(value, shape))
        except _UnknownValue:
            continue
    return known


def _known_field(value: Any, field: inspect.Field) -> Any:
    try:
        return _known_part(value, field.type)
    except _UnknownValue:
        substitute = _SUBSTITUTES.get(field.name, field.default)
        if substitute is msgspec.NODEFAULT:
            raise
        return substitute
