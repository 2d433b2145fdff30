"""Predicts what the provider should read from its cache for a turn, from what the turn's parent left there."""

from math import inf
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache import server_edits
from prefixwatch._cache.caches import MOST_MARKERS, Cache, CacheRequest, Held
from prefixwatch._cache.evidence import conditions_of, differences_of
from prefixwatch._cache.profiles import Profile
from prefixwatch._cache.sizes import Size, is_credible, most_tokens
from prefixwatch._lineage.breaks import Break, path_of
from prefixwatch._lineage.match import Match
from prefixwatch._lineage.similarity import shared_chars
from prefixwatch._model.items import o200k_tokens_in
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.rendering import reasoning_grown_old
from prefixwatch._model.trace import CacheState
from prefixwatch._model.turn import Change, Client, Reason

USUAL_MINIMUM = 1024  # tokens. It stands in for a model's own where that is not known
_HEAD_ENTRIES = 2  # the first entries cover the tools and instructions, which every later turn can fall back to
_LATEST_ENTRIES = 12


class Shared(NamedTuple):
    """The start that a request has in common with what the provider holds."""

    items: int = 0
    tokens: int = 0  # the provider's, including the unchanged start of the first item that differs


class Scale(Struct, frozen=True):
    """Turns positions in a prompt into the provider's tokens."""

    prompt: Prompt
    cache: Cache
    ratio: float  # the provider's tokens for each o200k token
    old_size: int  # of the prompt that it is compared with
    new_size: int

    def size_of(self, items: int) -> int:
        return round(self.prompt.o200k_tokens_of(items) * self.ratio)

    def before(self, found: Break, offset: int | None = None) -> Shared:
        """Return what stands before a break. `offset` is its exact character, which is known if the text was kept."""
        if found.section == "settings":
            at = self.prompt.span(self.cache.profile.section_lost_by(found.name or ""))[0]
            return Shared(at, self.size_of(at))
        within = 0.0
        if found.old and found.new and not self.cache.needs_markers:  # the others cache whole blocks
            chars = shared_chars(found.old, found.new) if offset is None else offset
            within = self.prompt.sizes[found.at] * min(1, chars / found.new.chars) if found.new.chars else 0
        return Shared(found.at, self.size_of(found.at) + round(within * self.ratio))

    def change(self, found: Break, offset: int | None = None) -> Change:
        """Return a break with its path, the tokens that it loses and those that it saves."""
        shrinks = found.cause in ("pruned", "slid") or (found.cause == "removed" and found.section == "messages")
        saved = round(found.saved * self.ratio) if shrinks else None
        # What was dropped on purpose is not paid for again, and neither is more than this request holds.
        behind = min(self.old_size - (saved or 0), self.new_size) - self.before(found, offset).tokens
        path = path_of(found, self.prompt)
        return Change(found.section, found.cause, path, found.name, found.places, max(0, behind), saved_tokens=saved)


class Forecast(Struct, frozen=True):
    cache: Cache
    reusable: int | None  # what a hit reads; None when the provider holds nothing of this line
    shared: int  # the tokens before the first break
    too_short: bool  # that is below the minimum, though the provider's count is not
    read: int  # what this cache should read, with the obstacle considered
    obstacle: Reason | None  # why it should read less than a hit
    if_processed: CacheState
    if_failed: CacheState | None
    unmarked: bool  # whether the prompt is worth caching, and lacks the markers that this provider needs
    signs: server_edits.Signs
    pause: float  # since the provider last processed a turn of this line
    differences: list[str]  # from its parent, besides the prompt's text
    lacks_affinity: bool  # the provider needs to be told which server has the conversation, and was not
    chose_lifetime: bool
    lasting_o200k_tokens: int  # of the start that the request marks as lasting, or else of its tools and instructions
    breakpoints: list[tuple[int, int]]  # the o200k tokens that each covers, and its lifetime
    has_markers: bool
    marks_the_end: bool
    skips_history: bool  # the provider looks only at its markers, and none is between its head and its end
    late_o200k_tokens: int  # of the instructions that the provider puts behind the messages
    marker: str | None  # the path of the one to move, if a marker is what the read will fall short by

    @property
    def profile(self) -> Profile:
        return self.cache.profile

    @property
    def free_lifetime_helps(self) -> bool:
        """Whether a longer lifetime that costs nothing would have covered the pause.

        Where the longer lifetime is free it is also the default, so it helps only a request that chose the shorter.
        """
        return self.chose_lifetime and self.pause <= (self.profile.long_lifetime or 0)

    @property
    def starts_over(self) -> bool:
        """Whether its conversation's entries have expired, no setting could have kept them, and all of it was seen."""
        is_for_good = self.obstacle == "expired" and not (self.cache.needs_markers or self.free_lifetime_helps)
        return is_for_good and self.signs.size.whole


def forecast(match: Match, scale: Scale, size: Size, client: Client, now: float) -> Forecast:
    prompt, cache, verdict = scale.prompt, scale.cache, match.verdict
    routing, conditions = (
        match.query.caller.routing(prompt.envelope.cache_key, client.affinity),
        conditions_of(match.query, client),
    )
    before = state = match.parent.trace.cache if match.parent else None
    request = CacheRequest.of(prompt, lambda items: _tokens_of(items, before, scale))
    breakpoints = cache.breakpoints(request)
    ends = [end for end, _ in breakpoints]

    shared, reusable, read, read_if_stripped, intact = Shared(), None, 0, None, []
    obstacle: Reason | None = None
    if before:
        whole = Shared(before.length, _tokens_of(before.length, before, scale))
        shared = min([whole, *map(scale.before, match.breaks)], key=lambda start: start.tokens)
        reusable = shared.tokens if verdict == "fork" else before.provider_tokens
        if verdict == "bust" or verdict == "compaction":
            state = replace(before, length=min(shared.items, before.length), broken_by=verdict)
        intact = [end for end in before.entries if end <= shared.items]
        replayed = _replayed_tokens(match, size) * cache.profile.caches_replies
        held = Held(intact.__contains__, shared.tokens + replayed)
        out_of_reach = _out_of_reach(before, routing, now)
        obstacle = (state or before).broken_by or _obstacle(cache, request, held, shared, reusable, out_of_reach)
        read = 0 if out_of_reach else cache.read(request, held)
        if (old_reasoning := reasoning_grown_old(prompt.columns, shared.items)) is not None:
            stripped = Held(lambda end: end <= old_reasoning and end in intact, request.tokens_of(old_reasoning))
            read_if_stripped = 0 if out_of_reach else cache.read(request, stripped)

    entries = sorted({*ends, *intact})
    entries[_HEAD_ENTRIES:-_LATEST_ENTRIES] = []
    known_to_strip = prompt.envelope.old_reasoning == "dropped"
    grown = bool(size.base and not match.breaks and match.parent and is_credible(match.parent))
    too_short = _is_too_short(match, cache, size, shared)
    worth_caching = scale.new_size >= (cache.profile.minimum or USUAL_MINIMUM)
    lasting = max((end for end in ends if end < len(prompt.items)), default=prompt.messages_at)
    return Forecast(
        cache=cache,
        reusable=reusable,
        shared=shared.tokens,
        too_short=too_short,
        read=0 if too_short else read_if_stripped if read_if_stripped is not None and known_to_strip else read,
        obstacle=obstacle,
        if_processed=CacheState(
            len(prompt.items), scale.new_size, now, cache.lifetime(request), routing, entries, conditions=conditions
        ),
        if_failed=state,
        unmarked=cache.needs_markers and worth_caching and not ends,
        signs=server_edits.Signs(size, grown, prompt.envelope.makes_room, read_if_stripped, known_to_strip),
        pause=now - before.time if before else inf,
        differences=differences_of(match, conditions),
        lacks_affinity=bool(cache.profile.affinity) and not (client.affinity or prompt.envelope.cache_key),
        chose_lifetime=bool(prompt.envelope.lifetime),
        lasting_o200k_tokens=prompt.o200k_tokens_of(lasting) if cache.needs_markers else 0,
        breakpoints=[(prompt.o200k_tokens_of(end), lifetime) for end, lifetime in breakpoints],
        has_markers=bool(prompt.breakpoints),
        marks_the_end=len(prompt.items) in ends,
        skips_history=bool(before and request.explicit) and lasting <= prompt.messages_at,
        late_o200k_tokens=o200k_tokens_in(prompt.late_instructions),
        marker=_marker_to_move(match, cache, shared, read, obstacle),
    )


def _tokens_of(items: int, before: CacheState | None, scale: Scale) -> int:
    """Return the size of the prompt's first items, as the provider reported it for the parent where it did."""
    if before is None:
        return 0
    if before.cached and before.entries and items == before.entries[-1] < before.length:
        return before.cached
    whole = items >= before.length and not before.broken_by
    return before.provider_tokens if whole else min(before.provider_tokens, scale.size_of(items))


def _replayed_tokens(match: Match, size: Size) -> int:
    """Return the tokens of the parent's reply, if the request holds it as the model wrote it."""
    if match.verdict != "append" or match.notes or match.old or not match.parent:
        return 0
    return max(0, min(match.parent.turn.tokens.output or 0, size.provider_tokens - match.parent.trace.provider_tokens))


def _out_of_reach(before: CacheState, routing: bytes, now: float) -> Reason | None:
    """Return why the request can read none of its parent's entries, if it cannot."""
    if routing != before.routing:
        return "routing"
    return "expired" if now - before.time > (before.lifetime or inf) else None


def _obstacle(
    cache: Cache, request: CacheRequest, held: Held, shared: Shared, reusable: int, out_of_reach: Reason | None
) -> Reason | None:
    """Return the first reason for which an intact prefix will not be read."""
    if not cache.needs_markers:
        return out_of_reach
    last_breakpoint = max((end for end, _ in cache.breakpoints(request)), default=0)
    longest_entry = next(filter(held.has_entry, range(min(last_breakpoint, shared.items), 0, -1)), 0)
    written, slack = request.tokens_of(longest_entry), cache.tolerance(reusable)
    if shared.tokens - written > slack:
        return "no_breakpoint"
    return out_of_reach or ("lookback" if written - cache.reach(request, held) > slack else None)


def _is_too_short(match: Match, cache: Cache, size: Size, shared: Shared) -> bool:
    """Whether the shared text is below a minimum that counts only visible text, however much the provider adds."""
    if not cache.profile.minimum_is_visible or match.breaks or not size.whole or size.media:
        return False
    return most_tokens(match.query.prompt.o200k_tokens_of(shared.items)) < cache.profile.minimum


def _marker_to_move(match: Match, cache: Cache, shared: Shared, read: int, obstacle: Reason | None) -> str | None:
    prompt = match.query.prompt
    ends = [end for end, _ in prompt.breakpoints if end] if cache.needs_markers else []
    if (match.parent is None or obstacle in ("no_breakpoint", "lookback")) and len(ends) >= MOST_MARKERS:
        return _marker_path(prompt, ends[-2])  # the first covers the head, and the last covers the most
    falls_back = shared.tokens - read > cache.tolerance(shared.tokens)
    if ends and match.verdict == "bust" and falls_back and _marked_a_passing_end(match, shared):
        return "/cache_control" if prompt.envelope.breakpoint else _marker_path(prompt, ends[-1])
    return None


def _marked_a_passing_end(match: Match, shared: Shared) -> bool:
    """Whether the parent's last marker was behind its newest input, and only that input has changed."""
    state = match.parent.trace.cache if match.parent else None
    if not (state and state.entries and match.old and shared.items >= match.old.messages_at):
        return False
    return state.entries[-1] > shared.items and all(item.role != "model" for item in match.old.items[shared.items :])


def _marker_path(prompt: Prompt, end: int) -> str:
    return prompt.path(end - 1).removesuffix("/text")
