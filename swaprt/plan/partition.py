"""The optimal way to cut a sequence into consecutive segments, by dynamic programming."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class Segment:
    """A slot to fill."""

    rank: int
    speed: float = 1.0
    budget: float = np.inf
    in_flight: int = 1


def partition(
    seconds: Sequence[float],
    segments: Sequence[Segment],
    resident: Sequence[float] | None = None,
    saved: Sequence[float] | None = None,
    pins: Sequence[int | None] | None = None,
) -> list[int] | None:
    """The number of items in each segment, at least one, or None if nothing fits.

    It minimises the slowest segment, and among such cuts takes the most even. A segment holds its
    items' `resident` bytes and `in_flight` times their `saved` bytes, and no item pinned to another rank.
    """
    count = len(seconds)
    if count < len(segments):
        return None

    def prefix(values: Sequence[float] | None) -> np.ndarray:
        return np.concatenate([[0.0], np.cumsum(np.zeros(count) if values is None else values, dtype=float)])

    elapsed, fixed, flying = prefix(seconds), prefix(resident), prefix(saved)
    earliest = []  # by segment and end: the first item that it could start at
    for segment in segments:
        memory = fixed + segment.in_flight * flying
        strangers = prefix([pin not in (None, segment.rank) for pin in pins] if pins else None)
        earliest.append(
            np.maximum(np.searchsorted(memory, memory - segment.budget), np.searchsorted(strangers, strangers))
        )

    def solve(cap: float, even: bool) -> tuple[float, list[np.ndarray]]:
        best, ends, starts = np.full(count + 1, np.inf), np.arange(count + 1), []
        best[0] = 0.0
        for segment, first in zip(segments, earliest, strict=True):
            first = np.maximum(first, np.searchsorted(elapsed, elapsed - cap * segment.speed))
            begins = ends[:, None] - np.arange(1, max(1, int((ends - first).max())) + 1)
            allowed = begins >= first[:, None]
            begins = np.maximum(begins, 0)
            length = (elapsed[:, None] - elapsed[begins]) / segment.speed
            total = np.where(allowed, best[begins] + length**2 if even else np.maximum(best[begins], length), np.inf)
            choice = total.argmin(axis=1)
            best = total[ends, choice]
            starts.append(begins[ends, choice])
        return best[count], starts

    # A low cap keeps the tables narrow, and most cuts are nearly even.
    likely = elapsed[-1] / sum(s.speed for s in segments) + 2 * max(seconds) / min(s.speed for s in segments)
    slowest = solve(likely, even=False)[0]
    if slowest == np.inf and (slowest := solve(np.inf, even=False)[0]) == np.inf:
        return None
    sizes, end = [], count
    for starts in reversed(solve(slowest * (1 + 1e-9) + 1e-15, even=True)[1]):
        sizes.append(end - int(starts[end]))
        end = int(starts[end])
    return sizes[::-1]


def even_out(seconds: Sequence[float], segments: Sequence[Segment], cuts: Sequence[int]) -> list[int]:
    """Where a rank has several segments, even segments need not add up to even ranks.

    So pass an item from a segment of the busiest rank along to another segment, for as long as that helps.
    """
    elapsed = np.concatenate([[0.0], np.cumsum(seconds)])
    shares = np.zeros((len(segments), 1 + max(segment.rank for segment in segments)))
    for index, segment in enumerate(segments):
        shares[index, segment.rank] = 1 / segment.speed
    edges, positions = np.array([0, *cuts, len(seconds)]), np.arange(len(segments) + 1)
    takers = np.arange(len(segments))[:, None]
    for _ in seconds:
        loads = np.diff(elapsed[edges]) @ shares
        givers = np.flatnonzero((shares[:, loads.argmax()] > 0) & (np.diff(edges) > 1))
        if not len(givers):
            break
        # An item leaves the giver and enters the taker if all the edges between them shift by one.
        options = np.concatenate([edges + (positions > takers).astype(int) - (positions > giver) for giver in givers])
        unevenness = ((np.diff(elapsed[options]) @ shares) ** 4).sum(axis=1)
        if unevenness.min() > (loads**4).sum() * (1 - 1e-6):
            break
        edges = options[unevenness.argmin()]
    return edges[1:-1].tolist()
