"""A BatchNorm's running statistics after several replicas have each seen their share of the microbatches."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from swaprt.support import private


def mergeable(module: nn.Module) -> bool:
    stock = isinstance(module, private.BatchNorm) and type(module).forward is private.BatchNorm.forward
    return stock and list(private.buffer_slots(module)) == ["running_mean", "running_var", "num_batches_tracked"]


def read(module: nn.Module) -> Tensor:
    """The means, the variances and the count, as one vector."""
    return torch.cat([buffer.double().reshape(-1) for buffer in private.buffer_slots(module).values()])


def write(module: nn.Module, vector: Tensor) -> None:
    buffers = list(private.buffer_slots(module).values())
    for buffer, part in zip(buffers, vector.split([buffer.numel() for buffer in buffers]), strict=True):
        buffer.copy_(part.view(buffer.shape))


def in_sequence(start: Tensor, ends: Tensor, momentum: float | None) -> Tensor:
    """Each row of `ends` went on from `start`. This is where they would be, had each gone on from the row before."""
    merged = start.clone()
    for end in ends:
        seen = end[-1] - start[-1]
        if momentum is not None:
            merged[:-1] = end[:-1] + (1 - momentum) ** seen * (merged[:-1] - start[:-1])
        else:
            total = merged[:-1] * merged[-1] + end[:-1] * end[-1] - start[:-1] * start[-1]
            merged[:-1] = torch.where(seen > 0, total / (merged[-1] + seen), merged[:-1])
        merged[-1] += seen
    return merged
