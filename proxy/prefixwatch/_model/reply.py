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
    long_write: int | None = None  # the part of `cache_write` that has the longer lifetime
    model: str = ""  # set for a pass that another model made
    passes: tuple["Usage", ...] = ()  # where the reply lists each time that a model ran; the counts are their sums

    @property
    def first_pass(self) -> "Usage":
        """The one that read the request's own prompt."""
        return self.passes[0] if self.passes else self


class Overflow(Struct, frozen=True):
    """A prompt that does not fit its window, as a provider's error states it."""

    tokens: int
    limit: int


class Reply(Struct):
    id: str = ""
    blocks: list[Block] = field(default_factory=list)
    usage: Usage = Usage()
    complete: bool = False  # it ran to its end, and the end was no error
    error: bool = False  # it ended in an error, though its status was a success
    model: str = ""
    tier: str = ""  # the service tier and the speed that served it
    speed: str = ""
    host: str = ""  # the provider that an aggregator chose
    edited: bool = False  # the provider says that it cleared part of the prompt
    compacted_to: int | None = None  # the prompt's size after a compaction on the server, where it says
