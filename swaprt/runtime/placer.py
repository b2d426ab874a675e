"""Gets plans from the coordinator and puts them into effect: the first one, and every change after it."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from swaprt import tree
from swaprt.control.messages import Adoption, Move, PlanRequest
from swaprt.errors import PlacementError, SwaprtError, TooFewLayersError, UsageError
from swaprt.plan.groups import inherited
from swaprt.plan.plan import Plan
from swaprt.plan.pricing import holders
from swaprt.plan.problem import Problem, Times, Weight, ancestors
from swaprt.plan.revise import Change, Decision, layers_to_open, unit_pins
from swaprt.plan.search import MARGIN, check_fits
from swaprt.runtime import calibration
from swaprt.runtime.costs import Costs, choose_microbatches
from swaprt.runtime.microbatches import Microbatches, Piece, batch_size, split
from swaprt.runtime.programs import Function, Program, Programs
from swaprt.runtime.residence import Homes
from swaprt.runtime.settings import aliases, all_names
from swaprt.sizes import format_bytes
from swaprt.split.anatomy import why_sealed
from swaprt.split.record import Record

# Opening a layer must gain this much, since it makes replay slower and the plan harder to read.
OPENING_GAIN, OPENING_SECONDS = 0.04, 0.002
OPENING_ROUNDS = 4


class Placer:
    """Every rank calls each method. The function given here, on the example, is the one that plans are made for."""

    def __init__(self, number: int, programs: Programs, costs: Costs, function: Function, example: Any) -> None:
        self.number, self.programs, self.costs = number, programs, costs
        self.world, self.anatomy, self.settings = programs.world, programs.anatomy, costs.settings
        self.function, self.example = function, example
        self.training = self.settings.loss_fn is not None
        self.stages = len(costs.ranks)
        self.standby: dict[int, set[int]] = {}  # by state: ranks that keep it although they do not use it
        self.version = 0  # grows whenever a program's stages may have changed
        self.microbatches = 1
        self._planned: tuple[Record | None, int] = None, 0  # the elements of the microbatch in that record
        self.record: Record
        self.decision: Decision

    @property
    def plan(self) -> Plan:
        return self.decision.plan

    def _record(self, opened: set[str], microbatches: int) -> Record:
        return self.programs.record(self.function, split(self.example, microbatches)[0], self.training, opened)

    def _problem(self, record: Record, pins: Mapping[str, int], times: Times) -> Problem:
        written = self.programs.written | set(record.written)
        problem = self.costs.problem(record, self.microbatches, self.training, written).timed(times)
        divisible = not isinstance(self.example, Microbatches) and self.microbatches < batch_size(self.example)
        return replace(problem, pins=unit_pins(pins, problem.units()), divisible=divisible)

    def _ask(self, request: PlanRequest) -> Decision:
        world = self.world
        return msgspec.convert(world.from_main(lambda: msgspec.to_builtins(world.agent.plan(request))), Decision)

    def _record_for(self, pins: Mapping[str, int], record: Record) -> Record:
        """A record in which each pin names whole units."""
        while opening := layers_to_open(pins, list(record.uses)) - {"", *record.opened}:
            for name in sorted(opening):
                if why := why_sealed(self.anatomy.named[name]):
                    raise PlacementError(f"{name} {why}, so it runs as a whole. Place it instead of its parts.")
            record = self._record({*record.opened, *opening}, self.microbatches)
        return record

    # The first plan

    def first_plan(self, pins: dict[str, int]) -> None:
        settings, size = self.settings, batch_size(self.example)
        self.programs.pinned = set(pins)
        named = self.anatomy.named
        opened = {
            outer for name in pins.keys() & named for outer in ancestors(name)[:-1] if not why_sealed(named[outer])
        }
        automatic = settings.microbatches == "auto" and not isinstance(self.example, Microbatches)
        if automatic:
            self.microbatches = min(size, settings.replicas * (4 * self.stages if self.stages > 1 else 1))
        else:
            self.microbatches = len(self.example) if settings.microbatches == "auto" else int(settings.microbatches)
        record = self._record_for(pins, self._record(opened, self.microbatches))
        if automatic and self.stages > 1:
            recorded = -(-size // self.microbatches)
            rates = self.costs.hardware.nominal
            self.microbatches = choose_microbatches(record, recorded, size, self.stages, settings.replicas, rates)
            if -(-size // self.microbatches) != recorded:
                record = self._record(set(record.opened), self.microbatches)
        record, decision = self._plan_with_enough_layers(record, pins)
        while automatic and _short_of_activations(decision.plan) and self.microbatches < size:
            self.microbatches = min(size, 2 * self.microbatches)
            record, decision = self._plan_with_enough_layers(self._record(set(record.opened), self.microbatches), pins)
        self.record, self.decision = self._open_for_balance(record, decision, pins)
        check_fits(self._problem(self.record, pins, Times()), self.plan)

    def _openable(self, record: Record, names: Any) -> list[str]:
        candidates = set(record.layers).difference(record.follows, record.checkpointed)
        modules = {name: self.anatomy.named[name] for name in names if name in candidates}
        return [
            name for name, module in modules.items() if any(True for _ in module.children()) and not why_sealed(module)
        ]

    def _plan_with_enough_layers(self, record: Record, pins: dict[str, int]) -> tuple[Record, Decision]:
        while True:
            try:
                return record, self._ask(PlanRequest(self.number, self._problem(record, pins, Times())))
            except TooFewLayersError:
                if not (names := self._openable(record, record.layers)):
                    raise
            record = self._record({*record.opened, *names}, self.microbatches)

    def _open_for_balance(self, record: Record, decision: Decision, pins: dict[str, int]) -> tuple[Record, Decision]:
        best, tried = (record, decision), set(pins)
        for _ in range(OPENING_ROUNDS if self.stages > 1 else 0):
            names = [n for n in self._coarse(record, decision.plan) if n not in tried and inherited(n, pins) is None]
            if not names:
                break
            tried.update(names)
            record = self._record({*record.opened, *names}, self.microbatches)
            try:
                decision = self._ask(PlanRequest(self.number, self._problem(record, pins, Times())))
            except PlacementError:  # opened, the layer does something that rules out cuts
                break
            old, new = best[1].plan, decision.plan
            # Opening shifts some cost between neighbours. That is no gain unless a cut goes through the layer.
            used = any(_is_cut(name, new) for name in set(record.opened) - set(best[0].opened))
            seconds = new.seconds + max(OPENING_GAIN * old.seconds, OPENING_SECONDS) if used else math.inf
            if (_lacking(new), seconds) < (_lacking(old), old.seconds):
                best = record, decision
            elif not any(self._dominates(decision, name) for name in self._openable(record, record.layers)):
                break
        return best

    def _dominates(self, decision: Decision, name: str) -> bool:
        return any(set(stage.layers) == {name} for stage in decision.plan.stages if stage.rank == _worst(decision.plan))

    def _coarse(self, record: Record, plan: Plan) -> list[str]:
        """The layers at the edges of the most loaded rank, if evening out the load could gain enough."""
        busy = [rank.busy for rank in plan.ranks]
        spare = (max(busy) - sum(busy) / len(busy)) * plan.step_seconds
        if plan.fits and spare < max(OPENING_GAIN * plan.seconds, OPENING_SECONDS):
            return []
        edges = []
        for stage in plan.stages:
            if stage.rank == _worst(plan):
                whole = self._openable(record, stage.layers)
                edges += whole[:1] * (stage is not plan.stages[0]) + whole[-1:] * (stage is not plan.stages[-1])
        return list(dict.fromkeys(edges))

    # Putting a plan into effect

    def adopt(self, record: Record, decision: Decision, situation: Any = None) -> int:
        """Returns the bytes moved. If a rank cannot take its part, this raises and the old plan stays."""
        programs, old = self.programs, (self.record, self.decision)
        moved = [
            (base + old[1].plan.placement[name], base + rank, name)
            for name in old[0].layers
            if self.version
            and (rank := inherited(name, decision.plan.placement)) not in (None, old[1].plan.placement[name])
            for base in range(0, self.world.size, self.stages)
        ]
        known, opened = programs.known, programs.opened
        self.record, self.decision = record, decision
        programs.written |= set(record.written)
        if record is not old[0] or situation is not None:  # the others were recorded with fewer layers opened
            programs.known, programs.opened = {}, set(record.opened)
        if situation is not None:
            programs.add(situation, record, self.training)
        try:
            size = self.settle(moved)
        except (PlacementError, UsageError):
            (self.record, self.decision), programs.known, programs.opened = old, known, opened
            if situation is None:
                self.settle()
            raise
        if self.world.rank == 0:
            problem = replace(self._problem(record, decision.pins, decision.times), drained=decision.drained)
            names = all_names(self.anatomy), aliases(self.anatomy)
            adoption = Adoption(self.number, problem, decision, *names, self.settings.rebalance)
            self.world.agent.tell("adopted", adoption)
        return size

    def settle(self, moved: Any = ()) -> int:
        """Bind every program to the placement, and bring each weight to the ranks that need it."""
        programs, placement = self.programs, self.plan.placement
        problem = self._problem(self.record, {}, Times())
        needs = holders(problem, placement)
        owners = {index: min(ranks) for index, ranks in needs.items()}
        everywhere = set(self.record.everywhere)
        for program in programs.known.values():
            programs.bind(program, self._problem_of(program), placement, owners)
            everywhere.update(program.record.everywhere)
            for index, ranks in program.needs.items():
                needs.setdefault(index, set()).update(ranks)
        if programs.written and self.settings.replicas > 1:
            name = self.anatomy.states[min(programs.written)].name
            raise UsageError(
                f"The model updates {name} as it runs, and replicas would each see different microbatches. "
                "Use replicas=1, or put that layer in eval mode."
            )
        homes: Homes = []
        for state, present in zip(self.anatomy.states, programs.residence.homes, strict=True):
            ranks = needs.get(state.index, set()) | self.standby.get(state.index, set())
            if state.index in everywhere and state.index not in programs.written:
                ranks = set(range(self.stages))
            ranks = ranks or {min(present, default=0) % self.stages}
            homes.append(frozenset(base + rank for base in range(0, self.world.size, self.stages) for rank in ranks))
        if self.version:
            self._check_room(homes, problem.weights)
        if self.plan.swaps or programs.residence.memory.swapper is not None:
            relief = self.plan.ranks[self.world.rank % self.stages].relief
            self.world.together(
                lambda: programs.residence.memory.prepare(relief, [w.pageable for w in problem.weights])
            )
        self.version += 1
        self.world.transport.warm(  # before the weights come, since a link needs memory too
            (base + one.rank, base + other.rank)
            for program in programs.known.values()
            for one, other in itertools.pairwise(program.stages)
            for base in range(0, self.world.size, self.stages)
        )
        for state in self.anatomy.parameters if self.training else ():
            if len(homes[state.index]) > 1 and state.tensor.requires_grad:
                self.world.transport.form_team(tuple(sorted(homes[state.index])))
        return programs.residence.move(homes, moved)

    def _problem_of(self, program: Program) -> Problem:
        problem = self.costs.problem(program.record, self.microbatches, program.training, self.programs.written)
        return problem.timed(self.decision.times)

    def _check_room(self, homes: Homes, weights: list[Weight]) -> None:
        """While layers move, a rank holds both those that arrive and those that leave."""
        for rank, limits in enumerate(self.costs.ranks):
            pairs = list(zip(weights, self.programs.residence.homes, homes, strict=True))
            held = sum(w.size + w.gradient + w.state for w, old, new in pairs if rank in old | new)
            if held > limits.budget and not self.plan.swaps and any(rank in new - old for _, old, new in pairs):
                raise PlacementError(
                    f"Rank {rank} would hold {format_bytes(held)} while the layers move, and its budget is "
                    f"{format_bytes(limits.budget)}. Move layers off it first, or raise memory_budget."
                )

    # Changes

    def calibrate(self, rounds: Sequence[calibration.Round]) -> None:
        record, costs = self.record, self.costs
        weights = self._problem(record, {}, Times()).weights
        costs.allocation_seconds = calibration.allocation_seconds(record, weights, rounds)
        speeds = [rank.speed for rank in costs.ranks]
        self.recalibrate(calibration.calibrated(record, calibration.later_samples(rounds), speeds))

    def recalibrate(self, times: Times) -> None:
        """Plan again with measured times, and move if that gains."""
        problem = self._problem(self.record, self.decision.pins, times)
        decision = self._ask(PlanRequest(self.number, replace(problem, pins=self.plan.placement)))
        decision.pins, decision.plan.reasons = problem.pins, self.plan.reasons
        if len(problem.pins) < len(self.plan.placement):
            fresh = self._ask(PlanRequest(self.number, problem))
            if fresh.plan.placement == self.plan.placement or (
                fresh.plan.fits and fresh.plan.seconds < (1 - MARGIN) * decision.plan.seconds
            ):
                try:
                    self.adopt(self.record, fresh)
                    return
                except PlacementError:
                    pass  # there is no room to move, so the first placement stays
        self.adopt(self.record, decision)

    def fit(self, batch: Any, pieces: list[Piece]) -> None:
        """Plan again if these microbatches could outgrow the plan. Attention grows with the square of a length."""
        if self._planned[0] is not self.record:
            self._planned = self.record, _elements(split(self.example, self.microbatches)[:1])
        growth = _elements(pieces) / self._planned[1]
        if growth > 1.02 and any(
            rank.relief or (rank.peak_bytes - rank.resident_bytes) * growth**2 > rank.budget - rank.resident_bytes
            for rank in self.plan.ranks
        ):
            largest = max(pieces, key=lambda piece: _elements([piece]))
            self.replan(
                Microbatches([largest.build()]) if isinstance(batch, Microbatches) else batch, self.microbatches
            )

    def replan(self, example: Any, microbatches: int) -> None:
        """For other sizes, with the layers where they are."""
        old = self.example, self.microbatches
        self.example, self.microbatches = example, microbatches
        try:
            self._revise(self._record(self.programs.opened, microbatches), Change(), Times())
        except SwaprtError:
            self.example, self.microbatches = old
            raise

    def _revise(self, record: Record, change: Change, times: Times) -> int:
        problem = replace(self._problem(record, self.decision.pins, times), drained=self.decision.drained)
        placement, rank = {}, 0
        for unit in problem.units():
            rank = placement[unit] = rank if (old := inherited(unit, self.plan.placement)) is None else old
        return self.adopt(record, self._ask(PlanRequest(self.number, problem, placement, change, self.plan.policy)))

    def change(self, change: Change, ready: Decision | None = None) -> Move:
        """Carry out `change`, for which the coordinator may have a decision `ready`."""
        start, before = time.perf_counter(), self.plan
        if ready is None:
            self.programs.pinned |= set(change.pins)
            size = self._revise(self._record_for(change.pins, self.record), change, self.decision.times)
        else:
            size = self.adopt(self.record, ready)
        old_ranks = {unit: inherited(unit, before.placement) for unit in self.plan.placement}
        moved = {
            u: (old, self.plan.placement[u])
            for u, old in old_ranks.items()
            if old is not None and old != self.plan.placement[u]
        }
        seconds = self.decision.seconds_before or before.seconds
        return Move(moved, size, time.perf_counter() - start, seconds, self.plan.seconds, self.plan.placement)

    def changed_attributes(self) -> dict[str, Any]:
        """The counters and flags that runs change and that this rank has the true values of, by module."""
        rank = self.world.rank
        changed: dict[str, Any] = {}
        records = [self.record, *(program.record for program in self.programs.known.values())]
        for record in records:
            for name in set(record.layers) - set(record.recomputable) - set(record.follows):
                if inherited(name, self.plan.placement) == rank:
                    changed[name] = self.programs.residence.attributes(name, record.assigned)
            for module, attribute, _ in record.counters if rank == 0 else ():
                changed.setdefault(module, {})["", attribute] = getattr(self.anatomy.named[module], attribute)
        return {name: attributes for name, attributes in changed.items() if attributes}

    def keep_ready(self, pins: Mapping[str, int]) -> None:
        """Copy the weights of the pinned units to those ranks, and keep them there and where they are now."""
        trained = {id(p) for o in self.settings.optimizers for group in o.param_groups for p in group["params"]}
        old = {index: set(ranks) for index, ranks in self.standby.items()}
        for unit, rank in unit_pins(pins, list(self.plan.placement)).items():
            for index in self.record.uses[unit]:
                tensor = self.anatomy.states[index].tensor
                if index not in self.programs.written and not (tensor.requires_grad and id(tensor) in trained):
                    self.standby.setdefault(index, set()).update((rank, self.plan.placement[unit]))
        if not pins:
            self.standby = {}
        try:
            self.settle()
        except PlacementError:
            self.standby = old
            raise


def _short_of_activations(plan: Plan) -> bool:
    return not plan.fits or any(rank.relief and (rank.relief.swap or rank.relief.recompute) for rank in plan.ranks)


def _elements(pieces: list[Piece]) -> int:
    return max(sum(t.numel() for t in tree.tensors(piece.leaves)) for piece in pieces) or 1


def _is_cut(layer: str, plan: Plan) -> bool:
    return len({rank for unit, rank in plan.placement.items() if layer in ancestors(unit)}) > 1


def _worst(plan: Plan) -> int:
    return max(plan.ranks, key=lambda rank: (max(0, rank.peak_bytes - rank.budget), rank.busy)).rank


def _lacking(plan: Plan) -> int:
    return max(0, *(rank.peak_bytes - rank.budget for rank in plan.ranks))
