"""How much of some traffic was judged, and which calls were skipped because they are in no dialect."""

from collections import Counter

from msgspec import Struct, field

from prefixwatch._model.turn import Turn
from prefixwatch._report.wording import plural

_MOST_PATHS = 20  # listed one by one


class Coverage(Struct):
    judged: int = 0
    unknown: int = 0  # turns that got no verdict
    without_usage: int = 0  # judged turns that did not fail, and whose cost is unknown all the same
    without_cache_figures: int = 0  # turns with usage that could have read from the cache, and do not say if they did
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)  # calls in no dialect, by path and reason
    unread_logs: int = 0  # files that may hold more calls

    def add(self, turn: Turn) -> None:
        if turn.verdict == "unknown":
            self.unknown += 1
        else:
            self.judged += 1
            self.without_usage += turn.tokens.input is None and not (turn.failed or turn.refusal)
            if turn.tokens.input and turn.tokens.cache_read is None:
                self.without_cache_figures += bool(turn.tokens.shared or (turn.opening and turn.opening.shared))

    @property
    def calls(self) -> int:
        return self.judged + self.unknown + self.skipped.total()

    @property
    def _is_usage_partial(self) -> bool:
        """Whether only some turns have their usage. If none has, the whole bill is shown as unknown."""
        return 0 < self.without_usage < self.judged

    def lines(self) -> list[str]:
        """The count, and then each path that was skipped. A path is users' text."""
        lines = [f"Judged {self.judged:,} of {plural(self.calls, 'call')} to a model."]
        if self._is_usage_partial:
            lines.append(f"The bill leaves out {plural(self.without_usage, 'turn')} whose usage is unknown.")
        listed = self.skipped.most_common(_MOST_PATHS)
        lines += [f"Skipped {plural(calls, 'call')} to {path}: {reason}." for (path, reason), calls in listed]
        if others := self.skipped.total() - sum(calls for _, calls in listed):
            lines.append(f"Skipped {plural(others, 'call')} to other paths.")
        return lines

    def doubts(self) -> list[str]:
        """Clauses on what a report of the turns cannot know. With any of them, the traffic is not called clean."""
        doubts = []
        if calls := self.skipped.total():
            doubts.append(f"{plural(calls, 'call')} to a model {'was' if calls == 1 else 'were'} skipped")
        if self.unread_logs:
            doubts.append(f"{plural(self.unread_logs, 'file')} could not be read")
        if self._is_usage_partial:
            doubts.append(f"the usage of {plural(self.without_usage, 'turn')} is unknown")
        if self.without_cache_figures:
            doubts.append(f"the provider gave no cache figures for {plural(self.without_cache_figures, 'turn')}")
        return doubts
