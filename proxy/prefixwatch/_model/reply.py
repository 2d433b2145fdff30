"""What a provider answered, in the same terms for every dialect."""

from msgspec import Struct, field

from prefixwatch._model.items import Block


class Usage(Struct, frozen=True):
    """Token counts as reported. None means that the reply did not say."""

    input: int | None = None  # cache reads and writes included
    cache_read: int | None = None
    cache_write: int | None = None
    output: int | None = None
    prompt_size: int | None = None  # None when `input` adds up a loop on the server


class Overflow(Struct, frozen=True):
    """A prompt that does not fit its window, as a provider's error states it."""

    tokens: int
    limit: int


class Reply(Struct):
    id: str = ""
    blocks: list[Block] = field(default_factory=list)
    usage: Usage = Usage()
    complete: bool = False  # it ran to its end, and the end was no error
