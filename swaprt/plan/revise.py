"""Changes to a running job's placement, as the script and the command line ask for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from swaprt.errors import PlacementError
from swaprt.plan.groups import check_rank, inherited
from swaprt.plan.plan import Plan
from swaprt.plan.pricing import Placement, holders, price
from swaprt.plan.problem import Problem, Times, ancestors
from swaprt.plan.schedule import Policy
from swaprt.plan.search import make_plan, plan_for
from swaprt.plan.shortfall import check_fits


@dataclass
class Change:
    pins: dict[str, int] = field(default_factory=dict)  # by module or parameter name
    auto: bool = False  # forget all pins and drains, and plan afresh
    drain: int | None = None


@dataclass
class Decision:
    """A plan, and what later plans have to start from."""

    plan: Plan
    times: Times
    pins: dict[str, int]
    drained: list[int]
    seconds_before: float = 0.0  # what the placement that it replaces costs at the same times
    provisional: bool = False  # it rests on a trial, or goes only part of the way, so its first steps get a say


def decision(problem: Problem, plan: Plan) -> Decision:
    return Decision(plan, problem.times() if problem.measured else Times(), problem.pins, problem.drained)


def unit_pins(pins: Mapping[str, int], units: Sequence[str]) -> dict[str, int]:
    """What pins on modules mean for the units in them."""
    return {unit: rank for unit in units if (rank := inherited(unit, pins)) is not None}


def layers_to_open(pins: Mapping[str, int], units: Sequence[str]) -> set[str]:
    """The modules that must be opened, so that each pin names whole units."""
    known = set(units)
    inside = [name for name in pins if name not in known and not known.isdisjoint(ancestors(name))]
    return {outer for name in inside for outer in ancestors(name)}


def revise(problem: Problem, placement: Placement, policy: Policy, change: Change) -> Decision:
    """Raises `PlacementError` if the change is impossible or does not fit."""
    ranks = len(problem.ranks)
    if change.auto:
        problem = replace(problem, pins={}, drained=[])
    moved = unit_pins(change.pins, problem.units())
    problem = replace(
        problem, pins=problem.pins | moved, drained=[r for r in problem.drained if r not in moved.values()]
    )
    if change.drain is not None:
        drained = sorted({*problem.drained, check_rank("--drain", change.drain, ranks)})
        if len(drained) == ranks:
            raise PlacementError(f"Rank {change.drain} is the last with any layers. Give some to another rank first.")
        problem = replace(problem, pins={u: r for u, r in problem.pins.items() if r != change.drain}, drained=drained)
    replan = change.auto or change.drain is not None
    plan = make_plan(problem) if replan else plan_for(problem, {**placement, **moved})
    check_fits(problem, plan)
    return replace(decision(problem, plan), seconds_before=price(problem, placement, policy).cost[1])


def bytes_to_move(problem: Problem, old: Placement, new: Placement) -> int:
    before = holders(problem, old)
    return problem.replicas * sum(
        (problem.weights[index].size + problem.weights[index].state) * len(ranks - before[index])
        for index, ranks in holders(problem, new).items()
    )
