"""Runs microbatches of uneven sizes in the order, and on the replicas, that suit those. See `plan.ordering`."""

from __future__ import annotations

import itertools

from swaprt.driver.driver import Driver
from swaprt.driver.features import Feature, Notes, Request
from swaprt.plan import ordering
from swaprt.runtime.call import Call
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Program
from swaprt.state import captures
from swaprt.weights.store import Weights


class Ordering(Feature):
    def __init__(self, driver: Driver, weights: Weights) -> None:
        self._driver, self._weights = driver, weights

    def note(self, request: Request, parts: list[Microbatch], program: Program | None) -> bool:
        """Whether this rank would let them change places.

        Hooks may log what they see, and a step in another order can start over only if it finds no gradients.
        A lone rank gains nothing, but must sum the gradients in the same order to get the same bits.
        """
        planner, weights = self._driver.planner, self._weights
        if not (request.gives_a_loss and request.training) or planner.settings.deterministic:
            return False
        if planner.divider.is_even and not ordering.are_uneven([part.elements() for part in parts]):
            return False
        return not captures.captures_of(weights.anatomy.forward_hooks()) and not weights.by_gradient()[1]

    def shape(self, call: Call, request: Request, notes: Notes) -> Call:
        if not request.gives_a_loss:
            return call
        sizes, mesh = [part.elements() for part in call.microbatches], self._driver.blueprint.mesh
        call.uneven = ordering.are_uneven(sizes)
        if call.uneven and call.any_order and all(notes):
            counts = [len(mesh.share(len(sizes), replica)) for replica in range(mesh.replicas)]
            call.order = list(itertools.chain.from_iterable(ordering.shares(sizes, counts)))
        return call
