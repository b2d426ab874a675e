"""Carries out a blueprint: bind its programs, open their links, and bring each weight to the ranks that need it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from swaprt.driver.costs import Costs
from swaprt.errors import PlacementError
from swaprt.plan.groups import inherited
from swaprt.plan.pricing import holders
from swaprt.plan.problem import Problem
from swaprt.runtime.deployment import Blueprint, Deployment
from swaprt.runtime.program import Binder, Program
from swaprt.state.snapshot import state_keys
from swaprt.support import progress
from swaprt.support.sizes import format_bytes
from swaprt.swap.memory import SwapPlan
from swaprt.weights.attributes import Wanted
from swaprt.weights.merging import form_norm_teams
from swaprt.weights.store import Holders, Weights
from swaprt.weights.sums import form_teams


@progress.doing("placing the weights")
def deploy(blueprint: Blueprint, old: Blueprint | None, costs: Costs, weights: Weights) -> tuple[Deployment, int]:
    """Every rank calls this. It also returns the bytes moved. If it raises, it does on all, and `old` still works."""
    world, plan, settings = weights.world, blueprint.plan, costs.settings
    mesh, training = blueprint.mesh, settings.training
    place = None if mesh.is_spare(world.rank) else mesh.place(world.rank)
    problem = costs.problem(blueprint.record, blueprint.microbatches, training, blueprint.written, mesh)
    needs = holders(problem, plan.placement)
    owners = {index: min(ranks) for index, ranks in needs.items()}
    binder = Binder(
        weights.anatomy,
        world.device,
        -1 if place is None else place,
        plan.placement,
        blueprint.written,
        owners,
        plan.policy.recompute,
    )
    programs, refusals = {}, {}
    for recording in blueprint.recordings:
        own = costs.problem(recording.record, blueprint.microbatches, recording.training, blueprint.written, mesh)
        try:
            programs[recording.number] = binder.bind(recording, own.timed(blueprint.decision.times))
        except PlacementError as error:
            refusals[recording.number] = str(error)
    wanted = _holders(blueprint, needs, programs.values(), weights.holders)
    weights.leave_to_files(wanted)
    if old is not None and not plan.swaps:
        _check_room(problem, weights.holders, wanted)

    # A link needs memory too, so they come before the weights.
    cuts = {(a.rank, b.rank) for program in programs.values() for a, b in itertools.pairwise(program.stages)}
    replicas = list(map(mesh.members, range(mesh.replicas)))
    world.transport.warm((ranks[one], ranks[other]) for one, other in cuts for ranks in replicas)
    if training:
        form_teams(weights, wanted)
    for shared in range(mesh.stages) if weights.shares.optimizers else ():
        world.transport.form_team(tuple(sorted(mesh.at([shared]))))
    form_norm_teams(weights, wanted, blueprint.written if len(replicas) > 1 else ())
    pageable = frozenset(index for index, weight in enumerate(problem.weights) if weight.pageable)
    swap_plan = SwapPlan(None if place is None else plan.ranks[place].swapping, pageable)
    moved = weights.move(wanted, swap_plan, _attribute_holders(blueprint, programs.values(), weights))
    numbers = {recording.cache_key: recording.number for recording in blueprint.recordings}
    return Deployment(
        blueprint, programs, refusals, numbers, world.rank, settings.deterministic, settings.planned_schedule == "auto"
    ), moved


def _holders(
    blueprint: Blueprint, needs: dict[int, set[int]], programs: Iterable[Program], present: Holders
) -> Holders:
    mesh = blueprint.mesh
    records = [blueprint.record, *(recording.record for recording in blueprint.recordings)]
    everywhere = {index for record in records for index in record.everywhere} - blueprint.written
    standby = {index: set(ranks) for index, ranks in blueprint.standby.items() if index not in blueprint.written}
    claims = [needs, standby, *(program.needs for program in programs)]
    found = []
    for index, now in enumerate(present):
        places = {place for claim in claims for place in claim.get(index, ())}
        places = places or {mesh.place(min(now, default=0))}  # what nothing uses stays where it is
        found.append(frozenset(range(mesh.size)) if index in everywhere else mesh.at(places))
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


def _attribute_holders(blueprint: Blueprint, programs: Iterable[Program], weights: Weights) -> Wanted:
    """A layer's attributes are on its rank. What glue carries from call to call is everywhere."""
    findings, attributes, states = blueprint.findings, weights.attributes, state_keys(weights.anatomy)
    keys = {key for key in findings.changed - findings.local if states.get(key) not in blueprint.written}
    attributes.note(keys, findings.carried, unchanged=True)
    attributes.in_glue = findings.in_glue
    newest = blueprint.recordings[-1].record if blueprint.recordings else blueprint.record
    ranks = {unit: rank for program in programs for unit, rank in program.ranks.items()} | blueprint.plan.placement
    wanted = dict.fromkeys(keys & findings.carried, attributes.everyone)
    for key, layer in newest.carrying.homes.items():
        if key in keys and (rank := inherited(layer, ranks)) is not None:
            wanted[key] = blueprint.mesh.at([rank])
    return wanted
