"""Runs one call over one deployment: execute this rank's actions, sum gradients, and agree on how it went."""

from __future__ import annotations

import contextlib
import functools
import operator
import traceback
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from swaprt import errors
from swaprt.autograd import weight_grads
from swaprt.comm import layouts
from swaprt.comm.failures import Failure, exiting_after, report, shared_error
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.errors import RemoteValueError, SplitError, SwaprtError
from swaprt.model import randomness
from swaprt.model.anatomy import Anatomy
from swaprt.runtime import flags, replicas
from swaprt.runtime.call import Call
from swaprt.runtime.compiling import Compiler
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.executor import Execution, Executor, Owner, lateness
from swaprt.runtime.external_parameters import ExternalParameters
from swaprt.runtime.glue_state import GlueState
from swaprt.runtime.program import Program
from swaprt.runtime.replicas import Print
from swaprt.runtime.results import Collector, Summary
from swaprt.runtime.timetable import Passes
from swaprt.runtime.trace import Trace
from swaprt.runtime.turn import Turn
from swaprt.runtime.watch import GuardFailure, Watch
from swaprt.state.findings import Findings
from swaprt.state.ledger import Ledger
from swaprt.state.side_state import Copier, Kept, SideState
from swaprt.state.snapshot import Key, value_of
from swaprt.support.objects import all_tensors
from swaprt.weights.merging import Merging
from swaprt.weights.store import Weights
from swaprt.weights.sums import Had, Sums, add_late

DRAIN_SECONDS = 5.0


class Objection(NamedTuple):
    """Why a rank gave up a microbatch."""

    microbatch: int
    failure: Failure
    findings: Findings


class Closing(NamedTuple):
    """What a rank says at the end of a call."""

    summary: Summary
    gradients: Had
    late: bool  # some came after their sums had begun
    failure: Failure | None
    objection: Objection | None
    undoable: bool
    noted: Findings | None  # changes that nothing expected, and that stand
    glue: list[Key]  # what the call has changed in glue, from the last stage
    plain: list[Key]  # of that: what holds no tensor, such as a configuration
    built: dict[Key, Print]  # state that all replicas must agree on
    drew: bool
    side: bool  # it has changed the function's side state
    flags: flags.Changes
    spoilt: bool  # a foreseen call has failed


@dataclass
class Outcome:
    execution: Execution
    executor: Executor
    summaries: list[Summary]  # by rank
    loss_sums: list[Tensor]  # by rank
    drew: bool  # random numbers, if it had no gradients


class Retry(Exception):
    """On all ranks: some microbatch has left the recorded path. The model's state is as it was before the call."""

    def __init__(self, first: Objection, findings: Findings, finished: frozenset[int], error: SwaprtError) -> None:
        self.first, self.findings, self.finished, self.error = first, findings, finished, error


class Shortage(Exception):
    """On all ranks: these have run out of memory. But for its gradients, the model is as it was before the call."""

    def __init__(self, ranks: list[int], error: BaseException) -> None:
        self.ranks, self.error = ranks, error


class Runner:
    def __init__(self, world: World, anatomy: Anatomy, weights: Weights) -> None:
        self._world, self._anatomy, self._weights = world, anatomy, weights
        self.external, self.watch = ExternalParameters(anatomy), Watch(anatomy)
        self.compiler: Compiler | None = None
        self.noted = Findings()  # changes that calls have made without a rule for them

    def run(
        self,
        deployment: Deployment,
        call: Call,
        collector: Collector,
        timed: Collection[int] = (),
        trace: Trace | None = None,
    ) -> Outcome:
        """Every rank calls this. The layers are timed in the microbatches `timed` of each replica."""
        programs, share = list(dict.fromkeys(call.programs)), deployment.share(len(call.microbatches))
        timetable = call.timetable(deployment)
        execution = self.prepare(call, timetable.ranks, collector, share.start)
        execution.timed = timed
        if call.passes is not Passes.FORWARD and self.external.due(programs):
            execution.on_backward = self.external.look
        if (sums := Sums(self._weights) if call.adds_gradients else None) is not None:
            sums.begin()
        owners = [Owner(execution, microbatch) for microbatch in range(len(share))]
        return self.take(deployment, Turn(timetable, execution, owners, sums), trace)

    def prepare(self, call: Call, ranks: Sequence[int], collector: Collector, first: int = 0) -> Execution:
        glue = GlueState(self._anatomy, call.programs, self._weights.holds, in_parts=self._world.size > 1)
        kind: type[Execution] = call.executed_by or Execution
        return kind(self._world, self._anatomy, call, first, ranks, glue, self.watch, collector)

    def take(self, deployment: Deployment, turn: Turn, trace: Trace | None) -> Outcome:
        """Every rank calls this."""
        call = turn.lead.call
        kept, side = call.side.keep(), call.side.ledger()
        executor = Executor(self._world, turn.timetable, turn.owners, self._weights.memory.swapper)
        try:
            with executor.leading(turn.lead):
                closings, sums = self._attempt(deployment, turn, executor, trace, kept)
            outcome = self._conclude(deployment, call, executor, closings, sums)
            self._share_side_state(call.side, side, closings)
            return outcome
        except Exception:
            kept.restore()
            raise
        finally:
            self.watch.end_call()

    def _conclude(
        self, deployment: Deployment, call: Call, executor: Executor, closings: list[Closing], loss_sums: list[Tensor]
    ) -> Outcome:
        execution = executor.lead
        for closing in closings:
            self.noted |= closing.noted or Findings()
        if any(failures := [closing.failure for closing in closings]):
            error = shared_error(execution.error or (execution.objection and execution.objection[1]), failures)
            short = [rank for rank, failure in enumerate(failures) if failure and failure.out_of_memory]
            if call.repeatable and len(short) == sum(map(bool, failures)) and all(own.undoable for own in closings):
                self.watch.undo()
                raise Shortage(short, error)
            raise error
        if any(closing.objection for closing in closings):
            self.watch.undo()
            raise self._retry(deployment, execution, closings)
        mesh = deployment.mesh
        for closing, other in zip(closings, closings[mesh.stages : mesh.size - mesh.spare], strict=False):
            replicas.compare(closing.built, other.built)
        self._share_glue(call, closings)
        summaries = [closing.summary for closing in closings]
        return Outcome(execution, executor, summaries, loss_sums, any(closing.drew for closing in closings))

    def _share_side_state(self, side: SideState, ledger: Ledger, closings: Sequence[Closing]) -> None:
        source = next((rank for rank, closing in enumerate(closings) if closing.side), None)
        if source is None or self._world.size == 1:
            return
        copier = Copier(self._anatomy, self._world.device.torch)
        is_source, transport = self._world.rank == source, self._world.transport
        said = layouts.take_apart(copier.read(ledger.update()), "A metric") if is_source else ()
        outline, tensors = transport.tell_all(source, "a metric", *said)
        transport.flush()
        frozen = () if is_source else layouts.put_together(Outline(*outline), tensors)
        self._world.together("taking in metrics", lambda: copier.write(side, frozen))

    def _retry(self, deployment: Deployment, execution: Execution, closings: Sequence[Closing]) -> Exception:
        objections = {rank: closing.objection for rank, closing in enumerate(closings) if closing.objection}
        rank, first = min(objections.items(), key=lambda entry: entry[1].microbatch)
        error: SwaprtError = errors.by_name(first.failure.kind)(first.failure.message)
        error.secondhand = True
        if rank == self._world.rank and execution.objection is not None:
            error = execution.objection[1]
            traceback.clear_frames(error.__traceback__)  # they hold activations
        if not all(closing.undoable for closing in closings):
            return SplitError(
                f"{error} This call has made an update that cannot be undone, so it cannot be run again. Have the "
                "example take that path too, with a weight of zero where need be."
            )
        count, mesh, finished = len(execution.call.microbatches), deployment.mesh, set[int]()
        for replica in range(mesh.replicas):
            given_up = [objections[rank].microbatch for rank in mesh.members(replica) if rank in objections]
            finished.update(k for k in mesh.share(count, replica) if k < min(given_up, default=count))
        findings = functools.reduce(operator.or_, (objection.findings for objection in objections.values()))
        numbers = execution.call.numbers
        first = first._replace(microbatch=numbers[first.microbatch])
        return Retry(first, findings, frozenset(numbers[place] for place in finished), error)

    def _share_glue(self, call: Call, closings: Sequence[Closing]) -> None:
        """Only the last stage has run all of the glue."""
        attributes, followed = self._weights.attributes, set[Key]()
        for rank, closing in enumerate(closings):
            attributes.holders |= dict.fromkeys(closing.glue, frozenset([rank]))
            followed |= call.programs[0].record.findings.carried.intersection(closing.glue).union(closing.plain)
        attributes.copy_to(attributes.everyone, followed)
        attributes.holders |= dict.fromkeys(followed, attributes.everyone)

    def _attempt(
        self, deployment: Deployment, turn: Turn, executor: Executor, trace: Trace | None, side: Kept
    ) -> tuple[list[Closing], list[Tensor]]:
        world, weights, anatomy, plan = self._world, self._weights, self._anatomy, deployment.plan
        execution, timetable, sums, programs = turn.lead, turn.timetable, turn.sums, turn.programs()
        call, findings = execution.call, programs[0].record.findings
        executor.flags = own_flags = flags.Flags(weights)
        executor.compiler = self.compiler if call.compiled else None
        executor.sums, executor.spans = sums, None if trace is None else []
        merging = Merging(weights, findings.written if plan.replicas > 1 else ())
        direct = {id(weight): weight for program in programs for weight in program.direct if call.training}
        heads = {weight: executor.heads.linear for program in programs for weight in program.heads}
        strict = world.size > 1 or plan.swaps or plan.schedule == "gpipe" or call.graphs is not None
        strict |= bool(call.order) or any(rider.needs_checks for rider in call.riders)
        strict |= any(own.record.regions or own.recompute or own.heads for own in programs)
        at_leisure = strict and not call.training and len(call.microbatches) == 1
        with contextlib.ExitStack() as stack:
            patience = DRAIN_SECONDS + 2 * max(plan.step_seconds, world.state.step_seconds)
            executor.on_error = functools.partial(_exit_unless_drained, stack, patience, turn)
            for program in programs:
                execution.attempt(0, program.check_hooks, anatomy)
            swaps, noted = None if trace is None else trace.swaps, self.noted
            uses = programs[0].record.uses
            with (
                torch.set_grad_enabled(call.training),
                randomness.preserved(world.device, findings.python_random),
                self.watch.during_call(programs, noted, strict, plan.replicas > 1, at_leisure),
                contextlib.nullcontext() if call.resumed else execution.glue.during_call(),
                self.external.watching(weights.optimizers if call.adds_gradients else ()),
                turn.stashes(executor.swapper is not None) as stashes,
                contextlib.ExitStack() as swapping,
            ):
                paging = functools.partial(
                    weights.memory.during_call, timetable.actions, programs[0].units, uses, stashes, swaps
                )
                execution.attempt(0, lambda: swapping.enter_context(paging()))  # the peers count on its transfers
                with weight_grads.routing(list(direct.values()), heads), contextlib.ExitStack() as riding:
                    for rider in call.riders:
                        riding.enter_context(rider.attempt())
                    executor.run()
                if at_leisure:
                    execution.object_if(self.watch.check_state)
            if sums is not None:
                sums.wait()
            merging.finish()
            summary, numbers = execution.collector.summary()
            (late_error, origin), wrong = turn.take_late_error(), turn.wrong_guess()
            undoable = self.watch.undoable()
            execution.error = late_error or execution.error or (None if undoable else wrong)
            closing = Closing(
                summary,
                sums.had if sums else {},
                bool(late := sums.late() | sums.shared(own_flags.unsummed()) if sums else {}),
                report(execution.error, origin and f" ({lateness(origin)})"),
                _objection(execution),
                undoable and late_error is None and all(part.undoable() for part in call.microbatches),
                None if self.watch.noted is noted else self.watch.noted,
                glue_keys := self._changed_in_glue(execution, programs),
                [key for key in glue_keys if not all_tensors(value_of(anatomy.distinct, key))],
                replicas.prints_of(weights.attributes.freezer(), anatomy.distinct, built)
                if (built := self.watch.built)
                else {},
                execution.drew,
                timetable.ranks[-1] == world.rank and side.changed(),
                own_flags.changes(),
                wrong is not None,
            )
            closings, vectors = world.exchange_numbers("ending a call", Closing, closing, numbers)
        if sums is not None:
            sums.finish([closing.gradients for closing in closings])
        flags.share(weights, [closing.flags for closing in closings])
        if any(closing.late for closing in closings):
            add_late(weights, late)
        turn.spoilt = any(closing.spoilt for closing in closings)
        return closings, vectors

    def _changed_in_glue(self, execution: Execution, programs: Sequence[Program]) -> list[Key]:
        findings = programs[0].record.findings
        keys = findings.in_glue.difference(findings.local, *(program.record.carrying.counters for program in programs))
        is_last = self._world.size > 1 and execution.ranks[-1] == self._world.rank
        return sorted(self.watch.changed() & keys) if keys and is_last else []


def _exit_unless_drained(stack: contextlib.ExitStack, seconds: float, turn: Turn, error: Exception) -> None:
    if error is not turn.wrong_guess():
        stack.enter_context(exiting_after(seconds, error))


def _objection(execution: Execution) -> Objection | None:
    if execution.objection is None:
        return None
    microbatch, error = execution.objection
    findings = (
        error.findings if isinstance(error, GuardFailure) else Findings(varying=isinstance(error, RemoteValueError))
    )
    kind = type(error) if isinstance(error, RemoteValueError) else SplitError
    return Objection(microbatch, Failure(kind.__name__, str(error), ours=True, out_of_memory=False), findings)
