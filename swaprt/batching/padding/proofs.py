"""Finds the best way to drop a batch's padding that is proved to change nothing. See `batching.padding.sketches`.

A proof holds for one recorded path, and for all batches of the same traits. Each call checks the traits on the host,
and the last stage checks the path. It holds up to the widest batch that has been seen to take the probe's branches.
"""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from swaprt.batching.padding.branches import Branches, Step, unproved
from swaprt.batching.padding.masks import UNPADDED, UNTRIMMED, Padding, Traits, Trim
from swaprt.batching.padding.sketches import Sketch, Sketcher, Unsketchable, agree
from swaprt.driver.driver import Driver
from swaprt.driver.recording import dry_run
from swaprt.hooks import kernels
from swaprt.profiler.standins import StandIns
from swaprt.runtime.call import Call
from swaprt.runtime.microbatches import Microbatch, Microbatches, split, weigh
from swaprt.split.dry_run import DryRun
from swaprt.support import objects, private, progress
from swaprt.weights.store import Weights

LENGTHS = 7, 3, 6, 4  # of a probe's rows. Sorting by length gives each another neighbour.
MOST_PROOFS = 8  # for one kind of batch. A function that keeps changing its path keeps its padding.


@dataclass
class _Proof:
    trim: Trim
    widest: int = 0  # of the batches that it has been shown to cover
    too_wide: float = math.inf
    steps: set[Step] = field(default_factory=set)  # of the probe. Only rank 0 has them.


class Proofs:
    """Every rank calls each method."""

    def __init__(self, driver: Driver, weights: Weights, padding: Padding) -> None:
        self._driver, self._weights, self._padding = driver, weights, padding
        self._known: dict[Hashable, _Proof] = {}
        self._proofs = Counter[Hashable]()

    def way(self, call: Call, batch: object, may_regroup: bool = True) -> Trim:
        """`call` has the batch's microbatches with their padding."""
        if not (traits := self._padding.traits(call.microbatches)).sides:
            return UNPADDED
        regroups = may_regroup and call.any_order and len(call.microbatches) > 1 and not isinstance(batch, Microbatches)
        kind, world = (traits, regroups, call.training), self._weights.world
        if (key := (kind, *(program.number for program in dict.fromkeys(call.programs)))) not in self._known:
            self._proofs[kind] += 1
            proof, attempt = _Proof(UNTRIMMED), self._proofs[kind]
            find = functools.partial(self._find, call, traits, regroups, attempt, proof.steps)
            with progress.doing("checking that the padding can be dropped"):
                proof.trim = Trim(*world.from_main("looking at what padding changes", Trim, find))
            self._known[key] = proof
        proof, (width, part) = self._known[key], self._padding.widest(call.microbatches)
        if proof.trim != UNTRIMMED and proof.widest < width < proof.too_wide:
            with progress.doing("checking that a wider batch can lose its padding"):
                covered = world.from_main(
                    "following a wider batch", bool, lambda: self._covers(call, part, proof.steps)
                )
            if covered:
                proof.widest = width
            else:
                proof.too_wide = width
        return proof.trim if width <= proof.widest else UNTRIMMED

    def _find(self, call: Call, traits: Traits, regroups: bool, attempt: int, steps: set[Step]) -> Trim:
        try:
            margin, problem = None, "its path keeps changing"
            if attempt <= MOST_PROOFS:
                margin, problem = self._margin(call, traits, steps)
            if margin is not None:
                return Trim(regroups and self._may_regroup(call, traits, margin), margin)
        except Exception as error:  # the function needs real values, for one
            problem = f"it cannot be followed ({type(error).__name__}: {error})"
        self._explain(call, problem)
        return UNTRIMMED

    def _covers(self, call: Call, part: Microbatch, steps: set[Step]) -> bool:
        try:
            with torch.set_grad_enabled(call.training):
                new = unproved(_steps_of(dry_run(self._weights, call.function, call.side, part)), steps)
            if not new:
                return True
            problem = f"what line {min(new).line} of {min(new).file} does depends on the batch's width"
        except Exception as error:
            problem = f"it cannot be followed ({type(error).__name__}: {error})"
        self._explain(call, problem)
        return False

    def _explain(self, call: Call, problem: str) -> None:
        if not self._padding.tentative:
            warnings.warn(
                f"padding={self._padding.name!r} drops nothing from batches like that of step {call.step}, since the "
                f"loss function may depend on it: {problem}. The model must ignore masked tokens, their labels must be "
                "-100, a mean must be over real tokens, and padding on the left needs position_ids.",
                stacklevel=2,
            )

    def _sketch(self, call: Call, part: Microbatch) -> Sketch:
        with torch.set_grad_enabled(call.training):
            return _sketch_of(dry_run(self._weights, call.function, call.side, part))

    def _margin(self, call: Call, traits: Traits, steps: set[Step]) -> tuple[int | None, str]:
        """The fewest columns of padding that must stay, or why no such number will do."""
        probe = self._padding.probe(call.microbatches, traits, LENGTHS[: 1 + traits.several])
        padded, problem = self._sketch(call, probe), ""
        steps |= padded.steps
        for margin in (0, 1):
            if not (problem := padded.difference(self._sketch(call, self._padding.trimmed(probe, margin)))):
                return margin, ""
        return None, problem

    def _may_regroup(self, call: Call, traits: Traits, margin: int) -> bool:
        """Whether the loss is the same whichever rows share a microbatch."""
        if not traits.several:
            return True
        batch = self._padding.probe(call.microbatches, traits, LENGTHS).build()
        given, grouped = (
            self._loss(call, own) for own in (split(batch, 2), self._padding.split(batch, 2, Trim(True, margin)))
        )
        return given.keys() == grouped.keys() and all(agree(given[key], grouped[key]) for key in given)

    def _loss(self, call: Call, parts: Sequence[Microbatch]) -> dict[Hashable, float]:
        results = [self._sketch(call, part).results for part in parts]
        shares, combined = weigh(list(parts), self._driver.planner.settings.loss_weight), {}
        for key in results[0]:
            values, rule = [own[key] for own in results], call.rules.get("loss" if key is None else key, "mean")
            if rule == "mean":
                values = [share * value for share, value in zip(shares, values, strict=True)]
            combined[key] = max(values) if rule == "max" else min(values) if rule == "min" else sum(values)
        return combined


@contextlib.contextmanager
def _forward_only(standins: StandIns) -> Iterator[None]:
    def refuse(_: None) -> Tensor:
        raise Unsketchable("it takes a gradient itself")

    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse), standins.unmetered():
        yield


def _sketch_of(run: DryRun) -> Sketch:
    """It raises whatever keeps the function from running on fake tensors."""
    with run.whole() as (standins, batch):
        sketcher, side = Sketcher(standins), run.side.ledger()
        with _forward_only(standins), kernels.intercepted(sketcher.launch), sketcher, Branches(sketcher.sketch.steps):
            result = run.call(standins, batch)
        with private.no_torch_function():
            sketcher.see_result(result)
            del result
            for change in side.update():
                for _, leaf in objects.reachable(change.value):
                    sketcher.see("a metric or a log", leaf)
            sketcher.see_what_is_kept()
    return sketcher.sketch


def _steps_of(run: DryRun) -> set[Step]:
    """Of a batch that is too large for a sketch."""
    steps = set[Step]()
    with run.whole() as (standins, batch), _forward_only(standins), Branches(steps):
        run.call(standins, batch)
    return steps
