"""What the planner is given. Times are seconds for one microbatch on a rank of speed 1, and sizes are bytes."""

from __future__ import annotations

import copy
import functools
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

SCHEDULES = ("auto", "gpipe", "1f1b", "interleaved", "zero-bubble")


@dataclass
class Load:
    flops: int = 0
    traffic: int = 0  # bytes read and written
    operators: int = 0
    by_dtype: dict[str, int] = field(default_factory=dict)  # of the FLOPs. Any that it leaves out are in float32.
    weight_traffic: int = 0  # the part of the traffic that does not grow with the microbatch

    def add(self, flops: int, dtype: str, traffic: int, weight_traffic: int) -> None:
        self.flops += flops
        self.traffic += traffic
        self.weight_traffic += weight_traffic
        self.operators += 1
        if flops:
            self.by_dtype[dtype] = self.by_dtype.get(dtype, 0) + flops

    def resized(self, factor: float) -> Load:
        """The same operators on `factor` times as many samples."""
        traffic = self.weight_traffic + int((self.traffic - self.weight_traffic) * factor)
        by_dtype = {dtype: int(flops * factor) for dtype, flops in self.by_dtype.items()}
        return Load(int(self.flops * factor), traffic, self.operators, by_dtype, self.weight_traffic)


@dataclass
class Work:
    """What the profiler counts for one part of a run."""

    forward: Load = field(default_factory=Load)
    backward: Load = field(default_factory=Load)
    tail: Load = field(default_factory=Load)  # of forward: what follows the last save, and so is never recomputed
    saved: int = 0
    forward_temp: int = 0
    backward_temp: int = 0
    gradient_temp: int = 0  # a weight's gradient in two precisions at once, as under autocast
    # The products that make weight gradients: the weight's elements, the FLOPs, and the bytes of the factors.
    products: list[tuple[int, int, int]] = field(default_factory=list)

    def resized(self, factor: float) -> Work:
        """On `factor` times as many samples. Temporaries that hold weights are taken to follow too."""
        return replace(
            self,
            forward=self.forward.resized(factor),
            backward=self.backward.resized(factor),
            tail=self.tail.resized(factor),
            saved=int(self.saved * factor),
            forward_temp=int(self.forward_temp * factor),
            backward_temp=int(self.backward_temp * factor),
            products=[(elements, int(flops * factor), int(size * factor)) for elements, flops, size in self.products],
        )

    def assume_backward(self) -> None:
        self.backward = replace(self.forward.resized(2), operators=2 * self.forward.operators)
        self.backward_temp, self.products = 2 * self.forward_temp, []


@dataclass
class Rates:
    """How fast a device is."""

    flops: float  # a second, in float32 and in any dtype that `by_dtype` leaves out
    bandwidth: float  # of its memory, in bytes a second
    operator: float  # seconds to dispatch one operator
    overlapped: bool = False  # dispatch runs ahead of the device, as on a GPU
    by_dtype: dict[str, float] = field(default_factory=dict)

    def seconds(self, load: Load) -> float:
        device = (load.flops - sum(load.by_dtype.values())) / self.flops + load.traffic / self.bandwidth
        device += sum(flops / self.by_dtype.get(dtype, self.flops) for dtype, flops in load.by_dtype.items())
        host = load.operators * self.operator
        return max(device, host) if self.overlapped else device + host


@dataclass
class Link:
    latency: float = 0.0
    bandwidth: float = 1e18

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


@dataclass
class Rank:
    budget: int
    speed: float = 1.0
    host: str = ""


@dataclass
class Host:
    """What the GPUs of one host share when they swap. CPUs swap straight to the disk, so for them it has no limits."""

    pinnable: int = 1 << 62  # bytes. The rest goes to the disk, or is read again from the model's files.
    bandwidth: float = 1e18  # of all its GPUs' copies together
    disk_bandwidth: float = 1e18
    carries_links: bool = False  # what a GPU sends to another takes the same way as what it swaps


@dataclass
class Weight:
    """A parameter or buffer."""

    name: str
    size: int
    gradient: int = 0
    state: int = 0  # in the optimizer, on the average replica
    written: bool = False  # by the forward pass, so it must have one home
    pageable: bool = False  # it can be swapped out, with its gradient and state
    direct: bool = False  # its gradient is added in place, with no temporary
    sharded: int = 0  # optimizer state that only one replica keeps
    keeper: int = 0  # that replica
    scales: int = 0  # of a quantised one
    in_file: bool = False  # its first values can be read again

    @property
    def resident(self) -> int:
        return self.size + self.scales + self.gradient + self.state


@dataclass
class VisitCost:
    """One call of a unit (a layer, or a weight used between layers), with the glue after it."""

    unit: str
    forward: float = 0.0
    backward: float = 0.0  # all of it
    postponable: float = 0.0  # the part of backward that only makes weight gradients
    replay: float = 0.0  # what a later stage spends to skip it
    saved: int = 0
    held: int = 0  # until the postponable part has run
    forward_temp: int = 0
    backward_temp: int = 0
    gradient_temp: int = 0  # what a weight's gradient takes on its way into `.grad`, even if it is `direct`
    incoming: int = 0  # what would cross a cut just before it
    incoming_saved: int = 0  # the part of that which an earlier call's `saved` includes
    no_cut: str = ""  # why there may be no such cut
    recomputable: bool = False
    repeated: float = 1.0  # the share of forward that a recomputation runs
    revived: int = 0  # if it is recomputed: what it then saves
    stateful: bool = False  # microbatches must pass all calls of its unit in order
    alone: bool = False  # its backward must come before the next microbatch's forward
    counts: tuple[float, ...] = ()  # calls that agree in these should take equally long

    @property
    def again(self) -> float:
        """The seconds of a recomputation."""
        return self.forward * self.repeated

    def but(self, **changes: float) -> VisitCost:
        """As `dataclasses.replace`, in a tenth of the time. A search makes a million of these."""
        made = object.__new__(VisitCost)
        made.__dict__ = vars(self) | changes
        return made


NO_CUT = VisitCost("")  # what stands before the first call, and after the last


@dataclass
class Bundle:
    """All the weights that the same units use, and whose optimizer state the same replica keeps."""

    units: tuple[str, ...]
    keeper: int | None  # None if each replica has its own
    weights: list[Weight]

    def __post_init__(self) -> None:
        self.resident, self.size = sum(w.resident for w in self.weights), sum(w.size for w in self.weights)
        self.gradient, self.largest = sum(w.gradient for w in self.weights), max(w.gradient for w in self.weights)
        self.sharded = [w.sharded for w in self.weights if w.sharded]


class Usage:
    """What each pricing needs of a problem's weights, which outnumber its units by far."""

    def __init__(self, weights: list[Weight], uses: dict[str, list[int]]) -> None:
        users, bundled = defaultdict(list), defaultdict(list)
        for unit, indices in uses.items():
            for index in indices:
                users[index].append(unit)
        for index, units in users.items():
            bundled[tuple(units), weights[index].keeper if weights[index].sharded else None].append(weights[index])
        self.bundles = [Bundle(*key, own) for key, own in bundled.items()]
        self.written = {unit: {index for index in own if weights[index].written} for unit, own in uses.items()}
        self.gradient_temp = {  # the largest gradient that is not added in place
            unit: max((weights[i].gradient for i in own if not weights[i].direct), default=0)
            for unit, own in uses.items()
        }


Seconds = tuple[float, float, float]  # forward, all of backward, and the postponable part of backward


@dataclass
class Times:
    """Measured costs, which replace the counted ones."""

    units: dict[str, Seconds] = field(default_factory=dict)  # all calls of the unit in one microbatch
    speeds: list[float] = field(default_factory=list)


@dataclass
class Problem:
    calls: list[VisitCost]
    ranks: list[Rank]  # of one replica
    microbatches: int  # for one replica
    weights: list[Weight] = field(default_factory=list)
    uses: dict[str, list[int]] = field(default_factory=dict)  # by unit: indices into `weights`
    follows: dict[str, str] = field(default_factory=dict)  # uncalled units stay with these unless pinned
    pins: dict[str, int] = field(default_factory=dict)  # by unit
    drained: list[int] = field(default_factory=list)  # ranks that are to stay empty
    schedule: str = "auto"
    training: bool = True
    replicas: int = 1
    scales: list[float] = field(default_factory=list)  # the microbatches' relative times, if they differ
    short: int = 0  # replicas that have one microbatch fewer
    near: Link = field(default_factory=Link)  # within a host
    far: Link = field(default_factory=Link)
    overhead: float = 0.0  # seconds that the runtime adds to a stage's forward, and to its backward
    everywhere: int = 0  # bytes on every rank: the batch, and buffers that glue reads
    recording: int = 0  # bytes that rank 0 needs between steps to record the model, if that takes real tensors
    allocation_seconds: float = 0.0  # for each byte of gradient, which a step's first microbatch writes to new memory
    update_seconds: float = 0.0  # of the optimizer's step, for each byte of gradient
    update_temp: tuple[float, float] = (0.0, 0.0)  # its temporaries, as multiples of the largest gradient and of all
    swap_bandwidth: float = 0.0  # to the next tier, or 0 if nothing may be swapped
    swap_overlap: float = 0.0  # the share of a copy that compute can hide
    swap_duplex: bool = False  # copies in and out run at the same time
    host: Host = field(default_factory=Host)
    notes: list[str] = field(default_factory=list)  # for the plan to pass on, if it swaps
    parts: int = 0  # in which the rows of one batch overlap the ranks, if a trainer or `model(...)` has it
    accumulating: bool = False  # the script calls the model on one microbatch after another. See `turns`.
    shapes: str = ""  # of the microbatch that was recorded
    tokens: int = 0  # in a step, if the batch has any
    samples: int = 0
    hints: list[str] = field(default_factory=list)  # for any plan to pass on
    divisible: bool = True  # the batch could be divided into more microbatches
    deterministic: bool = False  # the order in which gradients add up must not depend on times
    mirrored: bool = False  # each rank's state is kept on another one's host too
    postpones: bool = True  # weight gradients may be computed late
    measured: bool = False  # times come from a clock, not from counts

    @property
    def most_in_flight(self) -> int:
        return len(self.ranks) + 1 if self.accumulating else self.microbatches

    @functools.cached_property
    def usage(self) -> Usage:
        return Usage(self.weights, self.uses)

    def but(self, **changes: object) -> Problem:
        """With the same weights, so their `usage` carries over."""
        made = copy.copy(self)
        vars(made).update(changes, usage=self.usage)
        return made

    def link(self, one: int, other: int) -> Link:
        return self.near if self.ranks[one].host == self.ranks[other].host else self.far

    def units(self) -> list[str]:
        return list(dict.fromkeys(call.unit for call in self.calls))

    def times(self) -> Times:
        units = dict.fromkeys(self.units(), (0.0, 0.0, 0.0))
        for call in self.calls:
            forward, backward, postponable = units[call.unit]
            units[call.unit] = forward + call.forward, backward + call.backward, postponable + call.postponable
        return Times(units, [rank.speed for rank in self.ranks])

    def with_activations(self, factor: float) -> Problem:
        """So many times as large."""
        sizes = "saved", "held", "forward_temp", "backward_temp", "incoming", "incoming_saved"
        calls = [call.but(**{name: int(factor * getattr(call, name)) for name in sizes}) for call in self.calls]
        return replace(self, calls=calls)

    def timed(self, times: Times) -> Problem:
        """This problem with measured costs. A unit that was opened since shares its time among its parts."""
        if not times.units:
            return self
        counted = self.times().units
        owner = {unit: next((n for n in (unit, *ancestors(unit)) if n in times.units), "") for unit in counted}
        totals: dict[str, list[float]] = {}
        for unit, seconds in counted.items():
            totals[owner[unit]] = [a + b for a, b in zip(totals.get(owner[unit], (0, 0, 0)), seconds, strict=True)]
        members = Counter(owner[call.unit] for call in self.calls)
        calls = []
        for call in self.calls:
            if name := owner[call.unit]:
                parts = zip(
                    times.units[name], (call.forward, call.backward, call.postponable), totals[name], strict=True
                )
                f, b, w = (whole * (part / total if total else 1 / members[name]) for whole, part, total in parts)
                call = replace(call, forward=f, backward=b, postponable=min(w, b) * self.postpones)
            calls.append(call)
        ranks = [replace(rank, speed=speed) for rank, speed in zip(self.ranks, times.speeds, strict=True)]
        return replace(self, calls=calls, ranks=ranks, measured=True)


def ancestors(name: str) -> list[str]:
    """The modules around `name`, from the nearest outwards. The last is the model itself, ""."""
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, -1, -1)]
