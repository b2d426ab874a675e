"""One call as the executor gets it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from swaprt.model.side_state import SideState
from swaprt.runtime.additions import Additions
from swaprt.runtime.flights import Graphs
from swaprt.runtime.losses import Rules
from swaprt.runtime.meeting import Meeting
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Program
from swaprt.runtime.timetable import Passes
from swaprt.support.signatures import BatchFunction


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
    regrouped: bool = False  # their rows have been sorted by length
    trimmed: bool = False  # they have lost padding, which is proved harmless only on the recorded path
    uneven: bool = False  # the schedule follows their sizes
    frugal: bool = False  # it recomputes all that the script has checkpointed
    compiled: bool = False  # its layers may run compiled
    repeatable: bool = False  # if it runs out of memory, it will be planned again
    additions: Additions | None = None  # if there are gradients already
    divisible: bool = False  # its one microbatch may run in parts
    meeting: Meeting | None = None  # then the microbatches are parts of the one below
    whole: Microbatch | None = None
    origin: str = ""  # where the script has made it, if its errors may come late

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
