"""Decides from the timings of real steps when the plan has gone stale, and whether to move layers.

A rank is slow if all its layers slowed down together, forward passes included. Any other change, such
as a layer that was frozen, belongs to the layer and goes where the layer goes.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, replace
from statistics import median

from swaprt.plan.plan import Plan
from swaprt.plan.problem import Problem, Seconds, Times
from swaprt.plan.revise import Decision, bytes_to_move, decision
from swaprt.plan.search import make_plan, plan_for
from swaprt.sizes import format_seconds

WINDOW = 6  # samples of each rank that a judgement rests on
DRIFT = 0.15  # every one of them must be off by this much, in the same direction
GAIN = 0.08  # of a step, for a move to be worth it
SKEW = 1.35  # the ranks' loads must have shifted by this factor against each other, or noise could explain it
HORIZON = 100  # steps in which a move must pay for its pause

Sample = dict[str, Seconds]


def _total(sample: Sample) -> float:
    return sum(forward + backward for forward, backward, _ in sample.values())


@dataclass
class Verdict:
    decision: Decision
    reason: str  # empty if only the predictions change


class Monitor:
    """The recent samples under one placement."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan = problem, plan
        self._expected = problem.times()
        self._adopted = self._expected  # as of the last move
        self._samples: dict[int, deque[Sample]] = {rank: deque(maxlen=WINDOW) for rank in set(plan.placement.values())}

    def retime(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan, self._expected = problem, plan, problem.times()

    def add(self, rank: int, sample: Sample) -> None:
        sample = {unit: seconds for unit, seconds in sample.items() if self.plan.placement.get(unit) == rank}
        if sample:
            self._samples[rank].append(sample)

    def _ratios(self, rank: int, expected: Times) -> list[float]:
        scale = expected.speeds[rank]
        return [scale * _total(s) / max(_total({u: expected.units[u] for u in s}), 1e-9) for s in self._samples[rank]]

    def _full(self) -> list[int]:
        return [rank for rank, samples in self._samples.items() if len(samples) == WINDOW]

    def drifted(self) -> bool:
        ratios = [self._ratios(rank, self._expected) for rank in self._full()]
        return any(min(r) > 1 + DRIFT or max(r) < 1 - DRIFT for r in ratios)

    def skewed(self) -> bool:
        """Whether some rank has fallen behind another in every recent sample, since layers last moved."""
        ratios = [self._ratios(rank, self._adopted) for rank in self._full()]
        return bool(ratios) and max(map(min, ratios)) > SKEW * min(map(median, ratios))

    def settle(self) -> None:
        """Take the present loads as the ones to compare with."""
        self._adopted = self.times()

    def times(self) -> Times:
        units, speeds = dict(self._expected.units), list(self._expected.speeds)
        for rank, samples in self._samples.items():
            if len(samples) < 3:
                continue
            seen = {unit: [s[unit] for s in samples if unit in s] for sample in samples for unit in sample}
            now = {unit: [median(part) for part in zip(*values, strict=True)] for unit, values in seen.items()}
            timed = [unit for unit in now if units[unit][0] > 0]
            if timed and abs(median(now[u][0] * speeds[rank] / units[u][0] for u in timed) - 1) > DRIFT:
                speeds[rank] = 1 / max(median(sum(now[u][:2]) / sum(units[u][:2]) for u in timed), 1e-3)
            for unit, (forward, backward, deferrable) in now.items():
                units[unit] = forward * speeds[rank], backward * speeds[rank], deferrable * speeds[rank]
        return Times(units, speeds)


def judge(problem: Problem, plan: Plan, times: Times, may_move: bool) -> Verdict:
    """Reprice the current placement at `times`, and propose another if the gain outweighs the pause."""
    timed = problem.timed(times)
    current = plan_for(timed, plan.placement)
    best = make_plan(timed) if may_move else current
    gain = current.seconds - best.seconds
    pause = timed.far.seconds(bytes_to_move(timed, plan.placement, best.placement))
    if not best.fits or gain < GAIN * current.seconds or gain * HORIZON < pause:
        return Verdict(decision(timed, current), "")
    slowest, fastest = min(times.speeds), max(times.speeds)
    if fastest > SKEW * slowest:
        cause = f"rank {times.speeds.index(slowest)} runs {fastest / slowest:.1f} times slower than the fastest"
    else:
        cause = "the layers' costs have changed"
    saving = f"a step should take {format_seconds(best.seconds)} instead of {format_seconds(current.seconds)}"
    return Verdict(replace(decision(timed, best), seconds_before=current.seconds), f"{cause}, and {saving}")
