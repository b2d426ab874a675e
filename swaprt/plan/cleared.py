"""The peak memory of a step that starts with no gradients, as after `zero_grad()`.

A budget has to cover accumulation, where every gradient is there from the start. Without it, a gradient
appears only when backward first reaches its weight, and by then some activations are gone.
"""

from __future__ import annotations

from swaprt.plan.pricing import Placement, Price, runs
from swaprt.plan.problem import Problem
from swaprt.plan.recomputing import recomputed
from swaprt.plan.schedule import BACKWARD, FORWARD, RECOMPUTE
from swaprt.plan.simulate import peaks


def cleared_peak(problem: Problem, placement: Placement, price: Price, rank: int) -> int:
    parts, split = runs(recomputed(problem, price.policy.recompute), placement), price.policy.split
    used = (i for home, calls in parts if home == rank for call in calls for i in problem.uses.get(call.unit, ()))
    missing = {index: problem.weights[index].gradient for index in used}
    absent, highest = sum(missing.values()), price.update_temp[rank]
    compute = [action for _, _, action in price.timeline.spans.get(rank, ())]
    for (kind, stage, microbatch), peak in zip(compute, peaks(price.stages, compute, split), strict=True):
        highest = max(highest, peak - absent)
        if kind in (FORWARD, RECOMPUTE) or microbatch:
            continue
        postponing = split and price.stages[stage].postponable > 0
        for call in reversed(parts[stage][1]):
            for index in problem.uses.get(call.unit, ()):
                if kind != BACKWARD or not (postponing and problem.weights[index].direct):
                    absent -= missing.pop(index, 0)
            highest = max(highest, peak - absent)
            held = call.held if postponing else 0
            peak -= max(0, call.saved - held) if kind == BACKWARD else held
    return min(price.peak[rank], price.resident[rank] + problem.everywhere + highest)
