"""An optimizer whose state is shared out: each replica steps its share of the weights, and sends it to the others.

Gradients are still summed on all replicas, so that a script may read them, clip them or step them by itself.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.hooks.steps import Step
from swaprt.model.anatomy import State
from swaprt.support import private
from swaprt.swap.slots import on_the_host
from swaprt.weights import train_state
from swaprt.weights.store import Weights
from swaprt.weights.sums import fill_buckets


def step_share(weights: Weights, pipeline: int, optimizer: Optimizer, step: Step) -> None:
    """Every rank calls this."""
    world, shares = weights.world, weights.shares
    states = {id(state.tensor): state for state in weights.local_parameters() if state.index in shares.keepers}
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    if world.in_call or any(private.is_fake(state.tensor) for state in list(states.values())[:1]):  # a profile
        step()
        return

    def step_own() -> list[int]:
        stepped = []
        try:
            for group, parameters in groups:
                group["params"] = [p for p in parameters if id(p) not in states or weights.keeps(states[id(p)])]
                stepped += [states[id(p)].index for p in group["params"] if id(p) in states and p.grad is not None]
            step()
        finally:
            for group, parameters in groups:
                group["params"] = parameters
        return stepped

    with world.call("optimizer.step()", None, lambda: None, pipeline), torch.no_grad():
        stepped = world.gather("stepping the optimizer", list[int], step_own)
        team = tuple(sorted(shares.mesh.at([shares.mesh.place(world.rank)])))
        for source in team:
            by_dtype = defaultdict(list)
            for index in stepped[source]:
                state = weights.anatomy.states[index]
                by_dtype[state.tensor.dtype].append(state)
            for alike in by_dtype.values():
                for bucket in fill_buckets(alike):
                    _spread(weights, bucket, source, team)


def _spread(weights: Weights, states: Sequence[State], source: int, team: tuple[int, ...]) -> None:
    world, tensors = weights.world, [state.tensor for state in states]
    in_place = len(tensors) == 1 and tensors[0].is_contiguous()
    if in_place:
        flat = tensors[0].detach().view(-1)
    elif world.rank == source:
        flat = torch.cat([weights.contents(tensor).reshape(-1) for tensor in tensors])
    else:
        flat = torch.empty(sum(map(Tensor.numel, tensors)), dtype=tensors[0].dtype, device=world.device.torch)
    with world.transport.blaming(None):
        world.transport.wait(world.transport.wire.broadcast(flat.view(torch.uint8), source, team), None)
    if world.rank != source and not in_place:
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))
    world.state.progress += 1


def make_whole(weights: Weights, optimizers: Sequence[Optimizer]) -> None:
    """Give a weight's optimizer state to all of its holders. Every rank calls this."""
    world, parameters = weights.world, weights.anatomy.parameters
    for optimizer in optimizers:
        own = [state.index for state in weights.local_parameters() if optimizer.state.get(state.tensor)]
        having = defaultdict(set)
        for rank, indices in enumerate(world.exchange("looking for optimizer state", list[int], own)):
            for index in indices:
                having[index].add(rank)
        routes = {
            state: (min(having[state.index]), sorted(weights.holders[state.index] - having[state.index]))
            for state in parameters
            if state.index in having
        }
        arrived = weights.send(routes, lambda state: on_the_host(optimizer.state[state.tensor]))  # noqa: B023
        for state, entry in arrived.items():
            try:
                train_state.write_entry(optimizer, state.tensor, entry, state.tensor.device)
            except torch.OutOfMemoryError:  # it waits on the host, and the next plan may share it out again
                optimizer.state[state.tensor] = entry
