"""Which replica keeps each weight's optimizer state. It does not change when layers move."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from swaprt.model.anatomy import Anatomy


@dataclass(frozen=True)
class Shares:
    optimizers: Sequence[Optimizer] = ()  # those whose state is shared out
    keepers: dict[int, int] = field(default_factory=dict)  # by state: a replica
    stages: int = 1  # ranks in a replica

    def among(self, index: int, holders: frozenset[int]) -> frozenset[int]:
        """Those of a weight's holders that have all of its state."""
        if (replica := self.keepers.get(index)) is None:
            return holders
        return frozenset(rank for rank in holders if rank // self.stages == replica)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def share_out(anatomy: Anatomy, optimizers: Sequence[Optimizer], replicas: int, stages: int) -> Shares:
    """With several stages, weights of one size are dealt round, so that any run of layers is shared evenly."""
    if replicas == 1:
        return Shares(stages=stages)
    stepped = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    alike = defaultdict(list)
    for state in anatomy.parameters:
        if id(state.tensor) in stepped:
            alike[state.tensor.requires_grad, state.tensor.numel()].append(state.index)
    keepers, loads, turns = {}, [0] * replicas, itertools.cycle(range(replicas))
    for (_, size), indices in sorted(alike.items(), reverse=True):
        for index in indices:
            keepers[index] = next(turns) if stages > 1 else loads.index(min(loads))
            loads[keepers[index]] += size
    return Shares(optimizers, keepers, stages)
