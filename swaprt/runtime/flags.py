"""A layer may freeze, unfreeze or hook its own weights as it runs. Only its rank sees that, so the others are told."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from swaprt.errors import SplitError
from swaprt.model.anatomy import State
from swaprt.support import private
from swaprt.weights.store import Weights


class Changes(NamedTuple):
    trainable: dict[int, bool]  # by state
    hooked: list[int]


class Flags:
    """Of this rank's weights, during one call."""

    def __init__(self, weights: Weights) -> None:
        self._local = weights.census.local
        self._tensors = [tensor for _, tensor in self._local]
        self._start = self._latest = private.gradient_flags(self._tensors)

    def _changed(self, before: private.GradientFlags) -> list[tuple[State, tuple[bool, ...], tuple[bool, ...]]]:
        self._latest = private.gradient_flags(self._tensors)
        if self._latest == before:
            return []
        rows = zip(self._local, zip(*before, strict=True), zip(*self._latest, strict=True), strict=True)
        return [(state, old, new) for (state, _), old, new in rows if old != new]

    def check(self, in_flight: bool) -> None:
        """After a stage's forward. In one process, no earlier microbatch would still be `in_flight`."""
        for state, old, new in self._changed(self._latest):
            if in_flight and (new[0] < old[0] or new[1:] != old[1:]):
                raise SplitError(
                    f"{state.name} was frozen or hooked by its layer in the middle of a step, when the backward pass "
                    "of an earlier microbatch was yet to come. Do that between steps, or in a step's first microbatch."
                )

    @contextlib.contextmanager
    def as_at_first(self) -> Iterator[None]:
        """For the backward pass of an earlier call, in which a weight that has been frozen since still trains."""
        flags = zip(self._tensors, self._start[0], self._latest[0], strict=True)
        frozen = [] if self._latest == self._start else [tensor for tensor, old, new in flags if old > new]
        with contextlib.ExitStack() as stack:
            for tensor in frozen:
                stack.callback(tensor.requires_grad_().requires_grad_, False)
            yield

    def changes(self) -> Changes:
        changed = self._changed(self._start)
        trainable = {state.index: new[0] for state, old, new in changed if new[0] != old[0]}
        return Changes(trainable, [state.index for state, old, new in changed if new[1:] > old[1:]])

    def unsummed(self) -> dict[State, Tensor]:
        """The gradients of weights that did not train when the call's sums were laid out."""
        woken = [state for state, old, new in self._changed(self._start) if new[0] > old[0]]
        return {state: state.tensor.grad for state in woken if state.tensor.grad is not None}


def share(weights: Weights, changes: Sequence[Changes]) -> None:
    for own in changes:
        weights.hooked.update(own.hooked)
        for index, trainable in own.trainable.items():
            weights.anatomy.states[index].tensor.requires_grad_(trainable)
