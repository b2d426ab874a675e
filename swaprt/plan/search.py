"""Chooses among the candidates of `cuts` and `swap_search`, and tunes their schedules."""

from __future__ import annotations

import itertools
from dataclasses import replace

from swaprt.plan.cuts import EFFORT, Candidate, actions_to_price, beats, best_of, presets_for, search_cuts
from swaprt.plan.groups import check_placement
from swaprt.plan.plan import Plan, describe
from swaprt.plan.pricing import Placement, price
from swaprt.plan.problem import Problem
from swaprt.plan.schedule import Policy, preset
from swaprt.plan.swap_search import search_swapping
from swaprt.support.sizes import format_bytes, format_seconds

CACHED = 4 << 20  # bytes of activations that stay in a processor's cache, and are no burden on any memory
BATCHING_GAIN = 2  # what running forwards together then saves a microbatch, in the runtime's overheads of a stage


def _tune(problem: Problem, candidate: Candidate) -> Candidate:
    """Try the schedule's other settings on a placement."""
    start = candidate.price.policy.unrestrained()
    plain = len(candidate.price.stages) <= len(problem.ranks) and problem.schedule in ("gpipe", "1f1b")
    if (
        plain
        or problem.accumulating
        or candidate.price.lacking
        or not problem.training
        or len(candidate.price.stages) == 1
    ):
        return candidate
    names = dict.fromkeys([start.name, *(policy.name for policy in presets_for(problem))])
    options = [
        Policy(name, slack, forward_first=first, patience=patience)
        for slack, name, first in itertools.product((0, 1, len(problem.ranks)), names, (False, True))
        for patience in ((0.1, 1.0) if name == "zero-bubble" else (0.1,))
    ]
    for policy in options[: 3 * EFFORT // actions_to_price(problem, candidate.price)]:
        if policy != start and beats(priced := price(problem, candidate.placement, policy), candidate.price):
            candidate = replace(candidate, price=priced)
    return candidate


def _batched(problem: Problem, candidate: Candidate) -> Candidate:
    """All forwards first, if that is as fast and holds next to nothing.

    The host runs one kind of pass faster than two in turn, and waits less often.
    """
    stages = candidate.price.stages
    small = sum(stage.saved for stage in stages) * problem.microbatches <= CACHED * len(problem.ranks)
    if problem.schedule != "auto" or not problem.training or len(stages) == 1 or not small or problem.accumulating:
        return candidate
    priced = price(problem, candidate.placement, preset("gpipe", len(problem.ranks)))
    gain = BATCHING_GAIN * problem.overhead * problem.microbatches
    slower = (priced.lacking, priced.cost[1] - gain) > (0, candidate.price.cost[1])
    return candidate if slower else replace(candidate, price=priced)


def make_plan(problem: Problem) -> Plan:
    """The best plan found. If none fits, the one that comes closest: see `shortfall.check_fits`."""
    candidates = [_tune(problem, candidate) for candidate in search_cuts(problem)]
    fastest = best_of(candidates)
    best = candidates[candidates.index(fastest)] = _batched(problem, fastest)
    tight = best.price.lacking or best.price.policy.recompute or best.price.policy.window < len(best.price.stages)
    if problem.swap_bandwidth and tight:
        candidates += search_swapping(problem.but(parts=0), best)  # a plan that swaps runs each batch whole
        best = best_of(candidates)
    reasons = [
        f"{c.price.policy.name}, {c.label}: "
        + (f"{format_bytes(c.price.lacking)} over budget" if c.price.lacking else format_seconds(c.price.cost[1]))
        + " (chosen)" * (c is best)
        for c in candidates
    ]
    reasons = [reason for reason in dict.fromkeys(reasons) if f"{reason} (chosen)" not in reasons]
    return describe(problem, best.placement, best.price, best.swapping, reasons)


def plan_for(problem: Problem, placement: Placement) -> Plan:
    """The best schedule for a given placement."""
    check_placement(problem, placement)
    return make_plan(replace(problem, pins=dict(placement)))
