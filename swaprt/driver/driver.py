"""The order of a pipeline's calls, and the one place where the plan in force is replaced."""

from __future__ import annotations

import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from swaprt.checkpoint.format import Position
from swaprt.comm.failures import over_budget_as_out_of_memory
from swaprt.control.messages import Move, Order
from swaprt.driver import calibration, opening
from swaprt.driver.adapting import Adapter
from swaprt.driver.checking import Checker
from swaprt.driver.deploy import deploy
from swaprt.driver.opening import Opening
from swaprt.driver.planner import Planner
from swaprt.driver.situations import Situations
from swaprt.driver.trial import time_layers
from swaprt.errors import ControlError, LinkError, PlacementError, SplitError, UsageError
from swaprt.model import randomness
from swaprt.model.findings import Findings
from swaprt.plan.groups import inherited
from swaprt.plan.plan import Plan
from swaprt.plan.problem import Times
from swaprt.plan.revise import Change, Decision
from swaprt.runtime import microbatches
from swaprt.runtime.deployment import Blueprint
from swaprt.runtime.executor import Call
from swaprt.runtime.joining import join
from swaprt.runtime.microbatches import Microbatch, Microbatches
from swaprt.runtime.results import Collector, Losses, Outputs
from swaprt.runtime.runner import Outcome, Runner
from swaprt.runtime.telemetry import Telemetry
from swaprt.runtime.trace import Trace
from swaprt.signatures import BatchFunction, Function
from swaprt.weights.store import Weights


class Driver:
    """Every rank calls each method."""

    def __init__(self, planner: Planner, weights: Weights, situations: Situations, first: Blueprint) -> None:
        self._planner, self._weights, self._situations = planner, weights, situations
        self._world, self._anatomy, self._settings = weights.world, weights.anatomy, planner.settings
        self.number = planner.number
        self.runner = Runner(self._world, self._anatomy, weights)
        self._adapter = Adapter(weakref.proxy(self), planner, situations)
        self.trace: Trace | None = None
        self._digests, self._telemetry = microbatches.Digests(self._world.device), Telemetry(self._world)
        self._warned = False
        example = microbatches.split(first.example, first.microbatches)[0]
        first = first.with_recording(situations.file(first.record, planner.function, planner.training, example))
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

    # Changes of plan

    def swap_in(self, blueprint: Blueprint) -> int:
        """Returns the bytes moved. If it raises, the old deployment stays."""
        old = self.blueprint
        self.deployment, moved = deploy(blueprint, old, self._planner.costs, self._weights)
        if blueprint.decision is not old.decision:
            self._planner.announce(blueprint)
        return moved

    def calibrate(self) -> None:
        """Plan again with measured times, and move if that gains."""
        planner, costs = self._planner, self._planner.costs
        if self.plan.swaps:  # a trial would time the swapping too, so only the swap tier is measured
            found = self._world.gather("timing the swap tier", float | None, self._weights.memory.bandwidth)
            costs.swap_bandwidth, times = min(filter(None, found)), Times()
        else:
            first, count = (
                microbatches.split(self.blueprint.example, self.blueprint.microbatches)[0],
                calibration.MICROBATCHES * self.plan.replicas,
            )
            program = self.deployment.program(self.blueprint.recordings[0].number)
            call = Call(
                planner.function, planner.training, [first] * count, [program] * count, (self.position.seed, 0, 0)
            )
            rounds = self._adapter.persist(
                call, lambda call: time_layers(self.runner, self._weights, self.deployment, call)
            )
            blueprint = self.blueprint
            problem = planner.problem(blueprint, {}, Times())
            costs.allocation_seconds = calibration.allocation_seconds(blueprint.record, problem.weights, rounds)
            speeds = [rank.speed for rank in costs.ranks]
            times = calibration.calibrated(blueprint.record, calibration.later_samples(rounds), speeds)
        staying, better = planner.retimed(self.blueprint, times)
        if better is None or _refusal(lambda: self.swap_in(better)):  # there may be no room to move
            self.swap_in(staying)

    def resize(self, example: object, count: int) -> None:
        with over_budget_as_out_of_memory():
            self.swap_in(self._planner.resized(self.blueprint, example, count))

    def keep_ready(self, pins: Mapping[str, int]) -> None:
        self.swap_in(self._planner.with_standby(self.blueprint, pins))

    def change(self, change: Change, ready: Decision | None = None) -> Move:
        """Carry out `change`, for which the coordinator may have a decision `ready`."""
        start, old = time.perf_counter(), self.blueprint
        new = self._planner.changed(old, change) if ready is None else replace(old, decision=ready)
        size, moved = self.swap_in(new), {}
        for unit, rank in new.plan.placement.items():
            if (source := inherited(unit, old.plan.placement)) is not None and source != rank:
                moved[unit] = source, rank
        before = new.decision.seconds_before or old.plan.seconds
        return Move(moved, size, time.perf_counter() - start, before, new.plan.seconds, new.plan.placement)

    def _obey(self, order: Order) -> None:
        """Whatever happens, the order is answered, and training goes on."""
        agent, is_main = self._world.agent, self._world.rank == 0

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

    # Calls on a batch

    def _loss_fn(self, name: str) -> BatchFunction:
        if self._settings.loss_fn is None:
            raise UsageError(f"{name} needs a loss function. Pass loss_fn to Pipeline, or call pipe(...) for outputs.")
        return self._settings.loss_fn

    def loss(self, name: str, batch: object, training: bool, scale: Callable[[], float] = lambda: 1.0) -> Any:
        settings = self._settings
        with self._open(name, self._loss_fn(name), batch, training, settings.loss_weight, scale) as (call, shares):
            if settings.loss_weight is None and not self._warned:
                self._warned = microbatches.warn_of_uneven_labels(batch, call.microbatches)
            losses = Losses(self._world.device, shares, scale(), settings.scaler, training)
            outcome = self._run(call, losses)
            return losses.combine(outcome.summaries, outcome.loss_sums)

    def check(self, batch: object) -> float:
        name = "pipe.check()"
        with self._open(name, self._loss_fn(name), batch, True, self._settings.loss_weight) as (call, shares):
            checker = Checker(self.runner, self._weights, shares)
            return self._adapter.persist(call, lambda call: checker.run(self.deployment, call))

    def outputs(self, name: str, function: BatchFunction, batch: object, target: int | None) -> Any:
        with self._open(name, function, batch, training=False, loss_weight=None) as (call, _):
            sizes = [microbatch.size for microbatch in call.microbatches]
            outputs = Outputs({name for program in call.programs for name in program.record.caches}, sizes)
            summaries = self._run(call, outputs).summaries
            parts = outputs.deliver(self._world, summaries, range(self._world.size) if target is None else [target])
            growing = self._adapter.batch_axes(call) if any(summary.ambiguous for summary in summaries) else ()
            return join(parts, sizes, growing) if parts else None

    @contextlib.contextmanager
    def _open(
        self,
        name: str,
        function: BatchFunction,
        batch: object,
        training: bool,
        loss_weight: Function | None,
        scale: Callable[[], float] = lambda: 1.0,
    ) -> Iterator[tuple[Call, list[float]]]:
        """Agree on the call, carry out any order, and record what is new. Yields each microbatch's share too."""
        world, parts, shares, kinds = self._world, list[Microbatch](), list[float](), list[Microbatch]()

        def note() -> Opening:
            self._anatomy.check_unchanged()
            parts.extend(microbatches.split(batch, self.blueprint.microbatches))
            if training and max(len(parts), world.size) > 1:
                microbatches.refuse_graphs(batch)
            shares.extend(microbatches.weigh(parts, loss_weight))
            kinds.extend(parts if isinstance(batch, Microbatches) else parts[:1])
            known = [self.deployment.numbers.get(key) for key in self._situations.of(function, training, kinds)]
            if world.size == 1:
                return Opening(0, 0, scale(), known, world.agent.take_order(self.number))
            modes = hash(self._situations.modes())
            return Opening(self._digests(batch), modes, scale(), known, world.agent.take_order(self.number))

        with contextlib.ExitStack() as stack:
            try:
                openings = stack.enter_context(world.call(name, Opening, note, self.number))
            except Exception:
                world.agent.put_order_back()
                self._digests.forget()
                raise
            stack.enter_context(torch.inference_mode(False))
            if openings[0].order is not None:
                self._obey(openings[0].order)
            opening.compare(openings, name, self.position.step)
            if function is self._planner.function and training == self._planner.training:
                self._fit(batch, parts)
            programs = self._adapter.programs(function, training, kinds, opening.common_recordings(openings))
            stream = self.position.seed, self.position.step, 0 if training else self.position.calls + 1
            with torch.set_grad_enabled(training):
                yield Call(function, training, parts, programs * (len(parts) // len(programs)), stream), shares

    def _fit(self, batch: object, parts: Sequence[Microbatch]) -> None:
        """Plan again if these microbatches could outgrow the plan. Attention grows with the square of a length."""
        largest = max(parts, key=Microbatch.elements)
        growth = largest.elements() / self.blueprint.elements
        for rank in self.plan.ranks if growth > 1.02 else ():
            if rank.swapping or (rank.peak_bytes - rank.resident_bytes) * growth**2 > rank.budget - rank.resident_bytes:
                example = Microbatches([largest.build()]) if isinstance(batch, Microbatches) else batch
                self.resize(example, self.blueprint.microbatches)
                return

    def run(self, call: Call, collector: Collector, timed: Collection[int] = (), trace: Trace | None = None) -> Outcome:
        """A call that is refused leaves no gradient where there was none."""
        runner = self.runner
        fresh = self._weights.without_gradients() if call.training else []
        earlier = len(fresh) < sum(1 for _ in self._weights.local_parameters())

        def attempt(call: Call) -> Outcome:
            collector.reset()
            return runner.run(self.deployment, call, collector, timed, trace)

        def start_over() -> bool:
            if possible := not any(self._world.exchange("looking for earlier gradients", bool, earlier)):
                for state in self._weights.local_parameters():
                    state.tensor.grad = None
            return possible

        try:
            outcome = self._adapter.persist(call, attempt, start_over if call.training else lambda: True)
            if runner.noted != Findings():
                noted, runner.noted = runner.noted, Findings()
                self._adapter.take_note(outcome.execution.call, noted)
        except (SplitError, PlacementError, UsageError):
            for state in fresh:
                state.tensor.grad = None
            raise
        return outcome

    def _run(self, call: Call, collector: Collector) -> Outcome:
        planned, count = call.training == self._planner.training, len(self.deployment.share(len(call.microbatches)))
        timed = (count // 2,) if planned and self._telemetry.begin_step() else ()
        outcome = self.run(call, collector, timed, self.trace)
        execution, (step, calls, seed) = outcome.execution, self.position
        self.position = Position(step + 1, 0, seed) if call.training else Position(step, calls + 1, seed)
        if planned:
            laps = [lap for own in execution.laps.values() for lap in own]
            samples = sum(microbatch.size for microbatch in call.microbatches)
            self._telemetry.end_step(self.position.step or self.position.calls, samples, count, laps, self.plan.number)
        if self.trace is not None and execution.spans is not None:
            trace, self.trace = self.trace, None
            if not trace.add(step, execution.timetable, execution.first, execution.spans):
                self.trace = trace
        return outcome


def _refusal(work: Callable[[], object]) -> Exception | None:
    """For work that raises on all ranks or on none. Each rank may have its own class of error, so all are caught."""
    try:
        work()
    except LinkError:
        raise
    except Exception as error:
        return error
    return None
