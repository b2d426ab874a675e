"""The calls that run the model. Each opens with an agreement, runs through the executor, and gives a result."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from swaprt.checkpoint.format import Position
from swaprt.comm.transactions import Changes, surviving
from swaprt.driver import opening, recording
from swaprt.driver.attempts import Attempts
from swaprt.driver.driver import Driver
from swaprt.driver.features import Feature, Notes, Reopen, Request
from swaprt.driver.opening import Opening
from swaprt.errors import PlacementError, SplitError, UsageError
from swaprt.model import randomness
from swaprt.runtime import microbatches
from swaprt.runtime.call import Call
from swaprt.runtime.losses import Losses, warn_of_counts
from swaprt.runtime.microbatches import Microbatch, Microbatches
from swaprt.runtime.results import Collector
from swaprt.runtime.runner import Outcome
from swaprt.runtime.telemetry import Telemetry
from swaprt.split.shadows import Shadow
from swaprt.state.findings import Findings
from swaprt.state.side_state import SideState
from swaprt.support import private
from swaprt.support.signatures import BatchFunction
from swaprt.support.tracebacks import UsersFramesOnly
from swaprt.weights.store import Weights


def _kinds(request: Request, parts: list[Microbatch]) -> list[Microbatch]:
    """The microbatches that may each need a recording of their own."""
    return parts if isinstance(request.batch, Microbatches) else parts[:1]


class Calls:
    """Every rank calls each method."""

    def __init__(self, driver: Driver, weights: Weights) -> None:
        self.driver, self.weights, self._settings = driver, weights, driver.planner.settings
        self._world, self._anatomy = weights.world, weights.anatomy
        self._digests, self.telemetry = microbatches.Digests(self._world.device), Telemetry(self._world)
        self.features: list[Feature] = []
        self.stepped = False  # the last call was a step, which has run its own backward
        self.warned = False  # that the loss depends on how the batch is divided
        self._counts: set[Hashable] = set()  # entries that have been warned of

    def request(self, name: str, function: BatchFunction | None, batch: object, training: bool) -> Request:
        """For the pipeline's loss function, unless another is given."""
        if (function := function or self._settings.loss_fn) is None:
            raise UsageError(f"{name} needs a loss function. Pass loss_fn to Pipeline, or call pipe(...) for outputs.")
        return Request(name, function, batch, training, self._settings.loss_weight)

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
        request = self.request(name, function, batch, training)
        request.scale, request.gives_a_loss = scale, True
        return surviving(name, Changes.GRADIENTS if training else Changes.LAYERS, lambda: self._loss(request))

    def _loss(self, request: Request) -> Any:
        settings, world, training = self._settings, self._world, request.training
        with self.open(request) as (call, shares), contextlib.suppress(Reopen):
            batch = request.batch
            if settings.averages_rows and not self.warned and microbatches.has_uneven_labels(batch, call.microbatches):
                self.warned = True
                microbatches.warn_of_uneven_labels()
            losses = Losses(world.device, shares, settings.reduce, training, request.scale(), settings.scaler)
            outcome = self.run_timed(call, losses)
            self.stepped = training
            ruled = [part.value() for part in losses.ruled.deliver(world, outcome.summaries)]
            result = losses.combine(outcome.summaries, outcome.loss_sums, ruled)
            warn_of_counts(outcome.summaries, self._counts)
            if training:
                self.telemetry.note_loss(result if isinstance(result, Tensor) else result["loss"])
            return result
        return self._loss(replace(request, reopened=True))

    # Opening

    @contextlib.contextmanager
    def open(self, request: Request) -> Iterator[tuple[Call, list[float]]]:
        """Agree on the call, carry out any order, and record what is new. Yields each microbatch's share too."""
        driver, features, parts, shares = self.driver, self.features, list[Microbatch](), list[float]()
        self.stepped, side = False, SideState() if request.whole else driver.side_state(request.function)
        for feature in features:
            feature.begin(request, side)
        with contextlib.ExitStack() as stack:
            openings = self._meet(request, functools.partial(self._opening, request, side, parts, shares), stack)
            heard = list(zip(features, zip(*[own.notes for own in openings], strict=True), strict=True))
            for feature, notes in heard:
                feature.agreed(request, notes, stack)
            self._agree(request, openings)
            if len({own.meters for own in openings}) > 1:  # only some ranks have them, so they are their own business
                side = SideState()
            call_on = functools.partial(self._call, request, side, openings)
            if (final := self._divide(request, parts, heard, call_on)) is not parts:
                parts, shares = final, microbatches.weigh(final, request.loss_weight)
            fails = functools.partial(self._fails, request.function, side)
            stack.enter_context(driver.planner.divider.explaining_errors(fails, request.batch, parts))
            call = call_on(parts)
            for feature, notes in heard:
                call = feature.shape(call, request, notes)
            with torch.set_grad_enabled(request.training):
                yield call, shares

    def _meet(self, request: Request, note: Callable[[], Opening], stack: contextlib.ExitStack) -> list[Opening]:
        """The call lasts as long as the `stack`."""
        world, patient = self._world, bool(request.whole)
        try:
            meeting = world.call(request.name, Opening, note, self.driver.number, may_stop=True, patient=patient)
            openings = stack.enter_context(meeting)
        except BaseException:
            world.agent.put_order_back()
            self._digests.forget()
            raise
        stack.enter_context(torch.inference_mode(False))
        if request.whole or request.backward_later:  # with the script's hooks, each rank would save other tensors
            stack.enter_context(private.no_saved_tensor_hooks())
        return openings

    def _opening(self, request: Request, side: SideState, parts: list[Microbatch], shares: list[float]) -> Opening:
        """This rank's note. It fills in the `parts` and their `shares`."""
        world, driver, training = self._world, self.driver, request.training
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
        numbers = list(map(driver.deployment.numbers.get, cache_keys))
        program = None if numbers[0] is None else driver.deployment.programs.get(numbers[0])
        may_move = all(feature.lets_layers_move() for feature in self.features) and not parts[0].holds_cache()
        return Opening(
            notes=[feature.note(request, parts, program) for feature in self.features],
            batch=self._digest(request),
            modes=zlib.crc32(b"".join(modes)),
            scale=request.scale(),
            recordings=numbers,
            order=world.agent.take_order(driver.number if may_move else -1),
            meters=len(side.tables),
            seed=0 if training or request.whole else randomness.draw_seed(),
        )

    def _agree(self, request: Request, openings: Sequence[Opening]) -> None:
        if any(own.batch is None for own in openings):
            self._digests.forget()
        if openings[0].order is not None:
            self.driver.obey(openings[0].order)
        opening.compare(openings, request.name, self.driver.position.step)

    def _fails(self, function: BatchFunction, side: SideState, part: Microbatch) -> bool:
        return recording.dry_run(self.weights, function, side, part).fails()

    def _divide(
        self,
        request: Request,
        parts: list[Microbatch],
        heard: Sequence[tuple[Feature, Notes]],
        call_on: Callable[[list[Microbatch]], Call],
    ) -> list[Microbatch]:
        """No finer than the function can take, as the features would have it, and fine enough to fit."""
        planner, divider = self.driver.planner, self.driver.planner.divider
        if len(parts) > 1 and divider.may_choose(request.batch) and divider.is_doubtful(parts[-1].size):
            if request.training and (count := divider.finest(request.batch, len(parts))) < len(parts):
                parts = microbatches.split(request.batch, count)
        for feature, notes in heard:
            parts = feature.divide(request, parts, notes, call_on)
        planned = planner.is_planned_for(request.function, request.training) and not request.backward_later
        return self.driver.fit(request.batch, parts) if planned else parts

    def _call(self, request: Request, side: SideState, openings: Sequence[Opening], parts: list[Microbatch]) -> Call:
        driver, function, training = self.driver, request.function, request.training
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
            compiled=request.whole is None or training,  # a generation's shapes change with each token
        )

    def _digest(self, request: Request) -> int | None:
        if self._world.size == 1 or self._world.relay is not None:
            return 0
        if request.whole and Shadow in map(type, request.whole.leaves):
            return None
        return self._digests(request.batch, computed=request.backward_later or request.whole is not None)

    def _stream(self, request: Request, drawn: int) -> tuple[int, ...]:
        step, calls, seed = self.driver.position
        if request.whole:
            return ()
        return (seed, step, calls if request.backward_later else 0) if request.training else (drawn,)

    # Running

    def run(self, call: Call, collector: Collector, timed: Collection[int] = ()) -> Outcome:
        """A call that is refused leaves no gradient where there was none."""
        driver, runner = self.driver, self.driver.runner
        attempts = Attempts(driver, self.weights, call, functools.partial(self._attempt, collector, timed))
        try:
            for feature in self.features:
                if (outcome := feature.run(call, attempts)) is not None:
                    break
            else:
                outcome = attempts.until_recorded(call)
            if runner.noted != Findings():
                noted, runner.noted = runner.noted, Findings()
                driver.adapter.take_note(outcome.execution.call.as_given(), noted)
        except (SplitError, PlacementError, UsageError):
            attempts.gradients.clear_fresh()
            raise
        self.advance(outcome)
        return outcome

    def _attempt(self, collector: Collector, timed: Collection[int], call: Call) -> Outcome:
        def alone(call: Call) -> Outcome:
            if call.graphs is not None:
                call.graphs.flights.clear()
            return self.driver.runner.run(self.driver.deployment, call, collector, timed, self.driver.trace)

        collector.reset()
        for feature in self.features:
            if (outcome := feature.attempt(call, collector, alone)) is not None:
                return outcome
        return alone(call)

    def run_timed(self, call: Call, collector: Collector) -> Outcome:
        """The coordinator hears of the calls that the plan was made for."""
        if call.training != self.driver.planner.training:
            return self.run(call, collector)
        count = len(self.driver.deployment.share(len(call.microbatches)))
        outcome = self.run(call, collector, (count // 2,) if self.telemetry.begin_step() else ())
        self.report(outcome)
        return outcome

    def advance(self, outcome: Outcome) -> None:
        driver, call = self.driver, outcome.execution.call
        step, calls, seed = driver.position
        self.trace(outcome)
        if outcome.drew:  # as in one process, the next such call draws other numbers
            torch.empty(1, device="cpu").random_()
        if call.adds_gradients:
            driver.position = Position(step + 1, 0, seed)
        elif call.stream:
            driver.position = Position(step, calls + 1, seed)

    def trace(self, outcome: Outcome) -> None:
        driver, executor = self.driver, outcome.executor
        if driver.trace is not None and executor.spans is not None:
            trace, driver.trace = driver.trace, None
            numbers = [execution.numbers[microbatch] for execution, microbatch in executor.owners]
            if not trace.add(driver.position.step, executor.timetable, numbers, executor.spans):
                driver.trace = trace

    def report(self, outcome: Outcome) -> None:
        driver, call = self.driver, outcome.execution.call
        parts = call.microbatches
        laps = [lap for own in outcome.execution.laps.values() for lap in own]
        samples, count = sum(part.size for part in parts), len(driver.deployment.share(len(parts)))
        timed = [parts[outcome.execution.numbers[place]].elements() for place in outcome.execution.laps]
        scale = timed[0] / driver.blueprint.elements if timed and call.uneven else 1.0
        step, self._world.state.tokens = (
            driver.position.step or driver.position.calls,
            sum(map(Microbatch.tokens, parts)),
        )
        self.telemetry.end_step(step, samples, count, laps, driver.plan.number, scale)
