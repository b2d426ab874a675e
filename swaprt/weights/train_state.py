"""All that belongs to one weight. Moves and checkpoints both go through this list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.model import absent, companions
from swaprt.model.anatomy import State
from swaprt.support import private, tree
from swaprt.weights import masters


class TrainState(NamedTuple):
    value: Tensor
    gradient: Tensor | None
    optimizers: Sequence[dict[str, Any] | None]  # each one's entry for the weight
    scales: Sequence[Tensor] = ()  # of a quantised one. They never change, so a checkpoint has none.


def read(state: State, optimizers: Sequence[Optimizer]) -> TrainState:
    """What is swapped out is fetched only when it is used."""
    tensor = state.tensor
    entries = [optimizer.state.get(tensor) for optimizer in optimizers]
    return TrainState(tensor, tensor.grad if state.is_parameter else None, entries, companions.scales(tensor))


def write(state: State, new: TrainState, optimizers: Sequence[Optimizer], device: torch.device) -> None:
    tensor = state.tensor
    if state.is_parameter and not absent.is_away(tensor):
        tensor.grad = None
    absent.bring_back(tensor, new.value.to(device))
    for scale, values in zip(companions.scales(tensor), new.scales, strict=False):
        absent.bring_back(scale, values.to(device))
    if new.gradient is not None:
        tensor.grad = new.gradient.to(device, private.gradient_dtype(tensor))
    for optimizer, entry in zip(optimizers, new.optimizers, strict=False):
        write_entry(optimizer, tensor, entry, device)


def write_entry(optimizer: Optimizer, tensor: Tensor, entry: dict[str, Any] | None, device: torch.device) -> None:
    optimizer.state.pop(tensor, None)
    if entry is not None:
        # Like torch, leave the step count on the host unless the optimizer's kernels need it.
        counts_on_host = not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
        optimizer.state[tensor] = {
            key: value if key == "step" and counts_on_host else tree.map_tensors(lambda t: _on(device, t), value)
            for key, value in unmapped(masters.fitted(entry, tensor)).items()
        }


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    """What bitsandbytes pages looks like the host's memory, and the device can reach it where it is."""
    return tensor if getattr(tensor, "is_paged", False) else tensor.to(device)


def unmapped(entry: dict[str, Any]) -> dict[str, Any]:
    """With copies of the tensors that lie in a file."""

    def own(tensor: Tensor) -> Tensor:
        plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided and not vars(tensor)
        return tensor.clone() if plain and not tensor.untyped_storage().resizable() else tensor

    return {key: tree.map_tensors(own, value) for key, value in entry.items()}
