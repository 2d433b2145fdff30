"""What can go wrong in a turn, and the table with each problem's title, fix and repair.

The table is a set of `match` statements, so that the type checker finds a missing row. The manual's tables are
generated from it.
"""

from itertools import product
from typing import Literal, NamedTuple, cast, get_args

from prefixwatch._cache.evidence import EvidenceKind
from prefixwatch._model.items import SECTIONS
from prefixwatch._model.turn import Action, Cause, Finding, Reason, RepairName, Rule, Turn, WasteKind

_ITEMS = {"result": "A result of {}", "tool": "The definition of {}", "fragment": "The fragment {}"}

_KEEP_REASONING = {
    "end_user": "Send one id of the end user, such as safety_identifier, on every turn: reasoning is tied to it.",
    "organization": "Use the keys of one organization for a whole conversation: reasoning is tied to it.",
    "model": "Keep one model for a whole conversation: this one cannot read the other's reasoning.",
    "prefix": "Do not edit the instructions, the tools or old messages: reasoning is tied to all that came before it.",
}


class Row(NamedTuple):
    title: str
    fix: str  # `{place}` stands for where in the request it applies, and `{minimum}` for the model's minimum
    repair: RepairName | None = None  # with which the proxy can make that fix

    @property
    def general_fix(self) -> str:
        """The fix in words that hold for any turn."""
        return self.fix.replace("{place}", "the path given").replace("{minimum} tokens", "its minimum")


class Problem(NamedTuple):
    """What many turns have in common: one clock in a prompt is one problem."""

    kind: Literal["bust", "opening", "miss", "waste", "compaction", "rule", "failure", "denial"]
    subject: str  # the section, the reason for a miss, the kind of waste, the name of a rule or the status of an error
    detail: str = ""  # the cause, or a rule's action
    item: str = ""  # for a rule, the kind of item that broke it, such as "result:read_file". For a miss, the evidence

    @classmethod
    def of_finding(cls, finding: Finding) -> "Problem":
        """Return a finding's problem. Kinds to review are many, and each is found once, so together they are one."""
        return cls("rule", finding.rule, finding.action, (finding.rule != "review" and finding.kind) or "")

    @classmethod
    def named(cls, label: str) -> "Problem | None":
        """Return the problem with this label, or None for one that only a later release knows."""
        return _BY_LABEL.get(label)

    @property
    def label(self) -> str:
        return " ".join(self[:3])

    @property
    def is_known(self) -> bool:
        """Whether this release knows it. A later one may have stored it."""
        return self.kind in ("failure", "denial") or self.label in _BY_LABEL

    @property
    def is_loss(self) -> bool:
        return self.kind not in ("rule", "failure", "denial")

    @property
    def is_only_about_money(self) -> bool:
        """Whether it is no problem at all where its fix would save nothing."""
        if self.kind == "waste":
            return self.subject != "below_minimum"  # whose fix is other text, and so has no price
        return self.kind == "miss" and self.subject in ("expired", "no_breakpoint")

    @property
    def stops_turns(self) -> bool:
        return self.kind in ("failure", "denial") or self.detail == "refused"

    @property
    def is_about_credentials(self) -> bool:
        return self.kind == "failure" and self.subject in ("401", "403")

    @property
    def needs_a_pause(self) -> bool:
        return self.subject in ("expired", "short_lifetime")

    @property
    def needs_a_long_conversation(self) -> bool:
        return self.kind == "compaction" or self.detail in ("slid", "pruned") or self.subject in ("window", "budget")

    @property
    def root(self) -> "Problem":
        """The problem that this one counts as. A clock that busts turns also spoils openings, and is one problem."""
        return self._replace(kind="bust") if self.kind == "opening" else self

    @property
    def row(self) -> Row:
        match self.kind:
            case "bust":
                return change_row(self.subject, cast("Cause", self.detail))
            case "opening":
                return self.root.row._replace(title=f"New conversations do not share their {self.subject}")
            case "compaction":
                return Row("Compaction, turn after turn", "Compact to a smaller size, so that it is needed less often.")
            case "miss":
                kind, _, name = self.item.partition(":")
                if kind in get_args(EvidenceKind):
                    return _evidence_row(cast("EvidenceKind", kind), name)
                return miss_row(cast("Reason", self.subject))
            case "waste":
                return waste_row(cast("WasteKind", self.subject))
            case "rule":
                return rule_row(cast("Rule", self.subject), self.item, self.detail)
            case "failure":
                return _failure_row(self.subject)
            case "denial":
                return _denial_row(self.subject)

    @property
    def title(self) -> str:
        """The row's title, with a rule's action or a failure's status."""
        if self.kind == "rule" and self.detail != "warned":
            return f"{self.row.title} ({self.detail.replace('_', ' ')})"
        has_status = self.kind in ("failure", "denial") and self.subject != "200"
        return f"{self.row.title} ({self.subject})" if has_status else self.row.title


_BY_LABEL = {
    problem.label: problem
    for problem in (
        *(Problem(kind, *change) for kind in ("bust", "opening") for change in product(SECTIONS, get_args(Cause))),
        *(Problem("miss", reason) for reason in get_args(Reason)),
        *(Problem("waste", kind) for kind in get_args(WasteKind)),
        Problem("compaction", "messages"),
        *(Problem("rule", *finding) for finding in product(get_args(Rule), get_args(Action))),
    )
}


def cache_problem_of(turn: Turn) -> Problem | None:
    """Return what the turn's loss is due to. A turn has at most one such problem."""
    if change := turn.first_break:
        return None if turn.change_pays else Problem("bust", change.section, change.cause)
    if change := turn.volatile_opening:
        return Problem("opening", change.section, change.cause)
    if turn.waste and turn.waste.kind == "displaced" and turn.opening and turn.opening.suspect:
        return Problem("opening", turn.opening.suspect, "volatile")
    if turn.waste:
        return Problem("waste", turn.waste.kind)
    if turn.verdict == "compaction":
        return Problem("compaction", "messages") if turn.pattern == "repeated" else None
    return (
        Problem("miss", turn.reason, item=turn.evidence or "")
        if turn.reason and not turn.is_unmarked_on_purpose
        else None
    )


def failure_of(turn: Turn) -> Problem | None:
    """Return the upstream's error. The operator should see it, though it is no fault of the prompt."""
    return Problem("failure", str(turn.status)) if turn.failed else None


def problems_of(turn: Turn) -> tuple[Problem, ...]:
    """Return all of a turn's problems. Only the first can have lost money."""
    broken_rules = (Problem.of_finding(finding) for finding in turn.findings if not finding.restates_bust)
    return tuple(filter(None, (cache_problem_of(turn), *broken_rules, failure_of(turn))))


def change_row(section: str, cause: Cause) -> Row:
    of_tools = section == "tools"
    match cause:
        case "reordered" if of_tools:
            return Row("Reordered tools", "Sort the tools by name before sending them.", "sort_tools")
        case "reordered":
            return Row(f"Reordered {section}", "Leave each item where it was first sent, and add new ones at the end.")
        case "reformatted" if of_tools:
            return Row("Reformatted tools", "Serialise each tool's schema with a fixed key order.", "sort_keys")
        case "reformatted":
            fix = "Send earlier items back exactly as they were sent: do not trim or re-serialise them."
            return Row(f"Reformatted {section}", fix, "sort_keys")
        case "volatile" if of_tools:
            fix = "Take the changing value out of the tool's definition, and put it in a message."
            return Row("A clock, id or counter in the tools", fix)
        case "volatile":
            fix = "Move the clock, id or counter to the end of the newest message, and leave it there."
            return Row(
                f"A clock, id or counter in the {section}", fix, "move_lines" if section == "instructions" else None
            )
        case "slid":
            fix = "Keep the oldest messages, or drop them rarely and in large steps: each drop loses all that follows."
            return Row(f"The oldest {section} slide out", fix)
        case "pruned":
            fix = "Cap a result when it is first added, or prune rarely and in large steps."
            return Row(f"Old results pruned from the {section}", fix)
        case "added" if of_tools:
            return Row("An item inserted into the tools", "Send every tool from the first turn on.")
        case "added":
            fix = "Append the new material after the history instead of inserting it."
            return Row(f"An item inserted into the {section}", fix)
        case "removed" if of_tools:
            return Row(
                "An item dropped from the tools", "Keep sending every tool, and restrict their use with tool_choice."
            )
        case "removed":
            fix = "Keep sending what was sent once; withdraw it with a later message."
            return Row(f"An item dropped from the {section}", fix)
        case "edited" if section == "settings":
            return Row(
                "Edited settings", "Keep this setting fixed within a conversation, or change it at a compaction."
            )
        case "edited" if of_tools:
            return Row("Edited tools", "Keep a tool's definition fixed for the life of a conversation.")
        case "edited":
            fix = "Leave the old text as it is, and append the update as a new message."
            return Row(f"Edited {section}", fix, "move_lines" if section == "instructions" else None)


def miss_row(reason: Reason) -> Row:
    match reason:
        case "compaction":
            fix = "Nothing, unless it happens turn after turn: then compact to a smaller size."
            return Row("A miss after a compaction", fix)
        case "bust":
            return Row("A miss after a bust", "Fix the change that broke the prefix.")
        case "server_edit":
            fix = "Find what makes the server change the prompt, and have it do so rarely or not at all."
            return Row("The server changes the prompt", fix)
        case "no_breakpoint":
            return Row("No marker asks for caching", "Put a cache marker on the newest message.", "markers")
        case "routing":
            fix = "Keep prompt_cache_key, any affinity header, the credential and an aggregator's host the same."
            return Row("The cache key, credential or host changes", fix, "cache_key")
        case "expired":
            fix = "Ask for a longer cache lifetime if most pauses are shorter than it. Otherwise it costs more."
            return Row("The cache expired during a pause", fix, "markers")
        case "lookback":
            fix = "Add a second marker where the previous prompt ended, so that the lookback reaches it."
            return Row("The last entry is beyond the lookback", fix, "markers")
        case "provider":
            fix = "Nothing in the request explains it. If it persists, check the provider's load and its region."
            return Row("The provider missed an intact prefix", fix)


def _evidence_row(kind: EvidenceKind, name: str) -> Row:
    """Return a more exact row for a miss whose reason rests on this evidence. See `_cache/evidence.py`."""
    match kind:
        case "header" | "parameter":
            fix = f"Send the same {name} {kind} on every turn of a conversation: the turns on which it changes miss."
            return Row(f"The {name} {kind} changes", fix)
        case "first_image":
            fix = "Where you can, attach it to the first message: adding the first one later loses the cached messages."
            return Row("The first image or document loses the cached messages", fix)
        case "system_message":
            fix = "Send a late instruction as a user message: this server misses whenever a system message is added."
            return Row("A system message in mid-conversation loses the cache", fix)
        case "caches_take_turns":
            fix = (
                "Turn on session affinity in the gateway or the load balancer, so that one server gets all the turns "
                "of a conversation. If the client sends no id to route by, repair.affinity_header adds one."
            )
            return Row("Several caches take turns", fix, "affinity_header")
        case "missing":
            fix = f"Send {name} with one value for each conversation, so that its turns reach the same server."
            return Row(f"Requests have no {name}", fix, None if name == "prompt_cache_key" else "affinity_header")
        case "never_read":
            return waste_row("never_read")._replace(title="The provider never reads a conversation's history")
        case "markers_ignored":
            fix = (
                "The request has cache markers, but the provider neither read nor wrote. Look for a gateway that drops "
                "them, and check that this model can cache a prompt of this size."
            )
            return Row("The cache markers have no effect", fix)
        case "perhaps":
            row = Problem("miss", "provider", item=name).row
            fix = f"Nothing else sets these turns apart from those that hit. If they keep missing, try this. {row.fix}"
            return Row(f"A possible cause: {row.title[0].lower()}{row.title[1:]}", fix)
        case "reasoning":
            return Row("The provider removes earlier reasoning", _KEEP_REASONING.get(name, miss_row("server_edit").fix))
        case "provider" if name == "compaction":
            fix = "Have the server compact less often: raise compact_threshold in context_management."
            return Row("The provider reports that it compacted the prompt", fix)
        case "provider" if name == "cache_key":
            return miss_row("routing")
        case "provider":
            title = f"The provider reports a change in the {name.replace('_', ' ')}"
            fix = (
                f"{title}, which this request does not show. Look for a gateway that edits requests behind the proxy, "
                "or for a beta feature that the provider renders into the prompt."
            )
            return Row(title, fix)


def waste_row(kind: WasteKind) -> Row:
    match kind:
        case "displaced":
            fix = "Move the text that varies, which begins at {place}, behind the text that stays the same."
            return Row("Fixed text stands behind text that varies", fix, "move_lines")
        case "tool_order":
            fix = "Sort the tools by name, and their schemas by key, so that every process sends them in one order."
            return Row("The order of the tools differs between conversations", fix, "sort_tools")
        case "unmarked":
            fix = "Put a cache marker where the shared text ends, at {place}, and keep what varies in a later block."
            return Row("Shared text has no marker at its end", fix, "markers")
        case "parallel":
            fix = "Send one request first, and the others once its reply has begun."
            return Row("Parallel requests each pay for one prefix", fix, "warm_first")
        case "scattered":
            fix = "Send one prompt_cache_key for all the requests that share this text."
            return Row("Shared text is sent under many cache keys", fix, "cache_key")
        case "short_lifetime":
            fix = "Ask for the longer cache lifetime, which costs less for the pauses seen."
            return Row("Shared text expires between requests", fix, "markers")
        case "needless_lifetime":
            fix = "Ask for the default cache lifetime: the pauses seen do not pay for the longer one."
            return Row("The longer cache lifetime is not needed", fix, "markers")
        case "unread_writes":
            fix = "Stop paying for cache writes that expire before anything reads them."
            return Row("Cache writes that nothing reads", fix, "markers")
        case "late_instructions":
            fix = (
                "Send the fixed text of the top-level instructions as the first developer message, because this model "
                "never caches that field. With previous_response_id, send that message only on the first turn."
            )
            return Row("Fixed instructions stand where nothing is cached", fix, "instructions_first")
        case "below_minimum":
            fix = (
                "The markers do nothing, because this model caches no prefix below {minimum} tokens. Lengthen the "
                "fixed text to that size, or use a model with a lower minimum."
            )
            return Row("The marked prefix is too short to cache", fix)
        case "never_read":
            fix = (
                "Put the shared text in the provider's explicit cache, such as Gemini's cachedContent, because its "
                "automatic cache does not read it. On your own server, turn prefix caching on."
            )
            return Row("The provider never reads the shared text", fix)


def rule_row(rule: Rule, item: str, action: str) -> Row:
    """Return a rule's row. `item` is the kind of item that broke the rule, if there is one."""
    kind, _, name = item.partition(":")
    named = _ITEMS[kind].format(name) if name and kind in _ITEMS else ""
    match rule:
        case "rewrite":
            return Row("History is rewritten", "Append to the history, and leave what was sent as it is.")
        case "churn":
            return Row("The prefix churns", "Keep settings, tools and instructions fixed within a conversation.")
        case "cap":
            fix = "Shorten the fragment where it is injected, or raise its cap."
            return Row(f"{named or 'A fragment'} is above its cap", fix)
        case "item":
            return Row(f"{named or 'An item'} is above its limit", _fix_for_item(kind, action))
        case "review":
            fix = "Check that the item earns its size, then list its kind in rules.reviewed."
            return Row("A new kind of large item needs a review", fix)
        case "unregistered":
            fix = "Give the fragment a name and a cap in rules.fragments."
            return Row(f"{named or 'A fragment'} is of no registered kind", fix)
        case "large_item":
            fix = "Send less of it, or raise limits.item_warn_tokens if this size is intended."
            return Row(f"{named} is large" if named else "A large item", fix)
        case "window":
            return Row("The window is full", "Compact earlier, or shrink the largest items.")
        case "budget":
            return Row("The budget is spent", "Look for a loop in the conversation, or raise limits.budget_tokens.")
        case "unreadable":
            fix = "Send a JSON object in UTF-8, in a content encoding that the proxy knows."
            return Row("A body cannot be read", fix)
        case "unchecked_budget":
            fix = "Check that Redis is healthy, or raise store.wait_ms if it is far away."
            return Row("A budget could not be checked", fix)
        case "bounds":
            return Row("A body is out of bounds", "Send a smaller or simpler body.")


def _fix_for_item(kind: str, action: str) -> str:
    if kind == "tool":
        return "Shorten the tool's description and schema, or raise limits.item_max_tokens."
    if kind != "result":
        return (
            "Shorten or split the message, or raise limits.item_max_tokens. The proxy can truncate only tool results."
        )
    in_pages = "Have the tool return one page, or a part, of a large result."
    what_is_cut = 'With limits.item_action = "truncate", the proxy cuts its text, but no images or files.'
    return in_pages if "truncate" in action else f"{in_pages} {what_is_cut}"


def _failure_row(status: str) -> Row:
    match status:
        case "200":
            fix = "Read the error that the agent got. Overload is the usual cause."
            return Row("The provider's reply ends in an error", fix)
        case "401" | "403":
            return Row("The provider rejects the credentials", "Check the agent's API key, and what it may use.")
        case "404":
            fix = "Check the agent's base URL and its model's name."
            return Row("The provider does not know the path or the model", fix)
        case "429":
            fix = "Send fewer requests at once, or ask the provider for a higher limit."
            return Row("The provider limits the rate", fix)
        case "502" | "504":
            fix = "Check the upstream's URL, the network and the provider's status."
            return Row("The upstream does not answer", fix)
        case _ if status < "500":
            fix = "Read the error that the agent got. The proxy does not keep it."
            return Row("The provider rejects the request", fix)
    return Row("The provider fails", "Check the provider's status, and have the agent retry after a pause.")


def _denial_row(status: str) -> Row:
    """Return the row for a call that the proxy answered with an error of its own before it became a turn."""
    match status:
        case "401":
            fix = "Have the agent send one of the proxy's client_tokens in the x-prefixwatch-token header."
            return Row("Locked out by the proxy's client tokens", fix)
        case "403":
            fix = "Set client_tokens: without them, the proxy signs requests only for local programs."
            return Row("The proxy does not sign for this client", fix)
        case "404":
            return Row("No upstream is mounted at the path", "Begin the agent's base URL with an upstream's name.")
        case "503":
            return Row("The proxy is overloaded", "Add a replica, or raise network.max_bytes_in_flight.")
    return Row("The proxy rejects the request", "Read the error that the agent got.")
