"""Line two runs of items up, so that one insertion is one difference."""

from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from prefixwatch._core.items import Item


class Hunk(NamedTuple):
    old: range
    new: range


def align(old: list[Item], new: list[Item]) -> list[Hunk]:
    """The places where the two differ. After each, they rejoin at the nearest item that both hold.

    Each search costs no more than the hunk that it finds, so the whole is linear; difflib is quadratic on a history
    full of equal results.
    """
    places: defaultdict[bytes, list[int]] = defaultdict(list)
    for at, item in enumerate(new):
        places[item.digest].append(at)
    hunks = []
    i = j = 0
    while i < len(old) or j < len(new):
        if i < len(old) and j < len(new) and old[i].digest == new[j].digest:
            i, j = i + 1, j + 1
            continue
        rejoin = (len(old), len(new))
        for ahead in range(i, len(old)):
            if ahead + j >= sum(rejoin):
                break
            candidates = places.get(old[ahead].digest, ())
            nearest = bisect_left(candidates, j)
            if nearest < len(candidates) and ahead + candidates[nearest] < sum(rejoin):
                rejoin = (ahead, candidates[nearest])
        hunks.append(Hunk(range(i, rejoin[0]), range(j, rejoin[1])))
        i, j = rejoin
    return hunks
