"""The time and memory of one placement under one schedule."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from swaprt.plan.problem import Call, Problem
from swaprt.plan.schedule import Policy, Stage, make_schedule
from swaprt.plan.simulate import Timeline, simulate

Placement = Mapping[str, int]

_NO_CUT = Call("")


def runs(problem: Problem, placement: Placement) -> list[tuple[int, list[Call]]]:
    """The stages: each run of consecutive calls on one rank."""
    return [(rank, list(calls)) for rank, calls in itertools.groupby(problem.calls, lambda call: placement[call.unit])]


def holders(problem: Problem, placement: Placement) -> dict[int, set[int]]:
    """The ranks that need each weight."""
    found: dict[int, set[int]] = {}
    for unit, indices in problem.uses.items():
        for index in indices:
            found.setdefault(index, set()).add(placement[unit])
    return found


def make_stages(problem: Problem, placement: Placement) -> list[Stage]:
    stages: list[Stage] = []
    replay = 0.0
    first_writer: dict[int | str, int] = {}
    parts = runs(problem, placement)
    for index, (rank, calls) in enumerate(parts):
        speed = problem.ranks[rank].speed
        entry = calls[0] if index else _NO_CUT
        stage = Stage(
            rank,
            forward=(sum(call.forward for call in calls) + replay + problem.overhead) / speed,
            backward=(sum(call.backward for call in calls) + problem.overhead) / speed,
            deferrable=sum(call.deferrable for call in calls) / speed,
            latency=problem.link(stages[-1].rank, rank).seconds(entry.incoming) if index else 0.0,
            held=sum(call.held for call in calls),
            alone=any(call.alone for call in calls),
        )
        _add_memory(stage, problem, calls, entry, parts[index + 1][1][0] if index + 1 < len(parts) else _NO_CUT)
        stages.append(stage)
        replay += sum(call.replay for call in calls)
        written = {i for call in calls for i in problem.uses.get(call.unit, ()) if problem.weights[i].written}
        for state in written | {call.unit for call in calls if call.stateful}:
            if (first := first_writer.setdefault(state, index)) != index:
                stages[first].after = index
    if problem.deterministic:
        _take_turns(stages, problem, parts)
    return stages


def _take_turns(stages: Sequence[Stage], problem: Problem, parts: Sequence[tuple[int, list[Call]]]) -> None:
    """Have the calls that add to one gradient do so microbatch by microbatch, as in one process."""
    users: dict[tuple[int, int], list[int]] = {}
    for index, (rank, calls) in enumerate(parts):
        for weight in (i for call in calls for i in problem.uses.get(call.unit, ()) if problem.weights[i].gradient):
            users.setdefault((rank, weight), []).append(index)
    for indices in sorted((indices for indices in users.values() if len(indices) > 1), reverse=True):
        for index in indices:  # the earliest stage to wait for comes last, and stays
            stages[index].behind, stages[index].deferrable = indices[0], 0.0


def _add_memory(stage: Stage, problem: Problem, calls: Sequence[Call], entry: Call, following: Call) -> None:
    """A call's temporaries meet only what the calls up to it have saved.

    What crosses a cut is on both ranks, although only the first call that saves it counts it.
    """
    saved, forward, backward = entry.incoming_saved * problem.training, 0, 0
    for call, after in zip(calls, [*calls[1:], following], strict=True):
        saved += call.saved
        weights = [problem.weights[index] for index in problem.uses.get(call.unit, ())]
        gradient = max([call.gradient_temp, *(weight.gradient for weight in weights if not weight.direct)])
        forward = max(forward, saved + call.forward_temp + after.incoming - after.incoming_saved * problem.training)
        backward = max(backward, saved + call.backward_temp + after.incoming + gradient)
    if problem.training:
        stage.saved = saved + following.incoming - following.incoming_saved
        stage.forward_temp = max(0, forward - stage.saved) + entry.incoming
        stage.backward_temp = max(0, backward - saved) + entry.incoming
    else:
        stage.forward_temp = forward + entry.incoming


@dataclass
class WeightLoad:
    """What its weights cost a rank, in the replica where that is most."""

    resident: int = 0
    gradients: int = 0
    largest: int = 0  # gradient
    stepped: int = 0  # the gradients that its optimizer takes
    summing: float = 0.0  # seconds
    spreading: float = 0.0  # seconds to give all replicas the new weights


def weight_loads(problem: Problem, placement: Placement) -> list[WeightLoad]:
    loads, replicas = [WeightLoad() for _ in problem.ranks], problem.replicas
    kept, stepped = ([[0] * replicas for _ in loads] for _ in range(2))
    for index, owners in holders(problem, placement).items():
        weight, copies = problem.weights[index], len(owners) * replicas
        link = problem.far if replicas > 1 else problem.link(min(owners), max(owners))
        for rank in owners:
            load = loads[rank]
            load.resident += weight.resident - weight.sharded // replicas
            load.gradients += weight.gradient
            load.largest = max(load.largest, weight.gradient)
            load.summing += 4 * weight.gradient * (copies - 1) / copies / link.bandwidth
            if weight.sharded:
                kept[rank][weight.keeper] += weight.sharded
                stepped[rank][weight.keeper] += weight.gradient
                load.spreading += weight.size / link.bandwidth
            else:
                load.stepped += weight.gradient
    for load, states, gradients in zip(loads, kept, stepped, strict=True):
        load.resident += max(states)
        load.stepped += max(gradients)
    return loads


@dataclass
class Price:
    policy: Policy
    stages: list[Stage]
    timeline: Timeline
    step: float  # seconds in `Pipeline.step`
    update: float  # seconds in the optimizer
    resident: list[int]  # by rank: weights, gradients and optimizer state
    update_temp: list[int]  # between steps
    peak: list[int]
    lacking: int  # bytes over budget, on the worst rank
    simulations: int = 1  # that it took to find the policy's limits

    @property
    def cost(self) -> tuple[int, float]:
        return self.lacking, self.step + self.update


def price(problem: Problem, placement: Placement, policy: Policy) -> Price:
    """Price `policy`, with less in flight if that is what it takes to fit."""
    ranks = range(len(problem.ranks))
    loads = weight_loads(problem, placement)
    resident = [load.resident for load in loads]
    update = max(loads[r].stepped * problem.update_seconds / problem.ranks[r].speed + loads[r].spreading for r in ranks)
    update_temp = [int(problem.update_temp[0] * load.largest + problem.update_temp[1] * load.stepped) for load in loads]
    update_temp[0] = max(update_temp[0], problem.recording)
    once = max(load.summing for load in loads) + max(load.gradients for load in loads) * problem.allocation_seconds
    stages = make_stages(problem, placement)

    simulations = itertools.count(1)

    def run(policy: Policy) -> Price:
        next(simulations)
        actions = make_schedule(stages, problem.microbatches, policy, problem.training)
        timeline = simulate(stages, actions, policy.split)
        peak = [resident[r] + problem.everywhere + max(timeline.peak.get(r, 0), update_temp[r]) for r in ranks]
        lacking = max(0, *(peak[r] - problem.ranks[r].budget for r in ranks))
        return Price(policy, stages, timeline, timeline.seconds + once, update, resident, update_temp, peak, lacking)

    def loosest(limit: str, tightest: Price, high: int) -> Price:
        """`limit` is 1 in `tightest`, and `high` is too much."""
        best, low = tightest, 1
        while not best.lacking and high - low > 1:
            middle = (low + high) // 2
            if (tried := run(replace(tightest.policy, **{limit: middle}))).lacking:  # type: ignore[arg-type]
                high = middle
            else:
                best, low = tried, middle
        return best

    best = run(policy)
    if best.lacking and problem.training and policy.split:
        # Under checkpointing, what a pending weight gradient holds is far more than what a forward pass saves.
        best = loosest("backlog", run(replace(policy, backlog=1)), min(len(stages), policy.backlog))
    if best.lacking and problem.training:
        best = loosest("window", run(replace(best.policy, window=1)), min(problem.microbatches, policy.window))
    best.simulations = next(simulations) - 1
    return best


def least_seconds(problem: Problem) -> float:
    """No placement is faster without swapping. It is infinite if the weights alone do not fit."""
    (whole, *_), ranks = weight_loads(problem, dict.fromkeys(problem.units(), 0)), problem.ranks
    if sum(weight.resident for weight in problem.weights) > sum(rank.budget for rank in ranks):
        return math.inf
    work = problem.microbatches * sum(call.forward + call.backward * problem.training for call in problem.calls)
    return work / sum(rank.speed for rank in ranks) + (whole.summing + whole.spreading) / len(ranks)
