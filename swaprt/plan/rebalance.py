"""Decides from the timings of real steps when the plan has gone stale, and whether to move layers.

A rank is slow if the forward passes of all its layers slowed down together. Any other change, such as
a layer that was frozen, belongs to the layer and goes where the layer goes. Other work on a host can
halve a rank's speed for seconds, so a slowdown of that size counts only once it has lasted.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from dataclasses import dataclass, replace
from statistics import fmean, median

from swaprt.errors import PlacementError
from swaprt.plan.groups import check_placement
from swaprt.plan.plan import Plan
from swaprt.plan.pricing import Placement, holders
from swaprt.plan.problem import Problem, Seconds, Times
from swaprt.plan.revise import Decision, bytes_to_move, decision
from swaprt.plan.search import make_plan, plan_for
from swaprt.plan.timings import calibrated, least_gain
from swaprt.support.sizes import format_seconds

WINDOW = 6  # samples of each rank that a judgement rests on
FIRST = 3  # samples after which a plan that rests on a trial is judged
DRIFT = 0.2  # what must have changed in every one of them, as a share of a rank's load
MILD, LOST_SECONDS = 1.25, 15.0  # a rank that stays this much slower than another is slow once it has lost this long
SEVERE = 2.3  # one this much slower is slow after one window
STALE = 0.04  # a prediction that is off by this much is made again
GAIN = 0.05  # of a step, for a move to be worth it
HORIZON = 100  # steps in which a move must pay for its pause
_CHANGED = "the layers' costs have changed"

Sample = dict[str, Seconds]


@dataclass
class Verdict:
    decision: Decision
    reason: str  # empty if only the predictions change


class Monitor:
    """Compares the recent samples with the times that the plan was made from."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.plan, self._expected = plan, problem.times()
        self._samples: dict[int, deque[Sample]] = {rank: deque(maxlen=WINDOW) for rank in set(plan.placement.values())}
        self._lost: dict[int, float] = {}  # by rank, while it stays behind
        self._looked = 0.0

    def retime(self, problem: Problem, plan: Plan) -> None:
        """A new plan has the same placement, so the samples still hold."""
        self.plan, self._expected = plan, problem.times()

    def add(self, rank: int, sample: Sample) -> None:
        if own := {unit: seconds for unit, seconds in sample.items() if self.plan.placement.get(unit) == rank}:
            share = _computing(self.plan, rank)
            self._samples[rank].append({unit: (f * share, b * share, w * share) for unit, (f, b, w) in own.items()})

    def first_samples(self) -> list[list[Sample]] | None:
        """By rank, once each has enough."""
        if any(len(own) < FIRST for own in self._samples.values()):
            return None
        return [list(self._samples.get(rank.rank, ())) for rank in self.plan.ranks]

    def _ratio(self, rank: int, sample: Sample, parts: int) -> float:
        """Measured over expected, for the layer in the middle: of forward, or with `parts=2` of both passes."""
        weights = {unit: sum(self._expected.units[unit][:parts]) for unit in sample}
        passed = 0.0
        for ratio, weight in sorted((sum(sample[u][:parts]) / w, w) for u, w in weights.items() if w > 0):
            if (passed := passed + weight) >= sum(weights.values()) / 2:
                return max(ratio * self._expected.speeds[rank], 1e-3)
        return 1.0

    def _slowdown(self, rank: int, sample: Sample) -> float:
        """How much the rank itself has slowed down. Backward counts only as far as forward bears it out."""
        return median([1.0, self._ratio(rank, sample, 1), self._ratio(rank, sample, 2)])

    def _cost_change(self, rank: int, sample: Sample) -> float:
        """How much the rank's load has changed, apart from that."""
        measured = _load(sample, sample) * self._expected.speeds[rank]
        return measured / self._slowdown(rank, sample) / _load(self._expected.units, sample)

    def _full(self) -> dict[int, deque[Sample]]:
        return {rank: samples for rank, samples in self._samples.items() if len(samples) == WINDOW}

    def slow_rank(self, now: float) -> bool:
        slowdowns = {rank: [self._slowdown(rank, s) for s in samples] for rank, samples in self._full().items()}
        fastest = min(map(median, slowdowns.values()), default=1.0)
        behind = {rank: median(own) / fastest for rank, own in slowdowns.items() if median(own) > MILD * fastest}
        elapsed, self._looked = now - self._looked, now
        self._lost = {r: self._lost[r] + (ratio - 1) * elapsed if r in self._lost else 0 for r, ratio in behind.items()}
        return any(self._lost[rank] > LOST_SECONDS or min(slowdowns[rank]) > SEVERE * fastest for rank in behind)

    def changed_layers(self) -> bool:
        changes = [[self._cost_change(rank, s) for s in samples] for rank, samples in self._full().items()]
        return any(min(change) > 1 + DRIFT or max(change) < 1 - DRIFT for change in changes)

    def drifted(self) -> bool:
        """Whether the ranks on the whole have sped up or slowed down, as when the batches grow."""
        now, then = self.times(by_rank=False).speeds[0], self._expected.speeds[0]
        return len(self._full()) == len(self._samples) and abs(now / then - 1) > STALE

    def times(self, by_rank: bool = True) -> Times:
        """Unless `by_rank`, differences between the ranks' slowdowns are taken for noise."""
        units, slowdowns = dict(self._expected.units), {}
        for rank, samples in self._samples.items():
            if len(samples) < WINDOW // 2:
                continue
            speed = self._expected.speeds[rank]
            scaled = [(sample, speed / self._slowdown(rank, sample)) for sample in samples]
            for unit in {unit for sample in samples for unit in sample}:
                seen = [[part * scale for part in sample[unit]] for sample, scale in scaled if unit in sample]
                forward, backward, postponable = map(median, zip(*seen, strict=True))
                if abs(forward + backward - sum(units[unit][:2])) > DRIFT * sum(units[unit][:2]):
                    units[unit] = forward, backward, postponable
            slowdowns[rank] = median(speed * _load(sample, sample) / _load(units, sample) for sample in samples)
        common = fmean(slowdowns.values()) if slowdowns else 1.0
        factors = [slowdowns.get(rank, common) if by_rank else common for rank in range(len(self._expected.speeds))]
        return Times(units, [speed / factor for speed, factor in zip(self._expected.speeds, factors, strict=True)])


def _computing(plan: Plan, rank: int) -> float:
    """The share of a rank's measured time that is not its swapping, which a new plan prices afresh."""
    if (swapping := plan.ranks[rank].swapping) is None:
        return 1.0
    seconds = sum(stage.seconds for stage in plan.stages if stage.rank == rank) * plan.microbatches / plan.replicas
    computing = max(seconds - swapping.seconds + swapping.paging_seconds, 1e-9)
    return computing / (computing + swapping.seconds)


def _has_room(problem: Problem, old: Plan, new: Placement) -> bool:
    """Arriving layers take the place of a rank's activations, and of the weights that it can swap out."""
    before, after = holders(problem, old.placement), holders(problem, new)
    for rank in old.ranks:
        changing = [i for i in after if (rank.rank in after[i]) != (rank.rank in before[i])]
        size = sum(problem.weights[index].resident for index in changing)
        if (own := rank.swapping) is not None and size > own.activation_bytes + own.capacity:
            return False
    return True


def _part_of_the_way(problem: Problem, old: Plan, wanted: Placement) -> Plan:
    """The cuts shift towards those that are wanted, for as long as the arriving layers have room."""
    placement, best, units = dict(old.placement), old.placement, problem.units()
    for _ in units:
        neighbours = [*itertools.pairwise(units), *itertools.pairwise(reversed(units))]
        unit = next((u for u, other in neighbours if placement[u] != wanted[u] == placement[other]), None)
        if unit is None or not _has_room(problem, old, placement := placement | {unit: wanted[unit]}):
            break
        with contextlib.suppress(PlacementError):
            check_placement(problem, placement)
            best = placement
    return plan_for(problem, best)


def _load(seconds: Sample, units: Sample) -> float:
    return max(sum(seconds[unit][0] + seconds[unit][1] for unit in units), 1e-9)


def judge(problem: Problem, plan: Plan, times: Times, may_move: bool) -> Verdict:
    """Reprice the current placement at `times`, and propose another if the gain outweighs the pause."""
    timed = problem.timed(times)
    current = plan_for(timed, plan.placement)
    best = make_plan(timed) if may_move else current
    if partly := not _has_room(timed, plan, best.placement):
        best = _part_of_the_way(timed, plan, best.placement)
    gain = current.seconds - best.seconds
    pause = timed.far.seconds(bytes_to_move(timed, plan.placement, best.placement))
    if not best.fits or gain < GAIN * current.seconds or gain * HORIZON < pause:
        return Verdict(decision(timed, current), "")
    slowest, fastest = min(times.speeds), max(times.speeds)
    if fastest > MILD * slowest:
        cause = f"rank {times.speeds.index(slowest)} runs {fastest / slowest:.1f} times slower than the fastest"
    else:
        cause = _CHANGED
    saving = f"a step should take {format_seconds(best.seconds)} instead of {format_seconds(current.seconds)}"
    made = replace(decision(timed, best), seconds_before=current.seconds, provisional=partly)
    return Verdict(made, f"{cause}, and {saving}")


def second_opinion(problem: Problem, plan: Plan, samples: list[list[Sample]]) -> Verdict:
    """On a plan that rests on a trial, from the first real steps."""
    times = calibrated(problem.calls, samples, [rank.speed for rank in problem.ranks])
    verdict = judge(problem, plan, times, may_move=True)
    if verdict.reason and least_gain(problem, samples, plan, verdict.decision.plan) < GAIN:
        return judge(problem, plan, times, may_move=False)
    return replace(verdict, reason=verdict.reason.replace(_CHANGED, "real steps differ from the test steps"))
