"""What one recorded run says about a function. It is plain data: rank 0 makes it and sends it to the others."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from swaprt.plan.problem import Work
from swaprt.split.replay import Run
from swaprt.state.findings import Findings
from swaprt.state.snapshot import Key

NEVER = 1 << 30  # as `Record.settled`


@dataclass
class Visit:
    """One call of a unit, with the glue that follows it.

    A unit is what can be placed: a layer, or a parameter or written buffer that glue uses directly.
    """

    unit: str
    site: int
    work: Work = field(default_factory=Work)
    incoming: int = 0  # bytes that would cross a cut just before it
    incoming_saved: int = 0  # those of them that an earlier visit saves for backward
    no_cut: str = ""  # why there may be no such cut
    replayed: int = 0  # sites and plain operations that a later stage goes through to skip it


@dataclass
class Carrying:
    """How state passes from one microbatch to the next. See `carrying`."""

    homes: dict[Key, str]  # attributes that a layer changes, and that layer
    counters: dict[Key, int | float]  # in glue, with their increments
    resets: list[Key]  # attributes that glue sets and sets back
    scratch: list[Key]  # containers in glue whose old contents do not matter
    stateful: list[str] = field(default_factory=list)  # units that microbatches must pass in order
    alone: list[str] = field(default_factory=list)  # those whose backward must come before their next forward
    common: list[Key] = field(default_factory=list)  # what must stay the same in all replicas
    lazy: list[Key] = field(default_factory=list)  # of those, the ones that only the first run changed
    unreplicable: str = ""  # why there can be no replicas


@dataclass
class Record:
    findings: Findings  # those that it holds under
    carrying: Carrying
    layers: list[str]
    opened: list[str]
    visits: list[Visit]
    uses: dict[str, list[int]]  # by unit: indices of parameters and buffers
    follows: dict[str, str]  # a unit that was never called, and the one that it stays with
    recomputable: list[str]
    checkpointed: list[str]  # layers that are one checkpointed region, so that opening them would allow no cut
    kept: list[str]  # layers in regions that the script has checkpointed, and that run as plain code
    regions: int  # how many such regions there are
    heads: list[int]  # the weights whose products stay lazy
    everywhere: list[int]  # read-only buffers that glue reads
    keys: list[str]
    last_use: dict[int, int]  # by value number: the last site that reads it
    reads: int  # a digest of the host reads
    settled: int  # the first site after which nothing suggests that the path could vary
    random: list[str]
    writes_batch: bool
    differentiates: bool  # the function takes gradients itself
    overwrites: bool  # backward writes to tensors that a postponed weight gradient could need
    caches: list[str]  # classes of the objects that layers are handed and that cannot travel
    hooked: list[str]  # modules that glue hooks and then unhooks
    trainable: int  # elements
    shapes: list[list[int]]  # of the tensors that the function returns
    real_bytes: int  # the memory that the recording took, if it needed real tensors
    outside_bytes: int  # of the parameters that it uses and that are not the model's

    @property
    def leaves_no_trace(self) -> bool:
        """Whether a run changes nothing that another run or the script could see, but for torch's generators."""
        findings = self.findings
        return not (findings.changed or findings.written or findings.python_random or self.writes_batch)

    def resized(self, factor: float) -> Record:
        """An estimate for `factor` times as many rows. For fewer rows it errs toward less memory."""

        def visit(own: Visit) -> Visit:
            crossing, saved = int(own.incoming * factor), int(own.incoming_saved * factor)
            return replace(own, work=own.work.resized(factor), incoming=crossing, incoming_saved=saved)

        return replace(self, visits=list(map(visit, self.visits)))

    def asks_more_than(self, other: Record) -> bool:
        """Whether a plan that suits the `other` may be unsafe for this one, or too tight."""
        bonds, known = ({(visit.unit, visit.no_cut) for visit in own.visits if visit.no_cut} for own in (self, other))
        ordered = (
            set(self.carrying.alone) <= set(other.carrying.alone) and self.findings.written <= other.findings.written
        )
        same_checkpoints = (self.findings.scripted, self.regions) == (other.findings.scripted, other.regions)
        return not (bonds <= known and ordered and same_checkpoints) or self.trainable > other.trainable

    def needed(self, run: Run, key: str) -> Callable[[int], bool] | None:
        """Which values must cross a cut, if the run is sure to go on as the recorded one did."""
        cut = run.count
        if cut < self.settled or cut >= len(self.keys) or self.keys[cut] != key or digest(run.reads) != self.reads:
            return None
        if [entry[0] for entry in run.tape] != self.keys[:cut]:
            return None
        return lambda number: self.last_use.get(number, cut) >= cut


def digest(reads: list[tuple[int, bytes]]) -> int:
    return zlib.crc32(b"".join(result for _, result in reads))
