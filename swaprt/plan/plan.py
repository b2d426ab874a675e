"""A plan: where each layer runs, in what order, at what predicted cost, and why."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from swaprt.plan import tiers, turns
from swaprt.plan.cleared import cleared_peak
from swaprt.plan.pricing import Placement, Price, holders, runs
from swaprt.plan.problem import Problem
from swaprt.plan.schedule import Policy
from swaprt.plan.swapping import Swapping
from swaprt.support.sizes import format_bytes, format_seconds
from swaprt.support.tables import printable, table

PICTURE_WIDTH = 100
COLUMNS = ["rank", "layers", "count", "busy", "resident", "peak after zero_grad", "peak", "budget"]


@dataclass
class StagePlan:
    rank: int
    layers: list[str]
    seconds: float  # forward and backward, for one microbatch


@dataclass
class RankPlan:
    rank: int
    busy: float  # share of the step
    resident_bytes: int  # weights, gradients and optimizer state
    peak_bytes: int  # of any step, also one that adds to earlier gradients
    cleared_peak_bytes: int  # of a step that starts with no gradients
    budget: int
    picture: str
    swapping: Swapping | None = None
    recompute: list[str] = field(default_factory=list)  # the units that it runs again for their backward passes


@dataclass(repr=False)
class Plan:
    placement: dict[str, int]
    policy: Policy
    schedule: str
    microbatches: int
    replicas: int
    stages: list[StagePlan]
    ranks: list[RankPlan]
    step_seconds: float  # in `Pipeline.step`
    update_seconds: float  # in the optimizer
    bubble: float  # the share of the step for which ranks wait
    measured: bool
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    number: int = 0
    shapes: str = ""  # of the microbatch that it is made for
    host_bytes: int = 0  # that one host has swapped out
    disk_bytes: int = 0  # the most of that which a swap file would have to take
    tokens: int = 0  # in a step
    samples: int = 0

    @property
    def seconds(self) -> float:
        return self.step_seconds + self.update_seconds

    @property
    def swaps(self) -> bool:
        return any(rank.swapping is not None for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return all(rank.peak_bytes <= rank.budget for rank in self.ranks)

    def _verdict(self) -> str:
        count, unit = (self.tokens, "tokens") if self.tokens else (self.samples, "samples")
        rate = count / (self.seconds or math.inf)
        speed = f", at {rate:,.{0 if rate >= 10 else 2}f} {unit} a second" if rate else ""
        return f"It fits{speed}." if self.fits else "It does not fit."

    def __repr__(self) -> str:
        rows = []
        for rank in self.ranks:
            spans = [span(stage.layers) for stage in self.stages if stage.rank == rank.rank]
            spans = list(dict.fromkeys(spans))
            layers = ", ".join(spans if len(spans) <= 3 else [*spans[:2], f"and {len(spans) - 2} more"])
            count = sum(placed == rank.rank for placed in self.placement.values())
            sizes = map(format_bytes, (rank.resident_bytes, rank.cleared_peak_bytes, rank.peak_bytes, rank.budget))
            rows.append([rank.rank, layers or "(none)", count, f"{rank.busy:.0%}", *sizes])
        copies = f" over {self.replicas} replicas" if self.replicas > 1 else ""
        return (
            (
                f"Plan: {self.schedule}, {self.microbatches} microbatch{'es' * (self.microbatches > 1)}{copies}, "
                f"{format_seconds(self.step_seconds)} a step ({'from timings' if self.measured else 'from counts'}), "
                f"bubble {self.bubble:.0%}. {self._verdict()}\n"
            )
            + table(COLUMNS, rows, left=(0, 1))
            + "".join(f"\n{printable(note)}" for note in self.notes)
        )

    def explain(self) -> str:
        """The table, then the stages, a picture of the schedule, and what else was considered."""
        rows = [[i, s.rank, span(s.layers), format_seconds(s.seconds)] for i, s in enumerate(self.stages)]
        picture = [f"rank {rank.rank:<3} |{rank.picture}|" for rank in self.ranks]
        parts = [
            repr(self),
            f"It is made for microbatches of the shapes {printable(self.shapes)}."
            + " Nothing is swapped, so it takes no host memory or disk for that." * (not self.swaps),
            table(["stage", "rank", "layers", "a microbatch"], rows, left=(0, 1, 2)),
            "\n".join(
                [
                    *picture,
                    "F forward, B backward, W weight gradients, R recompute; the case changes with each microbatch",
                ]
            ),
            "\n".join(["Considered, with the optimizer's step:", *(f"  {printable(r)}" for r in self.reasons)]),
        ]
        return "\n\n".join(parts)


def span(layers: Sequence[str]) -> str:
    return layers[0] if len(layers) == 1 else f"{layers[0]} … {layers[-1]}"


def _note(rank: int, swapping: Swapping) -> str:
    count = len(swapping.swap)
    parts = [f"swaps the activations of {count} layer{'s' * (count > 1)}"] * bool(count)
    parts += [
        f"keeps {format_bytes(swapping.capacity)} of its weights, gradients and optimizer state resident"
    ] * swapping.paged
    return f"Rank {rank} {' and '.join(parts)}: up to {format_bytes(swapping.swapped_bytes)} is swapped out."


def host_bytes(problem: Problem, swapping: Mapping[int, Swapping]) -> tuple[int, int]:
    """What the busiest host has swapped out, and how much of that is frozen weights that their own files can serve."""
    hosts = [[swapping[other] for other in tiers.neighbours(problem, rank) if other in swapping] for rank in swapping]
    return max(((sum(s.swapped_bytes for s in own), sum(s.in_files for s in own)) for own in hosts), default=(0, 0))


def _host_note(problem: Problem, swapping: Mapping[int, Swapping]) -> list[str]:
    if not swapping:
        return []
    swapped, pinnable = host_bytes(problem, swapping)[0], problem.host.pinnable
    taken = f"{format_bytes(swapped)} of {'host memory' if problem.swap_duplex else 'disk'}"
    if swapped > pinnable:
        taken = f"{format_bytes(pinnable)} of host memory and {format_bytes(swapped - pinnable)} of files on disk"
    rate = min(own.bandwidth for own in swapping.values())
    return [f"This takes {taken}, with copies at {format_bytes(rate)} a second for each rank."]


def _hints(problem: Problem) -> list[str]:
    if problem.accumulating:
        calls = f"The ranks overlap across calls whose gradients accumulate. A step here is one call of {turns.CALLS}."
        return [*problem.hints, calls]
    if problem.divisible or not problem.training or problem.parts or problem.microbatches >= len(problem.ranks):
        return problem.hints
    return [
        *problem.hints,
        "The batch has fewer rows than there are ranks, so they mostly take turns. To overlap them, give each step "
        "several such batches, as in pipe.step(swaprt.Microbatches([first, second, ...])).",
    ]


def _mirror_note(problem: Problem, placement: Placement) -> list[str]:
    """A rank keeps its own state and its ward's, and of what changes a second copy until the ranks have voted."""
    if not problem.mirrored:
        return []
    whole, changing, gradients = ([0] * len(problem.ranks) for _ in range(3))
    for index, ranks in holders(problem, placement).items():
        weight = problem.weights[index]
        for rank in ranks:
            whole[rank] += weight.resident
            changing[rank] += weight.resident * bool(weight.gradient or weight.written)
            gradients[rank] += weight.gradient
    if problem.replicas > 1:
        return [f"The replicas are each other's mirrors. A rank takes {format_bytes(max(whole))} of host memory."]
    memory, sent, waited = 2 * max(whole) + max(changing), max(changing), problem.far.seconds(max(gradients))
    return [
        f"Mirrors take up to {format_bytes(memory)} of host memory a rank. In a step it sends up to "
        f"{format_bytes(sent)}, which takes {format_seconds(problem.far.seconds(sent))}, and waits for "
        f"{format_seconds(waited)} of that."
    ]


def describe(
    problem: Problem, placement: Placement, price: Price, swapping: dict[int, Swapping], reasons: list[str]
) -> Plan:
    timeline, (swapped, in_files) = price.in_parts or price.timeline, host_bytes(problem, swapping)
    ranks = []
    for index, rank in enumerate(problem.ranks):
        cells = [" "] * PICTURE_WIDTH
        for start, end, (kind, _, microbatch) in timeline.spans.get(index, ()):
            first, last = (round(t / timeline.seconds * PICTURE_WIDTH) for t in (start, end))
            cells[first:last] = ("fbrw" if microbatch % 2 else "FBRW")[kind] * (last - first)
        busy = timeline.busy.get(index, 0.0) / price.step
        peak, picture = price.peak[index], "".join(cells)
        cleared = peak if index in swapping else cleared_peak(problem, placement, price, index)
        out = swapping[index].paged_bytes if index in swapping else 0
        sizes = price.resident[index] - out, peak, cleared, rank.budget
        recompute = [unit for unit in problem.units() if placement[unit] == index and unit in price.policy.recompute]
        ranks.append(RankPlan(index, busy, *sizes, picture, swapping.get(index), recompute))
    stages = [
        StagePlan(rank, [call.unit for call in calls], stage.forward + stage.backward * problem.training)
        for (rank, calls), stage in zip(runs(problem, placement), price.stages, strict=True)
    ]
    notes = [
        f"Rank {r.rank} recomputes {len(r.recompute)} layer{'s' * (len(r.recompute) > 1)}."
        for r in ranks
        if r.recompute
    ]
    notes += [_note(rank, own) for rank, own in swapping.items()] + problem.notes * bool(swapping)
    notes += _host_note(problem, swapping)
    return Plan(
        placement={unit: placement[unit] for unit in problem.units()},
        policy=price.policy,
        schedule=price.policy.name,
        microbatches=problem.microbatches * problem.replicas - problem.short,
        replicas=problem.replicas,
        stages=stages,
        ranks=ranks,
        step_seconds=price.step,
        update_seconds=price.update,
        bubble=max(0.0, 1 - sum(timeline.busy.values()) / len(timeline.busy) / timeline.seconds),
        measured=problem.measured,
        reasons=reasons,
        shapes=problem.shapes,
        tokens=problem.tokens,
        samples=problem.samples,
        host_bytes=swapped,
        disk_bytes=swapped - in_files,
        notes=notes + _mirror_note(problem, placement) + _hints(problem),
    )
