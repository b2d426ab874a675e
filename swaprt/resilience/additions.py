"""Lets a step that ran out of memory be repeated, although it has added to gradients that earlier steps had left.

Every attempt makes the same additions to a weight's gradient, in the same order for one microbatch in one stage. So
they are counted, and an attempt skips those that an earlier one has made.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from swaprt.runtime.call import Rider, Work
from swaprt.support import private


class Additions(Rider):
    def __init__(self, weights: Sequence[Tensor]) -> None:
        """`weights` are those that have gradients already."""
        self._weights, self._watched = weights, set(map(id, weights))
        self._made, self._seen = Counter[Hashable](), Counter[Hashable]()
        self._place: Hashable = None  # the stage and the microbatch of the backward pass that is running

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
        key = weight, self._place
        self._seen[key] += 1
        if self._seen[key] <= self._made[key]:
            return (None,)
        self._made[key] += 1
        return None

    def begin_backward(self, stage: int, microbatch: int) -> None:
        self._place = stage, microbatch

    def around_product(self, weight: Tensor, work: Work) -> Work:
        if id(weight) not in self._watched:
            return work
        key = id(weight), self._place, "product"
        self._seen[key] += 1
        if self._seen[key] <= self._made[key]:
            return lambda: None

        def add() -> None:
            work()
            self._made[key] += 1

        return add
