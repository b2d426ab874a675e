"""Carries out a blueprint: bind its programs, open their links, and bring each weight to the ranks that need it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from swaprt.driver.costs import Costs
from swaprt.errors import PlacementError, UsageError
from swaprt.plan.groups import inherited
from swaprt.plan.pricing import holders
from swaprt.plan.problem import Problem
from swaprt.runtime.deployment import Blueprint, Deployment
from swaprt.runtime.program import Binder, Program
from swaprt.sizes import format_bytes
from swaprt.swap.memory import SwapPlan
from swaprt.weights.migration import Parcel
from swaprt.weights.store import Holders, Weights
from swaprt.weights.sums import form_teams


def deploy(blueprint: Blueprint, old: Blueprint | None, costs: Costs, weights: Weights) -> tuple[Deployment, int]:
    """Every rank calls this. It also returns the bytes moved. If it raises, it does on all, and `old` still works."""
    world, plan, settings = weights.world, blueprint.plan, costs.settings
    stages, training = len(plan.ranks), settings.loss_fn is not None
    replicas = range(0, world.size, stages)  # the first rank of each
    if blueprint.written and len(replicas) > 1:
        raise UsageError(
            f"The model updates {weights.anatomy.states[min(blueprint.written)].name} as it runs, and replicas would "
            "each see different microbatches. Use replicas=1, or put that layer in eval mode."
        )
    problem = costs.problem(blueprint.record, blueprint.microbatches, training, blueprint.written)
    needs = holders(problem, plan.placement)
    owners = {index: min(ranks) for index, ranks in needs.items()}
    binder = Binder(weights.anatomy, world.device, world.rank % stages, plan.placement, blueprint.written, owners)
    programs, refusals = {}, {}
    for recording in blueprint.recordings:
        own = costs.problem(recording.record, blueprint.microbatches, recording.training, blueprint.written)
        try:
            programs[recording.number] = binder.bind(recording, own.timed(blueprint.decision.times))
        except PlacementError as error:
            refusals[recording.number] = str(error)
    wanted = _holders(blueprint, needs, programs.values(), weights.holders, replicas)
    if old is not None and not plan.swaps:
        _check_room(problem, weights.holders, wanted)

    # A link needs memory too, so they come before the weights.
    cuts = {(a.rank, b.rank) for program in programs.values() for a, b in itertools.pairwise(program.stages)}
    world.transport.warm((first + one, first + other) for one, other in cuts for first in replicas)
    if training:
        form_teams(weights, wanted)
    pageable = frozenset(index for index, weight in enumerate(problem.weights) if weight.pageable)
    swap_plan = SwapPlan(plan.ranks[world.rank % stages].swapping, pageable)
    moved = weights.move(wanted, swap_plan, _moving_layers(old, blueprint, replicas) if old else [])
    numbers = {recording.situation: recording.number for recording in blueprint.recordings}
    return Deployment(blueprint, programs, refusals, numbers, world.rank, settings.deterministic), moved


def _holders(
    blueprint: Blueprint, needs: dict[int, set[int]], programs: Iterable[Program], present: Holders, replicas: range
) -> Holders:
    stages = replicas.step
    records = [blueprint.record, *(recording.record for recording in blueprint.recordings)]
    everywhere = {index for record in records for index in record.everywhere} - blueprint.written
    claims = [needs, blueprint.standby, *(program.needs for program in programs)]
    found = []
    for index, now in enumerate(present):
        ranks = set(range(stages)) if index in everywhere else {r for claim in claims for r in claim.get(index, ())}
        ranks = ranks or {min(now, default=0) % stages}  # what nothing uses stays where it is
        found.append(frozenset(first + rank for first in replicas for rank in ranks))
    return found


def _check_room(problem: Problem, old: Holders, new: Holders) -> None:
    """While layers move, a rank holds both those that arrive and those that leave."""
    changes = list(zip(problem.weights, old, new, strict=True))
    for rank, limits in enumerate(problem.ranks):
        held = sum(w.resident for w, before, after in changes if rank in before | after)
        if held > limits.budget and any(rank in after - before for _, before, after in changes):
            raise PlacementError(
                f"Rank {rank} would hold {format_bytes(held)} while the layers move, and its budget is "
                f"{format_bytes(limits.budget)}. Move layers off it first, or raise memory_budget."
            )


def _moving_layers(old: Blueprint, new: Blueprint, replicas: range) -> list[Parcel]:
    parcels = []
    for name in old.record.layers:
        source, target = old.plan.placement[name], inherited(name, new.plan.placement)
        if target is not None and target != source:
            parcels += [Parcel(first + source, first + target, name) for first in replicas]
    return parcels
