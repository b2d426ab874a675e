"""Repeats a call that has run out of memory, under plans that take less, so a wrong estimate costs only seconds."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from swaprt.driver.driver import Driver
from swaprt.plan.revise import Change
from swaprt.runtime.additions import Additions
from swaprt.runtime.call import Call
from swaprt.runtime.runner import Shortage
from swaprt.support import private, tree
from swaprt.weights.optimizers import parameters_of
from swaprt.weights.store import Weights

T = TypeVar("T")
ATTEMPTS = 6


class Gradients:
    """Those that a call adds to on this rank, as they are before it."""

    def __init__(self, weights: Weights, call: Call) -> None:
        self._weights = weights
        self.fresh: list[Tensor] = []
        self.earlier: list[Tensor] = []
        if call.adds_gradients:
            self.fresh, self.earlier = weights.by_gradient(self._outside(call))

    def _outside(self, call: Call) -> list[Tensor]:
        """Leaves in the batch, and what an optimizer trains besides the model."""
        given = tree.tensors([part.leaves for part in call.microbatches])
        found = [t if t.is_leaf else private.view_base(t) for t in given if t.requires_grad]
        if self._weights.world.size == 1:  # otherwise that is refused
            found += [parameter for optimizer in self._weights.optimizers for parameter in parameters_of(optimizer)]
        return [tensor for tensor in found if tensor is not None]

    def clear_fresh(self) -> None:
        for tensor in self.fresh:
            tensor.grad = None

    def used_by_hooks(self) -> bool:
        """Such a hook may have stepped an optimizer."""
        with private.no_torch_function():
            return any(map(private.hooks_after_accumulation, (*self.fresh, *self.earlier)))


def until_it_fits(driver: Driver, weights: Weights, call: Call, gradients: Gradients, run: Callable[[Call], T]) -> T:
    """Every rank calls this. If no plan helps, the first one is back in force, and the error is raised."""
    call = replace(call, repeatable=True, additions=Additions(gradients.earlier) if gradients.earlier else None)
    world, first, unchanged = weights.world, driver.blueprint, False
    for attempt in range(1, ATTEMPTS + 1):
        try:
            return run(call)
        except Shortage as shortage:
            ranks, error = shortage.ranks, shortage.error
        gradients.clear_fresh()
        world.device.return_freed_memory()
        if attempt == ATTEMPTS or any(world.exchange("looking for hooks", bool, gradients.used_by_hooks())):
            break
        if not driver.tighten(ranks):
            if unchanged:
                break
            unchanged = True  # the memory that has just been freed may be enough
        _tell(world.is_main, ranks, call.step)
        numbers = list[int | None](program.number for program in call.programs)
        call = replace(call, programs=driver.adapter.programs(call.function, call.training, call.microbatches, numbers))
    if driver.blueprint.limits != first.limits:
        driver.swap_in(driver.planner.changed(replace(driver.blueprint, limits=first.limits), Change()))
    raise error


def _tell(is_main: bool, short: Sequence[int], step: int) -> None:
    if is_main:
        message = f"swaprt: rank {short[0]} ran out of memory at step {step}. Repeating the step with less."
        print(message, file=sys.stderr, flush=True)
