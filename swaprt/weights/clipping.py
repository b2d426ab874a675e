"""Clipping by the norm of the whole model's gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from swaprt import private
from swaprt.model.anatomy import State
from swaprt.weights.store import Weights


def _values(gradient: Any) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def clip_by_norm(weights: Weights, max_norm: float, order: float) -> Tensor:
    """Each weight's norm comes from its first holder, and they combine in the model's order."""
    world, device = weights.world, weights.world.device

    def shares(states: list[State]) -> list[list[State]]:
        """Gradients that may be swapped out are taken one at a time."""
        return [[state] for state in states] if weights.memory.swapper is not None else [states]

    with torch.no_grad():
        held = [state for state in weights.local_parameters() if state.tensor.grad is not None]
        counted = [state for state in held if weights.speaks_for(state)]
        norms = []
        for share in shares(counted):
            norms += private.norms([_values(state.tensor.grad) for state in share], order)
        numbers = torch.stack(norms).double() if norms else None
        notes, vectors = world.exchange_numbers(
            "adding up norms", list[int], [state.index for state in counted], numbers
        )
        indices = [index for note in notes for index in note]
        if not indices:
            return torch.zeros((), device=device.torch)
        ordered = torch.cat(vectors)[device.upload(torch.tensor(indices, device="cpu").argsort())]
        wide = any(state.tensor.dtype is torch.float64 for state in weights.anatomy.parameters)
        total = torch.linalg.vector_norm(ordered, order).to(torch.float64 if wide else torch.float32)
        for share in shares(held) if max_norm < math.inf else ():
            torch.nn.utils.clip_grads_with_norm_([state.tensor for state in share], max_norm, total)
        return total
