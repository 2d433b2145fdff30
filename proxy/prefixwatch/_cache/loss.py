"""What a break costs: the tokens behind it, their price, and whether a smaller prompt makes up for it."""

from math import ceil

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.bill import Bill
from prefixwatch._cache.profiles import Profile
from prefixwatch._cache.simulator import Shared
from prefixwatch._lineage.breaks import Break, path_of
from prefixwatch._lineage.similarity import shared_chars
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Change


class Scale(Struct, frozen=True):
    """Turns positions in a prompt into the provider's tokens."""

    prompt: Prompt
    profile: Profile
    ratio: float  # the provider's tokens for each unit of weight
    old_size: int  # of the prompt that it is compared with
    new_size: int

    def size_of(self, items: int) -> int:
        return round(self.prompt.weight_of(items) * self.ratio)

    def before(self, found: Break, offset: int | None = None) -> Shared:
        """What can still be read. `offset` is the exact character of the break, where the old text was kept."""
        if found.section == "settings":
            at = self.prompt.span(self.profile.section_lost_by(found.name or ""))[0]
            return Shared(at, self.size_of(at))
        within = 0.0
        if found.old and found.new and self.profile.breakpoints == "none":  # others cache whole blocks
            chars = shared_chars(found.old, found.new) if offset is None else offset
            within = self.prompt.sizes[found.at] * min(1, chars / found.new.chars) if found.new.chars else 0
        return Shared(found.at, self.size_of(found.at) + round(within * self.ratio))

    def change(self, found: Break, offset: int | None = None) -> Change:
        shrinks = found.cause in ("pruned", "slid")
        saved = round(found.saved * self.ratio) if shrinks else None
        # What was dropped on purpose is not paid for again, and neither is more than this request holds.
        behind = min(self.old_size - (saved or 0), self.new_size) - self.before(found, offset).tokens
        path = path_of(found, self.prompt)
        return Change(found.section, found.cause, path, found.name, found.places, max(0, behind), saved_tokens=saved)


def priced(change: Change, bill: Bill, turn_lost: int, *, written: bool) -> Change:
    """A trim must pay back all that its turn lost, which takes in the stretch back to the last marker."""
    pays_after, nominal = None, bill.nominal
    if change.saved_tokens and nominal.cache_read:
        lost_usd = nominal.loss(max(change.lost_tokens, turn_lost), written=written) or 0
        pays_after = max(1, ceil(lost_usd / (change.saved_tokens * nominal.cache_read / 1e6)))
    return replace(change, lost_usd=bill.prices.loss(change.lost_tokens, written=written), pays_after_turns=pays_after)
