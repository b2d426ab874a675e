"""Clipping by the norm of the whole model's gradient."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from swaprt.comm.world import World
from swaprt.support import private
from swaprt.swap.slots import in_shares
from swaprt.weights import edits
from swaprt.weights.store import Weights

_scale = inspect.unwrap(torch.nn.utils.clip_grads_with_norm_)  # which swaprt itself intercepts


def norms(
    world: World,
    tensors: Sequence[Tensor],
    counted: Collection[int],
    order: float,
    gradients: bool = True,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, list[int]]:
    """Of the tensors or of their gradients, in float64, with the positions of those that have one. All ranks call it.

    Each comes from the one rank that has its tensor's id in `counted`.
    """
    device, found = world.device, dict[int, Tensor]()  # by id
    places = dict(enumerate(map(id, tensors)))
    own = {identity: tensors[place] for place, identity in places.items() if identity in counted}
    for share in in_shares([tensor for tensor in own.values() if not gradients or tensor.grad is not None]):
        values: list[Any] = [tensor.grad for tensor in share] if gradients else share
        values = [value.coalesce().values() if value.is_sparse else value for value in values]
        found.update(zip(map(id, share), private.norms(values, order, dtype), strict=True))
    positions = [place for place, identity in places.items() if identity in found]
    here = [found[places[place]] for place in positions]
    here = [norm if norm.device == device.torch else norm.to(device.torch) for norm in here]
    numbers = torch.stack(here).double() if here else None
    notes, vectors = world.exchange_numbers("adding up norms", list[int], positions, numbers)
    positions = [position for note in notes for position in note]
    ranking = torch.tensor(positions, dtype=torch.int64, device="cpu").argsort()
    return torch.cat(vectors)[device.upload(ranking)], sorted(positions)


def total(each: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(each, order) if len(each) else each.new_zeros(())


def in_turns(kind: str, parameters: Sequence[Tensor], change: Callable[[Sequence[Tensor]], object]) -> None:
    """Change gradients in a way that a buddy can repeat. Those that may be swapped out are taken one at a time."""
    with edits.noting(kind, parameters, lambda weight: change([weight])):
        for share in filter(None, in_shares([p for p in parameters if p.grad is not None])):
            change(share)


@torch.no_grad()
def scale_down(parameters: Sequence[Tensor], max_norm: float, norm: Tensor) -> None:
    if max_norm < math.inf:
        norm = norm.clone()  # the script gets the other one
        in_turns("clipping", parameters, lambda share: _scale(share, max_norm, norm))


@torch.no_grad()
def each_norm(weights: Weights, order: float) -> Tensor:
    """Of the model's gradients."""
    parameters = [state.tensor for state in weights.anatomy.parameters]
    counted = {id(state.tensor) for state in weights.local_parameters() if weights.speaks_for(state)}
    return norms(weights.world, parameters, counted, order)[0]


def whole_norm(weights: Weights, order: float) -> Tensor:
    wide = any(state.tensor.dtype is torch.float64 for state in weights.anatomy.parameters)
    return total(each_norm(weights, order), order).to(torch.float64 if wide else torch.float32)
