"""The calls that give the script tensors of the model's, through which its own backward pass may later go."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import msgspec
import torch
from torch import Tensor

from swaprt.checkpoint.format import Position
from swaprt.comm.transactions import Changes, survives
from swaprt.driver.calls import Calls
from swaprt.driver.features import Feature, Notes, Request
from swaprt.own_calls import whole
from swaprt.own_calls.open_calls import Ends, OpenCalls
from swaprt.own_calls.open_step import OpenStep, Standing
from swaprt.own_calls.whole import WholeBatch, WholeOutput
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.flights import Graphs
from swaprt.runtime.joining import join
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Program
from swaprt.runtime.results import Collector, Delivery, Outputs, Summary
from swaprt.runtime.runner import Outcome
from swaprt.split.shadows import Shadow
from swaprt.state import captures
from swaprt.support import private, tree
from swaprt.support.signatures import Args, BatchFunction, Kwargs
from swaprt.support.tracebacks import UsersFramesOnly

THE_MODEL = "the model"


@dataclass
class _OwnRequest(Request):
    captures: Sequence[Any] = ()  # the containers that the script's hooks fill
    graphs: Graphs | None = None  # if it has gradients


class _Note(NamedTuple):
    captures: list[int]  # their lengths
    standing: Standing | None  # if it has gradients, and a recording


def _needing_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())


class OwnCalls(Feature):
    """Every rank calls each method."""

    def __init__(self, core: Calls) -> None:
        self.core, self._driver, self._weights = core, core.driver, core.weights
        self._world, self._anatomy = core.weights.world, core.weights.anatomy
        self.open_step = OpenStep(core.driver, core.weights, core.trace)
        ends, may_swap = Ends(self._resume, self._count_backward), core.driver.planner.settings.swap_dir is not False
        self.open_calls = OpenCalls(core.driver.number, self.open_step, ends, core.weights, may_swap)
        self.on_cached: Callable[[list[Tensor]], object] = id  # gets what a call of the model has put into caches
        self._noted_under: weakref.ref[Deployment] | None = None

    @UsersFramesOnly()
    @survives("the pipeline for its outputs", Changes.LAYERS)
    def outputs(self, name: str, function: BatchFunction, batch: object, target: int | None, gradients: bool) -> Any:
        with self.core.open(Request(name, function, batch, gradients, backward_later=gradients)) as (call, _):
            sizes = [microbatch.size for microbatch in call.microbatches]
            outputs = Outputs({name for program in call.programs for name in program.record.caches}, sizes)
            inputs = tree.tensors([microbatch.leaves for microbatch in call.microbatches])
            inputs = _needing_gradients(inputs)
            call = self._with_graphs(call, Graphs(self._world.device.torch, inputs)) if gradients else call
            parts, summaries = self._deliver(name, call, outputs, inputs, target)
            growing = self._driver.adapter.batch_axes(call) if any(own.ambiguous for own in summaries) else ()
            return join([part.value() for part in parts], sizes, growing) if parts else None

    @UsersFramesOnly()
    @survives(THE_MODEL, Changes.LAYERS)
    def module(self, path: str, args: Args, kwargs: Kwargs) -> object:
        """What the module with this name would return in one process."""
        name, batch = f"{'model.' * bool(path)}{path or 'model'}(...)", WholeBatch.of(args, kwargs)
        function = functools.partial(whole.call_module, self._anatomy, path)
        inputs, refusal = batch.arguments.tensors(), ""
        gradients = torch.is_grad_enabled() and self._needs_gradients(inputs)
        if [tensor for tensor in inputs if type(tensor) is Shadow and tensor.traced]:
            refusal = "it was given a cache that was filled with gradients on. Fill that under torch.no_grad()"
        inputs, device = _needing_gradients(inputs), self._world.device
        request = _OwnRequest(name, function, (args, kwargs), gradients, backward_later=gradients, whole=batch)
        hooks = private.forward_hooks(self._anatomy.named[path].modules()) if path else self._anatomy.forward_hooks()
        layers = self._anatomy.fact("filling layers", lambda: captures.filling_layers(self._anatomy.modules))
        request.captures = captures.captures_of([*hooks, *layers])
        may_wait = gradients and self.open_step.possible and not inputs and not batch.arguments.holds_cache()
        request.graphs = Graphs(device.torch, inputs, outlive_inputs=may_wait) if gradients else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.open_step.during_call())
            try:
                call, _ = stack.enter_context(self.core.open(request))
                if not gradients:
                    self.open_step.before_call_without_gradients(call)
                batch = cast(WholeBatch, call.microbatches[0])  # which may be that of a guess
                collector = WholeOutput(device, may_wait)
                collector.only_for = self._world.main if self._world.relay and not request.captures else None
                (output,), _ = self._deliver(name, call, collector, inputs, None, refusal)
            finally:
                batch.arguments.restore()
            serves = self._world.relay is not None and not self._world.is_main
            result, cached = whole.conclude(self._anatomy, device, batch.arguments, output.value(), call.stream, serves)
            self.on_cached(cached)
            self._weights.attributes.share_numbers()
            self.open_step.foresight.end_call()
            return result

    def _needs_gradients(self, inputs: Sequence[Tensor]) -> bool:
        with private.no_torch_function():
            return any(tensor.requires_grad for tensor in inputs) or any(self._anatomy.trainable())

    def _deliver(
        self, name: str, call: Call, outputs: Outputs, inputs: Sequence[Tensor], target: int | None, refusal: str = ""
    ) -> tuple[list[Delivery], list[Summary]]:
        """With gradients, the outputs lead back to the `inputs`, which are the batch's tensors that need them."""
        world, driver = self._world, self._driver
        outcome = (
            self.core.run_timed(call, outputs) if call.stream and not call.training else self.core.run(call, outputs)
        )
        parts = outputs.deliver(world, outcome.summaries, target)
        if call.training:
            self.open_calls.attach(name, outcome.execution.call, driver.deployment, inputs, parts, refusal)
        return parts, outcome.summaries

    def _resume(self, deployment: Deployment, call: Call) -> None:
        """The backward pass of an open call."""
        outcome = self._driver.runner.run(deployment, call, Collector(), (), self._driver.trace)
        self.core.advance(outcome)
        self.core.report(outcome)

    def _count_backward(self, call: Call) -> None:
        """One that is left for later."""
        step, _, seed = self._driver.position
        self._driver.position, samples = Position(step + 1, 0, seed), sum(part.size for part in call.microbatches)
        self.core.telemetry.end_step(step + 1, samples, len(call.microbatches), [], self._driver.plan.number, 1.0)

    def _standing(self, call: Call) -> Standing:
        return self.open_step.standing(call, self.open_calls.make_room(call, self._driver.deployment))

    def _with_graphs(self, call: Call, graphs: Graphs, told: Sequence[Standing | None] = (None,)) -> Call:
        """For a call whose backward pass comes later. The ranks may have `told` their standings as it opened."""
        call, standings = replace(call, graphs=graphs), [own for own in told if own is not None]
        if len(standings) < len(told):
            standings = self._world.gather("making room for activations", Standing, lambda: self._standing(call))
        graphs.frugal = standings[self._world.rank].frugal
        call.divisible &= not any(own.frugal for own in standings)
        self.core.telemetry.begin_step()
        return self.open_step.begin_call(call, standings)

    # As a feature of all calls

    def note(self, request: Request, parts: list[Microbatch], program: Program | None) -> _Note | None:
        if not isinstance(request, _OwnRequest) or not (request.captures or request.graphs):
            return None
        standing, self._noted_under = None, weakref.ref(self._driver.deployment)
        if request.graphs is not None and program is not None:
            standing = self._standing(Call(request.function, True, parts, [program], (), graphs=request.graphs))
        return _Note(list(map(len, request.captures)), standing)

    def lets_layers_move(self) -> bool:
        """Not from under a graph."""
        return not self.open_calls.open

    def agreed(self, request: Request, notes: Notes, until_the_end: contextlib.ExitStack) -> None:
        if isinstance(request, _OwnRequest) and request.captures:
            lengths: list[list[int]] = [own[0] if own else [] for own in notes]
            if len(set(map(len, lengths))) == 1:
                until_the_end.enter_context(captures.evened_out(request.captures, lengths))
                cast(WholeBatch, request.whole).follow(request.captures)

    def shape(self, call: Call, request: Request, notes: Notes) -> Call:
        if not isinstance(request, _OwnRequest) or request.graphs is None:
            return call
        still_hold = self._noted_under is not None and self._driver.deployment is self._noted_under()
        told = [own.standing if own and still_hold else None for own in msgspec.convert(notes, list[_Note | None])]
        return self._with_graphs(call, request.graphs, told)

    def attempt(self, call: Call, collector: Collector, alone: Callable[[Call], Outcome]) -> Outcome | None:
        return self.open_step.run(call, collector, alone) if self.open_step.pending else None
