"""How fast a rank can really swap.

GPU ── its link, which NCCL uses too ── the host's bandwidth, for all GPUs ── pinned memory
                                                                          └── the disk, for what that cannot take
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol

from swaprt.plan.pricing import Placement, runs
from swaprt.plan.problem import Problem

MOST_FOR_LINKS = 0.9  # of a GPU's way to the host


class Swaps(Protocol):
    swapped_bytes: int


def neighbours(problem: Problem, rank: int) -> list[int]:
    """The ranks on its host, itself too, each once for every replica that is there."""
    copies = problem.replicas if len({own.host for own in problem.ranks}) == 1 else 1
    return [other for other, own in enumerate(problem.ranks) if own.host == problem.ranks[rank].host] * copies


def on_its_host(problem: Problem, swapping: Mapping[int, Swaps], rank: int) -> int:
    """The bytes that are swapped out there."""
    return sum(swapping[other].swapped_bytes for other in neighbours(problem, rank) if other in swapping)


def rate_to_memory(
    problem: Problem, placement: Placement, swappers: Sequence[int], step: float, awaited: float = 0.0
) -> float:
    """Bytes a second to pinned memory, for the slowest of the ranks that swap.

    A `step` takes so many seconds without swapping, and is longer by the copies of the `awaited` bytes.
    """
    sharing = max((sum(map(swappers.__contains__, neighbours(problem, rank))) for rank in swappers), default=1)
    rate = min(problem.swap_bandwidth, problem.host.bandwidth / sharing)
    if not problem.host.carries_links:
        return rate
    sent, stages = [0] * len(problem.ranks), runs(problem, placement)
    for (before, _), (after, calls) in itertools.pairwise(stages):
        for rank in (before, after):  # the values go one way, and their gradients the other
            sent[rank] += calls[0].incoming * (1 + problem.training) * problem.microbatches
    crossing = max(sent) / rate
    return rate * (1 - min(MOST_FOR_LINKS, crossing / (max(step, crossing) + awaited / rate)))


def rate_with_the_disk(problem: Problem, swapping: Mapping[int, Swaps], rate: float) -> float:
    """What cannot be pinned crosses the same link, and before or after that the disk, which the ranks share."""
    slowest = 0.0
    for rank in swapping:
        spilled = max(0.0, 1 - problem.host.pinnable / (on_its_host(problem, swapping, rank) or 1))
        sharing = sum(map(swapping.__contains__, neighbours(problem, rank)))
        slowest = max(slowest, spilled * sharing / problem.host.disk_bandwidth)
    return 1 / (1 / rate + slowest) if slowest else rate
