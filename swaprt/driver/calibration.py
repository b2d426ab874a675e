"""What a trial's timings say about the layers. A trial runs in rounds, each a step of a few microbatches."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from swaprt.plan.plan import Plan
from swaprt.plan.problem import Weight
from swaprt.plan.timings import Sample
from swaprt.split.record import Record

ROUNDS, SECONDS = 3, 3.0  # at most this many timed rounds, and none starts once they have taken this long
SLOW = 1.5  # seconds. The layers of a round that takes longer are slow enough to be timed at the first go.
BRIEF = 0.2  # seconds. A shorter round is worth repeating, whatever it shows.
EVEN = 1.1  # ranks that miss their counted times by factors within this of each other need no other cuts
STEADY = 0.02  # rounds that differ by less need no other
SLOWEST_ALLOCATION = 2e-9  # seconds a byte. More than this is noise, as it will be in a model with few weights.

Round = Sequence[Sequence[Sample]]  # by rank, then by microbatch


def microbatches(plan: Plan) -> int:
    """In a round, for each replica. The first pays for new memory."""
    return 2 if sum(stage.seconds for stage in plan.stages) > SLOW / 3 else 3


def enough(seconds: Sequence[float]) -> bool:
    """Whether rounds of these lengths will do. If there are several, the first only warms up."""
    timed = seconds[1:]
    if len(seconds) == 1:
        return seconds[0] > SLOW
    return len(timed) >= ROUNDS or sum(timed) > SECONDS or (len(timed) > 1 and max(timed) < (1 + STEADY) * min(timed))


def confirms(plan: Plan, first: Round) -> bool:
    """Whether the first round has loaded the ranks as their counts say. Only a move would need better timings."""
    counted = [sum(stage.seconds for stage in plan.stages if stage.rank == rank) for rank in range(len(first))]
    timed = [sum(f + b for sample in own[1:] for f, b, _ in sample.values()) for own in first]
    factors = [own / expected for own, expected in zip(timed, counted, strict=True) if expected]
    return max(factors) < EVEN * min(factors)


def allocation_seconds(record: Record, weights: Sequence[Weight], rounds: Sequence[Round]) -> float:
    """For each byte of gradient, from how much longer the first microbatch's backward took than the others'."""
    extra, size = 0.0, 0
    for first, *others in (own for ranks in rounds for own in ranks if own):
        backward = [sum(seconds[1] for seconds in sample.values()) for sample in (first, *others)]
        extra += backward[0] - statistics.fmean(backward[1:])
        size += sum(weights[index].gradient for index in {i for unit in first for i in record.uses.get(unit, ())})
    return min(max(0.0, extra) / max(size, 1), SLOWEST_ALLOCATION)


def later_samples(rounds: Sequence[Round]) -> list[list[Sample]]:
    """By rank: those of the microbatches that found their gradients allocated."""
    return [[sample for own in shares for sample in own[1:]] for shares in zip(*rounds, strict=True)]
