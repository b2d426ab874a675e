"""What the last stage collects in a call, and how whole outputs get from there to the other ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.comm import layouts
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.runtime.joining import is_ambiguous
from swaprt.support import tree


class LossEntry(NamedTuple):
    key: Any  # None for a loss that came without a dict
    weight: float
    wide: bool  # it is in float64
    whole: bool  # it is an integer


class Summary(NamedTuple):
    """What one rank's last stages have collected."""

    losses: Sequence[LossEntry] = ()
    trained: bool = False  # some loss had a gradient
    outputs: Sequence[int] = ()  # the microbatches whose outputs it has
    ambiguous: bool = False  # their batch axes cannot be told from their shapes


class Roots(NamedTuple):
    """Where a microbatch's backward pass starts."""

    tensors: list[Tensor]
    gradients: list[Tensor]  # none yet, if that pass is a call of its own


class Delivery(NamedTuple):
    """A microbatch's output."""

    outline: Outline
    needy: Sequence[int]  # the tensors that need gradients
    tensors: list[Tensor]

    def value(self) -> Any:
        return layouts.put_together(self.outline, self.tensors)


class Collector:
    """Gets each microbatch's result on the last stage. This one drops them, and starts backward from zeros."""

    def reset(self) -> None:
        """The call starts again."""

    def finish(self, microbatch: int, result: object) -> Roots | None:
        """None if no backward pass is to follow."""
        roots = [tensor for tensor in tree.tensors(result) if tensor.requires_grad and torch.is_grad_enabled()]
        return Roots(roots, list(map(torch.zeros_like, roots)))

    def summary(self) -> tuple[Summary, Tensor | None]:
        """With the weighted sum of each of its losses."""
        return Summary(), None


class Outputs(Collector):
    only_for: int | None = None  # if this rank has the outputs, the others need none of their large tensors

    def __init__(self, caches: set[str], sizes: Sequence[int]) -> None:
        self._caches, self._sizes, self._ambiguous = caches, sizes, False
        self._results: dict[int, Delivery] = {}

    def reset(self) -> None:
        self._results.clear()

    def finish(self, microbatch: int, result: object) -> Roots:
        self._ambiguous |= is_ambiguous(result, self._sizes)
        leaves, structure = tree.flatten(result)
        leaves = [None if tree.class_name(type(leaf)) in self._caches else leaf for leaf in leaves]
        distinct = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())
        needy = [index for index, tensor in enumerate(distinct) if tensor.requires_grad and torch.is_grad_enabled()]
        outline, tensors = layouts.take_apart(tree.unflatten(leaves, structure), "The output")
        self._results[microbatch] = Delivery(outline, needy, [tensor.detach() for tensor in tensors])
        return Roots([distinct[index] for index in needy], [])

    def summary(self) -> tuple[Summary, None]:
        return Summary(outputs=list(self._results), ambiguous=self._ambiguous), None

    def deliver(self, world: World, summaries: Sequence[Summary], target: int | None = None) -> list[Delivery]:
        """Send each microbatch's output from the rank that has it to `target` or to all, where they come in order."""
        transport = world.transport
        for source, microbatch in ((rank, k) for rank, summary in enumerate(summaries) for k in summary.outputs):
            label, own = f"the output of microbatch {microbatch}", self._results.get(microbatch)
            said = (own[:2], own.tensors) if own is not None else ()
            if own is not None and source == self.only_for:
                small = [tensor if tensor.numel() <= 1 else tensor.new_empty(0) for tensor in own.tensors]
                transport.tell_all(source, label, own[:2], small)
                continue
            if target is None:
                message = transport.tell_all(source, label, *said)
            else:
                transport.warm_if_free([(source, target)] * (source != target))
                if world.rank == source != target:
                    transport.send(target, label, *said)
                if world.rank != target or own is not None:
                    continue
                message = transport.take(source, label)
            (outline, needy), tensors = message
            self._results[microbatch] = Delivery(Outline(*outline), needy, tensors)
        world.transport.flush()
        results, self._results = self._results, {}
        return [results[microbatch] for microbatch in sorted(results)] if target in (None, world.rank) else []
