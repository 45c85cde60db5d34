"""Turns rough estimates of time into a short, varied list of configs."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

Candidate = TypeVar("Candidate")

_MAX_CONFIGS = 40
_SLOWEST_KEPT = 3.0
"""Times the best estimate."""
_HANDICAPS = tuple(1 + 0.1 * better for better in range(4))


def shortlist(
    estimates: Mapping[Candidate, float], family: Callable[[Candidate], Hashable]
) -> tuple[Candidate, ...]:
    slowest = _SLOWEST_KEPT * min(estimates.values(), default=0)
    kept = {candidate: time for candidate, time in estimates.items() if time <= slowest}
    return varied(kept, family, _HANDICAPS, _MAX_CONFIGS)


def varied(
    estimates: Mapping[Candidate, float],
    family: Callable[[Candidate], Hashable],
    handicaps: Sequence[float],
    count: int,
) -> tuple[Candidate, ...]:
    """Best first. An estimate errs alike for a whole family, so no one family may fill the list.

    Its members take the handicaps in turn, and those for whom none is left are dropped.
    """
    members: Counter[Hashable] = Counter()
    handicapped = {}
    for candidate in sorted(estimates, key=estimates.__getitem__):
        better = members[family(candidate)]
        if better < len(handicaps):
            handicapped[candidate] = estimates[candidate] * handicaps[better]
            members[family(candidate)] += 1
    return tuple(sorted(handicapped, key=handicapped.__getitem__)[:count])
