"""Judges what the provider's cache did for a turn, from the forecast and the reply's usage."""

from collections.abc import Sequence
from math import gcd

from msgspec import Struct

from prefixwatch._cache import server_edits
from prefixwatch._cache.evidence import (
    PAST_TURNS,
    blamed_difference,
    caches_take_turns,
    evidence_of,
    never_reads,
    suspicion,
)
from prefixwatch._cache.forecast import USUAL_MINIMUM, Forecast
from prefixwatch._model.reply import Reply, Usage
from prefixwatch._model.trace import PastTurn
from prefixwatch._model.turn import Change, Note, Outcome, Reason, Verdict

_LARGE_BLOCK = 512


class Judgement(Struct, frozen=True):
    outcome: Outcome = "unknown"
    reason: Reason | None = None
    note: Note | None = None
    cache_block: int | None = None
    evidence: str | None = None


def judge_outcome(expected: Forecast, reply: Reply, recent: Sequence[PastTurn]) -> Judgement:
    """`recent` has the agent's latest turns on this model, of any conversation."""
    profile, reusable, read = expected.profile, expected.reusable, reply.usage.first_pass.cache_read
    if read is None:
        return Judgement()
    if not reusable or reusable < profile.minimum or (expected.too_short and not read):
        return Judgement("cold")
    if read and reusable - read <= expected.cache.tolerance(reusable):
        return Judgement("hit")
    if profile.minimum and reusable < profile.granularity:
        return Judgement("cold")  # the prompt passes this model's minimum, but does not fill one step of its cache
    return _explain_miss(expected, reply, read, recent)


def _explain_miss(expected: Forecast, reply: Reply, read: int, recent: Sequence[PastTurn]) -> Judgement:
    obstacle, before, reusable = expected.obstacle, expected.if_failed, expected.reusable or 0
    if obstacle in ("compaction", "bust"):
        return Judgement("miss", obstacle)
    if edit := server_edits.shown(expected.signs, reply):
        if edit == "reasoning_stripped" and reply.reasoning_removed and reply.reasoning_removed != "other":
            return Judgement("miss", "server_edit", edit, evidence=evidence_of("reasoning", reply.reasoning_removed))
        return Judgement("miss", "server_edit", edit)
    is_fork = before is not None and reusable < before.provider_tokens  # which is meant to change the messages
    if (changed := reply.diagnosis) and not (is_fork and changed in ("messages", "input")):
        reason: Reason = "routing" if changed == "cache_key" else "server_edit"
        return Judgement("miss", reason, evidence=evidence_of("provider", changed))
    if obstacle != "no_breakpoint" and before and before.host and reply.host not in ("", before.host):
        return Judgement("miss", "routing")
    if obstacle:
        return Judgement("miss", obstacle)
    if server_edits.explains(expected.signs, reply, read + expected.cache.tolerance(reusable)):
        return Judgement("miss", "server_edit", "reasoning_stripped")
    if read and reusable - read <= expected.profile.uncached_end:
        return Judgement("hit")
    is_untouched = not (read or any(turn.read for turn in recent)) and reply.usage.cache_write == 0
    if is_untouched and expected.has_markers and expected.cache.needs_markers:
        return Judgement("miss", "provider", evidence=evidence_of("markers_ignored"))
    return _explain_by_comparison(expected, read, recent)


def _explain_by_comparison(expected: Forecast, read: int, recent: Sequence[PastTurn]) -> Judgement:
    """Judge a miss that neither the prompt nor the reply explains, by earlier turns."""
    profile, before, reusable = expected.profile, expected.if_failed, expected.reusable or 0
    past, block = before.past if before else (), common_step(expected, read)
    in_blocks = (
        read and before and before.step and block >= _LARGE_BLOCK and block % 16 == 0 and reusable - read < block
    )
    # One read, however often it recurs, may be a prefix that is stuck. Two different ones show the step.
    if in_blocks and before and block < max(read, before.step):
        return Judgement("hit", note="large_cache_blocks", cache_block=block)
    for turns in (past, recent):
        if blamed := blamed_difference(expected.differences, turns, profile):
            return Judgement("miss", blamed[0], evidence=blamed[1])
    if caches_take_turns(read, past, profile):
        return Judgement("miss", "routing", evidence=evidence_of("caches_take_turns"))
    if expected.lacks_affinity:
        return Judgement("miss", "routing", evidence=evidence_of("missing", profile.affinity))
    if in_blocks and not (past and past[0].hit is None and past[0].read == read):  # which others had cached
        return Judgement("miss", "provider", "large_cache_blocks", block)
    may_be_too_short = profile.hosted and not profile.minimum and reusable < USUAL_MINIMUM
    if may_be_too_short and not read and not any(turn.read for turn in past):
        return Judgement("cold")
    if not (read or expected.differences or expected.cache.needs_markers) and never_reads(recent):
        return Judgement("miss", "provider", evidence=evidence_of("never_read"))
    return Judgement("miss", "provider", evidence=suspicion(expected.differences, [*past, *recent]))


def past_turns(expected: Forecast, judgement: Judgement, usage: Usage) -> Sequence[PastTurn]:
    """Return what the conversation remembers of its turns once this one is among them."""
    past = expected.if_failed.past if expected.if_failed and not expected.if_failed.broken_by else ()
    if usage.input is None or usage.cache_read is None:
        return past
    is_unexplained = judgement.reason == "provider" or judgement.evidence
    hit = True if judgement.outcome == "hit" else False if is_unexplained else None
    latest = PastTurn(usage.input, usage.output or 0, usage.cache_read, hit, expected.differences)
    return [*past, latest][-PAST_TURNS:]


def common_step(expected: Forecast, read: int | None) -> int:
    """The largest number that divides every read in this line. It is kept only for a cache that no table knows."""
    profile, before = expected.profile, expected.if_failed
    unknown = not expected.cache.needs_markers and not profile.minimum and profile.granularity < _LARGE_BLOCK
    return gcd(before.step if before else 0, read or 0) if unknown else 0


def lost_tokens(
    expected: Forecast, verdict: Verdict, changes: Sequence[Change], outcome: Outcome, cache_read: int | None
) -> int | None:
    """Return the tokens that a turn paid for again.

    A bust is charged with what it explains, and with no more than the provider really failed to read.
    """
    reusable = expected.reusable
    shortfall = None if cache_read is None or reusable is None else max(0, reusable - cache_read)
    if verdict != "bust":
        rebuilds = outcome == "miss" and expected.obstacle == "compaction"
        return None if rebuilds else {"hit": 0, "miss": shortfall}.get(outcome)
    behind = max(change.lost_tokens for change in changes)
    if shortfall is None or outcome == "cold":
        return behind
    has_entries = expected.breakpoints and expected.if_failed and expected.if_failed.entries
    if reusable and (has_entries or expected.shared < expected.profile.minimum):
        # The break sends the provider back to an earlier breakpoint, or leaves too little to be cached.
        saved = sum(change.saved_tokens or 0 for change in changes)
        behind = max(behind, reusable - expected.read - saved)
    return min(behind, shortfall)
