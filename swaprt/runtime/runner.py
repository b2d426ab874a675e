"""Runs one call over one deployment: execute this rank's actions, sum gradients, and agree on how it went."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from swaprt.comm.failures import Failure, is_out_of_memory, raise_together, report
from swaprt.comm.world import World
from swaprt.errors import RemoteValueError
from swaprt.model import randomness, weight_grads
from swaprt.model.anatomy import Anatomy
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.executor import Call, Execution
from swaprt.runtime.external_parameters import ExternalParameters
from swaprt.runtime.glue_state import GlueState
from swaprt.runtime.results import Collector, Summary
from swaprt.runtime.trace import Trace
from swaprt.split.record import NEVER
from swaprt.weights.store import Weights
from swaprt.weights.sums import Sums

DRAIN_SECONDS = 5.0


class Closing(NamedTuple):
    """What a rank says at the end of a call."""

    summary: Summary
    gradients: dict[int, bool]  # see `Sums.had`
    failure: Failure | None
    repeatable: bool  # running the call again would count nothing twice


@dataclass
class Outcome:
    execution: Execution
    summaries: list[Summary]  # by rank
    loss_sums: list[Tensor]  # by rank


class Runner:
    def __init__(self, world: World, anatomy: Anatomy, weights: Weights) -> None:
        self._world, self._anatomy, self._weights = world, anatomy, weights
        self.external = ExternalParameters(anatomy)

    def run(
        self,
        deployment: Deployment,
        call: Call,
        collector: Collector,
        timed: Collection[int] = (),
        trace: Trace | None = None,
    ) -> Outcome:
        """Every rank calls this. The layers are timed in the microbatches `timed` of each replica."""
        execution, closings, loss_sums = self._attempt(deployment, call, collector, timed, trace)
        failures = [closing.failure for closing in closings]
        if {failure.kind for failure in failures if failure} == {RemoteValueError.__name__}:
            # The run left the recorded path after a cut. From now on, send every value that is within reach.
            records = [program.record for program in call.programs if program.record.settled != NEVER]
            for record in records:
                record.settled = NEVER
            if records and all(closing.repeatable for closing in closings):
                for state in self._weights.local_parameters() if call.training else ():
                    state.tensor.grad = None
                collector.reset()
                return self.run(deployment, call, collector, timed, trace)
        raise_together(execution.error, failures)
        return Outcome(execution, [closing.summary for closing in closings], loss_sums)

    def _is_repeatable(self, call: Call) -> bool:
        if any(program.record.written or program.record.counters for program in call.programs):
            return False
        return not call.training or all(state.tensor.grad is None for state in self._weights.local_parameters())

    def _attempt(
        self, deployment: Deployment, call: Call, collector: Collector, timed: Collection[int], trace: Trace | None
    ) -> tuple[Execution, list[Closing], list[Tensor]]:
        world, weights, anatomy = self._world, self._weights, self._anatomy
        programs, share = list(dict.fromkeys(call.programs)), deployment.share(len(call.microbatches))
        timetable, repeatable = deployment.timetable(programs, len(share)), self._is_repeatable(call)
        glue = GlueState(anatomy, call.programs, weights.holds)
        execution = Execution(
            world, anatomy.model, call, share.start, timetable, glue, weights.memory.swapper, collector
        )
        execution.timed, execution.spans = timed, None if trace is None else []
        if world.size > 1 and self.external.due(timetable):
            execution.on_backward = self.external.look
        sums = Sums(weights) if call.training else None
        direct = {id(weight): weight for program in programs for weight in program.direct if call.training}
        with contextlib.ExitStack() as stack:
            patience = DRAIN_SECONDS + 2 * max(deployment.plan.step_seconds, world.state.step_seconds)
            execution.on_error = lambda error: stack.enter_context(_exiting_after(patience, error))
            for program in programs:
                execution.attempt(program.check_hooks, anatomy)
            swaps = None if trace is None else trace.swaps
            with (
                torch.set_grad_enabled(call.training),
                randomness.preserved(world.device, any(program.record.python_random for program in programs)),
                glue.during_call(),
                weights.memory.during_call(timetable.actions, programs[0].units, programs[0].record.uses, swaps),
            ):
                if sums is not None:
                    sums.begin()
                with weight_grads.routing(list(direct.values())):
                    execution.run(sums)
            if world.size > 1:
                execution.attempt(glue.check_constants)
            if sums is not None:
                sums.wait()
            summary, numbers = collector.summary()
            closing = Closing(summary, sums.had if sums else {}, report(execution.error), repeatable)
            closings, vectors = world.exchange_numbers("ending a call", Closing, closing, numbers)
        if sums is not None:
            sums.finish([closing.gradients for closing in closings])
        return execution, closings, vectors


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
