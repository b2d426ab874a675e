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
from swaprt.comm import layouts
from swaprt.comm.failures import Failure, exiting_after, report, shared_error
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.errors import RemoteValueError, SplitError, SwaprtError
from swaprt.model import randomness, weight_grads
from swaprt.model.anatomy import Anatomy
from swaprt.model.findings import Findings
from swaprt.model.ledger import Ledger
from swaprt.model.side_state import Copier, Kept, SideState
from swaprt.model.snapshot import Key, value_of
from swaprt.runtime import flags, replicas
from swaprt.runtime.compiling import Compiler
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.executor import Call, Execution
from swaprt.runtime.external_parameters import ExternalParameters
from swaprt.runtime.glue_state import GlueState
from swaprt.runtime.program import Program
from swaprt.runtime.replicas import Print
from swaprt.runtime.results import Collector, Summary
from swaprt.runtime.timetable import Passes
from swaprt.runtime.trace import Trace
from swaprt.runtime.watch import GuardFailure, Watch
from swaprt.support.objects import all_tensors
from swaprt.weights.merging import Merging
from swaprt.weights.store import Weights
from swaprt.weights.sums import Had, Sums, add_late

DRAIN_SECONDS = 5.0
_NOTHING = contextlib.nullcontext()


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


@dataclass
class Outcome:
    execution: Execution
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
        kept, side = call.side.keep(), call.side.ledger()
        try:
            execution, closings, sums = self._attempt(deployment, call, collector, timed, trace, kept)
            outcome = self._conclude(deployment, call, execution, closings, sums)
            self._share_side_state(call.side, side, closings)
            return outcome
        except Exception:
            kept.restore()
            raise
        finally:
            self.watch.end_call()

    def _conclude(
        self, deployment: Deployment, call: Call, execution: Execution, closings: list[Closing], loss_sums: list[Tensor]
    ) -> Outcome:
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
        return Outcome(execution, summaries, loss_sums, any(closing.drew for closing in closings))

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
        self,
        deployment: Deployment,
        call: Call,
        collector: Collector,
        timed: Collection[int],
        trace: Trace | None,
        side: Kept,
    ) -> tuple[Execution, list[Closing], list[Tensor]]:
        world, weights, anatomy, plan = self._world, self._weights, self._anatomy, deployment.plan
        programs, share = list(dict.fromkeys(call.programs)), deployment.share(len(call.microbatches))
        sizes = [call.microbatches[call.numbers[place]].elements() for place in share] if call.uneven else ()
        findings = programs[0].record.findings
        if call.meeting is None:
            timetable = deployment.timetable(programs, len(share), call.passes, sizes)
        else:
            timetable = deployment.timetable_in_parts(programs[0], len(share), call.passes)
        glue = GlueState(anatomy, call.programs, weights.holds, in_parts=world.size > 1)
        execution = Execution(
            world, anatomy, call, share.start, timetable, glue, self.watch, weights.memory.swapper, collector
        )
        execution.flags = own_flags = flags.Flags(weights)
        execution.compiler = self.compiler if call.compiled else None
        execution.timed, execution.spans = timed, None if trace is None else []
        if call.passes is not Passes.FORWARD and self.external.due(programs):
            execution.on_backward = self.external.look
        sums = Sums(weights) if call.adds_gradients else None
        merging = Merging(weights, findings.written if plan.replicas > 1 else ())
        direct = {id(weight): weight for program in programs for weight in program.direct if call.training}
        heads = {weight: execution.heads.linear for program in programs for weight in program.heads}
        strict = world.size > 1 or plan.swaps or plan.schedule == "gpipe" or call.graphs is not None
        strict |= bool(call.order) or call.regrouped or call.trimmed
        strict |= any(own.record.regions or own.recompute or own.heads for own in programs)
        at_leisure = strict and not call.training and len(call.microbatches) == 1
        with contextlib.ExitStack() as stack:
            patience = DRAIN_SECONDS + 2 * max(plan.step_seconds, world.state.step_seconds)
            execution.on_error = lambda error: stack.enter_context(exiting_after(patience, error))
            for program in programs:
                execution.attempt(0, program.check_hooks, anatomy)
            swaps, noted = None if trace is None else trace.swaps, self.noted
            uses, stashes = programs[0].record.uses, {} if call.graphs is None else call.graphs.stashes
            with (
                torch.set_grad_enabled(call.training),
                randomness.preserved(world.device, findings.python_random),
                self.watch.during_call(programs, noted, strict, plan.replicas > 1, at_leisure),
                contextlib.nullcontext() if call.resumed else glue.during_call(),
                self.external.watching(weights.optimizers if call.adds_gradients else ()),
                contextlib.ExitStack() as swapping,
            ):
                paging = functools.partial(
                    weights.memory.during_call, timetable.actions, programs[0].units, uses, stashes, swaps
                )
                execution.attempt(0, lambda: swapping.enter_context(paging()))  # the peers count on its transfers
                if sums is not None:
                    sums.begin()
                with (
                    weight_grads.routing(list(direct.values()), heads),
                    call.additions.attempt() if call.additions else _NOTHING,
                ):
                    execution.run(sums)
                if at_leisure:
                    execution.object_if(self.watch.check_state)
            if sums is not None:
                sums.wait()
            merging.finish()
            summary, numbers = collector.summary()
            closing = Closing(
                summary,
                sums.had if sums else {},
                bool(late := sums.late() | sums.shared(own_flags.unsummed()) if sums else {}),
                report(execution.error),
                _objection(execution),
                self.watch.undoable() and all(microbatch.undoable() for microbatch in call.microbatches),
                None if self.watch.noted is noted else self.watch.noted,
                glue_keys := self._changed_in_glue(execution, programs),
                [key for key in glue_keys if not all_tensors(value_of(anatomy.distinct, key))],
                replicas.prints_of(weights.attributes.freezer(), anatomy.distinct, built)
                if (built := self.watch.built)
                else {},
                execution.drew,
                timetable.ranks[-1] == world.rank and side.changed(),
                own_flags.changes(),
            )
            closings, vectors = world.exchange_numbers("ending a call", Closing, closing, numbers)
        if sums is not None:
            sums.finish([closing.gradients for closing in closings])
        flags.share(weights, [closing.flags for closing in closings])
        if any(closing.late for closing in closings):
            add_late(weights, late)
        return execution, closings, vectors

    def _changed_in_glue(self, execution: Execution, programs: Sequence[Program]) -> list[Key]:
        findings = programs[0].record.findings
        keys = findings.in_glue.difference(findings.local, *(program.record.carrying.counters for program in programs))
        is_last = self._world.size > 1 and execution.timetable.ranks[-1] == self._world.rank
        return sorted(self.watch.changed() & keys) if keys and is_last else []


def _objection(execution: Execution) -> Objection | None:
    if execution.objection is None:
        return None
    microbatch, error = execution.objection
    findings = (
        error.findings if isinstance(error, GuardFailure) else Findings(varying=isinstance(error, RemoteValueError))
    )
    kind = type(error) if isinstance(error, RemoteValueError) else SplitError
    return Objection(microbatch, Failure(kind.__name__, str(error), ours=True, out_of_memory=False), findings)
