"""The first plan, which also settles the number of microbatches and which layers are opened."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import cast

from swaprt.driver.costs import choose_microbatches
from swaprt.driver.planner import Planner
from swaprt.errors import LinkError, PlacementError, TooFewLayersError, UsageError
from swaprt.model.anatomy import Anatomy, why_sealed
from swaprt.plan.groups import inherited
from swaprt.plan.mesh import Mesh
from swaprt.plan.plan import Plan
from swaprt.plan.problem import Times, ancestors
from swaprt.plan.shortfall import check_fits
from swaprt.runtime.deployment import Blueprint, Workload
from swaprt.runtime.microbatches import Microbatches, batch_size
from swaprt.split.record import Record
from swaprt.state.findings import Findings

# Opening a layer must gain this much, since it makes replay slower and the plan harder to read.
OPENING_GAIN, OPENING_SECONDS = 0.025, 0.002
OPENING_ROUNDS = 4
SCALING_ERROR = 0.01  # of a step's time
PARTS_ROUNDS = 2  # that are tried anyway for a batch in parts, whose ranks wait even if they are equally busy


def first_plan(planner: Planner, example: object, mesh: Mesh, pins: Mapping[str, int], known: Findings) -> Blueprint:
    workload = _first_workload(planner, example, mesh, pins, known)
    return plan_afresh(planner, workload, pins)


def plan_afresh(planner: Planner, workload: Workload, pins: Mapping[str, int]) -> Blueprint:
    draft = _fitting(planner, workload, pins)
    # The plan recomputes only whole layers, and a script's checkpoints may span several or lie between them.
    if (draft.plan.swaps or not draft.plan.fits) and draft.record.regions not in (0, len(draft.record.kept)):
        scripted = replace(workload, findings=workload.findings | Findings(scripted=True))
        other = _fitting(planner, planner.recorded_again(scripted), pins)
        draft = min(draft, other, key=lambda own: (_lacking(own.plan), own.plan.seconds))
    check_fits(planner.problem(draft, pins, Times()), draft.plan)
    return draft


def _first_workload(
    planner: Planner, example: object, mesh: Mesh, pins: Mapping[str, int], known: Findings
) -> Workload:
    settings, named, divider, stages = planner.settings, planner.anatomy.named, planner.divider, mesh.stages
    divider.check(example)
    if divider.may_choose(example):
        count = min(batch_size(example), mesh.replicas * (4 * stages if stages > 1 else 1))
    else:
        count = len(cast(Microbatches, example)) if settings.microbatches == "auto" else int(settings.microbatches)
    around_pins = {outer for name in pins.keys() & named for outer in ancestors(name)[:-1]}
    opened = {name for name in around_pins if not why_sealed(named[name])}
    try:
        workload = planner.workload(example, count, mesh, opened, frozenset(pins), known)
    except Exception as error:
        if isinstance(error, LinkError) or (coarser := divider.finest(example, count, failed=True)) == count:
            raise
        workload = planner.workload(example, coarser, mesh, opened, frozenset(pins), known)
        return planner.opened_for(workload, pins)
    workload = planner.opened_for(workload, pins)
    if not divider.may_choose(example) or (stages == 1 and divider.is_even):
        return workload

    def sizes(count: int) -> list[float]:
        own = [part.elements() / workload.elements for part in divider.split(example, count)]
        return [max(own)] * len(own) if divider.is_even else own

    count = choose_microbatches(workload.record, sizes, mesh, settings, planner.costs.hardware.nominal)
    return planner.divided(workload, count)


def _fitting(planner: Planner, workload: Workload, pins: Mapping[str, int]) -> Blueprint:
    """While activations lack room, divide finer, and then try any other remedy. Then open layers for balance."""
    draft, divider = _with_enough_layers(planner, workload, pins), planner.divider
    while divider.may_choose(draft.example) and _short_of_activations(draft.plan):
        count = min(
            draft.microbatches * (2 if draft.plan.fits and not draft.plan.swaps else 4), batch_size(draft.example)
        )
        if count <= draft.microbatches or (draft.plan.fits and not _may_gain(planner, draft, count, pins)):
            break
        if (divided := planner.divided(draft, count)).microbatches <= draft.microbatches:
            break
        finer = _with_enough_layers(planner, divided, pins)
        if draft.plan.fits and finer.plan.seconds > draft.plan.seconds:
            break
        draft = finer
    if not draft.plan.fits and any(remedy(planner, draft) for remedy in planner.remedies):
        draft = _with_enough_layers(planner, planner.recorded_again(draft), pins)
    balances = draft.mesh.stages > 1 and not draft.plan.policy.group  # loops of short stages are even already
    return _opened_for_balance(planner, draft, pins) if balances else draft


def _may_gain(planner: Planner, draft: Blueprint, count: int, pins: Mapping[str, int]) -> bool:
    """Whether so many microbatches are worth a recording, by one that is only scaled to their rows."""
    elements = planner.divider.largest(draft.example, count).elements()
    record = draft.record.resized(elements / draft.elements)
    estimate = _planned(planner, replace(draft, microbatches=count, elements=elements, record=record), pins)
    return estimate.plan.seconds < (1 + SCALING_ERROR) * draft.plan.seconds


def _planned(planner: Planner, workload: Workload, pins: Mapping[str, int]) -> Blueprint:
    decision = planner.solve(planner.problem(workload, pins, Times()))
    return Blueprint(**{field.name: getattr(workload, field.name) for field in fields(Workload)}, decision=decision)


def _with_enough_layers(planner: Planner, workload: Workload, pins: Mapping[str, int]) -> Blueprint:
    while True:
        try:
            return _planned(planner, workload, pins)
        except TooFewLayersError:
            if not (names := _openable(planner.anatomy, workload.record, workload.record.layers)):
                raise
        workload = planner.recorded_again(workload, names)


def _opened_for_balance(planner: Planner, best: Blueprint, pins: Mapping[str, int]) -> Blueprint:
    anatomy, draft, tried = planner.anatomy, best, set(pins)
    anyway = PARTS_ROUNDS * (planner.problem(best, pins, Times()).parts > 1)
    for done in range(OPENING_ROUNDS):
        coarse = _coarse(planner, draft, done < anyway)
        names = [name for name in coarse if name not in tried and inherited(name, pins) is None]
        if not names:
            break
        tried.update(names)
        try:
            draft = _planned(planner, planner.recorded_again(draft, names), pins)
        except (PlacementError, UsageError):  # opened, the layer does something that rules out cuts or replicas
            break
        old, new = best.plan, draft.plan
        # Opening shifts some cost between neighbours. That is no gain unless a cut goes through the layer.
        used = any(_is_cut(name, new) for name in set(draft.record.opened) - set(best.record.opened))
        seconds = new.seconds + max(OPENING_GAIN * old.seconds, OPENING_SECONDS) if used else math.inf
        if (_lacking(new), seconds) < (_lacking(old), old.seconds):
            best = draft
        elif done + 1 >= anyway and not any(
            _dominates(new, name) for name in _openable(anatomy, draft.record, draft.record.layers)
        ):
            break
    return best


def _openable(anatomy: Anatomy, record: Record, names: Iterable[str]) -> list[str]:
    candidates = set(record.layers).difference(record.follows, record.checkpointed)
    modules = {name: anatomy.named[name] for name in names if name in candidates}
    return [name for name, module in modules.items() if list(module.children()) and not why_sealed(module)]


def _coarse(planner: Planner, draft: Blueprint, anyway: bool) -> list[str]:
    """The layers at the edges of the most loaded rank, if evening out the load could gain enough."""
    plan = draft.plan
    busy = [rank.busy for rank in plan.ranks]
    spare = (max(busy) - sum(busy) / len(busy)) * plan.step_seconds
    if anyway:  # half of a layer
        spare = max(spare, max(busy) * plan.step_seconds * len(busy) / len(plan.placement) / 2)
    edges = []
    for stage in plan.stages:
        if stage.rank == _worst(plan):
            whole = _openable(planner.anatomy, draft.record, stage.layers)
            edges += whole[:1] * (stage is not plan.stages[0]) + whole[-1:] * (stage is not plan.stages[-1])
    if not anyway:  # whole layers miss the even cuts by less than one of them
        times = planner.problem(draft, {}, Times()).times().units
        largest = max((sum(times[name][:2]) for name in edges), default=0.0)
        spare = min(spare, largest * plan.microbatches / plan.replicas * (1 - 1 / len(busy)))
    is_small = spare < max(OPENING_GAIN * plan.seconds, OPENING_SECONDS)
    return [] if plan.fits and is_small else list(dict.fromkeys(edges))


def _dominates(plan: Plan, name: str) -> bool:
    return any(set(stage.layers) == {name} for stage in plan.stages if stage.rank == _worst(plan))


def _short_of_activations(plan: Plan) -> bool:
    return not plan.fits or any(rank.recompute or (rank.swapping and rank.swapping.swap) for rank in plan.ranks)


def _is_cut(layer: str, plan: Plan) -> bool:
    return len({rank for unit, rank in plan.placement.items() if layer in ancestors(unit)}) > 1


def _worst(plan: Plan) -> int:
    return max(plan.ranks, key=lambda rank: (max(0, rank.peak_bytes - rank.budget), rank.busy)).rank


def _lacking(plan: Plan) -> int:
    return max(0, *(rank.peak_bytes - rank.budget for rank in plan.ranks))
