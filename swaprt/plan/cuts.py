"""Finds the cuts that the simulator prices lowest, for each layout and schedule.

A *layout* says which rank each consecutive segment of the model goes to: straight (0 1 2), a V
(0 1 2 2 1 0), or a loop (0 1 2 0 1 2). Each starts from the balanced partition. Small cases then try
every cut, and larger ones shift cuts while that helps. The effort is counted in simulated actions,
not in seconds, so the same problem always gets the same plan.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from swaprt.errors import TooFewLayersError
from swaprt.plan.groups import Group, bonds, make_groups
from swaprt.plan.partition import Segment, even_out, partition
from swaprt.plan.pricing import Price, price, runs
from swaprt.plan.problem import Problem
from swaprt.plan.schedule import Policy, preset
from swaprt.plan.swapping import Swapping
from swaprt.plan.turns import CALLS

EFFORT = 30_000  # simulated actions for each layout and schedule
EXHAUSTIVE = 500  # cuts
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
        self.effort -= actions_to_price(self.problem, priced) + len(self.problem.calls)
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


def actions_to_price(problem: Problem, priced: Price) -> int:
    turns = CALLS * len(priced.stages) if problem.accumulating else problem.microbatches  # each looks at all stages
    return 3 * len(priced.stages) * (turns * priced.simulations + problem.parts)


def presets_for(problem: Problem) -> list[Policy]:
    names = [problem.schedule]
    if problem.schedule == "auto":
        splits = problem.training and len(problem.ranks) > 1 and any(call.postponable for call in problem.calls)
        names = ["1f1b", "zero-bubble"] if splits else ["1f1b"]
    return [preset(name, len(problem.ranks)) for name in names]


def _layouts(
    problem: Problem, groups: list[Group], ranks: list[int]
) -> Iterator[tuple[str, list[Group], list[int], Policy]]:
    presets, schedule = presets_for(problem), problem.schedule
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


def beats(new: Price, old: Price) -> bool:
    return (new.lacking, new.cost[1] * (1 + MARGIN)) < old.cost


def search_cuts(problem: Problem, first_only: bool = False) -> list[Candidate]:
    groups = make_groups(problem)
    ranks = [rank for rank in range(len(problem.ranks)) if rank not in problem.drained]
    if all(group.pin is not None for group in groups):
        placement = {unit: group.pin or 0 for group in groups for unit in group.units}
        loops = problem.schedule == "auto" and problem.training and len(runs(problem, placement)) >= 2 * len(ranks)
        policies = presets_for(problem) + [preset("interleaved", len(ranks))] * loops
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


def best_of(candidates: list[Candidate]) -> Candidate:
    best = candidates[0]
    for candidate in candidates[1:]:
        if beats(candidate.price, best.price):
            best = candidate
    return best
