"""Changes how an optimizer steps, inside its hooks, so that those and its schedulers still see one step."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from swaprt import private
from swaprt.hooks.handle import Handle
from swaprt.signatures import Function

Step = Callable[[], object]
_CHAIN = "_swaprt_steps"


class Depth(enum.IntEnum):
    """Each goes around those before it, whichever came first."""

    MASTERS = enum.auto()  # it steps float32 copies
    STREAMING = enum.auto()  # of one parameter at a time
    SHARDING = enum.auto()  # among those whose state this replica keeps
    JOURNAL = enum.auto()  # and the step is noted, to be repeated for a lost worker


class _Chain:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.links: dict[Depth, Callable[[Step], object]] = {}
        self.undo = private.replace_step(optimizer, self._step)

    def _step(self, bare: Function, closure: Step | None) -> object:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        step: Step = functools.partial(bare, self._optimizer)
        for depth in sorted(self.links):
            step = functools.partial(self.links[depth], step)
        step()
        return loss


def around_step(optimizer: Optimizer, depth: Depth, around: Callable[[Step], object]) -> Handle:
    slots = vars(optimizer)
    chain = slots[_CHAIN] = slots.get(_CHAIN) or _Chain(optimizer)
    chain.links[depth] = around

    def remove() -> None:
        del chain.links[depth]
        if not chain.links:
            slots.pop(_CHAIN).undo()

    return Handle(remove)
