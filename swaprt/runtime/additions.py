"""Lets a step that ran out of memory be repeated, although it has added to gradients that earlier steps had left.

Every attempt makes the same additions to a weight's gradient, in the same order for one microbatch in one stage. So
they are counted, and an attempt skips those that an earlier one has made.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from swaprt.support import private


class Additions:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        """`weights` are those that have gradients already."""
        self._weights, self.watched = weights, set(map(id, weights))
        self._made, self._seen = Counter[Hashable](), Counter[Hashable]()
        self.place: Hashable = None  # the stage and the microbatch of the backward pass that is running

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        self._seen.clear()
        with private.no_torch_function(), torch.enable_grad():
            nodes = {id(w): torch.autograd.graph.get_gradient_edge(w).node for w in self._weights if w.requires_grad}
        handles = [node.register_prehook(functools.partial(self._accumulating, key)) for key, node in nodes.items()]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def _accumulating(self, weight: int, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        if gradients[0] is None:
            return None
        key = weight, self.place
        self._seen[key] += 1
        if self._seen[key] <= self._made[key]:
            return (None,)
        self._made[key] += 1
        return None

    def once(self, weight: Tensor, work: Callable[[], None]) -> Callable[[], None] | None:
        """What to run for a product of this weight's, or None if it has been added."""
        key = id(weight), self.place, "product"
        self._seen[key] += 1
        if self._seen[key] <= self._made[key]:
            return None

        def add() -> None:
            work()
            self._made[key] += 1

        return add
