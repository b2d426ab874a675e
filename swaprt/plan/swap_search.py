"""The placements that are worth pricing with swapping. `swapping` says what each rank then swaps."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from swaprt.plan.cuts import Candidate, best_of, presets_for, search_cuts
from swaprt.plan.groups import Group, make_groups
from swaprt.plan.partition import Segment, even_out, partition
from swaprt.plan.pricing import Price, price
from swaprt.plan.problem import Problem
from swaprt.plan.schedule import Policy, group_seconds
from swaprt.plan.swapping import price_with_swapping, unlimited, with_state_swapped, without_state

STAGE_LAYERS = (1, 2, 4)  # that streaming tries in a stage
GROUPS = (4, 8, 16, 32)  # of microbatches, for which it tries fetching a stage once
SMOOTHING_ROUNDS = 3
MOST_STAGES = 96  # each replays all that come before it
FAR_BEHIND = 0.1  # as a share of a step


def search_swapping(problem: Problem, tightest: Candidate) -> list[Candidate]:
    """The placement that needs least memory and the one that is fastest, each with the swapping that makes it fit."""
    fastest = search_cuts(unlimited(problem), first_only=True)[0]
    found: list[Candidate] = []
    for start in [tightest] if fastest.placement == tightest.placement else [tightest, fastest]:
        for window in (2 if problem.accumulating else Policy.window, 1):
            priced, swapping = price_with_swapping(
                problem, start.placement, replace(presets_for(problem)[0], window=window)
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

    def swapped(start: Candidate, unswapped: Price) -> Candidate:
        priced, swapping = with_state_swapped(problem, start.placement, unswapped)
        return Candidate(f"{start.label}, swapping optimizer state", start.placement, priced, swapping)

    if not tightest.price.lacking:
        quick = swapped(tightest, price(light, tightest.placement, tightest.price.policy.unrestrained()))
        if quick.price.cost[1] >= (1 + FAR_BEHIND) * tightest.price.cost[1]:
            return [quick] if quick.swapping else []
    best = best_of(search_cuts(light))
    searched = swapped(best, best.price)
    return [searched] if searched.swapping else []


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
