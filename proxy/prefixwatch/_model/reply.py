"""What a provider answered, in the same terms for every dialect."""

from msgspec import Struct, field

from prefixwatch._model.items import Block


class Usage(Struct, frozen=True):
    """Token counts as reported. None means that the reply did not say."""

    input: int | None = None  # cache reads and writes included
    cache_read: int | None = None
    cache_write: int | None = None
    output: int | None = None
    window: int | None = None  # the size of the prompt; None when `input` adds up a loop on the server


class Reply(Struct):
    id: str = ""
    blocks: list[Block] = field(default_factory=list)
    usage: Usage = Usage()
    complete: bool = False  # it ran to its end, and the end was no error
