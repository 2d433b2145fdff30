"""What to do about a turn's loss: which fixes, and in what order."""

from prefixwatch._cache import fixes
from prefixwatch._model.turn import Change, Plan, ProfileName, Turn, Waste


def fix_for(change: Change, profile: ProfileName | None) -> str:
    return next(
        fix
        for cause, section, only_on, fix in fixes.CAUSE_FIXES
        if cause == change.cause and section in (None, change.section) and only_on in (None, profile)
    )


def diagnosis(change: Change, profile: ProfileName | None) -> str:
    what = f"{change.section} (`{change.name}`)" if change.name else change.section
    return (
        f"This request changes its {what} at {change.path} ({change.cause}), which loses about "
        f"{change.lost_tokens:,} cached tokens. {fix_for(change, profile)}"
    )


def place(path: str | None, line: int | None) -> str:
    return f"line {line:,} of {path}" if line else path or ""


def fix_of(turn: Turn) -> str | None:
    """Everything that must change before the turn's loss is saved."""
    if "trim_pays" in turn.notes:
        return fixes.NOTE_FIXES["trim_pays"]
    if turn.first_break or turn.volatile_opening:
        return _for_changes(turn)
    if turn.waste:
        return _for_waste(turn, turn.waste)
    return _for_miss(turn)


def lacks_markers(turn: Turn) -> bool:
    """Whether nothing is cached, so that mending anything else saves nothing yet."""
    return "no_cache_control" in turn.notes and not (turn.plan and turn.plan.marks == "none")


def _for_changes(turn: Turn) -> str:
    if turn.marker and turn.reason == "bust":
        return fixes.PASSING_MARKER.format(place=turn.marker)
    steps = list(dict.fromkeys(fix_for(change, turn.cache_profile) for change in turn.diagnosed))
    if lacks_markers(turn):
        steps.insert(0, _to_follow(turn, turn.plan or Plan("fixed" if turn.volatile_opening else "all")))
        return _together(steps)
    return _joined(_together(steps), _longer_lifetime(turn, turn.plan) if turn.plan and turn.plan.long else None)


def _for_waste(turn: Turn, waste: Waste) -> str:
    fix = fixes.WASTE_FIXES[waste.kind].format(place=place(waste.path, waste.line))
    plan, no_fifth = turn.plan or Plan("fixed"), turn.marker and fixes.NO_FIFTH.format(place=turn.marker)
    match waste.kind:
        case "displaced" if turn.plan:  # only a cache that needs markers has one
            # A framework's switch would replace the markers that the application has.
            marker = _joined(fixes.MARKER_FIXES["fixed"], no_fifth, plan.long and fixes.LONGER_LIFETIME)
            return _together([fix, _joined(marker, lacks_markers(turn) and _switch(turn, Plan("fixed", plan.long)))])
        case "tool_order" if lacks_markers(turn):
            return _together([_to_follow(turn, plan), fix])
        case "unmarked":
            return _joined(fix, no_fifth, plan.long and fixes.LONGER_LIFETIME, _switch(turn, plan))
        case "unread_writes":
            explicit = turn.cache_profile == "openai-breakpoints"
            none_behind = plan.marks == "fixed" and fixes.NONE_BEHIND
            return _joined(fix, explicit and fixes.EXPLICIT_MODE, _to_follow(turn, plan, none_behind))
        case "short_lifetime" | "needless_lifetime":
            return _joined(fix, _switch(turn, plan))
    return fix


def _for_miss(turn: Turn) -> str | None:
    plan, reason = turn.plan, turn.reason
    if reason is None:
        return None
    if exact := next(filter(None, map(fixes.NOTE_FIXES.get, turn.notes)), None):
        return exact
    if reason == "no_breakpoint" and plan and plan.marks == "none":
        return fixes.NO_MARKERS
    if turn.marker:
        to = "where the previous prompt ended" if reason == "lookback" else "the newest message"
        return fixes.MOVE_MARKER.format(place=turn.marker, to=to)
    if reason == "no_breakpoint":
        markers = _to_follow(turn, plan or Plan("all"))
        return _together([fixes.OWN_BLOCKS, markers]) if "transcript" in turn.notes else markers
    if reason == "expired" and plan:
        return _longer_lifetime(turn, plan) if plan.long else fixes.NO_LONGER_LIFETIME
    return fixes.REASON_FIXES[reason]


def _longer_lifetime(turn: Turn, plan: Plan) -> str:
    return _joined(fixes.LONGER_LIFETIME, _switch(turn, plan))


def _to_follow(turn: Turn, plan: Plan, further: str | bool = False) -> str:
    return _joined(fixes.MARKER_FIXES[plan.marks], further, plan.long and fixes.LONGER_LIFETIME, _switch(turn, plan))


def _switch(turn: Turn, plan: Plan) -> str | None:
    return fixes.SWITCHES.get((turn.framework, plan)) if turn.framework and turn.dialect == "anthropic" else None


def _together(steps: list[str]) -> str:
    numbered = (f"({number}) {step}" for number, step in enumerate(steps, 1))
    return _joined(fixes.TOGETHER, *numbered) if len(steps) > 1 else steps[0]


def _joined(*sentences: str | bool | None) -> str:
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))
