"""Prices every split of the ranks into stages and replicas, to take the fastest or to point to it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from swaprt.driver.first_plan import first_plan
from swaprt.driver.planner import Planner
from swaprt.errors import PlacementError, UsageError
from swaprt.plan.cuts import MARGIN
from swaprt.plan.mesh import Mesh
from swaprt.plan.pricing import least_seconds
from swaprt.plan.problem import Times
from swaprt.plan.shortfall import check_fits
from swaprt.runtime.deployment import Blueprint, Headroom
from swaprt.state.findings import Findings
from swaprt.state.side_state import DeclaresSideState

WORTH_TELLING = 0.05


def plan_with_replicas(planner: Planner, example: object, pins: Mapping[str, int], known: Findings) -> Blueprint:
    """The first plan."""
    settings, meshes = planner.settings, _meshes(planner)
    try:
        first = first_plan(planner, example, Mesh.of(len(planner.costs.ranks), settings.replicas), pins, known)
    except PlacementError:  # a model with too few layers may still be replicated
        for mesh in meshes[1:] if settings.picks_replicas else ():
            with contextlib.suppress(PlacementError, UsageError):
                return first_plan(planner, example, mesh, pins, known)
        raise
    if settings.picks_replicas:
        for _, mesh in _faster(planner, first, meshes, MARGIN):
            with contextlib.suppress(PlacementError, UsageError):  # only a recording shows what replicas cannot share
                return first_plan(planner, example, mesh, pins, known)
    elif not pins and not first.record.carrying.unreplicable and not planner.side_state(planner.function).owners:
        for seconds, mesh in _faster(planner, first, meshes, WORTH_TELLING)[:1]:
            gain = first.plan.seconds / seconds - 1
            hint = f'replicas={mesh.replicas} should be {gain:.0%} faster. replicas="auto" picks it.'
            planner.costs = replace(planner.costs, hints=(*planner.costs.hints, hint))
            first.plan.notes.append(hint)
    return first


def _meshes(planner: Planner) -> list[Mesh]:
    """A meter that the script's own function updates would see only its replica's samples."""
    size, function = len(planner.costs.ranks), planner.function
    metered = not isinstance(function, DeclaresSideState) and planner.side_state(function).owners
    return [Mesh.of(size, count) for count in range(1, size + 1) if size % count == 0 and (count == 1 or not metered)]


def _faster(planner: Planner, first: Blueprint, meshes: list[Mesh], gain: float) -> list[tuple[float, Mesh]]:
    """Those that fit without swapping, with their seconds, fastest first. All are priced on the same microbatches."""
    found, bar = [], first.plan.seconds / (1 + gain)
    if planner.settings.loss_fn is None:  # the script's own calls are one microbatch, which only one replica runs
        return []
    for mesh in (mesh for mesh in meshes if mesh != first.mesh and mesh.replicas <= first.microbatches):
        if least_seconds(problem := planner.problem(replace(first, mesh=mesh), {}, Times())) < bar:
            with contextlib.suppress(PlacementError):
                plan = planner.solve(replace(problem, swap_bandwidth=0.0)).plan
                found += [(plan.seconds, mesh)] if plan.fits and plan.seconds < bar else []
    return sorted(found, key=lambda entry: entry[0])


def plan_for_survivors(planner: Planner, old: Blueprint) -> Blueprint:
    """With the same microbatches, and as many replicas as still pay. Pins named ranks that now have other numbers."""
    drafts, failure = list[Blueprint](), None
    for mesh in old.mesh.successors(len(planner.costs.ranks)):
        draft = replace(old, mesh=mesh, limits={}, standby={}, headroom=Headroom())
        problem = planner.problem(
            draft, {}, Times(old.decision.times.units, [r.speed for r in planner.costs.places(mesh)])
        )
        try:
            if not drafts or least_seconds(problem) < drafts[-1].plan.seconds:
                check_fits(problem, (decision := planner.solve(problem)).plan)
                drafts.append(replace(draft, decision=decision))
        except PlacementError as error:
            failure = error
    if not drafts:
        raise cast(PlacementError, failure)
    return min(drafts, key=lambda draft: draft.plan.seconds)
