"""The cache marker that is in the wrong place, where adding another would not help or would be rejected."""

from prefixwatch._cache.profiles import Profile
from prefixwatch._cache.simulator import Shared, Step, tolerance
from prefixwatch._lineage.match import Match
from prefixwatch._model.prompt import Prompt

_MOST_MARKERS = 4


def marker_to_move(match: Match, profile: Profile, shared: Shared, step: Step) -> str | None:
    prompt = match.query.prompt
    ends = [end for end, _ in prompt.breakpoints if end] if profile.breakpoints != "none" else []
    if (match.parent is None or step.obstacle in ("no_breakpoint", "lookback")) and len(ends) >= _MOST_MARKERS:
        return _path(prompt, ends[-2])  # the first covers the head, and the last covers the most
    falls_back = shared.tokens - step.read > tolerance(profile, shared.tokens)
    if ends and match.verdict == "bust" and falls_back and _marked_a_passing_end(match, shared):
        return "/cache_control" if prompt.envelope.breakpoint else _path(prompt, ends[-1])
    return None


def _marked_a_passing_end(match: Match, shared: Shared) -> bool:
    """Whether the parent's last marker was behind its newest input, and only that input has changed."""
    cache = match.parent.trace.cache if match.parent else None
    if not (cache and cache.entries and match.old and shared.items >= match.old.messages_at):
        return False
    return cache.entries[-1] > shared.items and all(item.role != "model" for item in match.old.items[shared.items :])


def _path(prompt: Prompt, end: int) -> str:
    return prompt.path(end - 1).removesuffix("/text")
