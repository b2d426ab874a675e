"""The first plan, which also settles the number of microbatches and which layers are opened."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace

from swaprt import private
from swaprt.driver.costs import choose_microbatches
from swaprt.driver.planner import Planner
from swaprt.errors import PlacementError, TooFewLayersError, UsageError
from swaprt.model.anatomy import Anatomy, why_sealed
from swaprt.model.findings import Findings
from swaprt.plan.groups import inherited
from swaprt.plan.plan import Plan
from swaprt.plan.problem import Times, ancestors
from swaprt.plan.search import check_fits
from swaprt.runtime.deployment import Blueprint, Workload
from swaprt.runtime.microbatches import Microbatches, batch_size
from swaprt.split.record import Record

# Opening a layer must gain this much, since it makes replay slower and the plan harder to read.
OPENING_GAIN, OPENING_SECONDS = 0.04, 0.002
OPENING_ROUNDS = 4


def first_plan(planner: Planner, example: object, pins: Mapping[str, int], known: Findings) -> Blueprint:
    settings, named, costs = planner.settings, planner.anatomy.named, planner.costs
    size, stages = batch_size(example), len(costs.ranks)
    automatic = settings.microbatches == "auto" and not isinstance(example, Microbatches)
    # Without a loss function the script may never cut a batch, so a BatchNorm must not fail on the example's parts.
    normed = any(isinstance(module, private.BatchNorm) and module.training for module in named.values())
    most = max(1, size // 2) if normed and settings.loss_fn is None else size
    if automatic:
        count = min(most, settings.replicas * (4 * stages if stages > 1 else 1))
    else:
        count = (
            len(example)
            if isinstance(example, Microbatches) and settings.microbatches == "auto"
            else int(settings.microbatches)
        )
    around_pins = {outer for name in pins.keys() & named for outer in ancestors(name)[:-1]}
    opened = {name for name in around_pins if not why_sealed(named[name])}
    workload = planner.opened_for(planner.workload(example, count, opened, frozenset(pins), known), pins)
    if automatic and stages > 1:
        recorded = -(-size // count)
        count = min(
            most, choose_microbatches(workload.record, recorded, size, stages, settings, costs.hardware.nominal)
        )
        workload = replace(workload, microbatches=count)
        if -(-size // count) != recorded:
            workload = planner.recorded_again(workload)
    draft = _with_enough_layers(planner, workload, pins)
    while automatic and _short_of_activations(draft.plan) and draft.microbatches < most:
        finer = replace(draft, microbatches=min(most, 2 * draft.microbatches))
        draft = _with_enough_layers(planner, planner.recorded_again(finer), pins)
    if stages > 1:
        draft = _opened_for_balance(planner, draft, pins)
    check_fits(planner.problem(draft, pins, Times()), draft.plan)
    return draft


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
    for _ in range(OPENING_ROUNDS):
        names = [name for name in _coarse(anatomy, draft) if name not in tried and inherited(name, pins) is None]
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
        elif not any(_dominates(new, name) for name in _openable(anatomy, draft.record, draft.record.layers)):
            break
    return best


def _openable(anatomy: Anatomy, record: Record, names: Iterable[str]) -> list[str]:
    candidates = set(record.layers).difference(record.follows, record.checkpointed)
    modules = {name: anatomy.named[name] for name in names if name in candidates}
    return [name for name, module in modules.items() if list(module.children()) and not why_sealed(module)]


def _coarse(anatomy: Anatomy, draft: Blueprint) -> list[str]:
    """The layers at the edges of the most loaded rank, if evening out the load could gain enough."""
    plan = draft.plan
    busy = [rank.busy for rank in plan.ranks]
    spare = (max(busy) - sum(busy) / len(busy)) * plan.step_seconds
    if plan.fits and spare < max(OPENING_GAIN * plan.seconds, OPENING_SECONDS):
        return []
    edges = []
    for stage in plan.stages:
        if stage.rank == _worst(plan):
            whole = _openable(anatomy, draft.record, stage.layers)
            edges += whole[:1] * (stage is not plan.stages[0]) + whole[-1:] * (stage is not plan.stages[-1])
    return list(dict.fromkeys(edges))


def _dominates(plan: Plan, name: str) -> bool:
    return any(set(stage.layers) == {name} for stage in plan.stages if stage.rank == _worst(plan))


def _short_of_activations(plan: Plan) -> bool:
    swapping = [rank.swapping for rank in plan.ranks if rank.swapping]
    return not plan.fits or any(own.swap or own.recompute for own in swapping)


def _is_cut(layer: str, plan: Plan) -> bool:
    return len({rank for unit, rank in plan.placement.items() if layer in ancestors(unit)}) > 1


def _worst(plan: Plan) -> int:
    return max(plan.ranks, key=lambda rank: (max(0, rank.peak_bytes - rank.budget), rank.busy)).rank


def _lacking(plan: Plan) -> int:
    return max(0, *(rank.peak_bytes - rank.budget for rank in plan.ranks))
