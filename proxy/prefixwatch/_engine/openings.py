"""Filing a request under its release's opening, so that releases can be compared."""

from collections.abc import Sequence
from typing import NamedTuple

from prefixwatch._cache.caches import CacheRequest, cache_for
from prefixwatch._cache.profiles import Profile
from prefixwatch._engine.workers import Worker
from prefixwatch._lineage.match import Match
from prefixwatch._model.items import FIRST_LINE_BYTES, SECTIONS, Item
from prefixwatch._model.openings import MARKERS, OpeningPart, whole_text_key
from prefixwatch._model.prompt import Prompt
from prefixwatch._model.turn import Client
from prefixwatch._report.wording import plural
from prefixwatch._store.openings import Filed, OpeningDigests, OpeningRecords, StoredSample
from prefixwatch._text import clauses
from prefixwatch._text.strings import Hasher, utf8
from prefixwatch._wire.body import Body
from prefixwatch._wire.settings import chosen_settings


class FiledTurn(NamedTuple):
    filed: Filed
    place: int | None  # the number of replies before it. None if its cost says nothing about its release


async def file_opening(
    records: OpeningRecords, worker: Worker, client: Client, match: Match, body: Body, profile: Profile
) -> FiledTurn | None:
    """Return None if the provider holds a part of the prompt that was never seen."""
    prompt, hasher, parent = match.query.prompt, match.query.caller.hasher, match.parent
    if prompt.envelope.previous and not (parent and parent.trace.whole):
        return None
    release = client.agent, client.release
    tools, instructions = prompt.section("tools"), [*prompt.late_instructions, *prompt.section("instructions")]
    settings = await worker.run(chosen_settings, body, profile, hasher) | _markers(prompt, profile)
    names = _names(tools, instructions, settings, prompt.envelope.model, hasher)
    filed = records.file(release, names, is_start=not parent)
    if filed.wants_sample:
        items = [item for item in (*tools, *instructions) if not records.has_part(release, item.digest)]
        worker.expect(new_text=4 * sum(item.chars for item in items))  # Cutting clauses is slower than counting.
        parts = await worker.run(_parts, items, prompt, hasher)
        digests = [item.digest for item in tools], [item.digest for item in instructions]
        records.add_sample(release, names.sample, StoredSample(names.opening, settings, *digests), parts)
    # What these two cost depends on what the last release left in the cache.
    place = match.query.reply_count
    is_warming_up = (filed.is_first and not place) or (parent and parent.turn.release != client.release)
    return FiledTurn(filed, None if is_warming_up else place)


def _markers(prompt: Prompt, profile: Profile) -> dict[str, str]:
    """Return the lifetimes of each section's markers, as settings. Those in the messages move on with each turn."""
    marked = {end for end, _ in prompt.breakpoints}
    markers = [pair for pair in cache_for(profile).breakpoints(CacheRequest.of(prompt)) if pair[0] in marked]
    found = {}
    for section in SECTIONS[1:]:
        start, stop = prompt.span(section)
        if own := [(end, seconds) for end, seconds in markers if start < end <= stop]:
            unmarked = stop - own[-1][0] if section == "instructions" else 0
            lifetimes = " and ".join(map(_duration, sorted({seconds for _, seconds in own})))
            found[MARKERS + section] = lifetimes + (
                f" (before the last {plural(unmarked, 'block')})" if unmarked else ""
            )
    return found


def _duration(seconds: int) -> str:
    return plural(seconds // 60, "minute") if seconds % 3600 else plural(seconds // 3600, "hour")


def _names(
    tools: Sequence[Item], instructions: Sequence[Item], settings: dict[str, str], model: str, hasher: Hasher
) -> OpeningDigests:
    same_tools = hasher.hash(utf8("\n".join([model, *sorted(tool.name for tool in tools)])), size=8)
    first_line = instructions[0].sketch[:FIRST_LINE_BYTES] if instructions else b"none"
    wording = b"".join([*sorted(tool.masked for tool in tools), *(block.masked for block in instructions)])
    opening = hasher.hash(utf8(repr(settings)), wording, size=8)
    sample = hasher.hash(opening, b"".join([item.digest for item in (*tools, *instructions)]), size=8)
    return OpeningDigests((b"", same_tools, same_tools + first_line), opening, sample)


def _parts(items: Sequence[Item], prompt: Prompt, hasher: Hasher) -> list[OpeningPart]:
    wanted, seed = {item.digest for item in items}, int.from_bytes(hasher.hash(b"clauses", size=8))
    texts = prompt.texts(at for at, item in enumerate(prompt.head) if item.digest in wanted)
    texts |= prompt.late_texts() if prompt.late_instructions else {}
    return [
        OpeningPart(item, *clauses.fingerprints(text, seed))
        if (text := texts.get(item.digest))
        else OpeningPart(item, whole_text_key(item))
        for item in items
    ]
