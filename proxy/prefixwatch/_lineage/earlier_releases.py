"""Turns that earlier releases stored. What they read differently, or did not read, must not look like a change."""

from collections.abc import Sequence

from msgspec.structs import replace

from prefixwatch._lineage.edits import align
from prefixwatch._model.items import Item
from prefixwatch._model.openings import OpeningPart, Sample, SentOpening, SentOpenings, whole_text_key
from prefixwatch._model.prompt import Layout, Prompt
from prefixwatch._model.trace import Trace


def as_read_today(old: Layout, trace: Trace, new: Prompt) -> Layout:
    """A stored turn's layout, with the request's own items wherever the release that stored it could not have told."""
    old = _with_titles(_without_late_instructions(old) if new.late_instructions else old, new)
    return _from_first_release(old, new) if trace.first_release else old


def _without_late_instructions(old: Layout) -> Layout:
    """Drop the top-level instructions, which 0.2.0 and earlier put in front on every model."""
    tools_at, start, end = old.starts
    listed = [item for item in old.section("instructions") if item.listed]
    return Layout([*old.items[:start], *listed, *old.items[end:]], (tools_at, start, start + len(listed)))


def _with_titles(old: Layout, new: Layout) -> Layout:
    """Give documents the titles that 0.2.0 and earlier did not read. One document may be sent under several."""
    titled: dict[bytes, list[Item]] = {}
    for item in new.items:
        if item.title:
            titled.setdefault(item.untitled or item.digest, []).append(item)
    items = [titled[item.digest].pop(0) if titled.get(item.digest) and not item.title else item for item in old.items]
    return Layout(items, old.starts)


def _from_first_release(old: Layout, new: Layout) -> Layout:
    """Add the optional settings that 0.1.0 did not read, and replace the results that it misread."""
    optional = [item for item in new.section("settings") if item.trait == "optional"]
    messages, now = list(old.section("messages")), new.section("messages")
    for hunk in align(messages, now):
        for old_at, new_at in zip(hunk.old, hunk.new, strict=False):
            if _was_misread(messages[old_at], now[new_at]):
                messages[old_at] = now[new_at]
    tools_at, instructions_at, messages_at = [start + len(optional) for start in old.starts]
    items = [*old.section("settings"), *optional, *old.head[old.starts[0] :], *messages]
    return Layout(items, (tools_at, instructions_at, messages_at))


def _was_misread(old: Item, new: Item) -> bool:
    """Whether 0.1.0 took this result for a part of an unknown type, or its content, an object, for no content."""
    return new.kind == "result" and (old.kind == "other" or (old.call == new.call and not old.chars))


def as_stored_by_earlier_releases(*releases: SentOpenings) -> list[SentOpenings]:
    """Return releases' openings with no more than 0.2.0 and earlier stored, so that both sides compare alike.

    A text's segments stand in for its clauses. They do not hide a clock, so all texts that are equal apart from their
    numbers get the same ones.
    """
    samples = [sample for release in releases for opening in release.known for sample in opening.samples]
    segments = {
        part.item.masked: part.item.segments for sample in samples for part in sample.instructions if part.item.segments
    }

    def coarse(parts: Sequence[OpeningPart]) -> list[OpeningPart]:
        return [
            OpeningPart(item, segments.get(item.masked) or whole_text_key(item))
            for item in (part.item for part in parts)
        ]

    def with_coarse_samples(opening: SentOpening) -> SentOpening:
        return replace(
            opening,
            samples=[
                Sample(coarse(sample.tools), coarse(sample.instructions), sample.turns, sample.conversations)
                for sample in opening.samples
            ],
        )

    return [release._replace(known=list(map(with_coarse_samples, release.known))) for release in releases]
