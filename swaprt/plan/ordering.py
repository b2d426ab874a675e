"""The order in which microbatches of unequal sizes run. It follows from their sizes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

UNEVEN = 1.2  # microbatches whose sizes differ by a smaller factor count as equal
SPREADS, GROWTH = 4, 1.1  # the steps between profiles


def are_uneven(sizes: Sequence[int]) -> bool:
    return max(sizes) > UNEVEN * min(sizes)


def shares(sizes: Sequence[int], counts: Sequence[int]) -> list[list[int]]:
    """The microbatches of each replica in their order, where replicas take `counts` of them.

    The replicas get even loads. Each starts and ends with its smallest, since all but one rank are idle during those.
    """
    found: list[list[int]] = [[] for _ in counts]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        open_ones = (share for share, count in zip(found, counts, strict=True) if len(share) < count)
        min(open_ones, key=lambda share: sum(sizes[taken] for taken in share)).append(index)
    return [[*share[1::2][::-1], *share[::2]] for share in found]


def scales(sizes: Sequence[int], usual: int) -> list[float]:
    """As multiples of the `usual` size, for which the stages' times are known."""
    return [size / usual for size in sizes]


def profile(scales: Sequence[float]) -> tuple[int, ...]:
    """The same for steps whose sizes are spread alike, and that need as much room. One schedule serves them all.

    On rows of a chat data set's lengths that costs 1% of a simulated step, against a schedule for each step.
    """
    ranked = sorted(scales)
    shares = (round(SPREADS * scale / ranked[-1]) for scale in (ranked[-2], ranked[(len(ranked) - 1) // 2]))
    return *shares, math.ceil(math.log(max(1.0, ranked[-1]), GROWTH))
