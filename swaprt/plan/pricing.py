"""The time and memory of one placement under one schedule."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from swaprt.plan import recomputing, turns
from swaprt.plan.problem import NO_CUT, Problem, VisitCost
from swaprt.plan.schedule import RECOMPUTE, Policy, Stage, for_parts, make_schedule, narrowest
from swaprt.plan.simulate import Timeline, peak_bytes, simulate

Placement = Mapping[str, int]

RECOMPUTING_ROUNDS = 3


def runs(problem: Problem, placement: Placement) -> list[tuple[int, list[VisitCost]]]:
    """The stages: each run of consecutive calls on one rank."""
    return [(rank, list(calls)) for rank, calls in itertools.groupby(problem.calls, lambda call: placement[call.unit])]


def holders(problem: Problem, placement: Placement) -> dict[int, set[int]]:
    """The ranks that need each weight."""
    found: dict[int, set[int]] = {}
    for unit, indices in problem.uses.items():
        for index in indices:
            found.setdefault(index, set()).add(placement[unit])
    return found


def make_stages(problem: Problem, placement: Placement, only: int | None = None) -> list[Stage]:
    """With `only`, the stages of other ranks are left blank."""
    stages: list[Stage] = []
    replay = 0.0
    first_writer: dict[int | str, int] = {}
    parts = runs(problem, placement)
    for index, (rank, calls) in enumerate(parts):
        if only not in (None, rank):
            stages.append(Stage(rank))
            continue
        speed = problem.ranks[rank].speed
        entry = calls[0] if index else NO_CUT
        stage = Stage(
            rank,
            forward=(sum(call.forward for call in calls) + replay + problem.overhead) / speed,
            backward=(sum(call.backward for call in calls) + problem.overhead) / speed,
            postponable=sum(call.postponable for call in calls) / speed,
            latency=problem.link(stages[-1].rank, rank).seconds(entry.incoming) if index else 0.0,
            held=sum(call.held for call in calls),
            recompute=sum(call.again for call in calls if call.revived) / speed,
            revived=sum(call.revived for call in calls),
            alone=any(call.alone for call in calls),
        )
        _add_memory(stage, problem, calls, entry, parts[index + 1][1][0] if index + 1 < len(parts) else NO_CUT)
        stages.append(stage)
        replay += sum(call.replay for call in calls)
        written = {index for call in calls for index in problem.usage.written.get(call.unit, ())}
        for state in written | {call.unit for call in calls if call.stateful}:
            if (first := first_writer.setdefault(state, index)) != index:
                stages[first].after = index
    if problem.deterministic:
        _take_turns(stages, problem, parts)
    return stages


def _take_turns(stages: Sequence[Stage], problem: Problem, parts: Sequence[tuple[int, list[VisitCost]]]) -> None:
    """Have the calls that add to one gradient do so microbatch by microbatch, as in one process."""
    users: dict[tuple[int, int], list[int]] = {}
    for index, (rank, calls) in enumerate(parts):
        for weight in (i for call in calls for i in problem.uses.get(call.unit, ()) if problem.weights[i].gradient):
            users.setdefault((rank, weight), []).append(index)
    for indices in sorted((indices for indices in users.values() if len(indices) > 1), reverse=True):
        for index in indices:  # the earliest stage to wait for comes last, and stays
            stages[index].behind, stages[index].postponable = indices[0], 0.0


def _add_memory(
    stage: Stage, problem: Problem, calls: Sequence[VisitCost], entry: VisitCost, following: VisitCost
) -> None:
    """A call's temporaries meet only what the calls up to it have saved.

    What crosses a cut is on both ranks, although only the first call that saves it counts it.
    """
    saved, forward, backward = entry.incoming_saved * problem.training, 0, 0
    for call, after in zip(calls, [*calls[1:], following], strict=True):
        saved += call.saved
        gradient = max(call.gradient_temp, problem.usage.gradient_temp.get(call.unit, 0))
        forward = max(forward, saved + call.forward_temp + after.incoming - after.incoming_saved * problem.training)
        backward = max(backward, saved + call.backward_temp + after.incoming + gradient)
    if problem.training:
        stage.saved = saved + following.incoming - following.incoming_saved
        stage.forward_temp = max(0, forward - stage.saved) + entry.incoming
        stage.backward_temp = max(0, backward - saved) + entry.incoming
    else:
        stage.forward_temp = forward + entry.incoming


def time_in_parts(problem: Problem, placement: Placement, whole: bool) -> Timeline:
    """All parts of the batch go forward, and then all go backward. It has no peaks."""
    size = problem.microbatches / problem.parts

    def resized(call: VisitCost) -> VisitCost:
        times = {name: getattr(call, name) * size for name in ("forward", "backward", "postponable")}
        return call.but(**times, incoming=int(call.incoming * size))

    stages = make_stages(problem.but(calls=list(map(resized, problem.calls))), placement)
    policy, both = for_parts(len(stages), whole), Timeline(0.0, {}, {}, {})
    for backward in (False, True)[: 1 + problem.training]:
        both.extend(simulate(stages, make_schedule(stages, problem.parts, policy, backward, backward), policy.split))
    return both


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
    for bundle in problem.usage.bundles:
        owners = set(map(placement.__getitem__, bundle.units))
        copies, link = len(owners) * replicas, problem.far if replicas > 1 else problem.link(min(owners), max(owners))
        for rank in owners:
            load = loads[rank]
            load.resident += bundle.resident
            load.gradients += bundle.gradient
            load.largest = max(load.largest, bundle.largest)
            load.summing += 4 * bundle.gradient * (copies - 1) / copies / link.bandwidth
            if bundle.keeper is None:
                load.stepped += bundle.gradient
            else:
                load.resident -= sum(size // replicas for size in bundle.sharded)
                kept[rank][bundle.keeper] += sum(bundle.sharded)
                stepped[rank][bundle.keeper] += bundle.gradient
                load.spreading += bundle.size / link.bandwidth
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
    in_parts: Timeline | None = None  # then the other timeline is only for memory, since a batch may have to run whole

    @property
    def cost(self) -> tuple[int, float]:
        return self.lacking, self.step + self.update

    def repeated(self, times: float) -> Price:
        """For a step that runs these microbatches so many `times` in a row."""
        self.step += (times - 1) * self.timeline.seconds
        self.timeline.stretch(times)
        return self


class _Pricer:
    """Of one placement."""

    def __init__(self, problem: Problem, placement: Placement) -> None:
        self._problem, self._placement, self.simulations = problem, placement, 0
        loads, self._ranks = weight_loads(problem, placement), range(len(problem.ranks))
        self._resident = [load.resident for load in loads]
        self._update = max(
            load.stepped * problem.update_seconds / rank.speed + load.spreading
            for load, rank in zip(loads, problem.ranks, strict=True)
        )
        self._temp = [int(problem.update_temp[0] * own.largest + problem.update_temp[1] * own.stepped) for own in loads]
        self._temp[0] = max(self._temp[0], problem.recording)
        self._once = max(load.summing for load in loads)
        self._once += max(load.gradients for load in loads) * problem.allocation_seconds
        if problem.accumulating:
            self._update, self._once = self._update / turns.CALLS, self._once / turns.CALLS
        self._rooms = tuple(problem.ranks[r].budget - self._resident[r] - problem.everywhere for r in self._ranks)
        self._made: dict[tuple[str, ...], list[Stage]] = {}
        self._parted: dict[tuple[tuple[str, ...], bool], Timeline] = {}

    def is_hopeless(self) -> bool:
        """Whether the weights alone are too much for some rank."""
        return min(self._rooms) < 0

    def leeway(self) -> float:
        """A placement that lacks more than this with all recomputed, and one microbatch in flight, cannot fit."""
        return 2 * max(call.saved + call.held + call.incoming for call in self._problem.calls)

    def _stages(self, recompute: tuple[str, ...]) -> list[Stage]:
        if recompute not in self._made:
            self._made[recompute] = make_stages(recomputing.recomputed(self._problem, recompute), self._placement)
        return self._made[recompute]

    def _in_parts(self, recompute: tuple[str, ...], whole: bool) -> Timeline:
        if (key := (recompute, whole)) not in self._parted:
            self._parted[key] = time_in_parts(recomputing.recomputed(self._problem, recompute), self._placement, whole)
        return self._parted[key]

    def _timeline(self, stages: list[Stage], policy: Policy) -> Timeline:
        problem = self._problem
        if problem.accumulating:  # ranks overlap only if the earlier ones have room for two calls
            timeline = turns.time_update(stages, turns.Limits(self._rooms, policy.split, policy.window, least=2))
            timeline.stretch(1 / turns.CALLS)
            return timeline
        actions = make_schedule(stages, problem.microbatches, policy, problem.training, scales=problem.scales)
        return simulate(stages, actions, policy.split, problem.scales)

    def run(self, policy: Policy) -> Price:
        problem, stages, policy = self._problem, self._stages(policy.recompute), replace(policy, rooms=self._rooms)
        self.simulations += 1
        timeline = self._timeline(stages, policy)
        changing = [max(timeline.peak.get(rank, 0), self._temp[rank]) for rank in self._ranks]
        peak = [self._resident[rank] + problem.everywhere + changing[rank] for rank in self._ranks]
        lacking = max(0, *(changing[rank] - self._rooms[rank] for rank in self._ranks))
        parts = self._in_parts(policy.recompute, policy.whole) if problem.parts > 1 and len(stages) > 1 else None
        seconds = (parts or timeline).seconds + self._once
        return Price(
            policy, stages, timeline, seconds, self._update, self._resident, self._temp, peak, lacking, in_parts=parts
        )

    def loosest(self, limit: str, policy: Policy, high: int, low: int = 1) -> Price:
        """With the highest value of this `limit` below `high` that fits, or with `low`."""
        best = self.run(replace(policy, **{limit: low}))  # type: ignore[arg-type]
        while not best.lacking and high - low > 1:
            middle = (low + high) // 2
            if (tried := self.run(replace(policy, **{limit: middle}))).lacking:  # type: ignore[arg-type]
                high = middle
            else:
                best, low = tried, middle
        return best

    def narrowed(self, wide: Price, rival: Price | None = None) -> Price:
        """With fewer microbatches in flight, if it does not fit, but not so few that a `rival` must be faster."""
        problem, least = self._problem, 1
        if rival is not None and not rival.lacking and not problem.accumulating and rival.in_parts is None:
            length = sum(problem.scales) or problem.microbatches
            least = narrowest(wide.stages, wide.policy, length, rival.timeline.seconds)
        most = min(problem.most_in_flight, wide.policy.window)
        return self.loosest("window", wide.policy, most, least) if wide.lacking and least <= most else wide

    def recomputing(self, kept: Price, choices: Mapping[int, Sequence[str]]) -> Price:
        """Each rank recomputes the fewest of its `choices` with which it fits. That shifts the schedule a little."""
        best, least = kept, dict.fromkeys(choices, 0)
        for _ in range(RECOMPUTING_ROUNDS):
            if not best.lacking or (enough := self._fewest(best, choices, least)) == least:
                break
            least = enough
            best = self.run(replace(kept.policy, recompute=_first(choices, least)))
        everything = _first(choices, {rank: len(own) for rank, own in choices.items()})
        if best.lacking and best.policy.recompute != everything:
            best = min(best, self.run(replace(kept.policy, recompute=everything)), key=lambda tried: tried.cost)
        return best

    def _fewest(self, priced: Price, choices: Mapping[int, Sequence[str]], least: Mapping[int, int]) -> dict[int, int]:
        """A bisection for all ranks at once, under the order of actions that was `priced`."""
        orders = {r: [a for _, _, a in priced.timeline.spans[r] if a[0] != RECOMPUTE] for r in choices}
        over = {rank for rank in choices if priced.timeline.peak[rank] > self._rooms[rank]}
        low = {rank: min(least[rank] + (rank in over), len(own)) for rank, own in choices.items()}
        high = {rank: len(own) if rank in over else low[rank] for rank, own in choices.items()}
        while low != high:
            middle = {rank: (low[rank] + high[rank]) // 2 for rank in choices}
            stages = self._stages(_first(choices, middle))
            for rank in (rank for rank in choices if low[rank] < high[rank]):
                if peak_bytes(stages, orders[rank], priced.policy.split) <= self._rooms[rank]:
                    high[rank] = middle[rank]
                else:
                    low[rank] = middle[rank] + 1
        return low


def _first(choices: Mapping[int, Sequence[str]], counts: Mapping[int, int]) -> tuple[str, ...]:
    return tuple(unit for rank, own in choices.items() for unit in own[: counts[rank]])


def _leanest(problem: Problem, placement: Placement, policy: Policy) -> Price:
    """For a placement that cannot fit, so only what it lacks matters. Its microbatches would run one after another."""
    everything = tuple(unit for units in recomputing.candidates(problem, placement).values() for unit in units)
    few = problem.but(microbatches=min(problem.microbatches, 2), scales=[])
    priced = _Pricer(few, placement).run(replace(policy, window=1, backlog=1, recompute=everything))
    return priced.repeated(problem.microbatches / few.microbatches)


def price(problem: Problem, placement: Placement, policy: Policy) -> Price:
    """Price `policy`, with less in flight or with layers recomputed if that is what it takes to fit."""
    pricer, choices = _Pricer(problem, placement), functools.partial(recomputing.candidates, problem, placement)
    if pricer.is_hopeless() and problem.training:
        return _leanest(problem, placement, policy)
    best = pricer.run(policy := replace(policy, recompute=()))
    if best.lacking and problem.training and (lean := _leanest(problem, placement, policy)).lacking > pricer.leeway():
        best = min(best, lean, key=lambda option: option.cost)
    elif best.lacking and problem.training:
        if policy.split:  # a pending weight gradient may hold far more than a forward pass saves
            best = pricer.loosest("backlog", policy, min(len(best.stages), policy.backlog))
        options = []
        if best.lacking and (own := choices()):
            starts = [best, pricer.run(replace(policy, whole=True))] if policy.split else [best]
            options = [pricer.recomputing(start, own) for start in starts]
            options.append(pricer.narrowed(options[-1]))
        rival = min(options, key=lambda option: option.cost, default=None)
        best = min([pricer.narrowed(best, rival), *options], key=lambda option: option.cost)
    best.simulations = pricer.simulations
    return best


def least_seconds(problem: Problem) -> float:
    """No placement is faster without swapping. It is infinite if the weights alone do not fit."""
    (whole, *_), ranks = weight_loads(problem, dict.fromkeys(problem.units(), 0)), problem.ranks
    if sum(weight.resident for weight in problem.weights) > sum(rank.budget for rank in ranks):
        return math.inf
    work = (sum(problem.scales) or problem.microbatches) * sum(
        call.forward + call.backward * problem.training for call in problem.calls
    )
    return work / sum(rank.speed for rank in ranks) + (whole.summing + whole.spreading) / len(ranks)
