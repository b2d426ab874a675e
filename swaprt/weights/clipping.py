"""Clipping by the norm of the whole model's gradient."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from swaprt import private
from swaprt.comm.world import World
from swaprt.swap.pager import in_shares
from swaprt.weights import journal
from swaprt.weights.store import Weights


def _values(gradient: Any) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def total_norm(
    world: World, parameters: Sequence[Tensor], counted: Collection[int], order: float
) -> tuple[Tensor, list[int]]:
    """In float64, with the positions of the parameters that have a gradient somewhere. Every rank calls this.

    Each norm comes from the one rank that has its parameter's id in `counted`, and they combine in the given order.
    """
    device, own = world.device, defaultdict(list)
    for position, parameter in enumerate(parameters):
        if id(parameter) in counted and parameter.grad is not None:
            own[id(parameter)].append(position)
    norms, positions = list[Tensor](), list[int]()
    for share in in_shares([parameters[places[0]] for places in own.values()]):
        for parameter, norm in zip(share, private.norms([_values(p.grad) for p in share], order), strict=True):
            norms += [norm.to(device.torch)] * len(own[id(parameter)])
            positions += own[id(parameter)]
    numbers = torch.stack(norms).double() if norms else None
    notes, vectors = world.exchange_numbers("adding up norms", list[int], positions, numbers)
    if not (positions := [position for note in notes for position in note]):
        return torch.zeros((), device=device.torch), []
    ordered = torch.cat(vectors)[device.upload(torch.tensor(positions, device="cpu").argsort())]
    return torch.linalg.vector_norm(ordered, order), positions


def scale_down(parameters: Sequence[Tensor], max_norm: float, total: Tensor) -> None:
    """Gradients that may be swapped out are taken one at a time."""

    def scale(share: Sequence[Tensor]) -> None:
        torch.nn.utils.clip_grads_with_norm_(share, max_norm, total)

    if max_norm < math.inf:
        total = total.clone()  # the script gets the other one
        with journal.noting("clipping", parameters, lambda weight: scale([weight])):
            for share in in_shares([p for p in parameters if p.grad is not None]):
                scale(share)


@torch.no_grad()
def whole_norm(weights: Weights, order: float) -> Tensor:
    parameters = [state.tensor for state in weights.anatomy.parameters]
    counted = {id(state.tensor) for state in weights.local_parameters() if weights.speaks_for(state)}
    total, _ = total_norm(weights.world, parameters, counted, order)
    return total.to(torch.float64 if any(p.dtype is torch.float64 for p in parameters) else torch.float32)
