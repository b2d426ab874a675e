"""From a few noisy timings to the layers' times, and to whether those are reason enough to move any."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from swaprt.plan.plan import Plan
from swaprt.plan.pricing import price
from swaprt.plan.problem import Problem, Seconds, Times, VisitCost

HICCUPS = 1.15  # the most by which rare slow passes are expected to lengthen a step
PASSING = 1.8  # a rank that is slower than usual by less than this factor is taken to be so only for now
TELLING = 0.1  # of a rank's load. Layers that take less say nothing about its speed.
NOISE = 0.35  # layers with equal counts whose times differ by less are taken to be equal
DOUBT = 0.1  # of a step. A measured gain of more than this overrules the counts, whatever they say.

Sample = Mapping[str, Seconds]  # one microbatch on one rank


def calibrated(calls: Sequence[VisitCost], samples: Sequence[Sequence[Sample]], speeds: list[float]) -> Times:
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
    counts: dict[str, list[float]] = defaultdict(list)
    for call in calls:
        counts[call.unit] += call.counts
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
    forward, backward, postponable = (statistics.median(column) for column in zip(*samples, strict=True))
    return forward, backward, postponable


def _scaled(seconds: Seconds, factor: float) -> Seconds:
    return seconds[0] * factor, seconds[1] * factor, seconds[2] * factor


def gain(problem: Problem, old: Plan, new: Plan) -> float:
    """As a share of the old plan's step."""
    before, after = (price(problem, plan.placement, plan.policy).cost[1] for plan in (old, new))
    return 1 - after / before


def least_gain(problem: Problem, samples: Sequence[Sequence[Sample]], old: Plan, new: Plan) -> float:
    """By each of the ranks' samples alone. Noise seldom repeats itself, and a true cost does."""
    speeds, count = [rank.speed for rank in problem.ranks], min(len(own) for own in samples if own)
    each = (calibrated(problem.calls, [own[number : number + 1] for own in samples], speeds) for number in range(count))
    return min(gain(problem.timed(times), old, new) for times in each)


def is_convincing(counted: Problem, samples: Sequence[Sequence[Sample]], old: Plan, new: Plan) -> bool:
    """Whether every sample promises more than the move would lose if the counts were right."""
    return least_gain(counted, samples, old, new) > min(max(0.0, -gain(counted, old, new)), DOUBT)
