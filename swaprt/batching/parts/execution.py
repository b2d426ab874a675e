"""A call whose microbatches are the parts of one batch, and how the executor's actions differ for it."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from swaprt.batching.parts.meeting import Meeting, PartRun
from swaprt.errors import LinkError, SplitError
from swaprt.model import randomness
from swaprt.plan.schedule import for_parts
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.executor import Execution, Key, Task
from swaprt.runtime.flights import Flight
from swaprt.runtime.timetable import Passes, Timetable, make_timetable
from swaprt.runtime.watch import WatchedRun
from swaprt.split.tape import Handover

WHOLE = -1  # in place of a microbatch's number


class _Execution(Execution):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._meeting = cast(PartedCall, self.call).meeting
        self._waiting: list[Handover] = []  # the parts that have reached the meeting

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._waiting.clear()

    def _try_stage(self, stage: int, microbatch: int, flight: Flight, handover: Handover) -> None:
        try:
            self._run_stage(stage, microbatch, flight, handover)
            if len(self._waiting) == len(self.call.microbatches):
                self._meet(stage)
        except LinkError:
            raise
        except Exception as error:  # the whole batch may not raise
            self._give_up(0, SplitError(f"In parts, the batch raises {error!r}."))

    def _task(self, stage: int, microbatch: int) -> Task:
        if microbatch == WHOLE:
            return Task(self.numbers[0], self.call.as_given().microbatches[0], WHOLE, True, WatchedRun)
        task = super()._task(stage, microbatch)
        return task._replace(is_last=False, make_run=functools.partial(PartRun, self._meeting))

    def _start_random(self, task: Task, python: bool) -> None:
        super()._start_random(task, python)
        if self._random is not None and self._meeting.drawing and not task.is_last:
            stream = randomness.seed_from(*self._random.torch), task.number
            randomness.start_stream(self.world.device, stream, python=False)

    def _hand_on(self, key: Key, flight: Flight, handover: Handover, fresh: list[Tensor]) -> None:
        if key[0] == self._last:
            self._waiting.append(handover)
        else:
            super()._hand_on(key, flight, handover, fresh)

    def _meet(self, stage: int) -> None:
        call, meeting, flight, parts, self._waiting = self.call, self._meeting, Flight(), self._waiting, []
        flights = [self._flights.get((stage, microbatch), Flight()) for microbatch in range(len(parts))]
        handover = meeting.join(parts, [part.size for part in call.microbatches], flights, self._graphs.anchor)
        reads = [part.reads for part in parts]
        del parts
        if meeting.drawing and self._random is not None:
            handover.random = randomness.one_draw_later(self.world.device, self._random)
        self._run_stage(stage, WHOLE, flight, handover)
        meeting.compare(reads, handover.reads)
        if call.training:
            self._flights[stage, WHOLE] = flight

    def _backward(self, stage: int, microbatch: int) -> None:
        if (whole := self._flights.pop((stage, WHOLE), None)) is not None:
            self.attempt(microbatch, self._run_backward, (stage, microbatch), whole, whole.seeds)
            del whole
        seeds = self._flights[stage, microbatch].seeds
        super()._backward(stage, microbatch)
        if isinstance(seeds, list):  # a retained graph fills them in again
            seeds[:] = [None] * len(seeds)


@dataclass(kw_only=True)
class PartedCall(Call):
    meeting: Meeting
    given: Call | None  # with the whole batch as its one microbatch

    executed_by = _Execution

    def timetable(self, deployment: Deployment) -> Timetable:
        program, count, passes = self.programs[0], len(deployment.share(len(self.microbatches))), self.passes
        if (key := ("parts", count, passes.value, program.number)) not in deployment.timetables:
            policy = for_parts(len(program.stages), deployment.plan.policy.whole)
            halves = [Passes.FORWARD, Passes.BACKWARD] if passes is Passes.BOTH else [passes]
            made = [make_timetable(program.stages, count, policy, half, 0, deployment.rank) for half in halves]
            actions = [action for half in made for action in half.actions]
            expected = sum((half.expected for half in made), Counter[int]())
            deployment.timetables[key] = replace(made[-1], actions=actions, expected=expected)
        return deployment.timetables[key]

    def as_given(self) -> Call:
        return self.given or self

    def hollowed(self) -> Call:
        return replace(cast(PartedCall, super().hollowed()), given=None)

    def root_of(self, microbatch: int) -> int:
        return WHOLE
