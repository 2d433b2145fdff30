"""Compares a recording's labels with the turns that the product reports for it."""

from collections.abc import Iterator
from typing import NamedTuple


class Miss(NamedTuple):
    line: int
    label: str
    wanted: object
    got: object

    @property
    def name(self):
        """How `known_misses.toml` spells it."""
        return f"{self.line} {self.label}"


def misses(lines, turns) -> Iterator[Miss]:
    numbered = [(number, line, turn) for number, (line, turn) in enumerate(zip(lines, turns, strict=True), 1)]
    for number, line, turn in numbered:
        labels = dict(line.get("expect", {}))
        for figure, (least, most) in labels.pop("within", {}).items():
            got = turn["tokens"][figure] if figure in turn["tokens"] else turn[figure]
            if got is None or not least <= got <= most:
                yield Miss(number, figure, f"{least} to {most}", got)
        for label, accepted in labels.items():
            got = _reported(turn, label)
            if not any(_lies_under(got, one) if label == "path" else got == one for one in accepted):
                yield Miss(number, label, accepted, got)
    yield from _misplaced([(number, line, turn) for number, line, turn in numbered if "thread" in line])


def _reported(turn, label):
    """What the turn has to say to a label."""
    match label:
        case "changed":
            return next(iter(turn["changed"] or ()), None)
        case "limit":
            return next((one["rule"] for one in turn["findings"] if one["rule"] in {"item", "window"}), None)
        case _:
            return turn[label]


def _lies_under(path, ancestor):
    steps = ancestor.split("/")
    return path is not None and path.split("/")[: len(steps)] == steps


def _misplaced(numbered):
    """Lines of one thread must share one conversation, and no other thread's line may be in it."""
    first_of_thread, first_of_conversation = {}, {}
    for number, line, turn in numbered:
        wanted = first_of_thread.setdefault(line["thread"], number)
        got = first_of_conversation.setdefault(turn["conversation"], number)
        if got != wanted:
            yield Miss(number, "thread", f"the conversation begun at line {wanted}", f"the one begun at line {got}")
