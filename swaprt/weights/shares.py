"""Which replica keeps each weight's optimizer state. It does not change when layers move."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.optim import Optimizer

from swaprt.model.anatomy import Anatomy
from swaprt.plan.mesh import Mesh
from swaprt.weights.optimizers import parameters_of


@dataclass(frozen=True)
class Shares:
    mesh: Mesh
    optimizers: Sequence[Optimizer] = ()  # those whose state is shared out
    keepers: dict[int, int] = field(default_factory=dict)  # by state: a replica

    def among(self, index: int, holders: frozenset[int]) -> frozenset[int]:
        """Those of a weight's holders that have all of its state."""
        if (replica := self.keepers.get(index)) is None:
            return holders
        return frozenset(rank for rank in holders if self.mesh.replica(rank) == replica)


def share_out(anatomy: Anatomy, optimizers: Sequence[Optimizer], mesh: Mesh) -> Shares:
    """With several stages, weights of one size are dealt round, so that any run of layers is shared evenly."""
    if (replicas := mesh.replicas) == 1:
        return Shares(mesh)
    stepped = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    alike = defaultdict(list)
    for state in anatomy.parameters:
        if id(state.tensor) in stepped:
            alike[state.tensor.requires_grad, state.tensor.numel()].append(state.index)
    keepers, loads, turns = {}, [0] * replicas, itertools.cycle(range(replicas))
    for (_, size), indices in sorted(alike.items(), reverse=True):
        for index in indices:
            keepers[index] = next(turns) if mesh.stages > 1 else loads.index(min(loads))
            loads[keepers[index]] += size
    return Shares(mesh, optimizers, keepers)
