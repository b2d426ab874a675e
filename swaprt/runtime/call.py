"""One call as the executor gets it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import Tensor

from swaprt.runtime.deployment import Deployment
from swaprt.runtime.flights import Graphs
from swaprt.runtime.losses import Rules
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Program
from swaprt.runtime.timetable import Passes, Timetable
from swaprt.split.record import Record
from swaprt.split.tape import TapeEntry
from swaprt.state.side_state import SideState
from swaprt.support.signatures import BatchFunction

Work = Callable[[], None]


class Rider:
    """What a feature has the runner and the executor do in one call. Each method does nothing, unless overridden."""

    needs_checks = False  # even on a lone rank, which otherwise runs unwatched

    def attempt(self) -> contextlib.AbstractContextManager[None]:
        """Around each attempt at the call."""
        return contextlib.nullcontext()

    def check_path(self, tape: Sequence[TapeEntry], record: Record) -> None:
        """At the end of a microbatch's forward pass. It may raise a `GuardFailure`."""

    def begin_backward(self, stage: int, microbatch: int) -> None:
        pass

    def around_product(self, weight: Tensor, work: Work) -> Work:
        """What runs in place of the `work` that adds to a weight's gradient."""
        return work

    def after_setback(self, call: Call, start_over: Callable[[], bool]) -> Call:
        """The call to go on with, once a microbatch that left its path has been recorded."""
        return call


@dataclass
class Call:
    """What the script asks for. Lists are by microbatch of the whole batch."""

    function: BatchFunction
    training: bool
    microbatches: list[Microbatch]
    programs: list[Program]
    stream: tuple[int, ...]  # what seeds the random streams. If it is empty, the script's own generators go on.
    counted: frozenset[int] = frozenset()  # those whose gradients an earlier attempt has added
    graphs: Graphs | None = None  # if backward is a call of its own
    resumed: bool = False  # this is that call
    rules: Rules = field(default_factory=dict)  # for the entries of a loss
    side: SideState = field(default_factory=SideState)
    step: int = 0  # for messages
    order: Sequence[int] = ()  # in which the microbatches run, unless it is their own
    uneven: bool = False  # the schedule, and the timings, follow their sizes
    compiled: bool = False  # its layers may run compiled
    repeatable: bool = False  # if it runs out of memory, it will be tried again
    divisible: bool = False  # its one microbatch may be divided further
    riders: tuple[Rider, ...] = ()
    origin: str = ""  # where the script has made it, if its errors may come late

    executed_by: ClassVar[Any] = None  # a subclass of `Execution`, for a subclass that needs one

    def timetable(self, deployment: Deployment) -> Timetable:
        share = deployment.share(len(self.microbatches))
        sizes = [self.microbatches[self.numbers[place]].elements() for place in share] if self.uneven else ()
        return deployment.timetable(list(dict.fromkeys(self.programs)), len(share), self.passes, sizes)

    def as_given(self) -> Call:
        """Before any feature took it over."""
        return self

    def hollowed(self) -> Call:
        """Without its batch, which may refer to its outputs."""
        return replace(self, microbatches=[Microbatch([], None, own.size) for own in self.microbatches])

    def root_of(self, microbatch: int) -> int:
        """The flight on the last stage whose backward pass the script's gradients seed."""
        return microbatch

    @property
    def frugal(self) -> bool:
        return self.graphs is not None and self.graphs.frugal

    @property
    def numbers(self) -> Sequence[int]:
        return self.order or range(len(self.microbatches))

    @property
    def any_order(self) -> bool:
        """Whether no microbatch leaves anything for the next."""
        findings = self.programs[0].record.findings
        stateful = (
            findings.changed or findings.written or any(own.record.carrying.unreplicable for own in self.programs)
        )
        return not stateful and not self.side.tables and "cat" not in self.rules.values()

    @property
    def passes(self) -> Passes:
        if self.resumed:
            return Passes.BACKWARD
        return Passes.BOTH if self.training and self.graphs is None else Passes.FORWARD

    @property
    def adds_gradients(self) -> bool:
        return self.passes is not Passes.FORWARD and (self.graphs is None or self.graphs.trains)
