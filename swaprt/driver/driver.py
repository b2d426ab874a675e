"""The one place where the plan in force is replaced, at the script's wish or the coordinator's."""

from __future__ import annotations

import math
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch.optim import Optimizer

from swaprt.checkpoint.format import Position
from swaprt.comm.failures import over_budget_as_out_of_memory
from swaprt.control.messages import Move, Order
from swaprt.driver import calibration
from swaprt.driver.adapting import Adapter
from swaprt.driver.cache_keys import CacheKeys
from swaprt.driver.deploy import deploy
from swaprt.driver.first_plan import plan_afresh
from swaprt.driver.planner import Planner
from swaprt.driver.replicating import plan_for_survivors
from swaprt.driver.trial import time_layers
from swaprt.errors import ControlError, LinkError, OverBudgetError, PlacementError, UsageError
from swaprt.model import randomness
from swaprt.plan.groups import inherited
from swaprt.plan.mesh import Mesh
from swaprt.plan.plan import Plan
from swaprt.plan.problem import Host, Times
from swaprt.plan.revise import Change, Decision
from swaprt.profiler.optimizers import Traits, needs_closure, study
from swaprt.runtime import microbatches
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Blueprint
from swaprt.runtime.microbatches import Microbatch, Microbatches
from swaprt.runtime.runner import Runner
from swaprt.runtime.trace import Trace
from swaprt.state.findings import Findings
from swaprt.state.side_state import SideState
from swaprt.support import progress, tree
from swaprt.support.signatures import BatchFunction
from swaprt.weights import sharding
from swaprt.weights.average import MovingAverage
from swaprt.weights.optimizers import inseparable
from swaprt.weights.shares import Shares
from swaprt.weights.store import Weights


class Driver:
    """Every rank calls each method."""

    def __init__(self, planner: Planner, weights: Weights, cache_keys: CacheKeys, first: Blueprint) -> None:
        self.planner, self._weights, self.cache_keys = planner, weights, cache_keys
        self._world, self._anatomy, self._settings = weights.world, weights.anatomy, planner.settings
        self.number = planner.number
        self.runner = Runner(self._world, self._anatomy, weights)
        self.adapter = Adapter(weakref.proxy(self), planner, cache_keys)
        self.trace: Trace | None = None
        self._too_large = math.inf  # elements of a microbatch for which no plan was found
        self._proven: dict[tuple[int, int], int] = {}  # by plan and count: elements of one that fits
        example = planner.divider.largest(first.example, first.microbatches)
        first = first.with_recording(cache_keys.file(first.record, planner.function, planner.training, example))
        self.deployment, _ = deploy(first, None, planner.costs, weights)
        planner.announce(first)
        for program in self.deployment.programs.values():
            program.check_hooks(self._anatomy)
        self.position = Position(0, 0, self._world.from_main("drawing a seed", int, randomness.draw_seed))

    @property
    def blueprint(self) -> Blueprint:
        return self.deployment.blueprint

    @property
    def plan(self) -> Plan:
        return self.deployment.plan

    def side_state(self, function: BatchFunction) -> SideState:
        return self.planner.side_state(function, self.blueprint.mesh.replicas > 1)

    # Changes of plan

    def finish_steps(self) -> None:
        """Before a recording or a move, which must find no graph and no partial gradient."""
        self._world.finish_steps()

    def swap_in(self, blueprint: Blueprint) -> int:
        """Returns the bytes moved. If it raises, the old deployment stays."""
        old = self.blueprint
        self.deployment, moved = deploy(blueprint, old, self.planner.costs, self._weights)
        if blueprint.decision is not old.decision:
            self.planner.announce(blueprint)
        return moved

    def call_on_the_example(self) -> Call:
        planner, parts = self.planner, microbatches.split(self.blueprint.example, self.blueprint.microbatches)
        programs = [self.deployment.program(self.blueprint.recordings[-1].number)] * len(parts)
        stream, side = (self.position.seed, 0, 0), self.side_state(planner.function)
        return Call(planner.function, planner.training, parts, programs, stream, rules=self._settings.reduce, side=side)

    @progress.doing("timing the layers")
    def calibrate(self) -> None:
        """Plan again with measured times, and move if that gains."""
        planner, costs = self.planner, self.planner.costs
        if self.plan.swaps:  # a trial would time the swapping too, so only the swap tier is measured
            found = self._world.gather("timing the swap tier", float | None, self._weights.memory.bandwidth)
            # The ranks were timed together, so the host's limit is in their rates.
            host = replace(costs.host, bandwidth=Host.bandwidth)
            planner.costs, samples = replace(costs, swap_bandwidth=min(filter(None, found)), host=host), []
        else:
            call, count = self.call_on_the_example(), calibration.microbatches(self.plan) * self.plan.replicas
            largest = planner.divider.largest(self.blueprint.example, self.blueprint.microbatches)
            call = replace(call, microbatches=[largest] * count, programs=call.programs[:1] * count)
            has_loss = self._settings.loss_fn is not None
            followed = has_loss and self._settings.rebalance  # the script's own calls are not timed
            rounds = self.adapter.persist(
                call, lambda call: time_layers(self.runner, self._weights, self.deployment, call, has_loss, followed)
            )
            blueprint = self.blueprint
            problem = planner.problem(blueprint, {}, Times())
            seconds = calibration.allocation_seconds(blueprint.record, problem.weights, rounds)
            planner.costs = replace(costs, allocation_seconds=seconds)
            samples = calibration.later_samples(rounds)
        staying, better = planner.retimed(self.blueprint, samples)
        if better is None or _refusal(lambda: self.swap_in(better)):  # there may be no room to move
            self.swap_in(staying)

    def resize(self, example: object, count: int) -> None:
        with over_budget_as_out_of_memory():
            self.swap_in(self.planner.resized(self.blueprint, example, count))

    def add_average(self) -> MovingAverage:
        """With no values yet. The plan makes room for them."""
        trainable = [state.tensor for state in self._anatomy.parameters if state.tensor.requires_grad]
        if not trainable:
            raise UsageError("No weight requires a gradient, so there is nothing to average.")
        holder, optimizers = MovingAverage(trainable), self._weights.optimizers
        sizes = {
            tree.dtype_name(t.dtype): float(torch.promote_types(t.dtype, torch.float32).itemsize) for t in trainable
        }
        optimizers.add(holder, Traits([sizes], separable=True, streamable=True), lasting=False)
        try:
            self.swap_in(self.planner.changed(self.blueprint, Change()))
        except PlacementError:
            optimizers.truncate(len(optimizers.entries) - 1)
            raise
        return holder

    def adopt(self, optimizer: Optimizer) -> None:
        """An optimizer of the model's weights that the pipeline was not given. It needs no exchange."""
        settings, size = self._settings, self._world.size
        if settings.master_weights:
            raise UsageError(f"With master_weights, pass this {type(optimizer).__name__} to Pipeline as its optimizer.")
        traits = study(optimizer, self._world.device, self._world.device.asynchronous)
        if (traits.separable is False or needs_closure(optimizer)) and settings.may_split(size):
            raise inseparable(optimizer)
        self._weights.optimizers.add(optimizer, replace(traits, streamable=False, seconds=0.0))
        self._weights.take_over(optimizer)

    def start_over(self, old: Blueprint) -> None:
        """On the ranks that are left."""
        planner, weights = self.planner, self._weights
        self.trace, self._too_large, self._proven, self.runner.noted = None, math.inf, {}, Findings()
        self.adapter = Adapter(weakref.proxy(self), planner, self.cache_keys)
        new = plan_for_survivors(planner, old)
        weights.memory.lift_limit()
        weights.shares = Shares(new.mesh)
        self.deployment, _ = deploy(new, None, planner.costs, weights)
        planner.announce(new)

    def give_up_replicas(self, why: str) -> bool:
        """Become one pipeline, if the replicas were not the script's choice. False if nothing has changed."""
        planner, weights, old = self.planner, self._weights, self.blueprint
        if not self._settings.picks_replicas or old.mesh.replicas == 1:
            return False
        workload = replace(old, mesh=Mesh(old.mesh.size), limits={})
        new = plan_afresh(planner, planner.recorded_again(workload), {})
        sharding.make_whole(weights, weights.shares.optimizers)
        weights.shares = Shares(new.mesh)
        self.swap_in(new)
        if self._world.is_main:
            print(
                f"swaprt: going on without replicas. {why.partition(', and replicas')[0]}.\n{self.plan}",
                file=sys.stderr,
            )
        return True

    def tighten(self, ranks: Sequence[int]) -> bool:
        """Plan for less memory on ranks that have run out of it, with the layers where they are. False if none fits."""
        old, limits = self.blueprint, dict(self.blueprint.limits)
        for own in (self.plan.ranks[old.mesh.place(rank)] for rank in ranks):
            limits[own.rank] = own.peak_bytes - max((own.peak_bytes - own.resident_bytes) // 3, own.peak_bytes // 10)
        return _refusal(lambda: self.swap_in(self.planner.changed(replace(old, limits=limits), Change()))) is None

    def keep_ready(self, pins: Mapping[str, int]) -> None:
        self.swap_in(self.planner.with_standby(self.blueprint, pins))

    def change(self, change: Change, ready: Decision | None = None) -> Move:
        """Carry out `change`, for which the coordinator may have a decision `ready`."""
        start, old = time.perf_counter(), self.blueprint
        new = self.planner.changed(old, change) if ready is None else replace(old, decision=ready)
        self._weights.memory.lift_limit()
        size, moved = self.swap_in(new), {}
        for unit, rank in new.plan.placement.items():
            if (source := inherited(unit, old.plan.placement)) is not None and source != rank:
                moved[unit] = source, rank
        before = new.decision.seconds_before or old.plan.seconds
        return Move(moved, size, time.perf_counter() - start, before, new.plan.seconds, new.plan.placement)

    def obey(self, order: Order) -> None:
        """Whatever happens, the order is answered, and training goes on."""
        agent, is_main = self._world.agent, self._world.is_main
        self.finish_steps()

        def carry_out() -> None:
            ready = order.decision if order.basis == self.plan.number else None
            if order.trace_steps and self.trace is not None:
                raise ControlError("A trace is already being taken. Try again when it is done.")
            if order.trace_steps:
                self.trace = Trace(self._world, order.trace_steps, lambda events: agent.answer(order, events))
                agent.postpone(order)
            elif ready is None and order.change is None:  # the coordinator's own idea, overtaken by another change
                agent.answer(order, None)
            else:
                move = self.change(order.change or Change(), ready)
                agent.answer(order, move)
                if move.moved and is_main:
                    why = f"because {order.reason}" if order.reason else "on request"
                    print(
                        f"swaprt: rebalancing at step {self.position.step}, {why}.\n{move}", file=sys.stderr, flush=True
                    )

        if (error := _refusal(carry_out)) is not None:
            agent.refuse(order, error)

    def fit(self, batch: object, parts: list[Microbatch]) -> list[Microbatch]:
        """The microbatches to run. If these fit under no plan, and their number is not the user's, finer ones may."""
        largest = max(parts, key=Microbatch.elements)
        try:
            if largest.elements() < self._too_large or not self._may_divide(batch, parts):
                if self._could_outgrow(largest):
                    whole = not isinstance(batch, Microbatches) or len(batch) == self.blueprint.microbatches
                    example = batch if whole else Microbatches([largest.build()])
                    with over_budget_as_out_of_memory():
                        self.swap_in(self.planner.grown(self.blueprint, example))
                return parts
        except OverBudgetError:
            if not self._may_divide(batch, parts):
                raise
        return self._divide_finer(batch, parts)

    def _may_divide(self, batch: object, parts: list[Microbatch]) -> bool:
        divider = self.planner.divider
        return divider.may_choose(batch) and parts[0].size > 1 and divider.finest(batch, 2 * len(parts)) > len(parts)

    def _could_outgrow(self, microbatch: Microbatch) -> bool:
        """Attention grows with the square of a length."""
        growth = microbatch.elements() / self.blueprint.elements / self.blueprint.headroom.elements
        return growth > 1.02 and any(
            rank.swapping or (rank.peak_bytes - rank.resident_bytes) * growth**2 > rank.budget - rank.resident_bytes
            for rank in self.plan.ranks
        )

    def _divide_finer(self, batch: object, coarse: list[Microbatch]) -> list[Microbatch]:
        parts, divider = coarse, self.planner.divider
        while True:
            parts = divider.split(batch, divider.finest(batch, 2 * len(parts)))
            try:
                self._plan_for_finer(batch, parts)
                break
            except OverBudgetError:
                if not self._may_divide(batch, parts):
                    raise
        if self._too_large == math.inf and self._world.is_main:
            print(
                f"swaprt: the batch at step {self.position.step} does not fit as {len(coarse)} microbatches, so it is "
                f"divided into {len(parts)}. Other long batches will be too.",
                file=sys.stderr,
                flush=True,
            )
        self._too_large = min(self._too_large, max(map(Microbatch.elements, coarse)))
        return parts

    def _plan_for_finer(self, batch: object, parts: list[Microbatch]) -> None:
        """Other batches keep their number of microbatches, and their plan too if it will do for this one."""
        old, size = self.blueprint, (len(parts), max(map(Microbatch.elements, parts)))
        if size[1] <= self._proven.get((old.plan.number, size[0]), 0):
            return
        with over_budget_as_out_of_memory():
            new = self.planner.resized(old, batch, len(parts))
        if new.plan.swaps or old.plan.swaps or new.plan.policy != old.plan.policy:
            new.plan.microbatches = old.plan.microbatches
            self.swap_in(replace(new, microbatches=old.microbatches))
        self._proven[self.plan.number, size[0]] = size[1]


def _refusal(work: Callable[[], object]) -> Exception | None:
    """For work that raises on all ranks or on none. Each rank may have its own class of error, so all are caught."""
    try:
        work()
    except LinkError:
        raise
    except Exception as error:
        return error
    return None
