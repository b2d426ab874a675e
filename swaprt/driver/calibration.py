"""What a trial's timings say about the layers. A trial runs in rounds, each a step of a few microbatches."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from swaprt.plan.plan import Plan
from swaprt.plan.problem import Seconds, Times, Weight
from swaprt.split.record import Record

ROUNDS, SECONDS = 3, 3.0  # at most this many timed rounds, and none starts once they have taken this long
SLOW = 1.5  # seconds. The layers of a round that takes longer are slow enough to be timed at the first go.
STEADY = 0.02  # rounds that differ by less need no other
HICCUPS = 1.15  # the most by which rare slow passes are expected to lengthen a step
PASSING = 1.8  # a rank that is slower than usual by less than this factor is taken to be so only for now
SLOWEST_ALLOCATION = 2e-9  # seconds a byte. More than this is noise, as it will be in a model with few weights.
TELLING = 0.1  # of a rank's load. Layers that take less say nothing about its speed.
NOISE = 0.35  # layers with equal counts whose times differ by less are taken to be equal

Sample = Mapping[str, Seconds]  # one microbatch on one rank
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


def calibrated(record: Record, samples: Sequence[Sequence[Sample]], speeds: list[float]) -> Times:
    """Times from each rank's samples of a trial.

    A trial is short, and a busy host can slow one rank for all of it. Layers with equal counts on
    different ranks show that, and get equal times, so that noise moves no cut. A layer's time
    is its median for the same reason. But a step pays the mean, so all are scaled to add up to that.
    """
    units: dict[str, Seconds] = {}
    ranks_of: dict[str, int] = {}
    for rank, (speed, own) in enumerate(zip(speeds, samples, strict=True)):
        for unit in {unit for sample in own for unit in sample}:
            units[unit], ranks_of[unit] = _scaled(_median([s[unit] for s in own if unit in s]), speed), rank
    mean = sum(speed * statistics.fmean(map(_load, own)) for speed, own in zip(speeds, samples, strict=True) if own)
    scale = min(mean / (_load(units) or 1), HICCUPS)
    units = {unit: _scaled(seconds, scale) for unit, seconds in units.items()}
    counts: dict[str, list[int]] = defaultdict(list)
    for visit in record.visits:
        counts[visit.unit] += [visit.work.forward.flops, visit.work.backward.flops, visit.work.forward.operators // 8]
    kinds = defaultdict(list)
    for unit in sorted(units.keys() & counts.keys()):
        kinds[tuple(counts[unit])].append(unit)
    spent, typical = [0.0] * len(speeds), [0.0] * len(speeds)
    for alike in kinds.values():
        middle = statistics.median(sum(units[unit][:2]) for unit in alike)
        for unit in alike if len({ranks_of[unit] for unit in alike}) > 1 else ():
            spent[ranks_of[unit]] += sum(units[unit][:2])
            typical[ranks_of[unit]] += middle
    loads = [sum(sum(units[unit][:2]) for unit in units if ranks_of[unit] == rank) for rank in range(len(speeds))]
    for unit, rank in ranks_of.items():
        if spent[rank] > TELLING * loads[rank] and typical[rank] / PASSING < spent[rank] < typical[rank] * PASSING:
            units[unit] = _scaled(units[unit], typical[rank] / spent[rank])
    for alike in kinds.values():
        usual = _median([units[unit] for unit in alike])
        units |= {unit: usual for unit in alike if abs(sum(units[unit][:2]) / (sum(usual[:2]) or 1) - 1) <= NOISE}
    return Times(units, speeds)


def _load(sample: Sample) -> float:
    return sum(forward + backward for forward, backward, _ in sample.values())


def _median(samples: list[Seconds]) -> Seconds:
    forward, backward, deferrable = (statistics.median(column) for column in zip(*samples, strict=True))
    return forward, backward, deferrable


def _scaled(seconds: Seconds, factor: float) -> Seconds:
    return seconds[0] * factor, seconds[1] * factor, seconds[2] * factor
