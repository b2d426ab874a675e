"""Gradients across ranks: sums for weights that live on several, and the global norm."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swaprt import private
from swaprt.errors import UsageError
from swaprt.runtime.residence import Residence
from swaprt.split.anatomy import State

BUCKET_BYTES = 8 << 20


@dataclass
class Bucket:
    ranks: tuple[int, ...]
    states: list[State]


class Sums:
    """One step's sums of tied weights and replicas. Every holder ends with the same gradient."""

    def __init__(self, residence: Residence) -> None:
        self._world = residence.world
        teams: dict[tuple[tuple[int, ...], torch.dtype], list[State]] = defaultdict(list)
        for state in reversed(residence.anatomy.parameters):  # roughly as backward finishes them
            if len(ranks := residence.homes[state.index]) > 1 and state.tensor.requires_grad:
                teams[tuple(sorted(ranks)), state.tensor.dtype].append(state)
        self.buckets: list[Bucket] = []
        for (team, _), states in teams.items():
            self._world.transport.form_team(team)
            if self._world.rank in team:
                self.buckets += [Bucket(team, share) for share in _fill_buckets(states)]
        self._started: list[tuple[Bucket, Tensor, Any]] = []
        self.had: dict[int, bool] = {}  # the states that had a gradient here, and whether it was sparse

    def begin(self) -> None:
        """What has accumulated is the same on all holders. Only the first keeps it, so that it counts once."""
        for bucket in self.buckets:
            if self._world.rank != bucket.ranks[0]:
                for state in bucket.states:
                    state.tensor.grad = None

    def start(self, bucket: Bucket) -> None:
        gradients = []
        for state in bucket.states:
            gradient = state.tensor.grad
            if gradient is not None:
                self.had[state.index] = gradient.is_sparse
            gradients.append(torch.zeros_like(state.tensor) if gradient is None else gradient.to_dense())
        flat = gradients[0].reshape(-1) if len(gradients) == 1 else torch.cat([g.reshape(-1) for g in gradients])
        for state in bucket.states:  # only now, so that this can be called again if memory ran out
            state.tensor.grad = None
        with self._world.transport.blaming(None):
            real = torch.view_as_real(flat) if flat.is_complex() else flat
            self._started.append((bucket, flat, self._world.transport.wire.sum(real, bucket.ranks)))

    def wait(self) -> None:
        for _, _, work in self._started:
            self._world.transport.wait(work, None)

    def finish(self, had: Sequence[dict[int, bool]]) -> None:
        """`had` is every rank's. A weight that got no gradient anywhere keeps None."""
        for bucket, flat, _ in self._started:
            for state, part in zip(bucket.states, flat.split([s.tensor.numel() for s in bucket.states]), strict=True):
                sparse = [had[rank][state.index] for rank in bucket.ranks if state.index in had[rank]]
                if sparse:
                    gradient = part.view(state.tensor.shape)
                    if not state.tensor.is_contiguous():
                        gradient = torch.empty_like(state.tensor).copy_(gradient)
                    state.tensor.grad = gradient.to_sparse(1) if all(sparse) else gradient


def _fill_buckets(states: list[State]) -> Iterator[list[State]]:
    share: list[State] = []
    size = 0
    for state in states:
        if share and size + state.tensor.nbytes > BUCKET_BYTES:
            yield share
            share, size = [], 0
        share.append(state)
        size += state.tensor.nbytes
    yield share


def _values(gradient: Any) -> Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def clip_by_norm(residence: Residence, max_norm: float, order: float) -> Tensor:
    """Each weight's norm comes from its first holder, and they combine in the model's order."""
    if not max_norm >= 0:
        raise UsageError(f"max_norm is {max_norm!r}. Give a number that is not negative.")
    world, device = residence.world, residence.world.device

    def shares(states: list[State]) -> list[list[State]]:
        """Gradients that may be swapped out are taken one at a time."""
        return [[state] for state in states] if residence.memory.swapper is not None else [states]

    with torch.no_grad():
        held = [state for state in residence.local_parameters() if state.tensor.grad is not None]
        counted = [state for state in held if min(residence.homes[state.index]) == world.rank]
        norms = []
        for share in shares(counted):
            norms += private.norms([_values(state.tensor.grad) for state in share], order)
        numbers = torch.stack(norms).double() if norms else None
        notes, vectors = world.transport.exchange_numbers([state.index for state in counted], numbers)
        indices = [index for note in notes for index in note]
        if not indices:
            return torch.zeros((), device=device.torch)
        ordered = torch.cat(vectors)[device.upload(torch.tensor(indices, device="cpu").argsort())]
        wide = any(state.tensor.dtype is torch.float64 for state in residence.anatomy.parameters)
        total = torch.linalg.vector_norm(ordered, order).to(torch.float64 if wide else torch.float32)
        for share in shares(held) if max_norm < math.inf else ():
            torch.nn.utils.clip_grads_with_norm_([state.tensor for state in share], max_norm, total)
        return total
