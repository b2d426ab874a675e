"""The attempts at one call, and what they do to the gradients."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from swaprt.driver.driver import Driver
from swaprt.runtime.call import Call
from swaprt.runtime.runner import Outcome
from swaprt.support import private, tree
from swaprt.weights.optimizers import parameters_of
from swaprt.weights.store import Weights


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


class Attempts:
    """Every rank calls each method."""

    def __init__(self, driver: Driver, weights: Weights, call: Call, once: Callable[[Call], Outcome]) -> None:
        self._driver, self._world, self.once = driver, weights.world, once
        self.gradients = Gradients(weights, call)

    def start_over(self) -> bool:
        """Take back the gradients that the call has added. False if earlier ones are mixed in with those."""
        earlier = self._world.exchange("looking for earlier gradients", bool, bool(self.gradients.earlier))
        if not any(earlier):
            self.gradients.clear_fresh()
        return not any(earlier)

    def until_recorded(self, call: Call) -> Outcome:
        """Until each microbatch has followed a recording."""
        return self._driver.adapter.persist(call, self.once, self.start_over if call.adds_gradients else lambda: True)
