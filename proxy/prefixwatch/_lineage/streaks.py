"""What runs along a line of turns: its streaks, and whether its busts are a habit."""

from prefixwatch._lineage.search import Known
from prefixwatch._model.turn import Outcome, Pattern, Trace, Turn

_BUST_MEMORY = 12  # turns; long enough to span a tool loop, for a value that changes with each question
_COMPACTION_MEMORY = 3  # turns; one of them is the request for the summary
_HEADS_KEPT = 3


def stable_streak(turn: Turn, parent: Known | None) -> int:
    if parent is None or turn.verdict in ("bust", "compaction"):
        return 0
    return parent.turn.stable_streak + (turn.verdict != "retry")


def hit_streak(outcome: Outcome, inherited: int) -> int:
    return 0 if outcome == "miss" else inherited + (outcome == "hit")


def pattern_of(turn: Turn, head: bytes, parent: Known) -> Pattern | None:
    trace = parent.trace
    if turn.verdict == "compaction":
        again = trace.since_compaction is not None and trace.since_compaction < _COMPACTION_MEMORY
        return "repeated" if again else "once"
    change = turn.first_break
    if change is None:
        return None
    deployed = turn.release != parent.turn.release
    rewritten = change.section in ("tools", "instructions") and change.cause in ("edited", "added", "removed")
    if head in trace.heads[:-1] and (deployed or rewritten):
        return "alternating"
    again = trace.since_bust is not None and trace.since_bust < _BUST_MEMORY and trace.bust_section == change.section
    return "repeated" if again and not deployed else "once"


def carry_on(trace: Trace, turn: Turn, head: bytes, parent: Known | None) -> None:
    """Fill in what `pattern_of` will need for the next turn."""
    if parent:
        was = parent.trace
        trace.heads = [one for one in was.heads if one != head][-_HEADS_KEPT:]
        trace.since_compaction = None if was.since_compaction is None else was.since_compaction + 1
        if turn.release == parent.turn.release:  # a release answers only for its own busts
            trace.since_bust = None if was.since_bust is None else was.since_bust + 1
            trace.bust_section = was.bust_section
    trace.heads.append(head)
    if change := turn.first_break:
        trace.since_bust, trace.bust_section = 0, change.section
    if turn.verdict == "compaction":
        trace.since_compaction = 0
