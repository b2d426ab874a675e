"""Weights in 16 bits whose gradients add up in float32, and whose optimizer updates float32 copies.

A master copy is one more tensor in the optimizer's entry for its weight. So it is moved, swapped, sharded and saved
by the code that does so for Adam's. For the length of a step it takes its weight's place in the optimizer.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.hooks.handle import Handle
from swaprt.hooks.steps import Depth, Step, around_step
from swaprt.support import patches, private

KEY = "master"
Entry = dict[str, Any]


def keep_masters(parameters: Iterable[Tensor], optimizers: Sequence[Optimizer]) -> Handle:
    """With the last such handle the masters go, and gradients and optimizer state are rounded to 16 bits."""
    narrow = [p for p in parameters if p.is_floating_point() and p.itemsize == 2 and private.has_own_memory(p)]
    optimizers, handle = list(optimizers), Handle()

    def widen(weight: Tensor) -> patches.Undo:
        _convert([weight], optimizers, wide=True)
        return lambda: _convert([weight], optimizers, wide=False)

    def take_over(optimizer: Optimizer) -> patches.Undo:
        return around_step(optimizer, Depth.MASTERS, functools.partial(_step, optimizer)).remove

    for weight in narrow:
        handle.add(patches.hold("Parameter.grad_dtype", functools.partial(widen, weight), id(weight)))
    for optimizer in optimizers:
        handle.add(patches.hold("Optimizer.step", functools.partial(take_over, optimizer), id(optimizer)))
    return handle


def _convert(weights: Sequence[Tensor], optimizers: Sequence[Optimizer], wide: bool) -> None:
    for weight in weights:
        with private.no_torch_function():
            gradient, weight.grad = weight.grad, None
            if wide:
                weight.grad_dtype = torch.float32
            else:
                private.renew(weight, weight)
            weight.grad = None if gradient is None else gradient.to(private.gradient_dtype(weight))
        for optimizer in optimizers:
            if entry := optimizer.state.get(weight):
                optimizer.state[weight] = fitted(entry, weight)


def fitted(entry: Mapping[str, Any], weight: Tensor) -> Entry:
    """An optimizer's entry as `weight` needs it now, whether it had a master then or not."""
    wide = private.has_wide_gradient(weight)
    if wide == (KEY in entry):
        return dict(entry)
    old, new = (weight.dtype, torch.float32) if wide else (torch.float32, weight.dtype)
    return {
        key: value.to(new) if isinstance(value, Tensor) and value.dtype is old and value.dim() else value
        for key, value in entry.items()
        if key != KEY
    }


@torch.no_grad()
def _stand_in(optimizer: Optimizer, weight: Tensor) -> Tensor:
    entry = optimizer.state[weight]
    master = entry.pop(KEY, None)  # an optimizer starts its state when it finds the entry empty
    if master is None:
        master = weight.float()
    else:  # the script may have changed the weight since
        torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
    stand_in = nn.Parameter(master)
    stand_in.grad, optimizer.state[stand_in] = weight.grad, entry
    return stand_in


def _step(optimizer: Optimizer, step: Step) -> None:
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    stand_ins: dict[Tensor, Tensor] = {}
    try:
        for group, weights in groups:
            for weight in weights:
                if weight.grad is not None and private.has_wide_gradient(weight):
                    stand_ins[weight] = _stand_in(optimizer, weight)
            group["params"] = [stand_ins.get(weight, weight) for weight in weights]
        step()
    finally:
        for group, weights in groups:
            group["params"] = weights
        with torch.no_grad():
            for weight, stand_in in stand_ins.items():
                entry = optimizer.state[weight] = optimizer.state.pop(stand_in)
                weight.copy_(stand_in)
                entry[KEY] = stand_in.detach()


def undo_rounding(optimizer: Optimizer, saved: Mapping[Tensor, Entry]) -> None:
    """After `load_state_dict`, which casts all state to its weight's dtype."""
    for weight, given in saved.items():
        if (entry := optimizer.state.get(weight)) and private.has_wide_gradient(weight):
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dtype is weight.dtype and key in given:
                    entry[key] = given[key].to(value.device, torch.float32, copy=True)
