"""The calls that run the model. Each opens with an agreement, runs through the executor, and gives a result."""

from __future__ import annotations

import contextlib
import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from swaprt.checkpoint.format import Position
from swaprt.comm import survival
from swaprt.comm.survival import Changes, survives, surviving
from swaprt.driver import cuts, opening
from swaprt.driver.adapting import UncheckedPath
from swaprt.driver.checking import Checker
from swaprt.driver.driver import Driver
from swaprt.driver.open_calls import Ends, OpenCalls
from swaprt.driver.open_step import OpenStep, Standing
from swaprt.driver.opening import Opening
from swaprt.driver.overlap import Overlap
from swaprt.driver.repeating import Gradients, until_it_fits
from swaprt.driver.trimming import Trimming
from swaprt.errors import LostWorkerError, PlacementError, SplitError, UsageError
from swaprt.model import captures, randomness
from swaprt.model.findings import Findings
from swaprt.model.side_state import DeclaresSideState, SideState
from swaprt.plan import ordering
from swaprt.runtime import microbatches, padding, whole
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.flights import Graphs
from swaprt.runtime.joining import join
from swaprt.runtime.losses import Losses, warn_of_counts
from swaprt.runtime.microbatches import Microbatch, Microbatches
from swaprt.runtime.results import Collector, Delivery, Outputs, Summary
from swaprt.runtime.runner import Outcome
from swaprt.runtime.telemetry import Telemetry
from swaprt.runtime.whole import WholeBatch, WholeOutput
from swaprt.split.shadows import Shadow
from swaprt.support import private, tree
from swaprt.support.signatures import Args, BatchFunction, Function, Kwargs
from swaprt.support.tracebacks import UsersFramesOnly
from swaprt.weights.store import Weights

_THE_MODEL = "the model"


def _lose_cache() -> None:
    raise LostWorkerError("A worker is lost, and its part of the cache with it. Only model.generate can start again.")


@dataclass
class Request:
    name: str
    function: BatchFunction
    batch: object
    training: bool
    loss_weight: Function | None = None
    scale: Callable[[], float] = lambda: 1.0
    backward_later: bool = False
    whole: WholeBatch | None = None  # the batch, if the script calls the model itself
    captures: Sequence[Any] = ()
    trims: bool = False  # its result is a loss, to which padding should make no difference
    may_regroup: bool = True
    graphs: Graphs | None = None  # if it is `whole`, and has gradients


def _needing_gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())


def _kinds(request: Request, parts: list[Microbatch]) -> list[Microbatch]:
    """The microbatches that may each need a recording of their own."""
    return parts if isinstance(request.batch, Microbatches) else parts[:1]


class Calls:
    """Every rank calls each method."""

    def __init__(self, driver: Driver, weights: Weights) -> None:
        self._driver, self._weights, self._settings = driver, weights, driver.planner.settings
        self._world, self._anatomy = weights.world, weights.anatomy
        self._digests, self._telemetry = microbatches.Digests(self._world.device), Telemetry(self._world)
        self.open_step = OpenStep(driver, weights, self._trace)
        ends, may_swap = Ends(self._resume, self._count_backward), self._settings.swap_dir is not False
        self.open_calls = OpenCalls(driver.number, self.open_step, ends, weights, may_swap)
        mask = driver.planner.cutter.padding
        self._trimming = None if mask is None else Trimming(driver, weights, mask)
        self.overlap = Overlap(driver, weights)
        self.stepped = False  # the last call was a step, which has run its own backward
        self.warned = False  # that the loss depends on the cut
        self.on_cached: Callable[[list[Tensor]], object] = id  # gets what a call of the model has put into caches
        self._counts: set[Hashable] = set()  # entries that have been warned of

    def _loss_fn(self, name: str) -> BatchFunction:
        if self._settings.loss_fn is None:
            raise UsageError(f"{name} needs a loss function. Pass loss_fn to Pipeline, or call pipe(...) for outputs.")
        return self._settings.loss_fn

    def check_padding(self, example: object) -> None:
        """Say at once if it has to stay."""
        if self._trimming is not None:
            call = self._driver.call_on_the_example()
            if len({part.signature() for part in call.microbatches}) == 1:  # otherwise the first step checks it
                self._driver.planner.cutter.trim = self._trimming.way(call, example)

    def forget_batches(self) -> None:
        self._digests.forget()

    @UsersFramesOnly()
    def loss(
        self,
        name: str,
        function: BatchFunction | None,
        batch: object,
        training: bool,
        scale: Callable[[], float] = lambda: 1.0,
    ) -> Any:
        if self._trimming is not None:
            batch = padding.on_the_host(batch, self._world.device)
        request = Request(
            name, function or self._loss_fn(name), batch, training, self._settings.loss_weight, scale, trims=True
        )
        return surviving(name, Changes.GRADIENTS if training else Changes.LAYERS, lambda: self._loss(request))

    def _loss(self, request: Request) -> Any:
        settings, world, batch, training = self._settings, self._world, request.batch, request.training
        with self._open(request) as (call, shares), contextlib.suppress(UncheckedPath):
            if settings.averages_rows and not self.warned and microbatches.has_uneven_labels(batch, call.microbatches):
                self.warned = True
                microbatches.warn_of_uneven_labels()
            losses = Losses(world.device, shares, settings.reduce, training, request.scale(), settings.scaler)
            outcome = self._run_timed(call, losses)
            self.stepped = training
            ruled = [part.value() for part in losses.ruled.deliver(world, outcome.summaries)]
            result = losses.combine(outcome.summaries, outcome.loss_sums, ruled)
            warn_of_counts(outcome.summaries, self._counts)
            if training:
                self._telemetry.note_loss(result if isinstance(result, Tensor) else result["loss"])
            return result
        return self._loss(replace(request, may_regroup=False))

    @UsersFramesOnly()
    @survives("pipe.check()", Changes.GRADIENTS)
    def check(self, batch: object) -> float:
        name, driver = "pipe.check()", self._driver
        with self._open(Request(name, self._loss_fn(name), batch, True, self._settings.loss_weight)) as (call, shares):
            checker = Checker(driver.runner, self._weights, shares)
            return driver.adapter.persist(call, lambda call: checker.run(driver.deployment, call))

    @UsersFramesOnly()
    @survives("the pipeline for its outputs", Changes.LAYERS)
    def outputs(self, name: str, function: BatchFunction, batch: object, target: int | None, gradients: bool) -> Any:
        with self._open(Request(name, function, batch, gradients, backward_later=gradients)) as (call, _):
            sizes = [microbatch.size for microbatch in call.microbatches]
            outputs = Outputs({name for program in call.programs for name in program.record.caches}, sizes)
            inputs = tree.tensors([microbatch.leaves for microbatch in call.microbatches])
            inputs = _needing_gradients(inputs)
            call = self._with_graphs(call, Graphs(self._world.device.torch, inputs)) if gradients else call
            parts, summaries = self._deliver(name, call, outputs, inputs, target)
            growing = self._driver.adapter.batch_axes(call) if any(own.ambiguous for own in summaries) else ()
            return join([part.value() for part in parts], sizes, growing) if parts else None

    @UsersFramesOnly()
    @survives(_THE_MODEL, Changes.LAYERS)
    def module(self, path: str, args: Args, kwargs: Kwargs) -> object:
        """What the module with this name would return in one process."""
        name, batch = f"{'model.' * bool(path)}{path or 'model'}(...)", WholeBatch.of(args, kwargs)
        function = functools.partial(whole.call_module, self._anatomy, path)
        inputs, refusal = batch.arguments.tensors(), ""
        gradients = torch.is_grad_enabled() and self._needs_gradients(inputs)
        if [tensor for tensor in inputs if type(tensor) is Shadow and tensor.traced]:
            refusal = "it was given a cache that was filled with gradients on. Fill that under torch.no_grad()"
        inputs, device = _needing_gradients(inputs), self._world.device
        request = Request(name, function, (args, kwargs), gradients, backward_later=gradients, whole=batch)
        hooks = private.forward_hooks(self._anatomy.named[path].modules()) if path else self._anatomy.forward_hooks()
        layers = self._anatomy.fact("filling layers", lambda: captures.filling_layers(self._anatomy.modules))
        request.captures = captures.captures_of([*hooks, *layers])
        may_wait = gradients and self.open_step.possible and not inputs and not batch.arguments.holds_cache()
        request.graphs = Graphs(device.torch, inputs, outlive_inputs=may_wait) if gradients else None
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.open_step.during_call())
            try:
                call, _ = stack.enter_context(self._open(request))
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

    def _standing(self, call: Call) -> Standing:
        return self.open_step.standing(call, self.open_calls.make_room(call, self._driver.deployment))

    def _with_graphs(self, call: Call, graphs: Graphs, told: Sequence[Standing | None] = (None,)) -> Call:
        """For a call whose backward pass comes later. The ranks may have `told` their standings as it opened."""
        call, standings = replace(call, graphs=graphs), [own for own in told if own is not None]
        if len(standings) < len(told):
            standings = self._world.gather("making room for activations", Standing, lambda: self._standing(call))
        call.frugal = standings[self._world.rank].frugal
        call.divisible &= not any(own.frugal for own in standings)
        self._telemetry.begin_step()
        return self.open_step.begin_call(call, standings)

    def _deliver(
        self, name: str, call: Call, outputs: Outputs, inputs: Sequence[Tensor], target: int | None, refusal: str = ""
    ) -> tuple[list[Delivery], list[Summary]]:
        """With gradients, the outputs lead back to the `inputs`, which are the batch's tensors that need them."""
        world, driver = self._world, self._driver
        outcome = self._run_timed(call, outputs) if call.stream and not call.training else self._run(call, outputs)
        parts = outputs.deliver(world, outcome.summaries, target)
        if call.training:
            self.open_calls.attach(name, outcome.execution.call, driver.deployment, inputs, parts, refusal)
        return parts, outcome.summaries

    @contextlib.contextmanager
    def _open(self, request: Request) -> Iterator[tuple[Call, list[float]]]:
        """Agree on the call, carry out any order, and record what is new. Yields each microbatch's share too."""
        world, driver = self._world, self._driver
        parts, shares = list[Microbatch](), list[float]()
        self.stepped, side = False, SideState() if request.whole else driver.side_state(request.function)
        self._prepare_undo(request, side)
        deployment = driver.deployment
        with contextlib.ExitStack() as stack:
            note = functools.partial(self._opening, request, side, parts, shares)
            try:
                meeting = world.call(
                    request.name, Opening, note, driver.number, may_stop=True, patient=bool(request.whole)
                )
                openings = stack.enter_context(meeting)
            except BaseException:
                world.agent.put_order_back()
                self._digests.forget()
                raise
            stack.enter_context(torch.inference_mode(False))
            if request.whole or request.backward_later:  # with the script's hooks, each rank would save other tensors
                stack.enter_context(private.no_saved_tensor_hooks())
            if request.whole and request.captures and len({len(own.captures) for own in openings}) == 1:
                stack.enter_context(captures.evened_out(request.captures, [own.captures for own in openings]))
                request.whole.follow(request.captures)
            self._agree(request, openings)
            if len({own.meters for own in openings}) > 1:  # only some ranks have them, so they are their own business
                side = SideState()
            if (final := self._final_cut(request, parts, side, openings)) is not parts:
                parts, shares = final, microbatches.weigh(final, request.loss_weight)
            stack.enter_context(cuts.blaming_the_cut(self._weights, request.function, side, request.batch, parts))
            call = self._scheduled(self._call(request, parts, side, openings), request, openings)
            if request.graphs is not None:
                told = [own.standing if driver.deployment is deployment else None for own in openings]
                call = self._with_graphs(call, request.graphs, told)
            with torch.set_grad_enabled(request.training):
                yield call, shares

    def _prepare_undo(self, request: Request, side: SideState) -> None:
        if (transactions := survival.active()) is not None:
            transactions.undo.append(side.keep().restore)
            if transactions.running == _THE_MODEL and request.whole and request.whole.arguments.holds_cache():
                transactions.undo.append(_lose_cache)

    def _opening(self, request: Request, side: SideState, parts: list[Microbatch], shares: list[float]) -> Opening:
        """This rank's note. It fills in the `parts` and their `shares`."""
        world, driver, training = self._world, self._driver, request.training
        self._anatomy.check_unchanged()
        with torch.set_grad_enabled(training):
            parts += (
                [request.whole] if request.whole else microbatches.split(request.batch, driver.blueprint.microbatches)
            )
        if training and not request.backward_later and max(len(parts), world.size) > 1:
            microbatches.refuse_graphs(request.batch)
        shares += microbatches.weigh(parts, request.loss_weight)
        modes = driver.cache_keys.modes()
        cache_keys = driver.cache_keys.of(request.function, training, _kinds(request, parts), modes)
        # Layers must not move from under a graph or a cache.
        settled = not self.open_calls.open and not (request.whole and request.whole.arguments.holds_cache())
        numbers, standing = list(map(driver.deployment.numbers.get, cache_keys)), None
        if request.graphs is not None and numbers[0] in driver.deployment.programs:
            programs = [driver.deployment.program(cast(int, numbers[0]))]
            standing = self._standing(Call(request.function, True, parts, programs, (), graphs=request.graphs))
        return Opening(
            self._digest(request),
            zlib.crc32(b"".join(modes)),
            request.scale(),
            numbers,
            world.agent.take_order(driver.number if settled else -1),
            list(map(len, request.captures)),
            len(side.tables),
            self._keeps_order(request, parts),
            self._trimming is not None and training and bool(self._weights.by_gradient()[1]),  # it could not start over
            not self._is_one_batch(request, parts) or self.overlap.objects(parts[0]),
            0 if training or request.whole else randomness.draw_seed(),
            standing,
        )

    def _is_one_batch(self, request: Request, parts: Sequence[Microbatch]) -> bool:
        """A script's own `Microbatches` go to its function as they are, but a trainer's are only its batches."""
        of_a_trainer = request.trims and len(parts) == 1 and isinstance(request.function, DeclaresSideState)
        return of_a_trainer or (request.whole is not None and not request.whole.arguments.holds_cache())

    def _keeps_order(self, request: Request, parts: Sequence[Microbatch]) -> bool:
        """Hooks may log what they see, and a step in another order can start over only if it finds no gradients."""
        if not request.trims or not request.training or self._settings.deterministic or self._world.size == 1:
            return True
        if self._trimming is None and not ordering.are_uneven([part.elements() for part in parts]):
            return True
        return bool(captures.captures_of(self._anatomy.forward_hooks()) or self._weights.by_gradient()[1])

    def _agree(self, request: Request, openings: Sequence[Opening]) -> None:
        if any(own.batch is None for own in openings):
            self._digests.forget()
        if openings[0].order is not None:
            self._driver.obey(openings[0].order)
        opening.compare(openings, request.name, self._driver.position.step)

    def _is_planned(self, function: BatchFunction, training: bool) -> bool:
        return function is self._driver.planner.function and training == self._driver.planner.training

    def _final_cut(
        self, request: Request, parts: list[Microbatch], side: SideState, openings: Sequence[Opening]
    ) -> list[Microbatch]:
        """Without padding, and fine enough to fit."""
        driver, cutter = self._driver, self._driver.planner.cutter
        if len(parts) > 1 and cutter.may_choose(request.batch) and cutter.is_doubtful(parts[-1].size):
            if request.training and (count := cutter.finest(request.batch, len(parts))) < len(parts):
                parts = microbatches.split(request.batch, count)
        if request.trims and self._trimming is not None:
            may_regroup = request.may_regroup and not any(own.ungrouped for own in openings)
            cutter.trim = self._trimming.way(self._call(request, parts, side, openings), request.batch, may_regroup)
            with torch.set_grad_enabled(request.training):
                parts = parts if cutter.trim is padding.UNPADDED else cutter.split(request.batch, len(parts))
        planned = self._is_planned(request.function, request.training) and not request.backward_later
        return driver.fit(request.batch, parts) if planned else parts

    def _call(self, request: Request, parts: list[Microbatch], side: SideState, openings: Sequence[Opening]) -> Call:
        driver, function, training = self._driver, request.function, request.training
        numbers = opening.common_recordings(openings)
        programs = driver.adapter.programs(function, training, _kinds(request, parts), numbers)
        for own in openings:  # so that a second look finds them
            own.recordings[:] = numbers
        programs *= len(parts) // len(programs)
        stream = self._stream(request, openings[0].seed)
        return Call(
            function,
            training,
            parts,
            programs,
            stream,
            rules=self._settings.reduce,
            side=side,
            step=driver.position.step,
        )

    def _scheduled(self, call: Call, request: Request, openings: Sequence[Opening]) -> Call:
        """With its microbatches in the order that suits their sizes."""
        call.compiled = request.whole is None or request.training  # a generation's shapes change with each token
        call.divisible = not any(own.undivided for own in openings)
        sizes, mesh = [part.elements() for part in call.microbatches], self._driver.blueprint.mesh
        if request.trims and self._trimming is not None and not isinstance(request.batch, Microbatches):
            call.regrouped = self._driver.planner.cutter.trim.regroup and len(sizes) > 1
        call.trimmed = any(part.elements() < part.as_given().elements() for part in call.microbatches)
        call.uneven = request.trims and ordering.are_uneven(sizes)
        if call.uneven and call.any_order and not any(own.ordered for own in openings):
            counts = [len(mesh.share(len(sizes), replica)) for replica in range(mesh.replicas)]
            call.order = list(itertools.chain.from_iterable(ordering.shares(sizes, counts)))
        return call

    def _digest(self, request: Request) -> int | None:
        if self._world.size == 1 or self._world.relay is not None:
            return 0
        if request.whole and Shadow in map(type, request.whole.leaves):
            return None
        return self._digests(request.batch, computed=request.backward_later or request.whole is not None)

    def _stream(self, request: Request, drawn: int) -> tuple[int, ...]:
        step, calls, seed = self._driver.position
        if request.whole:
            return ()
        return (seed, step, calls if request.backward_later else 0) if request.training else (drawn,)

    def _run(self, call: Call, collector: Collector, timed: Collection[int] = ()) -> Outcome:
        """A call that is refused leaves no gradient where there was none."""
        driver, runner = self._driver, self._driver.runner
        gradients = Gradients(self._weights, call)

        def alone(call: Call) -> Outcome:
            if call.graphs is not None:
                call.graphs.flights.clear()
            return runner.run(driver.deployment, call, collector, timed, driver.trace)

        def attempt(call: Call) -> Outcome:
            collector.reset()
            return self.open_step.run(call, collector, alone)

        def start_over() -> bool:
            if possible := not any(
                self._world.exchange("looking for earlier gradients", bool, bool(gradients.earlier))
            ):
                gradients.clear_fresh()
            return possible

        def persist(call: Call) -> Outcome:
            return driver.adapter.persist(call, attempt, start_over if call.adds_gradients else lambda: True)

        try:
            repeatable = call.graphs is None and call.stream and self._is_planned(call.function, call.training)
            outcome = self.overlap.run(call, attempt, start_over) if call.divisible else None
            self.overlap.used = outcome is not None
            if outcome is None:
                outcome = (
                    until_it_fits(driver, self._weights, call, gradients, persist) if repeatable else persist(call)
                )
            if runner.noted != Findings():
                noted, runner.noted = runner.noted, Findings()
                driver.adapter.take_note(call if self.overlap.used else outcome.execution.call, noted)
        except (SplitError, PlacementError, UsageError):
            gradients.clear_fresh()
            raise
        self._advance(outcome)
        return outcome

    def _run_timed(self, call: Call, collector: Collector) -> Outcome:
        """The coordinator hears of the calls that the plan was made for."""
        if call.training != self._driver.planner.training:
            return self._run(call, collector)
        count = len(self._driver.deployment.share(len(call.microbatches)))
        outcome = self._run(call, collector, (count // 2,) if self._telemetry.begin_step() else ())
        self._report(outcome)
        return outcome

    def _resume(self, deployment: Deployment, call: Call) -> None:
        """The backward pass of an open call."""
        outcome = self._driver.runner.run(deployment, call, Collector(), (), self._driver.trace)
        self._advance(outcome)
        self._report(outcome)

    def _count_backward(self, call: Call) -> None:
        """One that is left for later."""
        step, _, seed = self._driver.position
        self._driver.position, samples = Position(step + 1, 0, seed), sum(part.size for part in call.microbatches)
        self._telemetry.end_step(step + 1, samples, len(call.microbatches), [], self._driver.plan.number, 1.0)

    def _advance(self, outcome: Outcome) -> None:
        driver, call = self._driver, outcome.execution.call
        step, calls, seed = driver.position
        self._trace(outcome)
        if outcome.drew:  # as in one process, the next such call draws other numbers
            torch.empty(1, device="cpu").random_()
        if call.adds_gradients:
            driver.position = Position(step + 1, 0, seed)
        elif call.stream:
            driver.position = Position(step, calls + 1, seed)

    def _trace(self, outcome: Outcome) -> None:
        driver, executor = self._driver, outcome.executor
        if driver.trace is not None and executor.spans is not None:
            trace, driver.trace = driver.trace, None
            numbers = [execution.numbers[microbatch] for execution, microbatch in executor.owners]
            if not trace.add(driver.position.step, executor.timetable, numbers, executor.spans):
                driver.trace = trace

    def _report(self, outcome: Outcome) -> None:
        driver, call = self._driver, outcome.execution.call
        parts = call.microbatches
        laps = [lap for own in outcome.execution.laps.values() for lap in own]
        samples, count = sum(part.size for part in parts), len(driver.deployment.share(len(parts)))
        timed = [parts[outcome.execution.numbers[place]].elements() for place in outcome.execution.laps]
        scale = timed[0] / driver.blueprint.elements if timed and (call.uneven or call.meeting) else 1.0
        step, self._world.state.tokens = (
            driver.position.step or driver.position.calls,
            sum(map(Microbatch.tokens, parts)),
        )
        self._telemetry.end_step(step, samples, count, laps, driver.plan.number, scale)
