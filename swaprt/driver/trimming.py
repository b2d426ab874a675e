"""Finds the best way to drop a batch's padding that is proved to change nothing. See `split.sketches`.

A proof holds for one recorded path, and for all batches of the same traits. Each call checks the traits on the host,
and the last stage checks the path.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence

import torch

from swaprt.driver.cuts import trial_on
from swaprt.driver.driver import Driver
from swaprt.runtime.executor import Call
from swaprt.runtime.microbatches import Microbatch, Microbatches, split, weigh
from swaprt.runtime.padding import UNTRIMMED, Padding, Traits, Trim
from swaprt.split.sketches import Sketch, agree
from swaprt.weights.store import Weights

LENGTHS = 7, 3, 6, 4  # of a probe's rows. Sorting by length gives each another neighbour.
MOST_PROOFS = 8  # for one kind of batch. A function that keeps changing its path keeps its padding.


class Trimming:
    """Every rank calls each method."""

    def __init__(self, driver: Driver, weights: Weights, padding: Padding) -> None:
        self._driver, self._weights, self._padding = driver, weights, padding
        self._known: dict[Hashable, Trim] = {}
        self._proofs = Counter[Hashable]()

    def way(self, call: Call, batch: object, may_regroup: bool = True) -> Trim:
        """`call` has the batch's microbatches with their padding."""
        if not (traits := self._padding.traits(call.microbatches)).sides:
            return Trim(False, 0)  # which drops nothing
        regroups = may_regroup and call.any_order and len(call.microbatches) > 1 and not isinstance(batch, Microbatches)
        kind = traits, regroups, call.training
        if (key := (kind, *(program.number for program in dict.fromkeys(call.programs)))) not in self._known:
            self._proofs[kind] += 1
            found = self._weights.world.from_main(
                "looking at what padding changes", Trim, lambda: self._find(call, traits, regroups, self._proofs[kind])
            )
            self._known[key] = Trim(*found)
        return self._known[key]

    def _find(self, call: Call, traits: Traits, regroups: bool, attempt: int) -> Trim:
        try:
            margin, problem = (
                self._margin(call, traits) if attempt <= MOST_PROOFS else (None, "its path keeps changing")
            )
            if margin is not None:
                return Trim(regroups and self._may_regroup(call, traits, margin), margin)
        except Exception as error:  # the function needs real values, for one
            problem = f"it cannot be followed ({type(error).__name__}: {error})"
        if not self._padding.tentative:
            warnings.warn(
                f"padding={self._padding.name!r} drops nothing from batches like that of step {call.step}, since the "
                f"loss function may depend on it: {problem}. The model must ignore masked tokens, their labels must be "
                "-100, a mean must be over real tokens, and padding on the left needs position_ids.",
                stacklevel=2,
            )
        return UNTRIMMED

    def _sketch(self, call: Call, part: Microbatch) -> Sketch:
        with torch.set_grad_enabled(call.training):
            return trial_on(self._weights, call.function, call.side, part).sketch()

    def _margin(self, call: Call, traits: Traits) -> tuple[int | None, str]:
        """The fewest columns of padding that must stay, or why no such number will do."""
        probe = self._padding.probe(call.microbatches, traits, LENGTHS[: 1 + traits.several])
        padded, problem = self._sketch(call, probe), ""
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
