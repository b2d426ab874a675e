"""What a rank swaps when its share of the model does not fit, and what it recomputes beside that.

Activations are relieved from the first layer onwards, since those lie idle longest. A layer swaps if
the copies cost less than running its forward again. Whatever is still over budget comes out of the
optimizer's state, which moves once a step, and only then out of the weights and gradients, which move
with every microbatch. Of the ways to divide the shortfall, the cheapest is taken.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from swaprt.plan.pricing import Placement, Price, holders, make_stages, price
from swaprt.plan.problem import Problem, VisitCost
from swaprt.plan.recomputing import recomputed
from swaprt.plan.schedule import Policy
from swaprt.plan.simulate import peak_bytes


@dataclass
class Swapping:
    swap: list[str] = field(default_factory=list)  # units whose activations are swapped
    paged: bool = False  # whether weights, gradients and optimizer state are swapped
    capacity: int = 0  # the bytes of them that may be resident
    window: int = 0  # bytes that may be on their way out, and as many on their way in
    activation_bytes: int = 0  # what saved activations may take before more are swapped on demand
    swapped_bytes: int = 0  # at the peak
    seconds: float = 0.0  # that all this adds to the rank's step
    paging_seconds: float = 0.0  # the part of that which is for weights, and so in no stage's time


def _lightened(problem: Problem, modes: dict[str, bool], window: int) -> Problem:
    """The problem as it looks when each unit in `modes` is recomputed (True) or swapped (False)."""

    def change(before: VisitCost, call: VisitCost) -> VisitCost:
        if before.unit in swapped and call.incoming_saved:  # a stage's results stay, whatever else of it is swapped
            call = replace(call, incoming_saved=0)
        if call.unit not in swapped:
            return call
        extra = call.saved + window
        return replace(
            call,
            backward=call.backward + _swap_seconds(problem, call),
            saved=0,
            forward_temp=call.forward_temp + extra,
            backward_temp=call.backward_temp + extra,
        )

    swapped = {unit for unit, recompute in modes.items() if not recompute}
    calls = recomputed(problem, modes.keys() - swapped).calls
    return replace(problem, calls=list(map(change, [VisitCost(""), *calls], calls)))


def _swap_seconds(problem: Problem, call: VisitCost) -> float:
    """What the copies add: the share that even overlapped ones cost, and all that compute cannot cover."""
    copying = 2 * call.saved / problem.swap_bandwidth
    return copying - problem.swap_overlap * min(copying, call.forward + call.backward)


@dataclass
class _Option:
    lacking: int
    modes: dict[str, bool]
    swapping: Swapping
    peak: int
    seconds: float  # that it adds to the rank's step


def _best_option(problem: Problem, placement: Placement, base: Price, rank: int) -> _Option:
    budget, calls = problem.ranks[rank].budget, [call for call in problem.calls if placement[call.unit] == rank]
    owners = holders(problem, placement)
    weights = {index: problem.weights[index] for index, ranks in owners.items() if rank in ranks}
    summed = {index for index in weights if len(owners[index]) * problem.replicas > 1}  # these gradients stay
    movable = {i: w.size + w.gradient * (i not in summed) + w.state for i, w in weights.items() if w.pageable}
    states = sum(weights[index].state for index in movable)
    largest = max((weights[index].size for index in movable), default=0)
    units = list(dict.fromkeys(call.unit for call in calls if call.saved and problem.training))
    least = max(
        [
            *(size + weights[i].sharded - weights[i].sharded // problem.replicas for i, size in movable.items()),
            *(sum(weights[i].size for i in problem.uses.get(c.unit, ()) if i in movable) for c in calls),
            0,
        ]
    )
    window = max([call.saved for call in calls if problem.training] + [0]) // 2
    cheaper = {call.unit: call.recomputable and call.forward < _swap_seconds(problem, call) for call in calls}
    compute = [action for _, _, action in base.timeline.spans.get(rank, ())]
    fixed = base.resident[rank] + problem.everywhere
    flying = max(1, min(problem.microbatches, len(base.stages), base.policy.window))

    def option(count: int, choose: Callable[[str], bool]) -> _Option:
        modes = {unit: choose(unit) for unit in units[:count]}
        changed = _lightened(problem, modes, window)
        activations = peak_bytes(make_stages(changed, placement), compute, False)
        seconds = problem.microbatches * sum(
            new.backward - old.backward for new, old in zip(changed.calls, problem.calls, strict=True)
        )
        swapping = Swapping([unit for unit in modes if not modes[unit]], window=window)
        swapping.swapped_bytes = flying * sum(call.saved for call in calls if modes.get(call.unit) is False)
        peak, paging = fixed + max(activations, base.update_temp[rank]), 0.0
        if peak > budget and movable:
            # Stepped one at a time, a parameter needs temporaries for itself alone. One more may be on its way out.
            between_steps = max(3 * largest * problem.training, problem.recording if rank == 0 else 0)
            rest = fixed - sum(movable.values()) + max(activations, between_steps) + max(largest, window)
            capacity = min(max(least, budget - rest), sum(movable.values()))
            if rest + capacity < peak:
                out = sum(movable.values()) - capacity
                swapping.paged, swapping.capacity, swapping.window = True, capacity, max(largest, window)
                swapping.swapped_bytes += out
                traffic = 2 * out + (1 + 2 * problem.training) * problem.microbatches * max(0, out - states)
                peak, paging = rest + capacity, traffic / problem.swap_bandwidth
        swapping.activation_bytes = activations + max(0, budget - peak)
        recomputing = problem.microbatches * sum(call.forward for call in calls if modes.get(call.unit))
        swapping.seconds, swapping.paging_seconds = seconds - recomputing + paging, paging
        return _Option(max(0, peak - budget), modes, swapping, peak, seconds + paging)

    options = []
    for choose in (cheaper.__getitem__, lambda _: False):

        def enough(count: int, choose: Callable[[str], bool] = choose) -> bool:
            tried = option(count, choose)
            return not tried.lacking and not tried.swapping.paged

        counts = {bisect.bisect_left(range(len(units)), True, key=enough), *(len(units) * n // 4 for n in range(5))}
        options += [option(count, choose) for count in sorted(counts)]
    return min(options, key=lambda o: (o.lacking, o.seconds))


def price_with_swapping(problem: Problem, placement: Placement, policy: Policy) -> tuple[Price, dict[int, Swapping]]:
    """Price `policy` with each rank swapping what it must. Deferred weight gradients would hold activations."""
    policy = replace(policy, whole=True)
    base = price(unlimited(problem), placement, policy)
    over = [rank for rank, limits in enumerate(problem.ranks) if base.peak[rank] > limits.budget]
    options = {rank: _best_option(problem, placement, base, rank) for rank in over}
    changed = problem
    for option in options.values():
        changed = _lightened(changed, option.modes, option.swapping.window)
    priced = price(_without_spare_room(changed), placement, policy)
    recompute = tuple(unit for option in options.values() for unit, chosen in option.modes.items() if chosen)
    priced.policy = replace(priced.policy, recompute=recompute, rooms=())
    for rank, option in options.items():
        priced.peak[rank] = option.peak
    priced.step += max((option.swapping.paging_seconds for option in options.values()), default=0.0)
    priced.lacking = max(0, *(peak - limits.budget for peak, limits in zip(priced.peak, problem.ranks, strict=True)))
    return priced, {rank: own.swapping for rank, own in options.items() if own.swapping.swap or own.swapping.paged}


def _without_spare_room(problem: Problem) -> Problem:
    """Everything fits, but nothing is recomputed early."""
    return replace(unlimited(problem), calls=[replace(call, revived=0) for call in problem.calls])


def unlimited(problem: Problem) -> Problem:
    return replace(problem, ranks=[replace(rank, budget=1 << 62) for rank in problem.ranks])
