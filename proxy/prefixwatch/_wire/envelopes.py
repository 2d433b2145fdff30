"""Reading what a body says beside its prompt. Most agents send the same options on every turn."""

import secrets

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_intdigest

from prefixwatch._model.prompt import Envelope
from prefixwatch._text.strings import label, utf8
from prefixwatch._wire.dialects.base import Dialect, Fields
from prefixwatch._wire.memo import Memo

_MODEL_CHARS = 128
_MEMO_BYTES = 1 << 20
_ENVELOPE_BYTES = 400  # beside its strings


class Envelopes:
    def __init__(self) -> None:
        self._known: Memo[Envelope] = Memo(_MEMO_BYTES, _footprint)
        self._seed = secrets.randbits(63)

    def of(self, dialect: Dialect, fields: Fields, path: str) -> Envelope:
        options = dict(fields.raw)
        for source in dialect.sources:
            options.pop(source.field, None)
        key = xxh3_128_intdigest(msgspec.json.encode(options) + utf8(f"{dialect.name} {path}"), self._seed)
        if known := self._known.get(key):
            return known
        envelope = dialect.envelope(Fields(options), path)
        return self._known.put(key, replace(envelope, model=label(envelope.model, _MODEL_CHARS)))


def _footprint(envelope: Envelope) -> int:
    return _ENVELOPE_BYTES + sum(len(one) for one in msgspec.structs.astuple(envelope) if isinstance(one, str))
