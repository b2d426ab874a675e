"""The order in which microbatches of unequal sizes run. It follows from their sizes alone."""

from __future__ import annotations

from collections.abc import Sequence

UNEVEN = 1.2  # microbatches whose sizes differ by a smaller factor count as equal
GRADES = 16  # of size, so that schedules can be used again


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
    grain = max(sizes) / GRADES
    return [max(1, round(size / grain)) * grain / usual for size in sizes]
