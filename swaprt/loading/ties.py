"""Ties and unties weights before a pipeline is built, so that the model has as many as its file.

The optimizers follow. The model's anatomy is out of date afterwards.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.model.anatomy import State


def _places(optimizers: Iterable[Optimizer], weight: Tensor) -> Iterator[tuple[dict[str, Any], int]]:
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        yield from [(group, index) for index, own in enumerate(group["params"]) if own is weight]


def tie(spare: State, kept: State, optimizers: Iterable[Optimizer]) -> None:
    for group, index in _places(optimizers, spare.tensor):
        for key in group.keys() & {"params", "param_names"}:
            del group[key][index]
    spare.rebind(kept.tensor)


def untie(state: State, names: Collection[str], optimizers: Iterable[Optimizer]) -> None:
    """These names get a weight of their own."""
    made = nn.Parameter(state.tensor.detach().clone(), state.tensor.requires_grad)
    for group, _ in _places(optimizers, state.tensor):
        group["params"].append(made)
        group.get("param_names", []).append(min(names))
    for name, (table, key) in zip(state.names, state.slots, strict=True):
        if name in names:
            table[key] = made
