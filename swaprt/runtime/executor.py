"""The one executor: it walks a rank's action list for one call.

With two ranks and microbatches 0 and 1, the lists of a 1F1B schedule are:

    rank 0   forward 0, send 0, forward 1, send 1,  receive gradients 0, backward 0, receive gradients 1, ...
                          |                  |               ^
    rank 1         receive 0, forward 0, receive 1, backward 0, send gradients 0, forward 1, backward 1, ...

A receive only posts buffers. The compute that needs them waits for them.

If a stage raises, the rank does not stop. It sends empty messages in place of the rest, which tell
its peers to do the same. All ranks reach the end of their lists, and then raise together.

If a microbatch only leaves the recorded path, it and the later ones are given up in that way, but the earlier
ones finish. The gradients then hold whole microbatches, and the call can go on from there.

In a step that stays open, one list has the actions of several calls. Each call has an `Execution` of its own, which
lasts until its actions have all run, and which fails alone.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from swaprt.autograd import labels, logits, weight_grads
from swaprt.autograd.logits import Heads
from swaprt.comm.failures import is_out_of_memory
from swaprt.comm.transport import Incoming, Message
from swaprt.comm.world import World
from swaprt.devices.device import Device, Mark
from swaprt.errors import LinkError, PeerLeftError, SplitError
from swaprt.model import randomness
from swaprt.model.anatomy import Anatomy
from swaprt.plan.schedule import BACKWARD, Action
from swaprt.runtime.call import Call
from swaprt.runtime.compiling import Compiler
from swaprt.runtime.flags import Flags
from swaprt.runtime.flights import Flight, Graphs, Values
from swaprt.runtime.glue_state import GlueState
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Program
from swaprt.runtime.recomputing import Recomputation
from swaprt.runtime.results import Collector
from swaprt.runtime.stopwatch import Lap
from swaprt.runtime.timetable import Timetable
from swaprt.runtime.watch import Watch, WatchedRun
from swaprt.split.tape import Handover
from swaprt.state.contents import LONG
from swaprt.state.side_state import Kept
from swaprt.state.snapshot import Snapshot
from swaprt.support import private, tracebacks, tree
from swaprt.support.objects import named_by
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.swap.swapper import Swapper
from swaprt.weights.sums import Sums

NAMES = "forward", "backward", "recompute", "weight gradients", "send", "receive", "send gradients", "receive gradients"

_NOTHING = contextlib.nullcontext()

Key = tuple[int, int]  # stage, microbatch


class Owner(NamedTuple):
    """Of one of a timetable's microbatches."""

    execution: Execution
    microbatch: int  # as that counts them


class Task(NamedTuple):
    """What one stage's forward pass is for."""

    number: int  # of the microbatch, in the whole batch
    batch: Microbatch
    place: int  # in the timetable
    is_last: bool  # it runs the function to its end
    make_run: Callable[..., WatchedRun]


class Executor:
    """Walks one timetable, and hands each action to the execution that it belongs to."""

    def __init__(self, world: World, timetable: Timetable, owners: Sequence[Owner], swapper: Swapper | None) -> None:
        self.world, self.timetable, self.owners, self.swapper = world, timetable, owners, swapper
        self.heads = Heads()
        self.sums: Sums | None = None  # if the gradients are complete after it
        self.compiler: Compiler | None = None
        self.flags: Flags | None = None
        self.on_error: Callable[[Exception], object] = lambda _: None
        self.spans: list[tuple[Action, Mark, Mark]] | None = None  # set it to a list to trace
        self.started: Mark = None  # the work of the action that is running, if it is traced
        self.action: Action = BACKWARD, 0, 0

    def run(self) -> None:
        state, transport, timetable, sums = self.world.state, self.world.transport, self.timetable, self.sums
        self._activity = state.activity
        try:
            for peer, count in timetable.expected.items():
                transport.announce(peer, count)
            for action in timetable.actions:
                self._do(action)
            for bucket in sums.waiting() if sums is not None else ():
                weights = {id(state.tensor) for state in bucket.states}
                for _, stage, place in timetable.trailing:
                    self.owners[place].execution.finish_weights(stage, self.owners[place].microbatch, weights)
                self.insist(functools.partial(sums.start, bucket))  # type: ignore[union-attr]
            for action in timetable.trailing:
                self._do(action)
            transport.flush()
        except BaseException as error:
            self.world.broken = error if self.world.size > 1 and not isinstance(error, PeerLeftError) else None
            raise
        finally:
            state.activity = self._activity

    def _do(self, action: Action) -> None:
        kind, stage, place = self.action = action
        (execution, microbatch), state, device = self.owners[place], self.world.state, self.world.device
        state.activity = (
            f"{self._activity}, {NAMES[kind]} of microbatch {execution.numbers[microbatch]} in stage {stage}"
        )
        state.progress += 1
        self.started = device.mark() if self.spans is not None else None
        if self.swapper is not None:
            execution.attempt(microbatch, self.swapper.begin, action)
        getattr(execution, _HANDLERS[kind])(stage, microbatch)
        if self.swapper is not None:
            started = self.started
            execution.attempt(microbatch, self.swapper.end, action)
            self.started = started
        if self.spans is not None:
            self.spans.append((action, self.started, device.mark()))

    def is_at_the_end(self) -> bool:
        """Whether nothing follows the action that is running."""
        return not self.timetable.trailing and self.timetable.actions[-1] == self.action

    def insist(self, transfer: Callable[[], None]) -> None:
        """Peers count on a transfer even if the call has failed, and failing makes room for it."""
        try:
            transfer()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.lead.fail(error)
            transfer()

    @contextlib.contextmanager
    def leading(self, lead: Execution) -> Iterator[None]:
        """Meanwhile the executions work for this executor. The `lead` is that of the call which the ranks are in."""
        self.lead, executions = lead, {lead, *(owner.execution for owner in self.owners)}
        for execution in executions:
            execution.executor = self
        try:
            yield
        finally:
            for execution in executions:
                del execution.executor


class Execution:
    """One call's actions on this rank."""

    executor: Executor

    def __init__(
        self,
        world: World,
        anatomy: Anatomy,
        call: Call,
        first: int,
        ranks: Sequence[int],
        glue: GlueState,
        watch: Watch,
        collector: Collector,
    ) -> None:
        """`first` is this replica's first microbatch. Actions count from there. `ranks` is by stage."""
        self.world, self.anatomy, self.call, self.first, self.ranks = world, anatomy, call, first, ranks
        self.glue, self.watch, self.collector = glue, watch, collector
        self.numbers = call.numbers[first:]
        self.timed: Collection[int] = ()
        self.error: Exception | None = None
        self.objection: tuple[int, SplitError] | None = None  # with its place in the order of the whole batch
        self.drew = False  # from the streams, if it is a call without gradients
        self.laps: dict[int, list[Lap]] = {}
        self.on_backward: Callable[[list[Tensor]], None] | None = None  # gets the outputs that it starts from
        self._cutoff = len(call.microbatches)  # the first microbatch that is given up
        self._named = [c for c in named_by(call.function) if isinstance(c, list | dict) and len(c) <= LONG]
        self._upload = functools.partial(_uploaded, world.device) if world.device.asynchronous else None
        self._last = len(ranks) - 1
        self._graphs = call.graphs or Graphs(world.device.torch, ())
        self._shares_batch = ranks.count(world.rank) > 1 or self._graphs.outlive_inputs
        self._flights = self._graphs.for_backward() if call.resumed else self._graphs.flights
        python = call.programs[0].record.findings.python_random
        self._random = None if call.stream or call.resumed else randomness.capture(world.device, python)
        self._outgoing: dict[Key, tuple[Values, list[Tensor]]] = {}
        self._incoming: dict[Key, Incoming] = {}  # gradients are under -1 - stage
        self.earlier: Snapshot | None = None  # what calls change, as it was when this backward pass was asked for
        self._side: Kept | None = None
        self._postponed: dict[Key, list[tuple[Tensor, Callable[[], None]]]] = {}

    def attempt(self, microbatch: int, work: Function, *args: object) -> None:
        if microbatch >= self._cutoff:
            return
        if self.executor.spans is not None:
            self.executor.started = self.world.device.mark()  # waiting for the message is no part of the work
        try:
            work(*args)
        except LinkError:
            raise
        except Exception as error:
            self._annotate(error)
            self.fail(error)

    def _annotate(self, error: Exception) -> None:
        where = f"this was at step {self.call.step}, on rank {self.world.rank}, in {self.world.state.activity}."
        tracebacks.annotate(error, f"{where} {lateness(self.call.origin)}" if self.call.origin else where)

    def object_if(self, check: Callable[[], None]) -> None:
        """For a check that has waited until the end of a call of one microbatch."""
        try:
            check()
        except SplitError as error:
            self.objection = 0, error

    def fail(self, error: Exception) -> None:
        """From now on this rank only keeps the transfers going, so it lets go of all its activations."""
        if self.error is None:
            self.error = error
            self.executor.on_error(error)
        self._cutoff = 0
        if is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # a script that handles it needs that memory
        for key, flight in self._flights.items():
            flight.outputs, flight.seeds, flight.nodes = [], (), []
            if key in self._outgoing:  # the next stage never gets these values, so it sends no gradients
                flight.output_sizes = []
            flight.input_gradients[:] = [None] * len(flight.input_gradients)
        self._outgoing.clear()
        self._postponed.clear()

    def _message(self, key: Key) -> Message:
        message = self.world.transport.finish(self._incoming.pop(key))
        if message.data is None:
            self._cutoff = min(self._cutoff, key[1])
        return message

    # Forward

    def _forward(self, stage: int, microbatch: int) -> None:
        flight, handover = Flight(), Handover()
        if self.call.training:
            self._flights[stage, microbatch] = flight
        if stage > 0:
            data, tensors = self._message((stage, microbatch))
            if data is not None:
                handover = flight.arrive(values := Values(*data), tensors)
                self.attempt(microbatch, flight.enter, values, tensors, self._graphs.anchor)
            del tensors
        self.attempt(microbatch, self._try_stage, stage, microbatch, flight, handover)

    def _try_stage(self, stage: int, microbatch: int, flight: Flight, handover: Handover) -> None:
        try:
            self._run_stage(stage, microbatch, flight, handover)
        except SplitError as error:
            self._give_up(microbatch, error)

    def _give_up(self, microbatch: int, error: SplitError) -> None:
        """With the later ones."""
        self._annotate(error)
        self.objection, self._cutoff = (self.first + microbatch, error), microbatch

    def _task(self, stage: int, microbatch: int) -> Task:
        number = self.numbers[microbatch]
        return Task(number, self.call.microbatches[number], self.executor.action[2], stage == self._last, WatchedRun)

    def _start_random(self, task: Task, python: bool) -> None:
        if self._random is None:
            randomness.start_stream(self.world.device, (*self.call.stream, task.number), python)
        else:
            randomness.restore(self.world.device, self._random)

    def _run_stage(self, stage: int, microbatch: int, flight: Flight, handover: Handover) -> None:
        call, device, executor, hooks = self.call, self.world.device, self.executor, RemovableHandle.next_id
        number, given, place, last, make = task = self._task(stage, microbatch)
        program = call.programs[number]
        record = program.record
        self._start_random(task, record.findings.python_random)
        compared = call.stream and not (last and call.training)
        fresh = [generator.get_state() for generator in device.generators] if compared else []
        run = make(program, handover, self.anatomy.distinct, number, [] if last else self._named)
        if microbatch in self.timed:
            lap = flight.lap = Lap(device)
            self.laps.setdefault(microbatch, []).append(lap)
            run.on_unit = lambda unit, operands: lap.begin_unit(unit, operands, run)
        copied = record.writes_batch or self._shares_batch
        batch = given.build(self._placer(copied))
        swapping = executor.swapper and executor.swapper.forward((stage, place), run)
        recompute = program.frugal if self._graphs.frugal else program.recompute
        if recompute or executor.compiler is not None:
            run.call_layer = functools.partial(self._call_layer, program, recompute, flight)
        units = None if executor.timetable.in_order or not program.stateful else program.units[stage]
        self.glue.before_stage(stage, number)
        with self.watch.stage(run, None if copied else batch, microbatch == 0, units):
            finished = False
            try:
                with swapping or _NOTHING, _NOTHING if last or not call.side.tables else self._side_untouched():
                    with executor.heads.running() if program.heads else _NOTHING:
                        result = run(lambda: call.function(self.anatomy.model, batch), last)
                result = tree.map_tensors(logits.real, result) if program.heads else result
                finished = last
            finally:
                run.on_unit = run.on_function = run.call_layer = None
                torch.clear_autocast_cache()  # or microbatches would share the graph of a weight's cast
                self.glue.after_stage(number, finished)
            if flight.lap is not None:
                flight.lap.end_forward()
            for rider in call.riders if last else ():
                rider.check_path(run.tape, record)
        if executor.flags is not None and call.training:
            executor.flags.check(in_flight=(stage, microbatch - 1) in self._flights)
        if last and fresh:
            states = (generator.get_state() for generator in device.generators)
            self.drew |= record.findings.python_random or not all(map(torch.equal, fresh, states))
        if call.graphs is not None:
            flight.nodes = run.nodes()
            call.graphs.hooked |= RemovableHandle.next_id != hooks
        if run.handover is not None:
            self._hand_on((stage, microbatch), flight, run.handover, fresh)
        elif (roots := self.collector.finish(number, result)) is not None:
            if number not in call.counted or call.graphs is not None:
                flight.outputs, flight.seeds = roots
            elif record.findings.in_backward:  # its backward is wanted only for the state that it changes
                flight.outputs, flight.seeds = roots.tensors, list(map(torch.zeros_like, roots.gradients))

    def _hand_on(self, key: Key, flight: Flight, handover: Handover, fresh: list[Tensor]) -> None:
        self._outgoing[key] = flight.leave(handover, fresh), handover.tensors

    @contextlib.contextmanager
    def _side_untouched(self) -> Iterator[None]:
        """Only the last stage adds to the side state, so on any other rank one copy serves all microbatches."""
        if self._side is None or self.ranks[-1] == self.world.rank:
            self._side = self.call.side.keep()
        try:
            yield
        finally:
            self._side.restore()

    def _call_layer(
        self,
        program: Program,
        recompute: Collection[str],
        flight: Flight,
        name: str,
        call: Function,
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        if (compiler := self.executor.compiler) is not None and name in program.pure:
            call = call if program.record.differentiates else compiler.layer(name, call)
        if name not in recompute or not torch.is_grad_enabled() or private.transforming():
            return call(*args, **kwargs)
        recomputation = Recomputation(name, call, self.world.device, flight.lap.recomputing if flight.lap else None)
        flight.recomputations.append(weakref.ref(recomputation))
        return recomputation.run(args, kwargs, self._graphs.anchor)

    def _placer(self, copied: bool) -> Callable[[Tensor], Tensor] | None:
        """From a tensor of the batch to the one that a stage computes on."""
        place, leaves = self._own_copy if copied else self._upload, self._graphs.leaves
        if not leaves:
            return place
        return lambda tensor: (place or _same)(leaves.get(id(tensor), tensor))

    def _own_copy(self, tensor: Tensor) -> Tensor:
        """A batch's tensor on the device, in memory that the function may write to."""
        placed = _uploaded(self.world.device, tensor)
        return tensor.clone() if placed is tensor else placed

    def _send_values(self, stage: int, microbatch: int) -> None:
        key, peer = (stage, microbatch), self.ranks[stage + 1]
        label = _label("values", stage + 1, microbatch)
        self.executor.insist(lambda: self.world.transport.send(peer, label, *self._outgoing.get(key, (None, ()))))
        self._outgoing.pop(key, None)

    def _receive_values(self, stage: int, microbatch: int) -> None:
        self._receive((stage, microbatch), self.ranks[stage - 1], _label("values", stage, microbatch), None)

    def _receive(self, key: Key, peer: int, label: str, sizes: list[int] | None) -> None:
        incoming = self._incoming[key] = self.world.transport.expect(peer, label)
        self.executor.insist(lambda: self.world.transport.post(incoming, sizes))

    # Backward

    def _recompute(self, stage: int, microbatch: int) -> None:
        with self.earlier.restored() if self.earlier else _NOTHING:
            for reference in self._flights[stage, microbatch].recomputations:
                if (recomputation := reference()) is not None:
                    self.attempt(microbatch, recomputation.run_again)

    def _backward(self, stage: int, microbatch: int) -> None:
        key = stage, microbatch
        flight = self._flights[key] if stage > 0 else self._flights.pop(key)
        gradients = flight.seeds if stage == self._last else self._message((-1 - stage, microbatch)).tensors
        self.attempt(microbatch, self._run_backward, key, flight, gradients)
        flight.outputs, flight.seeds, flight.nodes = [], (), []

    def _run_backward(self, key: Key, flight: Flight, gradients: Sequence[Tensor | None]) -> None:
        pairs = [
            (out, gradient) for out, gradient in zip(flight.outputs, gradients, strict=True) if gradient is not None
        ]
        if not pairs:
            return
        if self.on_backward is not None:
            self.on_backward(flight.outputs)
        program, lap, graphs = self.call.programs[self.numbers[key[1]]], flight.lap, self._graphs
        executor = self.executor
        postpones = key[0] in executor.timetable.postponing and not program.record.overwrites
        postponed = self._postponed.setdefault(key, []) if postpones else None

        riders, swapper, eager = self.call.riders, executor.swapper, program.eager

        def sink(product: weight_grads.Product) -> None:
            weight = product.weight
            later = postponed is not None and id(weight) not in eager and not product.urgent
            product = product.kept() if later else product
            work = functools.partial(weight_grads.apply, product) if lap is None else lap.product(product, later)
            for rider in riders:
                work = rider.around_product(weight, work)
            if swapper is not None:
                work = functools.partial(swapper.with_gradient, weight, work)
            if later:
                postponed.append((weight, work))  # type: ignore[union-attr]
            else:
                work()

        for rider in riders:
            rider.begin_backward(key[0], self.numbers[key[1]])
        if lap is not None:
            lap.begin_backward()
        with self.earlier.restored() if self.earlier else _NOTHING, private.no_autocast(), self.watch.backward():
            roots, seeds = zip(*pairs, strict=True)
            only = () if graphs.trains else (graphs.anchor, *graphs.leaves.values())
            sums = executor.sums if executor.is_at_the_end() and not postpones else None
            flags = executor.flags.as_at_first() if executor.flags and self is not executor.lead else _NOTHING
            with weight_grads.collecting(sink), sums.during_last_backward() if sums else _NOTHING, flags:
                private.run_backward(roots, seeds, graphs.retained, only)
        if lap is not None:
            lap.left(0)

    def _weights(self, stage: int, microbatch: int) -> None:
        self.attempt(microbatch, self._run_products, self._postponed.pop((stage, microbatch), []))

    @staticmethod
    def _run_products(queue: list[tuple[Tensor, Callable[[], None]]]) -> None:
        queue.reverse()
        with private.no_autocast(), torch.no_grad():
            while queue:
                queue.pop()[1]()

    def finish_weights(self, stage: int, microbatch: int, weights: set[int]) -> None:
        """Run what is still queued for these weights, so that their sum can start while the others' runs."""
        queue = self._postponed.get((stage, microbatch), [])
        self.attempt(microbatch, self._run_products, [entry for entry in queue if id(entry[0]) in weights])
        queue[:] = [entry for entry in queue if id(entry[0]) not in weights]

    def _send_gradients(self, stage: int, microbatch: int) -> None:
        flight, peer = self._flights[stage, microbatch], self.ranks[stage - 1]
        send = functools.partial(self.world.transport.send, peer, _label("gradients", stage - 1, microbatch))
        self.executor.insist(
            lambda: send(True if microbatch < self._cutoff else None, flight.input_gradients, flight.input_sizes)
        )
        del self._flights[stage, microbatch]

    def _receive_gradients(self, stage: int, microbatch: int) -> None:
        sizes = self._flights[stage, microbatch].output_sizes
        self._receive((-1 - stage, microbatch), self.ranks[stage + 1], _label("gradients", stage, microbatch), sizes)


_HANDLERS = (  # by kind
    "_forward",
    "_backward",
    "_recompute",
    "_weights",
    "_send_values",
    "_receive_values",
    "_send_gradients",
    "_receive_gradients",
)


def lateness(origin: str) -> str:
    return f"This is from the backward pass of an earlier call of the model, at {origin}."


def _label(what: str, stage: int, microbatch: int) -> str:
    return f"the {what} of microbatch {microbatch} for stage {stage}"


def _uploaded(device: Device, tensor: Tensor) -> Tensor:
    return labels.note(device.upload(tensor), tensor)


def _same(tensor: Tensor) -> Tensor:
    return tensor
