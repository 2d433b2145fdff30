"""What a window is made of."""

from collections import Counter

from prefixwatch._model.columns import CALL, FRAGMENT, RESULT, SYSTEM, USER
from prefixwatch._model.items import Item
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import LargeItem, Ledger

_LARGEST = 3
_UNPAIRED = 5


def draw_up(prompt: Prompt, *, whole: bool) -> Ledger:
    """With `whole` false the provider holds part of the history, so a result's call may be there."""
    columns, sizes = prompt.columns, prompt.columns.sizes
    in_messages = [0] * prompt.messages_at + sizes[prompt.messages_at :]
    results = sum(columns.where(RESULT, in_messages))
    task_state = sum(columns.where(FRAGMENT + SYSTEM, in_messages)) + _current_request(prompt)
    calls, answers = ([item.call for item in columns.where(letter, prompt.items)] for letter in (CALL, RESULT))
    unanswered, orphaned = _unpaired(prompt, calls, answers) if calls != answers else ([], [])
    largest = sorted(range(prompt.starts[0], len(sizes)), key=sizes.__getitem__, reverse=True)[:_LARGEST]
    return Ledger(
        instructions=sum(sizes[slice(*prompt.span("instructions"))]),
        tools=sum(sizes[slice(*prompt.span("tools"))]),
        task_state=task_state,
        tool_results=results,
        history=sum(in_messages) - task_state - results,
        largest=[_large_item(prompt, at) for at in largest],
        unanswered_calls=unanswered,
        orphaned_results=orphaned if whole else [],
    )


def _current_request(prompt: Prompt) -> int:
    """What the user wrote in the last message that holds any of it."""
    letters, tokens = prompt.columns.letters, 0
    for at in range(letters.rfind(USER), prompt.messages_at - 1, -1):
        tokens += prompt.items[at].tokens if letters[at] == USER[0] else 0
        if prompt.items[at].first:
            break
    return tokens


def _unpaired(prompt: Prompt, calls: list[bytes], answers: list[bytes]) -> tuple[list[str], list[str]]:
    def paths(kind: str, surplus: Counter[bytes]) -> list[str]:
        found = []
        for at in reversed(range(len(prompt.items)) if surplus else ()):
            item = prompt.items[at]
            if item.kind == kind and surplus[item.call] > 0:
                surplus[item.call] -= 1
                found.append(at)
        return [prompt.path(at) for at in sorted(found)[:_UNPAIRED]]

    made, answered = Counter(calls), Counter(answers)
    return paths("call", made - answered), paths("result", answered - made)


def _large_item(prompt: Prompt, at: int) -> LargeItem:
    return LargeItem(prompt.path(at), prompt.items[at].kind, name_of(prompt.items, at) or None, prompt.items[at].tokens)


def name_of(items: list[Item], at: int) -> str:
    """An item's name. Most dialects leave a result to be named by its call."""
    item = items[at]
    if item.kind != "result" or item.name:
        return item.name
    earlier = (items[before] for before in range(at - 1, max(-1, at - 200), -1))
    return next((call.name for call in earlier if call.kind == "call" and call.call == item.call), "")


def blame(ledger: Ledger) -> str:
    """The largest part, in words: "tool results are 95% of the window"."""
    parts = ledger.parts()
    name = max(parts, key=parts.__getitem__)
    verb = "are" if name.endswith("s") else "is"
    return f"{name.replace('_', ' ')} {verb} {parts[name] / max(1, sum(parts.values())):.0%} of the window"
