"""Works out the next plan, from the costs and with the coordinator. It puts nothing into effect."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from swaprt.control.messages import Adoption, PlanRequest
from swaprt.driver import recording
from swaprt.driver.costs import Costs, choose_parts
from swaprt.driver.dividing import Divider
from swaprt.driver.settings import aliases, all_names
from swaprt.errors import LinkError, PlacementError, UnreplicableError
from swaprt.model.anatomy import why_sealed
from swaprt.plan import ordering
from swaprt.plan.cuts import MARGIN
from swaprt.plan.groups import inherited
from swaprt.plan.mesh import Mesh
from swaprt.plan.problem import Problem, Times
from swaprt.plan.revise import Change, Decision, layers_to_open, unit_pins
from swaprt.plan.shortfall import check_fits
from swaprt.plan.timings import Sample, calibrated, is_convincing
from swaprt.runtime.deployment import Blueprint, Headroom, Workload
from swaprt.runtime.microbatches import Microbatch, Microbatches, batch_size
from swaprt.runtime.replicas import unreplicable
from swaprt.split.dry_run import DryRun
from swaprt.split.record import Record
from swaprt.state.findings import Findings
from swaprt.state.side_state import DeclaresSideState, SideState, side_state_of
from swaprt.support import progress, tree
from swaprt.support.signatures import BatchFunction
from swaprt.weights.optimizers import parameters_of
from swaprt.weights.store import Weights

W = TypeVar("W", bound=Workload)
HEADROOMS = {1.5: 0.03, 1.25: 0.03, 1.1: 0.1}  # factors of a microbatch's size, with the share of a step they may cost


def _activations(record: Record) -> int:
    return max(1, sum(visit.work.saved + visit.work.forward_temp for visit in record.visits))


class Planner:
    """Every rank calls each method. Plans are made for `function`; other functions run under them as they can."""

    def __init__(
        self, number: int, weights: Weights, costs: Costs, function: BatchFunction, divider: type[Divider]
    ) -> None:
        self.number, self.costs, self.function = number, costs, function
        self._weights, self._world, self.anatomy = weights, weights.world, weights.anatomy
        self.settings, self.training = costs.settings, costs.settings.training
        self.remedies: list[Callable[[Planner, Workload], bool]] = []  # if none fits. True calls for a new recording.
        own = weakref.proxy(self)
        self.divider = divider(weights.world, self.settings, lambda part: own.dry_run(part).fails())

    def is_planned_for(self, function: BatchFunction, training: bool) -> bool:
        return function is self.function and training == self.training

    def dry_run(self, part: Microbatch) -> DryRun:
        return recording.dry_run(self._weights, self.function, self.side_state(self.function), part)

    def side_state(self, function: BatchFunction, replicated: bool = False) -> SideState:
        side = side_state_of(function, self.anatomy, averages=not replicated)
        for owner in side.owners:
            self.settings.adopt(owner)
        return side

    def record(
        self,
        function: BatchFunction,
        microbatch: Microbatch,
        training: bool,
        opened: Collection[str],
        findings: Findings,
        pinned: frozenset[str],
        mesh: Mesh,
        seed: int = 0,
        tentative: bool = False,
    ) -> Record:
        replicated = mesh.replicas > 1
        made = recording.record(
            self._weights,
            function,
            microbatch,
            training,
            opened,
            findings,
            pinned,
            replicated,
            self.side_state(function, replicated),
            seed,
            tentative,
        )
        if replicated and made.carrying.unreplicable:
            raise UnreplicableError(unreplicable(made.carrying.unreplicable))
        return made

    def workload(
        self,
        example: object,
        microbatches: int,
        mesh: Mesh,
        opened: Collection[str],
        pinned: frozenset[str],
        findings: Findings,
        tentative: bool = False,
    ) -> Workload:
        largest = max(parts := self.divider.split(example, microbatches), key=Microbatch.elements)
        with self.divider.explaining_errors(lambda part: self.dry_run(part).fails(), example, parts):
            record = self.record(self.function, largest, self.training, opened, findings, pinned, mesh, 0, tentative)
        self.divider.note_working(largest)
        shapes = ", ".join(dict.fromkeys(str(tuple(t.shape)) for t in tree.tensors(largest.leaves) if t.dim()))
        return Workload(example, microbatches, mesh, largest.elements(), shapes, record, record.findings, pinned)

    def recorded_again(self, workload: W, opening: Collection[str] = (), tentative: bool = False) -> W:
        opened = {*workload.record.opened, *opening}
        fresh = self.workload(
            workload.example,
            workload.microbatches,
            workload.mesh,
            opened,
            workload.pinned,
            workload.findings,
            tentative,
        )
        return replace(workload, **vars(replace(fresh, limits=workload.limits)))

    def divided(self, workload: W, count: int) -> W:
        """Into at most `count` microbatches. A recording also shows whether the function takes so few rows."""
        example, divider, tried = workload.example, self.divider, None
        largest = divider.largest(example, count)
        if divider.is_untried(largest.size) and not workload.record.real_bytes:
            try:
                tried = self.recorded_again(replace(workload, microbatches=min(count, batch_size(example))), (), True)
            except LinkError:
                raise
            except Exception:  # the divider finds out why
                tried = None
        count = divider.finest(example, count)
        size = divider.largest(example, count).elements()
        known = next((own for own in (tried, workload) if own is not None and own.elements == size), None)
        return (
            replace(known, microbatches=count) if known else self.recorded_again(replace(workload, microbatches=count))
        )

    def opened_for(self, workload: W, pins: Mapping[str, int]) -> W:
        """So that each pin names whole units."""
        while opening := layers_to_open(pins, list(workload.record.uses)) - {"", *workload.record.opened}:
            for name in sorted(opening):
                if why := why_sealed(self.anatomy.named[name]):
                    raise PlacementError(f"{name} {why}, so it runs as a whole. Place it instead of its parts.")
            workload = self.recorded_again(workload, opening)
        return workload

    def problem(self, workload: Workload, pins: Mapping[str, int], times: Times) -> Problem:
        example, count = workload.example, workload.microbatches
        problem = self.costs.problem(workload.record, count, self.training, workload.written, workload.mesh)
        problem = problem.with_activations(workload.headroom.memory).timed(times)
        limits = [workload.limits.get(place, rank.budget) for place, rank in enumerate(problem.ranks)]
        parts = self.divider.split(example, count)
        return replace(
            problem,
            ranks=[replace(rank, budget=limit) for rank, limit in zip(problem.ranks, limits, strict=True)],
            pins=unit_pins(pins, problem.units()),
            divisible=not isinstance(example, Microbatches) and count < batch_size(example),
            scales=self._scales(workload, problem, parts),
            shapes=workload.shapes,
            tokens=sum(map(Microbatch.tokens, parts)),
            samples=sum(part.size for part in parts),
            parts=(in_parts := self._parts(workload)),
            accumulating=(accumulating := in_parts <= 1 and self._is_called_row_by_row(workload)),
            schedule="auto" if accumulating else problem.schedule,
            hints=problem.hints + self.divider.hints(example, count),
        )

    def _is_called_row_by_row(self, workload: Workload) -> bool:
        """Whether the script calls the model itself, on an undivided batch. Only an open step can overlap that."""
        settings = self.settings
        called = settings.loss_fn is None or getattr(self.function, "calls_the_model", False)
        may_wait = settings.schedule == "auto" and not settings.deterministic and not settings.redundancy
        is_ordered = workload.findings.in_backward or workload.record.carrying.alone
        several = workload.microbatches > 1 or workload.mesh.stages == 1
        return called and self.training and may_wait and not is_ordered and not several

    def _parts(self, workload: Workload) -> int:
        """Into which a call's only batch should be divided. Whether its rows stay apart shows at the first step."""
        settings, of_a_trainer = self.settings, int(isinstance(self.function, DeclaresSideState))
        called = settings.loss_fn is None and self.training and settings.schedule == "auto"
        several = isinstance(workload.example, Microbatches) and workload.microbatches > 1
        if not (of_a_trainer or called) or several or settings.deterministic or workload.mesh.replicas > 1:
            return of_a_trainer
        batch, rates = self.divider.largest(workload.example, 1), self.costs.hardware.nominal
        growth = batch.elements() / (workload.elements or 1)
        parts = choose_parts(workload.record, batch.size, growth, workload.mesh.stages, rates)
        return parts if parts > 1 else of_a_trainer

    def _scales(self, workload: Workload, problem: Problem, parts: Sequence[Microbatch]) -> list[float]:
        """Those of the replica that has the most to do."""
        sizes = [part.elements() for part in parts]
        if len(sizes) != workload.microbatches or not ordering.are_uneven(sizes) or self.settings.deterministic:
            return []
        shares = ordering.shares(sizes, [problem.microbatches] * problem.replicas)
        busiest = max(([sizes[index] for index in share] for share in shares), key=sum)
        return ordering.scales(busiest + [min(sizes)] * (problem.microbatches - len(busiest)), workload.elements)

    def solve(self, problem: Problem) -> Decision:
        return self._ask(PlanRequest(self.number, problem))

    @progress.doing("planning")
    def _ask(self, request: PlanRequest) -> Decision:
        return self._world.from_main("planning", Decision, lambda: self._world.agent.plan(request))

    def announce(self, blueprint: Blueprint) -> None:
        """Tell the coordinator that all ranks now run this plan."""
        if self._world.rank == 0:
            decision, names = blueprint.decision, (all_names(self.anatomy), aliases(self.anatomy))
            problem = replace(self.problem(blueprint, decision.pins, decision.times), drained=decision.drained)
            self._world.agent.tell("adopted", Adoption(self.number, problem, decision, *names, self.settings.rebalance))

    # Changes

    def retimed(self, old: Blueprint, samples: Sequence[Sequence[Sample]]) -> tuple[Blueprint, Blueprint | None]:
        """The same placement at a trial's times, and a fresh plan unless it would move layers for an unsure gain."""
        counted = self.problem(old, old.decision.pins, Times())
        speeds = [rank.speed for rank in counted.ranks]
        problem = counted.timed(calibrated(counted.calls, samples, speeds)) if samples else counted
        staying = self.solve(replace(problem, pins=old.plan.placement))
        staying.pins, staying.plan.reasons = problem.pins, old.plan.reasons
        if len(problem.pins) < len(old.plan.placement):
            fresh = self.solve(problem)
            gains = fresh.plan.fits and fresh.plan.seconds < (1 - MARGIN) * staying.plan.seconds
            if gains and samples and fresh.plan.placement != old.plan.placement:
                gains = is_convincing(counted, samples, staying.plan, fresh.plan)
            fresh.provisional = staying.provisional = bool(samples)
            if gains or fresh.plan.placement == old.plan.placement:
                return replace(old, decision=staying), replace(old, decision=fresh)
        return replace(old, decision=staying), None

    def resized(self, old: Blueprint, example: object, microbatches: int) -> Blueprint:
        """For other sizes, with the layers where they are."""
        draft = replace(old, example=example, microbatches=microbatches, recordings=())
        return self._revised(self.recorded_again(draft), Change(), Times())

    def grown(self, old: Blueprint, example: object) -> Blueprint:
        """For a batch that has outgrown the plan. The next may be larger still, so it gets what room comes cheap."""
        new = self.resized(old, example, old.microbatches)
        power = math.log(_activations(new.record) / _activations(old.record), max(new.elements / old.elements, 1.01))
        for factor, cost in HEADROOMS.items():
            with contextlib.suppress(PlacementError):
                headroom = Headroom(factor, factor ** min(max(power, 1), 2))  # attention may grow with the square
                roomy = self._revised(replace(new, headroom=headroom), Change(), Times())
                if roomy.plan.seconds <= (1 + cost) * new.plan.seconds:
                    return roomy
        return new

    def changed(self, old: Blueprint, change: Change) -> Blueprint:
        draft = self.opened_for(replace(old, pinned=old.pinned.union(change.pins), headroom=Headroom()), change.pins)
        if draft.record is not old.record:  # the recordings were made with fewer layers opened
            draft = replace(draft, recordings=())
        return self._revised(draft, change, old.decision.times)

    def following(self, old: Blueprint, record: Record, elements: int) -> Blueprint:
        """For a new recording of the function. The layers stay where they are if they can."""
        draft = replace(old, record=record, elements=elements, headroom=Headroom())
        try:
            return self._revised(draft, Change(), old.decision.times)
        except PlacementError:
            problem = replace(self.problem(draft, old.decision.pins, old.decision.times), drained=old.decision.drained)
            decision = self.solve(problem)
            check_fits(problem, decision.plan)
            return replace(draft, decision=decision)

    def _revised(self, draft: Blueprint, change: Change, times: Times) -> Blueprint:
        problem = replace(self.problem(draft, draft.decision.pins, times), drained=draft.decision.drained)
        placement, rank = {}, 0
        for unit in problem.units():
            known = inherited(unit, draft.plan.placement)
            rank = placement[unit] = rank if known is None else known
        request = PlanRequest(self.number, problem, placement, change, draft.plan.policy, draft.plan.number)
        return replace(draft, decision=self._ask(request))

    def with_standby(self, old: Blueprint, pins: Mapping[str, int]) -> Blueprint:
        """Keep the unchanging weights of the pinned units on those ranks, and where they are now."""
        trained = {id(p) for optimizer in self._weights.optimizers for p in parameters_of(optimizer)}
        standby = dict(old.standby) if pins else {}
        for unit, rank in unit_pins(pins, list(old.plan.placement)).items():
            for index in old.record.uses[unit]:
                tensor = self.anatomy.states[index].tensor
                if index not in old.written and not (tensor.requires_grad and id(tensor) in trained):
                    standby[index] = standby.get(index, frozenset()) | {rank, old.plan.placement[unit]}
        return replace(old, standby=standby)
