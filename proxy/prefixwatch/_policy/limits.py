"""Every limit and rule but the budget, applied to one request."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from prefixwatch._cache.sizes import Size
from prefixwatch._lineage.compaction import asks_for_summary
from prefixwatch._lineage.match import Match
from prefixwatch._model.reply import Overflow
from prefixwatch._model.turn import Client, Finding, refusal_among
from prefixwatch._policy.policy import Policy


class LastOverflow(NamedTuple):
    """A conversation's last prompt that was refused as too long. This is stored."""

    time: float
    last_item: bytes  # its digest


class Ruling(Struct, frozen=True):
    findings: Sequence[Finding] = ()
    compacting: bool = False  # the request asks for a summary, and so passes the window limit
    overflows: bool = False  # the window limit refuses it, or would if it were not `compacting`
    overflow: Overflow | None = None  # set when the refusal should make the agent compact

    @property
    def refuses(self) -> bool:
        return refusal_among(self.findings) is not None


def apply_limits(
    policy: Policy,
    client: Client,
    match: Match,
    size: Size,
    on_busts: Sequence[Finding] = (),
    last: LastOverflow | None = None,
) -> Ruling:
    """Return the ruling on a request.

    `on_busts` holds the rewrite and churn findings. `last` matters only if the ruling without it `overflows`.
    """
    prompt, parent = match.query.prompt, match.parent
    compacting = client.compacting or asks_for_summary(prompt)
    relieved = prompt.envelope.makes_room or prompt.envelope.long_context or client.long_context
    on_window = [] if compacting else list(policy.window_findings(size, relieved=relieved))
    overflows, overflow = refusal_among(on_window) is not None, None
    if overflows:
        if last and parent and parent.turn.time > last.time and not parent.trace.compacting:
            last = None  # an ordinary turn has fitted since
        compacting = last is not None and _answers_with_a_summary(match, last)
        if why := _why_final(match, size, again=last is not None):
            on_window = [replace(on_window[0], message=f"{on_window[0].message} {why}")]
        else:
            overflow = Overflow(size.provider_tokens, size.ledger.limit or 0)
    findings = policy.findings_on_items(prompt, compacting=compacting, on_busts=on_busts)
    if compacting or refusal_among(findings):
        overflow = None
    return Ruling(findings if compacting else findings + on_window, compacting, overflows, overflow)


def _answers_with_a_summary(match: Match, last: LastOverflow) -> bool:
    """Whether this is an unknown client's one attempt to compact after an overflow."""
    prompt = match.query.prompt
    had_its_chance = match.verdict == "compaction" or (match.parent and match.parent.trace.compacting)
    asks = any(item.hint in ("summary_like", "recap") for item in prompt.newest())
    return asks and prompt.items[-1].digest != last.last_item and not had_its_chance


def _why_final(match: Match, size: Size, *, again: bool) -> str | None:
    """Why compacting cannot help, if it cannot."""
    ledger, tokens_for_each = size.ledger, min(1, size.provider_tokens / max(1, size.o200k_tokens))
    if (ledger.tools + ledger.instructions) * tokens_for_each >= (ledger.limit or 0):
        return "The tools and instructions alone do not fit, so a summary cannot help."
    if again or match.verdict == "compaction":
        return "It still does not fit after the agent's chance to shorten it, so this is final."
    return None
