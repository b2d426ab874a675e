"""The plan in force. Nothing here is changed: a change builds a new one, and the driver swaps it in.

Workload     what a plan is made for
Blueprint    that, with a plan and all else that is wanted of the ranks
Deployment   a blueprint that has been carried out
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from swaprt.errors import PlacementError
from swaprt.plan import ordering
from swaprt.plan.mesh import Mesh
from swaprt.plan.plan import Plan
from swaprt.plan.revise import Decision
from swaprt.plan.simulate import simulate
from swaprt.plan.turns import Limits, Progress, make_turn
from swaprt.runtime.program import Program, Recording
from swaprt.runtime.timetable import Passes, Sizes, Timetable, common_stages, make_timetable, timetable_of
from swaprt.split.record import Record
from swaprt.state.findings import Findings

KEPT = 32  # recordings, and timetables


class Headroom(NamedTuple):
    """By what factors a microbatch may be larger than the recorded one, and its activations would then be."""

    elements: float = 1.0
    memory: float = 1.0


@dataclass(frozen=True, eq=False)
class Workload:
    example: object  # a batch
    microbatches: int
    mesh: Mesh
    elements: int  # in the microbatch that was recorded
    shapes: str  # of its tensors
    record: Record  # of the function that plans are made for
    findings: Findings
    pinned: frozenset[str]  # modules that stay layers even if they have no weights
    limits: Mapping[int, int] = field(default_factory=dict, kw_only=True)  # lower budgets of ranks that have run short
    headroom: Headroom = field(default=Headroom(), kw_only=True)  # a change of plan gives it up

    @property
    def written(self) -> frozenset[int]:
        return self.findings.written


@dataclass(frozen=True, eq=False)
class Blueprint(Workload):
    decision: Decision
    recordings: tuple[Recording, ...] = ()  # oldest first
    standby: Mapping[int, frozenset[int]] = field(default_factory=dict)  # by state: further ranks that keep it

    @property
    def plan(self) -> Plan:
        return self.decision.plan

    def with_recording(self, new: Recording, in_use: Sequence[int | None] = ()) -> Blueprint:
        valid = [old for old in self.recordings if old.record.findings == new.record.findings]
        kept = [old for old in valid if old in valid[1 - KEPT :] or old.number in in_use]
        return replace(self, findings=new.record.findings, recordings=(*kept, new))


@dataclass(frozen=True, eq=False)
class Deployment:
    blueprint: Blueprint
    programs: Mapping[int, Program]  # by the recording's number
    refusals: Mapping[int, str]  # why the other recordings cannot run under this placement
    numbers: Mapping[Hashable, int]  # by cache key
    rank: int  # of this process, in the job
    deterministic: bool
    flexible: bool  # the script has left the schedule open
    timetables: dict[Hashable, Timetable] = field(default_factory=dict)  # a cache
    turns: dict[Hashable, tuple[Timetable, Progress]] = field(default_factory=dict)  # likewise

    @property
    def plan(self) -> Plan:
        return self.blueprint.plan

    def knows(self, number: int | None) -> bool:
        return number in self.programs or number in self.refusals

    def program(self, number: int) -> Program:
        if number in self.refusals:
            raise PlacementError(f"This call cannot run under the present placement. {self.refusals[number]}")
        return self.programs[number]

    @property
    def mesh(self) -> Mesh:
        return self.blueprint.mesh

    def share(self, count: int) -> range:
        """The microbatches of this rank's replica, out of `count`."""
        return self.mesh.share(count, self.mesh.replica(self.rank))

    def turn(
        self, program: Program, before: Progress, due: int, foreseen: int, limits: Limits
    ) -> tuple[Timetable, Progress]:
        """Of an open step, which runs on the first replica. See `plan.turns`."""
        if (key := (program.number, before, due, foreseen, limits)) not in self.turns:
            if len(self.turns) >= 8 * KEPT:
                del self.turns[next(iter(self.turns))]
            schedule, after = make_turn(program.stages, before, due, foreseen, limits)
            simulate(program.stages, schedule, limits.split)  # raises rather than let the ranks deadlock
            self.turns[key] = timetable_of(program.stages, schedule, 0, self.rank), after
        return self.turns[key]

    def timetable(
        self, programs: Sequence[Program], count: int, passes: Passes, elements: Sequence[int] = ()
    ) -> Timetable:
        """For `count` microbatches, each of which follows one of the distinct `programs`, and may have its own size."""
        sizes, stages = None, programs[0].stages
        if (
            len(elements) > 1
            and passes is Passes.BOTH
            and len(stages) > 1
            and self.plan.policy.rooms
            and not self.deterministic
        ):
            sizes = Sizes(tuple(ordering.scales(elements, programs[0].footprint.elements)), self.flexible)
        key = count, passes.value, sizes and ordering.profile(sizes.scales), *(program.number for program in programs)
        if key not in self.timetables:
            if len(self.timetables) >= KEPT:
                del self.timetables[next(iter(self.timetables))]
            stateful = any(program.stateful for program in programs)
            stages = common_stages([program.stages for program in programs], stateful, self.deterministic)
            first = self.mesh.members(self.mesh.replica(self.rank)).start
            self.timetables[key] = make_timetable(stages, count, self.plan.policy, passes, first, self.rank, sizes)
        return self.timetables[key]
