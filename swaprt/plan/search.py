"""Chooses the placement and the schedule that the simulator prices lowest.

A *layout* says which rank each consecutive segment of the model goes to: straight (0 1 2), a V
(0 1 2 2 1 0), or a loop (0 1 2 0 1 2). Each starts from the balanced partition. Small cases then try
every cut, and larger ones shift cuts while that helps. The effort is counted in simulated actions,
not in seconds, so the same problem always gets the same plan.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from swaprt.errors import OverBudgetError, TooFewLayersError
from swaprt.plan.groups import Group, bonds, check_placement, make_groups
from swaprt.plan.partition import Segment, even_out, partition
from swaprt.plan.plan import Plan, describe, span
from swaprt.plan.pricing import Placement, Price, price, runs
from swaprt.plan.problem import Problem, VisitCost
from swaprt.plan.schedule import Policy, group_seconds, preset
from swaprt.plan.swapping import Swapping, price_with_swapping, unlimited, with_state_swapped, without_state
from swaprt.plan.turns import CALLS
from swaprt.support.sizes import format_bytes, format_seconds

EFFORT = 30_000  # simulated actions for each layout and schedule
EXHAUSTIVE = 500  # cuts
CACHED = 4 << 20  # bytes of activations that stay in a processor's cache, and are no burden on any memory
BATCHING_GAIN = 2  # what running forwards together then saves a microbatch, in the runtime's overheads of a stage
STAGE_LAYERS = (1, 2, 4)  # that streaming tries in a stage
GROUPS = (4, 8, 16, 32)  # of microbatches, for which it tries fetching a stage once
SMOOTHING_ROUNDS = 3
MOST_STAGES = 96  # each replays all that come before it
FAR_BEHIND = 0.1  # as a share of a step
MARGIN = 0.01  # what a more intricate plan must gain over a simpler one


@dataclass
class Candidate:
    label: str
    placement: dict[str, int]
    price: Price
    swapping: dict[int, Swapping] = field(default_factory=dict)


class _Search:
    def __init__(self, problem: Problem, groups: list[Group], layout: Sequence[int], policy: Policy) -> None:
        self.problem, self.groups, self.layout, self.policy = problem, groups, layout, policy
        seconds = dict.fromkeys(problem.units(), 0.0)
        saved = dict.fromkeys(seconds, 0)
        for call in problem.calls:
            seconds[call.unit] += call.forward + call.backward * problem.training
            saved[call.unit] += call.saved
        self.seconds = [sum(seconds[unit] for unit in group.units) for group in groups]
        self.saved = [sum(saved[unit] for unit in group.units) for group in groups]
        used = [{index for unit in group.units for index in problem.uses.get(unit, ())} for group in groups]
        self.resident = [sum(problem.weights[index].resident for index in u) for u in used]
        self.pinned = any(group.pin is not None for group in groups)
        self.effort, self._length = EFFORT, sum(problem.scales) or problem.microbatches
        self._idle = 0  # ranks that the best placement leaves empty
        self.seen: set[tuple[int, ...]] = set()
        self.best: tuple[list[int], dict[str, int], Price] | None = None

    def _starts(self) -> Iterator[list[int]]:
        problem, count = self.problem, len(self.layout)
        pins = [group.pin for group in self.groups]
        for flying in (count, 1, 0):  # a full pipeline, then one microbatch at a time, then whatever comes closest
            segments = [
                Segment(
                    rank,
                    problem.ranks[rank].speed,
                    problem.ranks[rank].budget / self.layout.count(rank) if flying else math.inf,
                    min(flying, count - index, problem.most_in_flight),
                )
                for index, rank in enumerate(self.layout)
            ]
            for wanted in (pins, None) if self.pinned else (None,):
                if sizes := partition(
                    self.seconds if flying else self.resident, segments, self.resident, self.saved, wanted
                ):
                    cuts = list(itertools.accumulate(sizes))[:-1]
                    yield cuts
                    if flying == count > len(set(self.layout)):
                        yield even_out(self.seconds, segments, cuts)
            if self.best is not None and not self.best[2].lacking and not self.best[2].policy.recompute:
                return
        yield from self._starts_with_recomputing()

    def _starts_with_recomputing(self) -> Iterator[list[int]]:
        """Balanced as if memory were no object, and then for what each rank turned out to recompute."""
        speeds = [rank.speed for rank in self.problem.ranks]
        for _ in range(2):
            segments = [Segment(rank, speeds[rank]) for rank in self.layout]
            if sizes := partition(self.seconds, segments, pins=[group.pin for group in self.groups]):
                yield even_out(self.seconds, segments, list(itertools.accumulate(sizes))[:-1])
            for rank in set(self.layout) if self.best is not None else ():
                own = [stage for stage in self.best[2].stages if stage.rank == rank]  # type: ignore[index]
                whole = sum(stage.forward + stage.backward for stage in own)
                speeds[rank] = self.problem.ranks[rank].speed * (1 - sum(s.recompute for s in own) / (whole or 1))

    def _try(self, cuts: list[int]) -> bool:
        edges = [0, *cuts, len(self.groups)]
        least = self.problem.schedule == "interleaved" and len(self.groups) >= len(self.layout)  # it was asked for
        if any(b - a < least for a, b in itertools.pairwise(edges)):
            return False
        spread = [
            rank for rank, (a, b) in zip(self.layout, itertools.pairwise(edges), strict=True) for _ in range(a, b)
        ]
        ranks = tuple(rank if group.pin is None else group.pin for group, rank in zip(self.groups, spread, strict=True))
        if ranks in self.seen or not (self.pinned or set(ranks) == set(self.layout)):
            return False
        self.seen.add(ranks)
        self.effort -= len(ranks) // 8 + 1
        load = [0.0] * len(self.problem.ranks)
        for rank, seconds in zip(ranks, self.seconds, strict=True):
            load[rank] += seconds / self.problem.ranks[rank].speed
        idle = len(set(self.layout) - set(ranks))
        if self.best is not None:
            if idle > self._idle or (idle == self._idle and (0, max(load) * self._length) >= self.best[2].cost):
                return False
        placement = {unit: rank for group, rank in zip(self.groups, ranks, strict=True) for unit in group.units}
        priced = price(self.problem, placement, self.policy)
        self.effort -= _actions(self.problem, priced) + len(self.problem.calls)
        if self.best is not None and (idle, priced.cost) >= (self._idle, self.best[2].cost):
            return False
        self.best = cuts, placement, priced
        self._idle = idle
        return True

    def _shifts(self, cuts: list[int]) -> Iterator[list[int]]:
        for width in range(1, len(cuts) + 1):
            for first, step in itertools.product(range(len(cuts) - width + 1), (1, -1, 2, -2)):
                yield [cut + step * (first <= index < first + width) for index, cut in enumerate(cuts)]
        for (one, other), step in itertools.product(itertools.combinations(range(len(cuts)), 2), (1, -1)):
            yield [cut + step * ((index == one) - (index == other)) for index, cut in enumerate(cuts)]

    def run(self, label: str) -> Candidate | None:
        for cuts in self._starts():
            self._try(cuts)
        count, cut_count = len(self.groups), len(self.layout) - 1
        if self.best is None:
            self._try([min(index + 1, count) for index in range(cut_count)])
        while self.best is not None:
            shifts = itertools.takewhile(lambda _: self.effort > 0, self._shifts(self.best[0]))
            if not any(map(self._try, shifts)):
                break
        if math.comb(count + cut_count, cut_count) <= EXHAUSTIVE:
            for every in itertools.combinations_with_replacement(range(count + 1), cut_count):
                if self.effort > 0 or len(set(self.layout)) == len(self.layout):
                    self._try(list(every))
        return None if self.best is None else Candidate(label, *self.best[1:])


def _actions(problem: Problem, priced: Price) -> int:
    turns = CALLS * len(priced.stages) if problem.accumulating else problem.microbatches  # each looks at all stages
    return 3 * len(priced.stages) * (turns * priced.simulations + problem.parts)


def _presets(problem: Problem) -> list[Policy]:
    names = [problem.schedule]
    if problem.schedule == "auto":
        splits = problem.training and len(problem.ranks) > 1 and any(call.postponable for call in problem.calls)
        names = ["1f1b", "zero-bubble"] if splits else ["1f1b"]
    return [preset(name, len(problem.ranks)) for name in names]


def _layouts(
    problem: Problem, groups: list[Group], ranks: list[int]
) -> Iterator[tuple[str, list[Group], list[int], Policy]]:
    presets, schedule = _presets(problem), problem.schedule
    loops = len(ranks) > 1 and not problem.accumulating  # those shorten the filling of a pipeline, and never a turn
    roomy = loops and len(groups) >= 2 * len(ranks)
    if schedule != "interleaved" or not roomy:
        for policy in presets:
            yield "one stage a rank", groups, ranks, policy
    if len(ranks) > 1 and schedule in ("auto", "zero-bubble"):
        tied = make_groups(problem, keep_ties=True)
        if len(ranks) <= len(tied) < len(groups):
            yield "shared weights on one rank", tied, ranks, presets[-1]
        if loops and len(groups) >= 2 * len(ranks) - 1:
            yield "a V", groups, [*ranks, *ranks[-2::-1]], replace(presets[-1], forward_first=True, slack=1)
    if roomy and problem.parts > 1 and schedule == "gpipe":  # which only says that all of forward comes first
        yield "a V", groups, [*ranks, *ranks[-2::-1]], presets[0]
        yield "two loops", groups, ranks * 2, presets[0]
    if roomy and schedule in ("auto", "interleaved"):
        yield "two loops", groups, ranks * 2, preset("interleaved", len(ranks))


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
    names = dict.fromkeys([start.name, *(policy.name for policy in _presets(problem))])
    options = [
        Policy(name, slack, forward_first=first, patience=patience)
        for slack, name, first in itertools.product((0, 1, len(problem.ranks)), names, (False, True))
        for patience in ((0.1, 1.0) if name == "zero-bubble" else (0.1,))
    ]
    for policy in options[: 3 * EFFORT // _actions(problem, candidate.price)]:
        if policy != start and _beats(priced := price(problem, candidate.placement, policy), candidate.price):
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


def _beats(new: Price, old: Price) -> bool:
    return (new.lacking, new.cost[1] * (1 + MARGIN)) < old.cost


def _candidates(problem: Problem, first_only: bool = False) -> list[Candidate]:
    groups = make_groups(problem)
    ranks = [rank for rank in range(len(problem.ranks)) if rank not in problem.drained]
    if all(group.pin is not None for group in groups):
        placement = {unit: group.pin or 0 for group in groups for unit in group.units}
        loops = problem.schedule == "auto" and problem.training and len(runs(problem, placement)) >= 2 * len(ranks)
        policies = _presets(problem) + [preset("interleaved", len(ranks))] * loops
        return [Candidate("as placed", placement, price(problem, placement, policy)) for policy in policies]
    if len(groups) < len(ranks) and not problem.pins:
        reason = next((f" {one} and {other} stay together: {why}." for one, other, why in bonds(problem)), "")
        raise TooFewLayersError(
            f"The model can be cut into at most {len(groups)} stage{'s' * (len(groups) > 1)}, too few for "
            f"{len(ranks)} ranks.{reason} Use fewer ranks, or replicas."
        )
    found: list[Candidate] = []
    effort = 4 * EFFORT
    for label, parts, layout, policy in _layouts(problem, groups, ranks):
        effort -= 3 * len(layout) * problem.microbatches
        if ((effort > 0 and not first_only) or not found) and (
            candidate := _Search(problem, parts, layout, policy).run(label)
        ):
            found.append(candidate)
    return found


def _best(candidates: list[Candidate]) -> Candidate:
    best = candidates[0]
    for candidate in candidates[1:]:
        if _beats(candidate.price, best.price):
            best = candidate
    return best


def _swapping(problem: Problem, tightest: Candidate) -> list[Candidate]:
    """The placement that needs least memory and the one that is fastest, each with the swapping that makes it fit."""
    fastest = _candidates(unlimited(problem), first_only=True)[0]
    found: list[Candidate] = []
    for start in [tightest] if fastest.placement == tightest.placement else [tightest, fastest]:
        for window in (2 if problem.accumulating else Policy.window, 1):
            priced, swapping = price_with_swapping(
                problem, start.placement, replace(_presets(problem)[0], window=window)
            )
            if swapping and (not found or window > 1 or found[-1].price.lacking or len(priced.stages) > 1):
                found.append(Candidate(f"{start.label}, swapping", start.placement, priced, swapping))
    if problem.training and any(weight.state for weight in problem.weights if weight.pageable):
        found += _swapping_state(problem, tightest)
    if any(own.paged for candidate in found for own in candidate.swapping.values()):
        found += sorted(_streaming(problem), key=lambda own: own.price.cost)  # none is simpler than another
    return found


def _swapping_state(problem: Problem, tightest: Candidate) -> list[Candidate]:
    """It gets a search of its own, unless it is far behind on a placement that fits without it."""
    light = without_state(problem)
    start = replace(tightest, price=price(light, tightest.placement, tightest.price.policy.unrestrained()))
    priced, swapping = with_state_swapped(problem, start.placement, start.price)
    if tightest.price.lacking or priced.cost[1] < (1 + FAR_BEHIND) * tightest.price.cost[1]:
        start = _best(_candidates(light))
        priced, swapping = with_state_swapped(problem, start.placement, start.price)
    return [Candidate(f"{start.label}, swapping optimizer state", start.placement, priced, swapping)] * bool(swapping)


def _streaming(problem: Problem) -> Iterator[Candidate]:
    """Short stages in loops over the ranks, each of which is fetched once for a group of microbatches."""
    ranks = [rank for rank in range(len(problem.ranks)) if rank not in problem.drained]
    groups, count = make_groups(problem), problem.microbatches
    ordered = any(call.stateful or call.alone for call in problem.calls) or any(w.written for w in problem.weights)
    if problem.schedule != "auto" or len(ranks) == 1 or ordered or problem.deterministic or problem.accumulating:
        return
    for label, placement in _loops(problem, groups, ranks):
        for size in sorted({min(count, size) for size in GROUPS}):
            priced, swapping = price_with_swapping(problem, placement, Policy("interleaved", group=size))
            yield Candidate(f"{label} in groups of {size}, swapping", placement, priced, swapping)
            if priced.lacking:  # a larger group holds more
                break


def _loops(problem: Problem, groups: list[Group], ranks: list[int]) -> Iterator[tuple[str, dict[str, int]]]:
    if all(group.pin is not None for group in groups):
        yield "as placed", {unit: group.pin or 0 for group in groups for unit in group.units}
    if problem.pins:
        return
    seconds = [sum(c.forward + c.backward for c in problem.calls if c.unit in group.units) for group in groups]
    blocks = sum(own > statistics.median_high(seconds) / 2 for own in seconds)
    for count in sorted({min(-(-blocks // layers), MOST_STAGES) for layers in STAGE_LAYERS}):
        segments = [Segment(rank, problem.ranks[rank].speed) for rank in (ranks * count)[: max(count, len(ranks))]]
        if sizes := partition(seconds, segments):
            edges = [0, *even_out(seconds, segments, list(itertools.accumulate(sizes))[:-1]), len(groups)]
            spans = zip(segments, itertools.pairwise(_smoothed(problem, groups, segments, edges)), strict=True)
            yield (
                f"{len(segments)} stages",
                {u: own.rank for own, (a, b) in spans for group in groups[a:b] for u in group.units},
            )


def _smoothed(problem: Problem, groups: list[Group], segments: list[Segment], edges: list[int]) -> list[int]:
    """Blocks rarely divide evenly. Move the odd ones to the stages where they hold up the other ranks least."""
    times = problem.times().units
    forward, backward = (
        np.cumsum([0.0, *(sum(times[unit][part] for unit in group.units) for group in groups)]) for part in (0, 1)
    )
    ranks, speeds = [own.rank for own in segments], np.array([own.speed for own in segments])
    group = min(problem.microbatches, 2 * len(problem.ranks))
    for _ in range(SMOOTHING_ROUNDS):
        lengths, options = np.diff((forward + backward)[edges]) / speeds, [edges]
        giving = [s for s, (a, b) in enumerate(itertools.pairwise(edges)) if b - a > 1]
        for giver, taker in itertools.product(
            sorted(giving, key=lambda s: -round(lengths[s], 9))[:2], range(len(segments))
        ):
            options.append([edge + (taker < i <= giver) - (giver < i <= taker) for i, edge in enumerate(edges)])
        passes = [(np.diff(elapsed[options]) / speeds).T for elapsed in (forward, backward)]
        seconds = group_seconds(ranks, passes[0], passes[1], group, problem.training)
        if (best := options[seconds.round(9).argmin()]) is edges:
            break
        edges = best
    return edges


def make_plan(problem: Problem) -> Plan:
    """The best plan found. If none fits, the one that comes closest: see `check_fits`."""
    candidates = [_tune(problem, candidate) for candidate in _candidates(problem)]
    fastest = _best(candidates)
    best = candidates[candidates.index(fastest)] = _batched(problem, fastest)
    tight = best.price.lacking or best.price.policy.recompute or best.price.policy.window < len(best.price.stages)
    if problem.swap_bandwidth and tight:
        candidates += _swapping(problem.but(parts=0), best)  # a plan that swaps runs each batch whole
        best = _best(candidates)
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


def _at_work(call: VisitCost) -> int:
    """The activations and temporaries of one microbatch in one unit."""
    return max(call.forward_temp, call.backward_temp) + call.saved + call.incoming


def check_fits(problem: Problem, plan: Plan) -> None:
    worst = max(plan.ranks, key=lambda rank: rank.peak_bytes - rank.budget)
    if worst.peak_bytes <= worst.budget:
        return
    names = ", ".join(
        span([c.unit for c in calls]) for rank, calls in runs(problem, plan.placement) if rank == worst.rank
    )
    least = "all that can be swapped out" if problem.swap_bandwidth else "one microbatch in flight"
    remedies = ["use more ranks"] if not problem.pins else ["place fewer layers on it"]
    own = [call for call in problem.calls if plan.placement[call.unit] == worst.rank]
    if (largest := max(own, key=_at_work, default=None)) and _at_work(largest) + problem.everywhere > worst.budget:
        remedies = [f"shorten the rows, since {largest.unit} alone takes {format_bytes(_at_work(largest))} on any rank"]
    if problem.divisible and (worst.resident_bytes < worst.budget or plan.swaps):
        remedies.append(f"raise microbatches from {problem.microbatches * problem.replicas}")
    raise OverBudgetError(
        f"Rank {worst.rank} needs {format_bytes(worst.peak_bytes, round_up=True)} for {names or 'the batch'}, but "
        f"its budget is {format_bytes(worst.budget)}: it lacks "
        f"{format_bytes(worst.peak_bytes - worst.budget, round_up=True)}, even with {least}. Raise memory_budget to "
        f"{worst.peak_bytes} bytes, or {', or '.join(remedies)}."
    )
