"""A step that stays open: `backward()` returns at once, and the model's backward pass runs during later calls.

`plan.turns` has the schedule. This file sees to it that no script can tell the difference:

    a use of a weight, a buffer or a gradient       a guard finishes the step first
    any call of swaprt's that is not patient        the world finishes it first
    a write to an input, an output or a seed        the graphs have copies
    a change of modes, attributes or variables      the step is finished with those as they were
    a hook, or a backward pass that leaves a trace  that pass runs at once, as does a program's first
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swaprt.comm import transactions
from swaprt.driver.driver import Driver
from swaprt.errors import UsageError
from swaprt.model.absent import is_away
from swaprt.own_calls.circumstances import Circumstances
from swaprt.own_calls.foresight import Foresight, Sight
from swaprt.own_calls.guard import Aliases, Guard
from swaprt.plan.turns import Limits, Progress
from swaprt.runtime.call import Call
from swaprt.runtime.executor import Execution, Owner
from swaprt.runtime.flights import Graphs
from swaprt.runtime.program import Program
from swaprt.runtime.results import Collector
from swaprt.runtime.runner import Outcome, Shortage
from swaprt.runtime.turn import Turn
from swaprt.state.findings import Findings
from swaprt.state.snapshot import SMALL, Snapshot
from swaprt.state.variables import UsersCode, Variables
from swaprt.support import private
from swaprt.swap.slots import cell_of
from swaprt.weights.store import Weights
from swaprt.weights.sums import Sums

CHANGES = 100  # of circumstances in the middle of a step, after which the user is told of their price


class Standing(NamedTuple):
    """What a rank says before a call with gradients."""

    frugal: bool  # it has no room for the call to run in parts
    room: float  # for the activations of the open step, in the bytes of recorded microbatches
    unchanged: bool  # the circumstances are those of what is pending
    sight: Sight


class Patience(NamedTuple):
    """What a rank says as the script's backward pass reaches a call."""

    may_wait: bool = False  # nothing could tell if the call's own ran later
    fitting: bool = False  # it could share turns with what is pending
    obstacle: str = ""  # why it may not wait, if the user could change that


class OpenStep:
    """Every rank calls each method, unless it says otherwise."""

    def __init__(self, driver: Driver, weights: Weights, traced: Callable[[Outcome], None]) -> None:
        self._driver, self._weights, self._world, self._traced = driver, weights, weights.world, traced
        settings = driver.planner.settings
        self._allowed = settings.may_split(self._world.size)
        self.foresight = Foresight(driver.runner, self._world.device)
        self._code = UsersCode(weights.anatomy.modules)
        self._tried: weakref.WeakSet[Program] = weakref.WeakSet()  # a backward pass of these has run at once
        self._advised, self._changes = False, 0
        self._leaves_traces = False  # a run has changed a variable of the script's
        self._aliases, self._thread = Aliases(), threading.current_thread()
        self._guarded: list[Tensor] = []
        self._guard: Guard | None = None  # from a call on, until a guarded tensor is used
        self._circumstances: Circumstances | None = None
        self._owed: list[Owner] = []
        self._progress = Progress.none(0)
        self._closing: tuple[Execution, Sums] | None = None  # the latest that was owed, and the step's sums
        self._program: Program | None = None  # of the latest call. All that are pending have its ranks.
        self._rooms: tuple[float, ...] = ()
        self._growth = 0.0  # of the largest microbatch that is owed, against the recorded one

    @property
    def pending(self) -> bool:
        return self._closing is not None or self.foresight.is_ahead

    @property
    def possible(self) -> bool:
        """With redundancy, a call's work must be done when it returns, since a lost rank takes its graphs along."""
        return self._allowed and transactions.current is None and not torch.are_deterministic_algorithms_enabled()

    # A call of the model

    @contextlib.contextmanager
    def during_call(self) -> Iterator[None]:
        """swaprt's own work passes the guard. This needs no other rank."""
        if self._guard is not None:
            self._guard.lower()
        variables = Variables(self._code)
        try:
            yield
        finally:
            self._leaves_traces |= variables.changed()
            if self._guard is not None:
                self._guard.put_up()

    def standing(self, call: Call, taken: float) -> Standing:
        """This rank's. Calls that wait for the script's `backward()` have `taken` so many bytes."""
        unchanged = not self.pending or (self._circumstances is not None and self._circumstances.hold())
        foresees = self._is_direct(call) and not self._leaves_traces and self.foresight.is_wanted
        sight = self.foresight.look(call) if foresees and not self._weights.anatomy.is_hooked() else Sight()
        return Standing(call.frugal, self._room(call, taken), unchanged, sight)

    def _is_direct(self, call: Call) -> bool:
        """Whether it is a call of the model itself, of a kind whose backward pass has been seen."""
        return call.graphs is not None and call.graphs.outlive_inputs and call.programs[0] in self._tried

    def _room(self, call: Call, taken: float) -> float:
        program, plan = call.programs[0], self._driver.plan
        place = self._driver.blueprint.mesh.place(self._world.rank)
        stages, room = [stage for stage in program.stages if stage.rank == place], float(program.footprint.room)
        if self._weights.memory.swapper is not None:  # it keeps the activations within their limit, if they have one
            room = plan.policy.rooms[place] if plan.swaps and plan.policy.rooms else math.inf
        largest = max(call.microbatches[0].elements(), self.foresight.largest) / program.footprint.elements
        growth = max(self._growth, largest)
        room = (room - taken) / max(growth, growth**2)
        each = sum(s.saved + s.held + s.revived + s.forward_temp + s.backward_temp for s in stages)
        return math.inf if room >= 2 * len(program.stages) * each else room  # so that turns can be used again

    def begin_call(self, call: Call, standings: Sequence[Standing]) -> Call:
        """Returns the call to run, which is its guess if that was right."""
        program, sights = call.programs[0], [own.sight for own in standings]
        if changed := not all(own.unchanged for own in standings):
            self._note_change()
        if changed or not self._suits(call):
            self.finish()
        self._rooms = tuple(own.room for own in standings)
        if not self._is_direct(call):
            return call
        self._program, self._thread = program, threading.current_thread()
        if self._guard is None:
            self._prepare_guard()
        if not self.foresight.guesses or not all(sight.guessed for sight in sights):
            self._drop_guesses(wrong=True)
            sights = [sight._replace(guessed=False) for sight in sights]
        return self.foresight.begin_call(call, _ranks(program), sights)

    def _suits(self, call: Call) -> bool:
        """Whether it can share a turn with what is pending."""
        if self._program is None or not self.pending:
            return True
        return self._is_direct(call) and _ranks(call.programs[0]) == _ranks(self._program)

    def before_call_without_gradients(self, call: Call) -> None:
        """What is pending stays so, unless the call would change what that reads."""
        if not call.programs[0].record.leaves_no_trace:
            self.finish()

    def _prepare_guard(self) -> None:
        """Before the call, whose graph will have views of the weights too."""
        local = [state.tensor for state in self._weights.local()]
        with private.no_torch_function():
            weights = [own for own in local if isinstance(own, nn.Parameter) and private.has_own_memory(own)]
            resident = [weight for weight in weights if not cell_of(weight)]
            gradients = [weight.grad for weight in resident if weight.grad is not None]
        self._put_under_guard([*local, *gradients, *self._aliases.of([*resident, *gradients])])

    def _put_under_guard(self, tensors: Sequence[Tensor]) -> None:
        self._guarded = list({id(tensor): tensor for tensor in tensors}.values())
        self._guard = Guard(self._guarded, self._on_use)
        self._world.open_steps[self._driver.number] = self

    def _on_use(self, changing: bool) -> None:
        """Another thread must not talk to the ranks. On a GPU, autograd has one that runs while this one waits."""
        if threading.current_thread() is self._thread or private.in_backward():
            self._world.settle()
        elif changing and self._closing is not None:
            raise UsageError(
                "Another thread uses the gradients, or writes to a weight, while backward passes are still to run. "
                "First read one weight's .grad in the thread that calls the model, which waits for them."
            )

    def run(self, call: Call, collector: Collector, alone: Callable[[Call], Outcome]) -> Outcome:
        """One attempt at a call beside what is pending. If that runs out of memory, it runs `alone`."""
        try:
            if call.graphs is None:
                return alone(replace(call, repeatable=True))
            return self._take_turn(call, collector)
        except Shortage:
            self.finish()
            self._allowed = False
            self._say("a call has run out of memory, so from now on backward() runs at once")
        collector.reset()
        return alone(call)

    def _take_turn(self, call: Call, collector: Collector) -> Outcome:
        lead = self.foresight.take() or self._fresh(call, collector)
        lead.call, lead.collector = replace(call, repeatable=True), collector
        foreseen = list(self.foresight.guesses)
        turn = self._turn(lead, len(call.microbatches), foreseen)
        try:
            outcome = self._driver.runner.take(self._driver.deployment, turn, self._driver.trace)
        except Exception:
            self._drop_guesses()
            raise
        if turn.spoilt:
            self._drop_guesses(wrong=True)
        self._note_circumstances()
        return outcome

    def _fresh(self, call: Call, collector: Collector) -> Execution:
        assert call.graphs is not None
        call.graphs.flights.clear()
        return self._driver.runner.prepare(call, _ranks(call.programs[0]), collector)

    def _turn(self, lead: Execution, due: int, foreseen: list[Execution]) -> Turn:
        """The ranks are sure to walk it to its end, so it counts as taken."""
        assert self._program is not None
        plan, owed = self._driver.plan, self._owed
        parts = min(len(execution.call.microbatches) for execution in (lead, *(own.execution for own in owed)))
        limits = Limits(tuple(room * parts for room in self._rooms), plan.policy.split)
        if parts > 1:
            limits = limits._replace(split=not plan.policy.whole)
        elif plan.swaps and not plan.policy.rooms:
            limits = limits._replace(most=min(plan.policy.window, 2))
        timetable, self._progress = self._driver.deployment.turn(
            self._program, self._so_far(), due, len(foreseen), limits
        )
        self._owed = owed[len(owed) - self._progress.owed[0] :]
        owners = [*owed, *(Owner(lead, microbatch) for microbatch in range(due)), *(Owner(own, 0) for own in foreseen)]
        return Turn(timetable, lead, owners, None, list(dict.fromkeys(own.execution for own in owed)), foreseen)

    def _so_far(self) -> Progress:
        assert self._program is not None
        return self._progress if self._progress.owed else Progress.none(len(self._program.stages))

    def _drop_guesses(self, wrong: bool = False) -> None:
        self.foresight.drop(wrong)
        self._progress = self._progress._replace(ahead=(0,) * len(self._progress.owed))

    def _note_circumstances(self) -> None:
        if self._circumstances is None and self._guard is not None:
            self._circumstances = Circumstances(
                self._weights.anatomy, self._driver.runner.watch.attributes(), self._code
            )
            self._put_under_guard([*self._guarded, *filterfalse(is_away, self._circumstances.tensors())])

    # The script's backward pass

    def patience(self, call: Call) -> Patience:
        """This rank's."""
        runner, graphs, program = self._driver.runner, call.graphs, call.programs[0]
        if graphs is None or program not in self._tried or graphs.retained or not graphs.trains:
            return Patience()
        if obstacle := self._obstacle(graphs, program):
            return Patience(obstacle=obstacle)
        if self._guard is None or not graphs.outlive_inputs or runner.noted != Findings() or not self._allowed:
            return Patience()
        return Patience(True, self._suits(call) and (self._circumstances is None or self._circumstances.hold()))

    def _obstacle(self, graphs: Graphs, program: Program) -> str:
        anatomy = self._weights.anatomy
        if transactions.current is not None:
            return "the job has redundancy"
        if torch.are_deterministic_algorithms_enabled() or torch.is_anomaly_enabled():
            return "torch is set to be deterministic, or to detect anomalies"
        if graphs.leaves or self._driver.runner.external.any_found:
            return "a tensor from outside the model needs its gradient"
        changing = Snapshot(anatomy.distinct, only=program.record.findings.changed)
        if graphs.hooked or anatomy.is_hooked() or changing.retains_gradients():
            return "the model has hooks, or retains gradients"
        return "the layers change variables of the script's" if self._leaves_traces else ""

    def advise(self, call: Call, notes: Sequence[Patience]) -> None:
        """Say once why the ranks take turns."""
        if not self._advised and len(call.microbatches) == 1 and (obstacle := max(own.obstacle for own in notes)):
            self._advised = True
            self._say(f"the ranks take turns, since backward() cannot be left for later while {obstacle}")

    def _note_change(self) -> None:
        self._changes += 1
        if self._changes == CHANGES:
            self._say(
                "the ranks take turns whenever the script changes the model's attributes or variables between calls"
            )

    def _say(self, text: str) -> None:
        if self._world.is_main:
            print(f"swaprt: {text}.", file=sys.stderr, flush=True)

    def owe(self, call: Call, elements: int, fitting: bool) -> None:
        """Leave a backward pass for later. It has its seeds."""
        if not fitting:
            guarded = self._guarded
            self.finish()
            self._put_under_guard(guarded)
        self._program = program = call.programs[0]
        if (sums := self._closing and self._closing[1]) is None:
            (sums := Sums(self._weights)).begin()
        execution, count = self._driver.runner.prepare(call, _ranks(program), Collector()), len(call.microbatches)
        if keys := program.record.findings.changed:  # later calls will change these
            execution.earlier = Snapshot(self._weights.anatomy.distinct, SMALL, keys)
        self._owed += [Owner(execution, microbatch) for microbatch in range(count)]
        self._progress, self._closing = self._so_far().owing(count), (execution, sums)
        self._growth = max(self._growth, elements / program.footprint.elements)
        self._note_circumstances()

    def note_backward(self, program: Program) -> None:
        """One has run at once, and has shown what it reaches and changes."""
        record, takes_turns = program.record, len(program.stages) * self._driver.plan.replicas > 1
        if takes_turns and not record.findings.in_backward and not record.carrying.alone:
            self._tried.add(program)

    # The end

    def finish(self) -> None:
        """Run what is owed, and sum the gradients. If nothing is pending, this needs no other rank."""
        if self._guard is not None:
            self._guard.lower()
        self._drop_guesses()
        circumstances, closing = self._circumstances, self._closing
        turn = closing and replace(self._turn(closing[0], 0, []), sums=closing[1])
        self.abandon()
        if turn is None:
            return
        assert circumstances is not None
        driver, name = self._driver, "the backward passes that were left for later"
        with (
            private.subclass_functions(),
            self._world.call(name, None, lambda: None, driver.number, patient=True),
            torch.inference_mode(False),
            private.no_saved_tensor_hooks(),
            circumstances.restored(),
        ):
            self._traced(driver.runner.take(driver.deployment, turn, driver.trace))

    def abandon(self) -> None:
        """This needs no other rank."""
        if self._guard is not None:
            self._guard.lower()
        self._world.open_steps.pop(self._driver.number, None)
        self.foresight.drop()
        self._guard = self._circumstances = self._closing = None
        self._owed, self._guarded, self._progress, self._growth = [], [], Progress.none(0), 0.0


def _ranks(program: Program) -> list[int]:
    return [stage.rank for stage in program.stages]
