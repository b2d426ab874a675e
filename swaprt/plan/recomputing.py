"""What it costs and saves to recompute a unit: it keeps only its inputs, and runs again for its backward pass."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from swaprt.plan.problem import NO_CUT, Problem, VisitCost

WORTHWHILE = 0.8  # a unit whose inputs are more than this share of what it saves is never recomputed


def recomputed(problem: Problem, units: Collection[str]) -> Problem:
    """The problem as it looks then."""

    def change(before: VisitCost, call: VisitCost) -> VisitCost:
        if before.unit in chosen and call.incoming_saved:  # the unit before no longer pays for its result
            saved = call.saved + call.incoming_saved * bool(call.saved)
            call = call.but(saved=saved, incoming_saved=0)
        if call.unit not in chosen:
            return call
        inputs = min(call.incoming, call.saved)
        return call.but(
            backward=call.backward + call.again,
            saved=inputs,
            revived=max(1, call.saved - inputs),
            forward_temp=call.forward_temp + call.saved - inputs,
            backward_temp=max(call.forward_temp, call.backward_temp) + call.saved - inputs,
        )

    chosen = set(units)
    return problem.but(calls=list(map(change, [NO_CUT, *problem.calls], problem.calls))) if units else problem


def candidates(problem: Problem, placement: Mapping[str, int]) -> dict[int, list[str]]:
    """By rank, from the most bytes saved for a second spent. Of equal units, the one that waits longest."""
    gains, seconds = Counter[str](), defaultdict[str, float](float)
    for call in problem.calls:
        if call.recomputable and call.incoming < WORTHWHILE * call.saved:
            gains[call.unit] += call.saved - call.incoming
            seconds[call.unit] += call.again
    found = defaultdict(list)
    for unit in sorted(gains, key=lambda unit: float(f"{seconds[unit] / gains[unit]:.0e}")):
        found[placement[unit]].append(unit)
    return found
