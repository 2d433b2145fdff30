"""Puts a turn's fix into words: every step that is needed before its loss is saved, for its model and its dialect."""

from collections.abc import Iterator

from prefixwatch._cache.evidence import evidence_of
from prefixwatch._cache.profiles import Profile, profile_for
from prefixwatch._model.turn import Change, Framework, Note, Plan, Turn, Waste
from prefixwatch._report.problems import Problem, cache_problem_of, change_row, miss_row, waste_row

TOGETHER = "These fixes pay only together."
NOTHING_PAYS = "Nothing: for the pauses seen, no other cache markers or lifetime would save money."
DEPENDS = "Whether this pays depends on the agent's other turns. The page and `prefixwatch check` show if it does."
MOVE_MARKER = "Move the cache marker at {place} to {to}: the provider rejects a fifth."
NO_FIFTH = "The provider rejects a fifth marker, so move the one at {place}."
PASSING_MARKER = "Move the cache marker at {place} back to the last message that the next turn sends again."
_MARK_FIXED_TEXT = "Put a cache marker at the end of the text that stays the same."
_AS_A_MESSAGE = "Top-level instructions cannot carry a marker, so send them as the first developer message."
_EXPLICIT_MODE = 'Set prompt_cache_options.mode to "explicit", so that the provider adds no marker of its own.'
_IMPLICIT_MODE = 'Remove the mode "explicit" from prompt_cache_options, so that the provider marks the newest message.'
_OWN_BLOCKS = "Send each step of the transcript as a block or a message of its own: this cache reads only whole blocks."
_CHANGE_MODEL = "Choose the model when a conversation begins or is compacted, because each has a cache of its own."

# These are more exact than the fix for the turn's problem.
_NOTE_FIXES: dict[Note, str] = {
    "context_edited": "Have the server clear rarely and much at a time: raise the edit's trigger and clear_at_least.",
    "reasoning_stripped": "Use a model, a setting or a chat template that keeps old reasoning in the prompt.",
    "prompt_cut": "Raise the server's context length, such as Ollama's num_ctx, and set limits.window_tokens to it.",
    "large_cache_blocks": "Set cache.granularity in [[models]] to the turn's cache_block, or use smaller blocks.",
    "trim_pays": "Nothing: what this trim saves on later turns is more than it loses.",
    "cheaper_model": "Nothing: what the cheaper model saves on later turns is more than the switch loses.",
    "repair_switched": (
        "Nothing in the agent: turning a repair on or off changes the prompt once. If this recurs, give every replica "
        "the same repairs."
    ),
}

# The setting with which a framework follows a plan, on an Anthropic model. These are from the source of
# pydantic-ai 2.85, langchain-anthropic 1.9.3 and @ai-sdk/anthropic 3.0.146.
_PYDANTIC = (
    "In pydantic-ai, set cache={} in the model settings, and remove every anthropic_cache setting, which overrides it."
)
_VERCEL = 'In the Vercel AI SDK, set providerOptions.anthropic.cacheControl to {{ type: "ephemeral"{} }}{}.'
_SWITCHES: dict[tuple[Framework, Plan], str] = {
    ("pydantic-ai", Plan("all")): _PYDANTIC.format("True"),
    ("pydantic-ai", Plan("all", long=True)): _PYDANTIC.format("'1h'"),
    ("pydantic-ai", Plan("fixed")): _PYDANTIC.format("{'messages': False}"),
    ("langchain", Plan("all")): "In LangChain, use AnthropicPromptCachingMiddleware().",
    ("langchain", Plan("all", long=True)): 'In LangChain, use AnthropicPromptCachingMiddleware(ttl="1h").',
    ("vercel-ai", Plan("all")): _VERCEL.format("", " on the last message"),
    ("vercel-ai", Plan("all", long=True)): _VERCEL.format(', ttl: "1h"', " on the last message"),
    ("vercel-ai", Plan("fixed")): _VERCEL.format("", " on the system message"),
    ("vercel-ai", Plan("fixed", long=True)): _VERCEL.format(', ttl: "1h"', " on the system message"),
}


def fix_of(turn: Turn) -> str | None:
    """Return everything that must change before the turn's loss is saved."""
    problem = cache_problem_of(turn)
    exact = next(filter(None, map(_NOTE_FIXES.get, turn.notes)), None)
    if exact and (_is_blameless(turn) or not (turn.diagnosed or turn.waste or turn.evidence)):
        return exact
    if turn.marker and turn.first_break and turn.reason == "bust":
        return PASSING_MARKER.format(place=turn.marker)
    if problem is None:
        return miss_row("compaction").fix if turn.reason == "compaction" else None

    if turn.waste and turn.waste.minimum and not turn.diagnosed:
        return _placed(turn.waste)

    if problem.subject == "never_read" and turn.plan_totals and turn.tokens.cache_write == 0:
        return Problem("miss", "provider", item=evidence_of("markers_ignored")).row.fix

    sent_with, plan = _sent_with(turn), turn.plan or _plan_for_this_turn(turn)
    if turn.plan and problem.is_only_about_money and not (turn.wasted or plan != sent_with):
        return NOTHING_PAYS
    if turn.plan is None and problem.subject in ("expired", "no_breakpoint") and turn.plan_totals:
        if turn.plan_totals.saving(plan) <= 0:
            return NOTHING_PAYS
        if problem.subject == "expired":
            return problem.row.fix
    steps = list(dict.fromkeys(_steps(turn, problem, plan, sent_with)))
    if len(steps) > 1:
        steps = [TOGETHER, *(f"({number}) {step}" for number, step in enumerate(steps, 1))]
    is_a_guess = turn.plan is None and plan.long > sent_with.long
    return " ".join([*steps, DEPENDS] if is_a_guess else steps)


def _fix_for(change: Change, profile: Profile) -> str:
    """Return the fix for one change, taken by itself."""
    if change.path == "/model" and change.name == "model":
        return _CHANGE_MODEL
    if change.section == "tools" and change.cause in ("added", "removed"):
        match profile.tool_changes:
            case "tool_addition":
                return "Keep the tool list fixed, and append a tool_addition or tool_removal block instead."
            case "toolAddition":
                return "Keep the tool list fixed, and append a toolAddition or toolRemoval block instead."
            case "additional_tools" if change.cause == "added":
                return "Keep the tool list fixed, and append an additional_tools item instead."
            case _ if change.cause == "removed" and "tool_choice" in profile.settings:
                return "Keep sending every tool, and say in a later message which ones must not be used."
    return change_row(change.section, change.cause).fix


def fix_for_change(turn: Turn, change: Change) -> str:
    return (fix_of(turn) or "") if _is_blameless(turn) else _fix_for(change, _profile_of(turn))


def _is_blameless(turn: Turn) -> bool:
    """Whether the turn is a bust that its agent need not mend."""
    return turn.change_pays or "repair_switched" in turn.notes


def diagnosis(change: Change, profile: Profile) -> str:
    """Return what a change does and how to avoid it, for the message of a rule."""
    what = f"{change.section} (`{change.name}`)" if change.name else change.section
    return (
        f"This request changes its {what} at {change.path} ({change.cause}), which loses about "
        f"{change.lost_tokens:,} cached tokens. {_fix_for(change, profile)}"
    )


def place(path: str | None, line: int | None) -> str:
    return f"line {line:,} of {path}" if line else path or ""


def heading(problem: Problem, example: Turn | None) -> str:
    """Return a problem's title, behind what must be mended first."""
    title = problem.title
    is_hidden = problem.kind in ("bust", "opening") or problem.subject in ("displaced", "tool_order")
    if is_hidden and example and "no_cache_control" in example.notes and example.plan != Plan("none"):
        return f"No cache marker, and {title[0].lower()}{title[1:]}"
    return title


def fix_for_problem(problem: Problem, example: Turn | None) -> str:
    """Return a problem's fix, which an example makes more exact."""
    exact = fix_of(example) if example and problem.is_loss else None
    return exact or problem.row.general_fix


def advice_on(problem: Problem, example: Turn) -> str:
    """Return what a rule's finding said, or else the problem's fix."""
    if problem.kind == "rule":
        return next((finding.message for finding in example.findings if finding.rule == problem.subject), "")
    return fix_for_problem(problem, example)


def _profile_of(turn: Turn) -> Profile:
    return profile_for(turn.model or "", turn.dialect, turn.cache_profile)


def _sent_with(turn: Turn) -> Plan:
    if turn.plan_totals:
        return turn.plan_totals.usual_plan
    return Plan("none" if "no_cache_control" in turn.notes else "all")


def _plan_for_this_turn(turn: Turn) -> Plan:
    """Return the plan under which the turn would have read what it missed. Its agent's other turns may not suit it."""
    sent_with, totals = _sent_with(turn), turn.plan_totals
    marks = sent_with.marks
    if marks == "none" or turn.reason == "no_breakpoint":
        marks = "all" if turn.parent else "fixed"
    needs_long = bool(totals and totals.saving(Plan(marks, long=True)) > max(0, totals.saving(Plan(marks))))
    return Plan(marks, sent_with.long or needs_long)


def _steps(turn: Turn, problem: Problem, plan: Plan, sent_with: Plan) -> Iterator[str]:
    markers = " ".join(_marker_sentences(turn, problem, plan, sent_with))
    own = list(_own_steps(turn, problem))
    if sent_with.marks == "none":  # nothing else saves anything before there is a marker
        yield from filter(None, (markers, *own))
    else:
        yield from filter(None, (*own, markers)) if own or markers else (problem.row.fix,)
    if turn.waste and turn.waste.parallel:
        yield waste_row("parallel").fix


def _own_steps(turn: Turn, problem: Problem) -> Iterator[str]:
    """Yield the steps that are not about markers or their lifetime."""
    if turn.diagnosed:
        yield from (fix_for_change(turn, change) for change in turn.diagnosed)
    elif turn.waste and waste_row(turn.waste.kind).repair != "markers":
        yield _placed(turn.waste)
    elif turn.reason == "no_breakpoint" and "transcript" in turn.notes:
        yield _OWN_BLOCKS
    elif problem.row.repair != "markers":
        yield problem.row.fix
    hidden = turn.waste and (turn.waste if turn.first_break else turn.waste.hides)
    if hidden and hidden.kind in ("displaced", "late_instructions"):
        yield _placed(hidden)


def _placed(waste: Waste) -> str:
    if waste.name:
        return f"Take what varies out of the tool {waste.name}, at {waste.path}, and put it in a message."
    return waste_row(waste.kind).fix.format(place=place(waste.path, waste.line), minimum=f"{waste.minimum or 0:,}")


def _marker_sentences(turn: Turn, problem: Problem, plan: Plan, sent_with: Plan) -> Iterator[str]:
    """Yield how to get from the request's own markers to those of the plan."""
    waste, profile = turn.waste and (turn.waste.hides or turn.waste), _profile_of(turn)
    if waste and waste.kind == "unread_writes":
        yield _placed(waste)
    if waste and waste.kind in ("unmarked", "displaced") and waste.path and turn.plan_totals and plan.marks != "none":
        yield _placed(waste) if waste.kind == "unmarked" else _MARK_FIXED_TEXT
        if waste.path == "/instructions":
            yield _AS_A_MESSAGE
        if turn.marker:
            yield NO_FIFTH.format(place=turn.marker)
    elif (plan.marks == "fixed" and (sent_with.marks != "fixed" or problem.subject == "unmarked")) or (
        plan.marks != "none" and waste and waste.kind == "late_instructions"
    ):
        yield _MARK_FIXED_TEXT

    if turn.marker and not waste:
        to = "where the previous prompt ended" if turn.reason == "lookback" else "the newest message"
        yield MOVE_MARKER.format(place=turn.marker, to=to)
    elif turn.reason == "lookback" or (plan.marks == "all" and "previous_end_unmarked" in turn.notes):
        yield miss_row("lookback").fix
    elif plan.marks == "all" and (
        sent_with.marks != "all" or turn.reason == "no_breakpoint" or waste == Waste("unmarked")
    ):
        yield _mark_the_end(profile)
    elif plan.marks != "all" and plan.caches_less_than(Plan(sent_with.marks)):
        yield "Remove any marker behind that one." if plan.marks == "fixed" else "Send no cache markers."
        if profile.marker == "prompt_cache_breakpoint":
            yield _EXPLICIT_MODE

    if plan.long != sent_with.long and plan.marks != "none":
        yield waste_row("short_lifetime" if plan.long else "needless_lifetime").fix
    # A framework's switch replaces the markers that the application has.
    if plan != sent_with and turn.framework and profile.framework_switches and (turn.framework, plan) in _SWITCHES:
        yield _SWITCHES[turn.framework, plan]


def _mark_the_end(profile: Profile) -> str:
    match profile.marker:
        case "prompt_cache_breakpoint":
            return _IMPLICIT_MODE
        case "cachePoint":
            return "Put a cachePoint behind the newest message's last block."
        case "cache_control":
            return "Put a cache marker, which is the field cache_control, on the newest message's last block."
    return "Call the model through an API that takes cache markers, and put one on the newest message."
