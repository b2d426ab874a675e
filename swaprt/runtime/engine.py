"""Runs one call of a pipeline on all ranks: agree on it, execute the actions, and agree on how it went."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import torch
from torch import Tensor

from swaprt.control.messages import Order, Outcome
from swaprt.errors import OutOfStepError, PlacementError, RemoteValueError, SwaprtError, UsageError
from swaprt.plan.problem import Times
from swaprt.plan.revise import Change
from swaprt.runtime import calibration, microbatches, products, randomness, stopwatch
from swaprt.runtime.carried import Carried
from swaprt.runtime.executor import Execution, Task
from swaprt.runtime.failures import is_out_of_memory, over_budget_as_out_of_memory, raise_together, report
from swaprt.runtime.gradients import Sums
from swaprt.runtime.microbatches import Piece
from swaprt.runtime.outsiders import Outsiders
from swaprt.runtime.placer import Placer
from swaprt.runtime.programs import Function, Program
from swaprt.runtime.results import Losses, Outputs, join
from swaprt.runtime.telemetry import Telemetry
from swaprt.runtime.timetable import Timetable, common_stages, make_timetable
from swaprt.runtime.trace import Trace
from swaprt.split.record import NEVER
from swaprt.split.snapshot import untouched

DRAIN_SECONDS = 5.0


@dataclass
class Call:
    function: Function
    training: bool
    pieces: list[Piece]
    programs: list[Program]
    shares: list[float]


class Engine:
    def __init__(self, placer: Placer) -> None:
        self.placer, self.programs, self.world = placer, placer.programs, placer.world
        self.anatomy, self.settings, self.residence = (placer.anatomy, placer.settings, placer.programs.residence)
        self.seed: int = self.world.from_main(randomness.draw_seed)
        self.steps = 0
        self.calls = 0  # without gradients, since the last step
        self.trace: Trace | None = None
        self.outsiders = Outsiders(self.anatomy)
        self._digest = microbatches.Digests(self.world.device)
        self._timetables: dict[Any, Timetable] = {}
        self._warned = False
        self._telemetry = Telemetry(self.world)

    # The calls

    def loss(self, name: str, batch: Any, training: bool, scale: float = 1.0) -> Any:
        if self.settings.loss_fn is None:
            raise UsageError(f"{name} needs a loss function. Pass loss_fn to Pipeline, or call pipe(...) for outputs.")
        with self._begin(name, self.settings.loss_fn, batch, training, weighted=True) as call:
            if self.settings.loss_weight is None and not self._warned:
                self._warned = microbatches.warn_of_uneven_labels(batch, call.pieces)
            device, scaler = self.world.device, self.settings.scaler
            losses, notes, sums = self._complete(call, lambda: Losses(device, call.shares, scale, scaler, training))
            return losses.combine(notes, sums)

    def outputs(self, name: str, function: Function, batch: Any, target: int | None) -> Any:
        with self._begin(name, function, batch, training=False, weighted=False) as call:
            caches = {name for program in call.programs for name in program.record.caches}
            outputs, held, _ = self._complete(call, lambda: Outputs(caches))
            parts = outputs.deliver(self.world, held, range(self.world.size) if target is None else [target])
            return join(parts, [piece.size for piece in call.pieces]) if parts else None

    def calibrate(self) -> None:
        """Time the layers where they now are, in a trial that leaves no trace, and plan again."""
        placer, world = self.placer, self.world
        if placer.plan.swaps:  # a trial would time the swapping too, so only the swap tier is measured
            bandwidths = world.together(self.residence.memory.bandwidth)
            placer.costs.swap_bandwidth = min(bandwidth for bandwidth in bandwidths if bandwidth)
            placer.recalibrate(Times())
            return
        count = calibration.MICROBATCHES * self.settings.replicas
        pieces = microbatches.split(placer.example, placer.microbatches)[:1] * count
        program = next(iter(self.programs.known.values()))
        call = Call(placer.function, placer.training, pieces, [program] * count, [1 / count] * count)
        sink = Losses(world.device, call.shares, 1.0, None, True).finish if placer.training else lambda *_: None
        rounds: list[calibration.Round] = []
        lengths: list[float] = []
        while not calibration.enough(lengths):
            start = time.perf_counter()
            with self._without_trace():
                execution, _, _ = self._execute(call, sink, lambda: (None, None), range(count), None)
            world.device.synchronize()
            samples = [stopwatch.total(laps) for _, laps in sorted(execution.laps.items())]
            reports = world.transport.exchange([time.perf_counter() - start, samples])
            lengths.append(reports[0][0])
            rounds.append([samples for _, samples in reports[: placer.stages]])
        placer.calibrate(rounds[1:])

    @contextlib.contextmanager
    def _without_trace(self) -> Iterator[None]:
        local = [s.tensor for s in self.anatomy.states if self.world.rank in self.residence.homes[s.index]]
        written = [
            self.anatomy.states[i].tensor for i in self.programs.written if self.world.rank in self.residence.homes[i]
        ]
        gradients, contents = ([tensor.grad for tensor in local], [tensor.detach().clone() for tensor in written])
        for tensor in local:
            tensor.grad = None
        try:
            with untouched(self.anatomy, self.world.device.torch), self.outsiders.untouched():
                yield
        finally:
            for tensor, gradient in zip(local, gradients, strict=True):
                tensor.grad = gradient
            for tensor, content in zip(written, contents, strict=True):
                tensor.detach().copy_(content)

    # Before: do all ranks mean the same, is there an order to carry out, and is this situation recorded?

    @contextlib.contextmanager
    def _begin(self, name: str, function: Function, batch: Any, training: bool, weighted: bool) -> Iterator[Call]:
        call = Call(function, training, [], [], [])
        situations: list[Any] = []

        def note() -> Any:
            self.anatomy.check_unchanged()
            call.pieces = microbatches.split(batch, self.placer.microbatches)
            if training and max(len(call.pieces), self.world.size) > 1:
                microbatches.refuse_graphs(batch)
            call.shares = microbatches.weigh(call.pieces, self.settings.loss_weight if weighted else None)
            setting = self.programs.setting(function, training)
            several = call.pieces if isinstance(batch, microbatches.Microbatches) else call.pieces[:1]
            situations.extend((setting, piece.signature()) for piece in several)
            digests = (self._digest(batch), hash(self._flags())) if self.world.size > 1 else None
            order = self.world.agent.take_order(self.placer.number)
            return digests, [self.programs.find(s) for s in situations], order and msgspec.to_builtins(order)

        with self.world.call(name, self.placer.number, note) as notes, torch.inference_mode(False):
            if notes[0][2] is not None:
                self._obey(msgspec.convert(notes[0][2], Order))
            self._compare(name, [digests for digests, _, _ in notes])
            if function is self.placer.function and training == self.placer.training:
                with over_budget_as_out_of_memory():
                    self.placer.fit(batch, call.pieces)
            fresh: dict[int, Program] = {}
            for index, numbers in enumerate(zip(*(numbers for _, numbers, _ in notes), strict=True)):
                program = self.programs.known.get(numbers[0]) if len(set(numbers)) == 1 else None
                if program is None:
                    like = next(i for i, (_, kind) in enumerate(situations) if kind == situations[index][1])
                    program = fresh[like] = fresh.get(like) or self._record(call, index, situations[index][1])
                call.programs.append(program)
            call.programs *= len(call.pieces) // len(call.programs)
            with torch.set_grad_enabled(training):
                yield call

    def _flags(self) -> tuple[bool, ...]:
        return (*[module.training for module in self.anatomy.modules],)

    def _compare(self, name: str, digests: Sequence[Any]) -> None:
        for rank, own in enumerate(digests):
            if own != digests[0] and own[0] != digests[0][0]:
                raise OutOfStepError(
                    f"Ranks 0 and {rank} got different batches in {name}, at step {self.steps}. Every rank must "
                    "iterate over the same, whole batches. Remove any DistributedSampler, and call swaprt.init() "
                    "before anything that draws random numbers. What only some ranks draw, such as noise for their "
                    "gradients, needs a torch.Generator of its own."
                )
            if own != digests[0]:
                raise OutOfStepError(
                    f"Ranks 0 and {rank} differ in train and eval modes in {name}. Set them on every rank."
                )

    def _record(self, call: Call, index: int, signature: Any) -> Program:
        programs = self.programs
        record = programs.record(call.function, call.pieces[index], call.training, programs.opened)
        program = programs.add(
            lambda: (programs.setting(call.function, call.training), signature), record, call.training
        )
        try:
            self.placer.settle()
        except SwaprtError:
            del programs.known[program.number]
            raise
        return program

    def _obey(self, order: Order) -> None:
        placer, agent = self.placer, self.world.agent

        def answer(result: Any, error: str = "") -> None:
            if self.world.rank == 0:
                agent.tell("outcome", Outcome(order.number, result, error))

        if order.trace_steps:
            if self.trace is not None:
                answer("A trace is already being taken. Try again when it is done.", "ControlError")
            else:
                self.trace = Trace(self.world, order.trace_steps, answer)
            return
        ready = order.decision if order.basis == placer.plan.number else None
        if ready is None and order.change is None:  # the coordinator's own idea, overtaken by another change
            answer(None)
            return
        try:
            move = placer.change(order.change or Change(), ready)
        except (PlacementError, UsageError) as error:
            answer(str(error), type(error).__name__)
            return
        answer(move)
        if move.moved and self.world.rank == 0:
            why = f"because {order.reason}" if order.reason else "on request"
            print(f"swaprt: rebalancing at step {self.steps}, {why}.\n{move}", file=sys.stderr, flush=True)

    # During

    def _complete(self, call: Call, make_collector: Callable[[], Any]) -> tuple[Any, list[Any], list[Tensor]]:
        collector, planned = make_collector(), call.training == self.placer.training
        timed = (len(self._share(call)) // 2,) if planned and self._telemetry.begin_step() else ()
        repeatable = not any(p.record.written or p.record.counters for p in call.programs) and (
            not call.training or all(state.tensor.grad is None for state in self.residence.local_parameters())
        )
        try:
            execution, notes, sums = self._execute(call, collector.finish, collector.summary, timed, self.trace)
        except RemoteValueError:
            # The run left the recorded path after a cut. From now on, send every value that is within reach.
            records = [program.record for program in call.programs if program.record.settled != NEVER]
            for record in records:
                record.settled = NEVER
            if not records or not all(self.world.transport.exchange(repeatable)):
                raise
            for state in self.residence.local_parameters() if call.training else ():
                state.tensor.grad = None
            return self._complete(call, make_collector)
        if self.trace is not None and execution.spans is not None:
            trace, self.trace = self.trace, None
            if not trace.add(self.steps, execution.timetable, execution.task.first, execution.spans):
                self.trace = trace
        self.steps, self.calls = (self.steps + 1, 0) if call.training else (self.steps, self.calls + 1)
        if planned:
            laps, size = [lap for own in execution.laps.values() for lap in own], sum(p.size for p in call.pieces)
            self._telemetry.end_step(
                self.steps or self.calls, size, len(self._share(call)), laps, self.placer.plan.number
            )
        return collector, notes, sums

    def _share(self, call: Call) -> range:
        """This replica's microbatches."""
        replica, replicas, count = (self.world.rank // self.placer.stages, self.settings.replicas, len(call.pieces))
        return range(-(-count * replica // replicas), -(-count * (replica + 1) // replicas))

    def _timetable(self, call: Call, count: int) -> Timetable:
        placer, distinct = self.placer, list(dict.fromkeys(call.programs))
        key = placer.version, count, *(program.number for program in distinct)
        if key not in self._timetables:
            self._timetables = {k: v for k, v in list(self._timetables.items())[-32:] if k[0] == placer.version}
            stateful = any(program.record.written for program in distinct)
            stages = common_stages([program.stages for program in distinct], stateful, self.settings.deterministic)
            first = self.world.rank - self.world.rank % placer.stages
            self._timetables[key] = make_timetable(
                stages, count, placer.plan.policy, call.training, first, self.world.rank
            )
        return self._timetables[key]

    def _execute(
        self, call: Call, finish: Any, summary: Callable[[], Any], timed: Any, trace: Trace | None
    ) -> tuple[Execution, list[Any], list[Tensor]]:
        world, share, distinct = self.world, self._share(call), list(dict.fromkeys(call.programs))
        for program in distinct:
            if program.refusal:
                raise PlacementError(program.refusal)
        stream = self.seed, self.steps, 0 if call.training else self.calls + 1
        task = Task(self.anatomy.model, call.function, call.pieces, call.programs, share.start, stream, finish, timed)
        carried = Carried(self.anatomy, call.programs, lambda index: world.rank in self.residence.homes[index])
        memory, timetable = self.residence.memory, self._timetable(call, len(share))
        execution = Execution(world, timetable, task, carried, memory.swapper)
        execution.spans = None if trace is None else []
        if world.size > 1 and self.outsiders.due(timetable):
            execution.on_backward = self.outsiders.look
        sums = Sums(self.residence) if call.training else None
        direct = {id(w): w for program in distinct for w in program.direct} if call.training else {}
        with contextlib.ExitStack() as stack:
            patience = DRAIN_SECONDS + 2 * max(self.placer.plan.step_seconds, world.state.step_seconds)
            execution.on_error = lambda error: stack.enter_context(_exiting_after(patience, error))
            execution.attempt(self.programs.check_hooks, *distinct)
            with (
                torch.set_grad_enabled(call.training),
                randomness.preserved(world.device, any(program.record.python_random for program in distinct)),
                carried.during_call(),
                memory.during_call(
                    timetable.actions,
                    distinct[0].units,
                    distinct[0].record.uses,
                    None if trace is None else trace.swaps,
                ),
            ):
                if sums is not None:
                    sums.begin()
                with products.routing(list(direct.values())):
                    execution.run(sums)
            if world.size > 1:
                execution.attempt(carried.check_constants)
            if sums is not None:
                sums.wait()
            note, numbers = summary()
            notes, vectors = world.transport.exchange_numbers(
                [note, sums and sums.had, report(execution.error)], numbers
            )
        if sums is not None:
            sums.finish([had for _, had, _ in notes])
        raise_together(execution.error, [failure for _, _, failure in notes])
        return execution, [note for note, _, _ in notes], vectors


@contextlib.contextmanager
def _exiting_after(seconds: float, error: Exception) -> Iterator[None]:
    """A rank that failed waits for its peers to finish what they are computing, but a stuck one must not hide why.

    It waits as long as it takes after the errors that the pipeline or a script recovers from.
    """

    def give_up() -> None:
        if not isinstance(error, RemoteValueError) and not is_out_of_memory(error):
            sys.excepthook(type(error), error, error.__traceback__)
            sys.stderr.flush()
            os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
