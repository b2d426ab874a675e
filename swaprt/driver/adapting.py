"""Finds each microbatch of a call its program, and records again when one leaves the recorded path.

    run ── Retry ──> learn, record that microbatch, deploy ──> run again ── ...

The model's state is put back before each further attempt. The microbatches that had finished run forward again, for
that state and for their results, and add no gradient a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, TypeVar

from swaprt.driver.cache_keys import CacheKeys
from swaprt.driver.planner import Planner
from swaprt.errors import LinkError, PlacementError, SplitError, SwaprtError, UnreplicableError
from swaprt.model.randomness import stream_seed
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Blueprint, Deployment
from swaprt.runtime.joining import Axes
from swaprt.runtime.microbatches import Microbatch, doubled
from swaprt.runtime.program import Program
from swaprt.runtime.runner import Retry
from swaprt.state.findings import Findings
from swaprt.state.snapshot import spell
from swaprt.support.signatures import BatchFunction

T = TypeVar("T")


class Owner(Protocol):
    """Of the plan in force."""

    deployment: Deployment

    def swap_in(self, blueprint: Blueprint) -> int: ...

    def finish_steps(self) -> None: ...

    def give_up_replicas(self, why: str) -> bool: ...


class Adapter:
    """Every rank calls each method."""

    def __init__(self, owner: Owner, planner: Planner, cache_keys: CacheKeys) -> None:
        self._owner, self._planner, self._cache_keys = owner, planner, cache_keys
        self._axes: dict[int, Axes] = {}  # by the recording's number

    def programs(
        self, function: BatchFunction, training: bool, kinds: Sequence[Microbatch], numbers: list[int | None]
    ) -> list[Program]:
        """One for each of `kinds`. A new recording may outdate an earlier one, so this goes on until all are there."""
        while missing := [index for index, number in enumerate(numbers) if not self._owner.deployment.knows(number)]:
            microbatch = kinds[missing[0]]
            number = self._record(function, training, microbatch, numbers)
            for index in missing:
                if kinds[index].signature() == microbatch.signature():
                    numbers[index] = number
        return [self._owner.deployment.program(number) for number in numbers if number is not None]

    def _record(
        self,
        function: BatchFunction,
        training: bool,
        microbatch: Microbatch,
        in_use: Sequence[int | None],
        learnt: Findings | None = None,
        seed: int = 0,
    ) -> int:
        """Plans follow the new recording if they have to. If it cannot run, the old one stays."""
        self._owner.finish_steps()
        owner, planner, old = self._owner, self._planner, self._owner.deployment.blueprint
        findings = old.findings | (learnt or Findings())
        try:
            record = planner.record(
                function, microbatch, training, old.record.opened, findings, old.pinned, old.mesh, seed
            )
        except UnreplicableError as error:
            if not owner.give_up_replicas(str(error)):
                raise
            return self._record(function, training, microbatch, in_use, learnt, seed)
        new = self._cache_keys.file(record, function, training, microbatch)
        draft, planned = old.with_recording(new, in_use), planner.is_planned_for(function, training)
        if not planned or not record.asks_more_than(old.record):
            owner.swap_in(draft)
            if owner.deployment.programs.get(new.number) is not None:
                return new.number
        try:
            if planned:
                owner.swap_in(planner.following(draft, record, microbatch.elements()))
            owner.deployment.program(new.number)
        except PlacementError:
            if owner.deployment.blueprint is not old:
                owner.swap_in(old)
            raise
        return new.number

    def _learn(self, call: Call, index: int, learnt: Findings) -> Call:
        """Record microbatch `index` again. The new program serves it and the later ones of its kind."""
        microbatch, numbers = call.microbatches[index], list[int | None](program.number for program in call.programs)
        number = self._record(
            call.function, call.training, microbatch, numbers, learnt, stream_seed((*call.stream, index))
        )
        for position, other in enumerate(call.microbatches):
            outdated = position >= index or not self._owner.deployment.knows(numbers[position])
            if outdated and other.signature() == microbatch.signature():
                numbers[position] = number
        return replace(call, programs=self.programs(call.function, call.training, call.microbatches, numbers))

    def persist(self, call: Call, attempt: Callable[[Call], T], start_over: Callable[[], bool] = lambda: True) -> T:
        """`start_over` takes back the gradients that the call has added, and tells whether it could."""
        tried: set[tuple[int, str, Findings]] = set()
        while True:
            try:
                return attempt(call)
            except Retry as caught:
                first, learnt, finished, error = caught.first, caught.findings, caught.finished, caught.error
            record, replicated = call.programs[first.microbatch].record, self._owner.deployment.mesh.replicas > 1
            if (case := (first.microbatch, first.failure.message, record.findings)) in tried:
                counters = frozenset(key for program in call.programs for key in program.record.carrying.counters)
                learnt |= Findings(changed=learnt.watched, uneven=counters, exact=True)  # the recording missed it
                if record.findings | learnt == record.findings and not self._owner.give_up_replicas(str(error)):
                    error.args = (f"{error} Another dry run has not helped. Have every call take that path.",)
                    raise error
            tried.add(case)
            try:
                call = replace(self._learn(call, first.microbatch, learnt), counted=call.counted | finished)
            except SwaprtError as refusal:
                if first.failure.message not in str(refusal):
                    refusal.args = (f"{first.failure.message} {refusal}",)
                raise
            for rider in call.riders:
                call = rider.after_setback(call, start_over)
            carrying = call.programs[first.microbatch].record.carrying
            ahead = replicated and max(call.counted, default=0) > first.microbatch
            if (ahead and (carrying.counters or carrying.common or carrying.unreplicable)) or (
                call.order and not call.any_order
            ):
                if not start_over():  # a later microbatch has run on a state that this one would have changed
                    raise SplitError(f"{error} Another replica has added its gradients already. Clear them, and go on.")
                call = replace(call, counted=frozenset(), order=())

    def batch_axes(self, call: Call) -> Axes:
        """Those of the function's output that double in a recording with twice the samples."""
        number, blueprint = call.programs[0].number, self._owner.deployment.blueprint
        if number not in self._axes:
            facts = blueprint.record.opened, blueprint.findings, blueprint.pinned, blueprint.mesh
            try:
                once, twice = (
                    self._planner.record(call.function, microbatch, False, *facts).shapes
                    for microbatch in (call.microbatches[0], doubled(call.microbatches))
                )
            except LinkError:
                raise
            except Exception:  # the function takes only one size
                once = twice = []
            pairs = [enumerate(zip(*shapes, strict=False)) for shapes in zip(once, twice, strict=False)]
            self._axes[number] = [[axis for axis, (one, two) in own if one != two] for own in pairs]
        return self._axes[number]

    def take_note(self, call: Call, noted: Findings) -> None:
        """Backward, or a lone rank, has changed state that no rule covered. That may have done no harm."""
        before = call.programs[0].record.carrying.alone
        after = self._learn(call, 0, noted).programs[0].record.carrying.alone
        if noted.in_backward and len(call.microbatches) > 1 and (units := set(after).difference(before)):
            raise SplitError(
                f"Backward has changed {spell(min(noted.in_backward))} for the first time, and {min(units)} reads it "
                "in forward, so the microbatches of this step met in another order than in one process. Later steps "
                "keep that order. Clear the gradients, and go on."
            )
