"""Tensors outside the model that backward reaches, such as a learnable criterion's weights or an input.

Their gradients stay on the ranks that computed them. That is harmless until an optimizer steps them.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.model.anatomy import Anatomy
from swaprt.runtime.program import Program
from swaprt.support import private
from swaprt.weights.optimizers import parameters_of


def _leaves(outputs: Sequence[Tensor]) -> Iterator[Tensor]:
    pending = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(leaf := getattr(node, "variable", None), Tensor) and leaf.is_leaf:
            yield leaf
        earlier = {other for other, _ in node.next_functions if other is not None} - seen
        seen |= earlier
        pending += earlier


class ExternalParameters:
    def __init__(self, anatomy: Anatomy) -> None:
        self._own = {id(state.tensor) for state in anatomy.states}
        self._found = WeakIdKeyDictionary()
        self._has_new = False
        self._kept: dict[int, tuple[Tensor, Tensor | None]] | None = None
        self._searched: weakref.WeakSet[Program] = weakref.WeakSet()

    def due(self, programs: Sequence[Program]) -> bool:
        """Whether to look during this call. Walking a graph is slow, so only a program's first use pays for it."""
        if self._kept is not None:
            return True
        new = not all(program in self._searched for program in programs)
        self._searched.update(programs)
        return new

    @property
    def any_found(self) -> bool:
        """A leaf that a layer has made, as for a checkpoint's input, is none. It may live on in a cycle, though."""
        if self._has_new and self._found:
            gc.collect()
        self._has_new = False
        return bool(self._found)

    def look(self, outputs: Sequence[Tensor]) -> None:
        """Call this before a backward pass from `outputs`."""
        for leaf in _leaves(outputs):
            if id(leaf) not in self._own and leaf.numel():  # a stage's graph hangs on an empty one
                self._found[leaf] = self._has_new = True
                if self._kept is not None and id(leaf) not in self._kept:
                    self._kept[id(leaf)], leaf.grad = (leaf, leaf.grad), None

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """On leaving, those that were found have the gradients that they had before."""
        kept = self._kept = {}
        try:
            yield
        finally:
            self._kept = None
            for leaf, gradient in kept.values():
                leaf.grad = gradient

    @contextlib.contextmanager
    def watching(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        """Around a call. It finds those of the optimizers' parameters that no walk of a graph has."""
        stepped = [p for own in optimizers for p in parameters_of(own)]
        others = [p for p, identity in zip(stepped, map(id, stepped), strict=True) if identity not in self._own]

        def gradients() -> list[object]:
            return [None if p.grad is None else (id(p.grad), private.version(p.grad)) for p in others]

        before = gradients()
        yield
        self._found.update((p, True) for p, old, new in zip(others, before, gradients(), strict=True) if old != new)

    def refuse(self, *optimizers: Optimizer) -> None:
        for optimizer in optimizers if self._found else ():
            if any(parameter in self._found for parameter in parameters_of(optimizer)):
                raise UsageError(
                    f"{type(optimizer).__name__} trains a parameter that is not part of the model, so the ranks' "
                    "copies of it would drift apart. Register it, or its module, as an attribute of the model."
                )

    def refuse_training(self) -> Handle:
        return Handle(register_optimizer_step_pre_hook(lambda optimizer, *_: self.refuse(optimizer)).remove)
