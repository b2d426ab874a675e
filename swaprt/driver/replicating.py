"""Prices every split of the ranks into stages and replicas, to take the fastest or to point to it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from swaprt.driver.first_plan import first_plan
from swaprt.driver.planner import Planner
from swaprt.errors import PlacementError, UsageError
from swaprt.model.findings import Findings
from swaprt.model.side_state import Keeper
from swaprt.plan.pricing import least_seconds
from swaprt.plan.problem import Times
from swaprt.plan.search import MARGIN
from swaprt.runtime.deployment import Blueprint

WORTH_TELLING = 0.05


def plan_with_replicas(planner: Planner, example: object, pins: Mapping[str, int], known: Findings) -> Blueprint:
    """The first plan. With replicas="auto", the settings have their number afterwards."""
    settings, counts = planner.settings, _counts(planner)

    def planned(replicas: int) -> Blueprint:
        settings.replicas = replicas
        return first_plan(planner, example, pins, known)

    try:
        first = planned(settings.replicas)
    except PlacementError:  # a model with too few layers may still be replicated
        for replicas in counts[1:] if settings.picks_replicas else ():
            with contextlib.suppress(PlacementError, UsageError):
                return planned(replicas)
        raise
    if settings.picks_replicas:
        for _, replicas in _faster(planner, first, counts, MARGIN):
            with contextlib.suppress(PlacementError, UsageError):  # only a recording shows what replicas cannot share
                return planned(replicas)
        settings.replicas = 1
    elif not pins and not first.record.carrying.unreplicable and not planner.side_state(planner.function).owners:
        for seconds, replicas in _faster(planner, first, counts, WORTH_TELLING)[:1]:
            gain = first.plan.seconds / seconds - 1
            planner.costs.hints.append(f'replicas={replicas} should be {gain:.0%} faster. replicas="auto" picks it.')
            first.plan.notes.append(planner.costs.hints[-1])
    return first


def _counts(planner: Planner) -> list[int]:
    """A meter that the script's own function updates would see only its replica's samples."""
    size, function = len(planner.costs.all_ranks), planner.function
    metered = not isinstance(function, Keeper) and planner.side_state(function).owners
    return [count for count in range(1, size + 1) if size % count == 0 and (count == 1 or not metered)]


def _faster(planner: Planner, first: Blueprint, counts: list[int], gain: float) -> list[tuple[float, int]]:
    """Those that fit without swapping, with their seconds, fastest first. All are priced on the same microbatches."""
    found, bar = [], first.plan.seconds / (1 + gain)
    if planner.settings.loss_fn is None:  # the script's own calls are one microbatch, which only one replica runs
        return []
    for replicas in (count for count in counts if count != first.plan.replicas and count <= first.microbatches):
        problem = planner.problem(first, {}, Times(), replicas)
        if least_seconds(problem) < bar:
            with contextlib.suppress(PlacementError):
                plan = planner.solve(replace(problem, swap_bandwidth=0.0)).plan
                found += [(plan.seconds, replicas)] if plan.fits and plan.seconds < bar else []
    return sorted(found)
