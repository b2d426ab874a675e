"""Decides whether a call on one whole batch runs in parts, so that the ranks overlap. See `meeting`.

It does if that should gain time, if `rows` finds that the rows stay apart into the last stage, and if a check on
real values gives the whole batch's results and gradients. Anything unexpected sends the call back to the whole batch.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from swaprt.autograd import head_products
from swaprt.batching.parts.chance import NoChance
from swaprt.batching.parts.execution import PartedCall
from swaprt.batching.parts.meeting import Meeting
from swaprt.batching.parts.rows import Rows, follow, telling_count
from swaprt.comm.failures import is_out_of_memory
from swaprt.driver import rounding
from swaprt.driver.attempts import Attempts
from swaprt.driver.costs import choose_parts
from swaprt.driver.driver import Driver
from swaprt.driver.features import Feature, Notes, Request
from swaprt.driver.recording import dry_run
from swaprt.driver.trial import without_trace
from swaprt.runtime.call import Call, Rider
from swaprt.runtime.microbatches import SAMPLED, Microbatch
from swaprt.runtime.program import Program
from swaprt.runtime.results import Collector, Roots
from swaprt.runtime.runner import Outcome, Retry, Shortage
from swaprt.state.side_state import DeclaresSideState, numbers_in
from swaprt.support import progress, tree
from swaprt.weights import clipping
from swaprt.weights.store import Weights

SETBACKS = 3  # after so many calls of one recording have had to run whole, all do
REAL_LOGITS = 1 << 30  # bytes: larger ones that are lazy must stay so


class Fingerprint(NamedTuple):
    shapes: list[list[int]]
    samples: list[list[float]]


class _Sampling(Collector):
    def __init__(self) -> None:
        self.found = Fingerprint([], [])

    def finish(self, microbatch: int, result: object) -> Roots:
        tensors = [tensor for tensor in tree.tensors(result) if tensor.layout is torch.strided]
        for tensor in tensors:
            flat = tensor.detach().reshape(-1)[:: tensor.numel() // SAMPLED | 1]
            self.found.shapes.append(list(tensor.shape))
            self.found.samples.append((flat.abs() if flat.is_complex() else flat).double().tolist())
        roots = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        return Roots(roots, [root.detach() / root.numel() for root in roots])


class Parts(Feature):
    def __init__(self, driver: Driver, weights: Weights) -> None:
        self._driver, self._weights, self._world = driver, weights, weights.world
        self._counts: dict[Hashable, int] = {}
        self._rows: dict[int, Rows] = {}  # by the recording's number
        self._checked: dict[Hashable, Meeting | None] = {}
        self._setbacks = Counter[int]()
        self.used = False  # by the latest call

    def note(self, request: Request, parts: list[Microbatch], program: Program | None) -> bool:
        """Whether it is one batch, and this rank knows of nothing that would notice its parts.

        A script's own `Microbatches` go to its function as they are, but a trainer's are only its batches.
        """
        whole = parts[0]
        of_a_trainer = request.gives_a_loss and len(parts) == 1 and isinstance(request.function, DeclaresSideState)
        if whole.size < 2 or self._world.size < 2 or not (of_a_trainer or (request.whole and not whole.holds_cache())):
            return False
        return all(map(_has_plain_rows, whole.leaves)) and not self._weights.anatomy.is_hooked()

    def shape(self, call: Call, request: Request, notes: Notes) -> Call:
        call.divisible = all(notes)
        return call

    def run(self, call: Call, attempts: Attempts) -> Outcome | None:
        outcome = self._run_in_parts(call, attempts) if call.divisible else None
        self.used = outcome is not None
        return outcome

    def _run_in_parts(self, call: Call, attempts: Attempts) -> Outcome | None:
        number = call.programs[0].number
        while self._setbacks[number] < SETBACKS and (found := self._in_parts(call)) is not None:
            key, parted = found
            try:
                return attempts.once(parted)
            except Retry:
                self._setbacks[number] += 1
                del self._checked[key]  # this batch gets a check of its own
            except Shortage as shortage:
                self._setbacks[number] = SETBACKS
                if not attempts.start_over():
                    raise shortage.error from None
        call.microbatches[0].made_of([])
        return None

    def _in_parts(self, call: Call) -> tuple[Hashable, Call] | None:
        program, whole = call.programs[0], call.microbatches[0]
        if (count := self._count(program, whole)) < 2 or not (places := self._places(call, count)):
            return None
        edges = [whole.size * part // count for part in range(count + 1)]
        divider = self._driver.planner.divider

        def divided(ragged: bool) -> tuple[list[Microbatch], Rider | None]:
            parts = [whole.with_rows(slice(*span)) for span in itertools.pairwise(edges)]
            return (divider.narrowed(whole, parts) if ragged else None) or (parts, None)

        def parted(meeting: Meeting) -> PartedCall:
            parts, rider = divided(meeting.ragged)
            whole.made_of(parts)
            riders = call.riders if rider is None else (*call.riders, rider)
            own = replace(call, microbatches=parts, programs=[program] * count, riders=riders)
            return PartedCall(**vars(replace(own, repeatable=True, uneven=True)), meeting=meeting, given=call)

        rider = None if not call.stream or divider.is_even else divided(ragged=True)[1]
        if (key := (program.number, len(places[0].keys), places[0].lazy, rider)) not in self._checked:
            ragged = [replace(place, ragged=True) for place in places[: 1 + places[0].summed] if rider is not None]
            self._checked[key] = self._first_exact(call, map(parted, [*ragged, *places]))
        return None if (meeting := self._checked[key]) is None else (key, parted(meeting))

    def _count(self, program: Program, whole: Microbatch) -> int:
        driver, record = self._driver, program.record
        if driver.plan.swaps or driver.plan.replicas > 1 or driver.planner.settings.deterministic:
            return 1
        if not record.leaves_no_trace:
            return 1
        ranks = len({stage.rank for stage in program.stages})
        if (key := (program.number, ranks, whole.size, whole.elements())) not in self._counts:
            growth = whole.elements() / program.footprint.elements
            self._counts[key] = choose_parts(record, whole.size, growth, ranks, driver.planner.costs.hardware.nominal)
        return self._counts[key]

    def _places(self, call: Call, count: int) -> list[Meeting]:
        """Where the parts may meet, best first. Only the last stage has them all."""
        program, whole = call.programs[0], call.microbatches[0]
        record, rows = program.record, self._rows_of(call)
        same = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(rows.keys, record.keys, strict=False))
        )
        # Only the whole batch draws as one process does, which a trainer's steps and unchanged scripts' need not.
        may_draw = call.stream or (call.training and isinstance(self._driver.planner.function, DeclaresSideState))
        latest = min(same, same if may_draw else rows.drawn)
        visits = record.visits[len(record.visits) - len(program.units[-1]) :]
        heads = [visit.site for visit in visits if not set(record.uses[visit.unit]).isdisjoint(record.heads)]
        joinable, divisible = self._room_for_logits(program, rows.widest * whole.size, count)
        latest = latest if divisible else min([latest, *heads])
        later = range(latest, visits[-1].site, -1)
        unfolded = (s for s in later if not any(n >> 20 < s <= record.last_use.get(n, s) for n in rows.folded))
        sites = list(itertools.islice(itertools.chain(unfolded, later), 1))
        sites += [visit.site for visit in visits if visit.site <= latest and not visit.no_cut][-1:]
        places = [Meeting(rows.keys[:site], rows.axes, lazy=bool(heads) and not joinable) for site in sites]
        if rows.summed and later and latest == len(rows.keys) < len(record.keys):
            places.insert(0, Meeting(record.keys[: latest + 1], rows.axes, summed=True, lazy=True))
        return [replace(place, drawing=rows.drawn < len(place.keys)) for place in places]

    def _room_for_logits(self, program: Program, size: int, count: int) -> tuple[bool, bool]:
        """Whether lazy ones may be computed and joined, and whether their head may run in parts. No plan has either."""
        last, states = self._driver.plan.ranks[program.stages[-1].rank], self._weights.anatomy.states
        room = last.budget - last.peak_bytes
        kept = count * sum(head_products.most_kept(states[index].tensor) for index in program.record.heads)
        return size <= min(REAL_LOGITS, room / 4), min(2 * size, kept) <= room

    def _rows_of(self, call: Call) -> Rows:
        program, whole, anatomy = call.programs[0], call.microbatches[0], self._weights.anatomy

        def probe() -> Rows:
            tensors = [*tree.tensors(whole.leaves), *(state.tensor for state in anatomy.states)]
            count = telling_count(length for tensor in tensors for length in tensor.shape)
            run = dry_run(self._weights, call.function, call.side, whole.with_rows([0] * count))
            run.opened, run.findings = set(program.record.opened), program.record.findings
            run.random |= set(program.record.random)
            return follow(run, count)

        if program.number not in self._rows:
            with progress.doing("following the batch's rows through the model"):
                self._rows[program.number] = self._world.from_main("following the rows", Rows, probe)
        return self._rows[program.number]

    @progress.doing("checking that the batch can run in parts")
    def _first_exact(self, call: Call, candidates: Iterator[PartedCall]) -> Meeting | None:
        self._driver.finish_steps()
        tolerance = rounding.tolerance(rounding.precision_of(call, self._weights), "samples")
        if (expected := self._fingerprint(call)) is None:
            return None
        for parted in candidates:
            if (found := self._fingerprint(parted)) is not None and _alike(expected, found, tolerance):
                parted.meeting.checking = False
                return parted.meeting
        return None

    def _fingerprint(self, call: Call) -> Fingerprint | None:
        driver, weights, sampling = self._driver, self._weights, _Sampling()
        with without_trace(driver.runner, weights, driver.deployment, call, hooks=False):
            ledger = call.side.ledger()
            try:
                with NoChance():
                    driver.runner.run(driver.deployment, replace(call, graphs=None, repeatable=False), sampling)
            except Exception as error:
                if isinstance(error, Retry) or is_out_of_memory(error):
                    return None
                raise
            numbers = [[number] for number in numbers_in(ledger)]
            numbers += [clipping.each_norm(weights, 2.0).tolist()] if call.training else []
        own = Fingerprint(sampling.found.shapes, sampling.found.samples + numbers)
        last = call.programs[0].stages[-1].rank
        return self._world.exchange("comparing parts with the whole", Fingerprint, own)[last]


def _has_plain_rows(leaf: object) -> bool:
    if isinstance(leaf, Tensor):
        return type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.requires_grad
    return all(map(tree.is_plain, tree.flatten(leaf)[0]))


def _alike(one: Fingerprint, other: Fingerprint, tolerance: float) -> bool:
    def close(expected: list[float], found: list[float]) -> bool:
        pairs = [(a, b) for a, b in zip(expected, found, strict=True) if math.isfinite(a) or repr(a) != repr(b)]
        return math.hypot(*(a - b for a, b in pairs)) <= tolerance * math.hypot(*(a for a, _ in pairs)) < math.inf

    same_form = one.shapes == other.shapes and list(map(len, one.samples)) == list(map(len, other.samples))
    return same_form and all(map(close, one.samples, other.samples))
