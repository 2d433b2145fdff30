"""One turn's writes to the store: its announcement while it is in flight, and its record when it is complete."""

import time
from collections.abc import Awaitable, Sequence

from prefixwatch._engine.filing import Filing
from prefixwatch._lineage.match import Match
from prefixwatch._model.trace import Record
from prefixwatch._model.turn import Turn
from prefixwatch._store.turns import Receipt, Turns

_NEAR_SECONDS = 0.001  # for a round trip


class Filer:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self.filing: Filing | None = None
        self.store_is_near = False
        self._receipt: Receipt | None = None  # set once the store has taken the announcement

    async def announce(self, turn: Turn, filing: Filing, match: Match) -> Receipt:
        """If this raises `StoreAway`, the announcement is repeated with the turn's record."""
        self.filing, started = filing, time.perf_counter()
        receipt = self._receipt = await self._turns.announce(Record(turn, filing.trace), filing.announcement)
        self.store_is_near = time.perf_counter() - started < _NEAR_SECONDS
        self.filing = filing.having_displaced(receipt.displaced, match)
        return receipt

    def withdraw(self, *, restore: bool) -> Sequence[Awaitable[object]]:
        """With `restore`, the index names the turn that it named before."""
        filing, receipt, self.filing, self._receipt = self.filing, self._receipt, None, None
        return [self._turns.withdraw(filing.announcement, receipt, restore=restore)] if filing and receipt else []

    def complete(self, record: Record, index: dict[bytes, str]) -> Sequence[Awaitable[object]]:
        """The writes are on their way when this returns. A record without a trace leaves no other mark."""
        withdrawal = () if record.trace else self.withdraw(restore=True)
        missed = self.filing.announcement if self.filing and not self._receipt else None
        return [*withdrawal, self._turns.complete(record, index, missed)]


def was_overtaken(match: Match, receipt: Receipt, nominees: Sequence[str]) -> bool:
    """Whether the announcement met something in the store that the match did not see, and that may change it."""
    if receipt.rival is not None or receipt.parent_gone:
        return True
    if not match.query.caller.thread or match.verdict == "retry":
        return False  # without an id, a turn with the same prompt and another parent is another conversation's
    return receipt.displaced not in (None, *nominees, *[one.turn.address for one in match.same_prompt])
