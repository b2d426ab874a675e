"""Sums of the gradients of weights that live on several ranks."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from swaprt.comm.groups import Work
from swaprt.comm.world import World
from swaprt.model.anatomy import State
from swaprt.support import private
from swaprt.weights.store import Census, Holders, Weights

BUCKET_BYTES = 8 << 20
Had = dict[int, list[int] | None]  # the states that had a gradient on a rank, with its rows if it was sparse


@dataclass
class Bucket:
    ranks: tuple[int, ...]
    states: list[State]


def form_teams(weights: Weights, holders: Holders) -> dict[tuple[tuple[int, ...], torch.dtype], list[State]]:
    """The weights that need sums, by their holders and dtype. Every rank calls this."""
    teams = defaultdict(list)
    for state, tensor in reversed(weights.anatomy.weights):  # roughly as backward finishes them
        if len(ranks := holders[state.index]) > 1 and tensor.requires_grad:
            teams[tuple(sorted(ranks)), private.gradient_dtype(tensor)].append(state)
    for team, _ in teams:
        weights.world.transport.form_team(team)
    return teams


_laid_out: weakref.WeakKeyDictionary[Weights, tuple[Census, object, list[Bucket]]] = weakref.WeakKeyDictionary()


def _buckets(weights: Weights) -> list[Bucket]:
    """This rank's. They are laid out again only when weights move, or begin or cease to train."""
    census = weights.census
    with private.no_torch_function():
        kinds = [weight.requires_grad and (weight.dtype, weight.grad_dtype) for _, weight in census.shared]
    if (known := _laid_out.get(weights)) is None or known[0] is not census or known[1] != kinds:
        teams = [(team, states) for (team, _), states in form_teams(weights, weights.holders).items()]
        own = [
            Bucket(team, part) for team, states in teams if weights.world.rank in team for part in fill_buckets(states)
        ]
        known = _laid_out[weights] = census, kinds, own
    return known[2]


class Sums:
    """One step's sums of tied weights and replicas. Every holder ends with the same gradient."""

    def __init__(self, weights: Weights) -> None:
        self._world, self._holders = weights.world, weights.holders
        self.buckets = _buckets(weights)
        self._started: list[tuple[Bucket, Tensor, Work]] = []
        self.had: Had = {}

    def begin(self) -> None:
        """What has accumulated is the same on all holders. Only the first keeps it, so that it counts once."""
        for bucket in self.buckets:
            if self._world.rank != bucket.ranks[0]:
                for state in bucket.states:
                    state.tensor.grad = None

    def waiting(self) -> list[Bucket]:
        return self.buckets[len(self._started) :]

    @contextlib.contextmanager
    def during_last_backward(self) -> Iterator[None]:
        """Start each sum, in their order, once autograd has added to all of its gradients."""
        final: set[int] = set()
        nodes = []  # no graph holds those of a reentrant checkpoint yet

        def added(index: int, *_: object) -> None:
            final.add(index)
            for bucket in self.waiting()[:-1]:
                if not all(state.index in final for state in bucket.states):
                    break
                with torch.no_grad():
                    self.start(bucket)

        with contextlib.ExitStack() as stack:
            for state in (state for bucket in self.waiting()[:-1] for state in bucket.states):
                with private.no_torch_function():
                    nodes.append(torch.autograd.graph.get_gradient_edge(state.tensor).node)
                stack.callback(nodes[-1].register_hook(functools.partial(added, state.index)).remove)
            yield

    def late(self) -> dict[State, Tensor]:
        """What has come after its sum began, as a reentrant checkpoint's second use of a weight does."""
        gradients = {state: state.tensor.grad for bucket in self.buckets for state in bucket.states}
        return {state: gradient for state, gradient in gradients.items() if gradient is not None}

    def shared(self, gradients: Mapping[State, Tensor]) -> dict[State, Tensor]:
        """Takes those of weights with several holders out of `.grad`, to be summed late."""
        taken = {state: own for state, own in gradients.items() if len(self._holders[state.index]) > 1}
        for state in taken:
            state.tensor.grad = None
        return taken

    def start(self, bucket: Bucket) -> None:
        gradients = []
        for state in bucket.states:
            gradient = state.tensor.grad
            if gradient is not None:
                self.had[state.index] = gradient.coalesce().indices()[0].tolist() if gradient.is_sparse else None
            gradients.append(_like(state.tensor).zero_() if gradient is None else gradient.to_dense())
        flat = gradients[0].reshape(-1) if len(gradients) == 1 else torch.cat([g.reshape(-1) for g in gradients])
        for state in bucket.states:  # only now, so that this can be called again if memory ran out
            state.tensor.grad = None
        with self._world.transport.blaming(None):
            real = torch.view_as_real(flat) if flat.is_complex() else flat
            self._started.append((bucket, flat, self._world.transport.wire.sum(real, bucket.ranks)))

    def wait(self) -> None:
        for _, _, work in self._started:
            self._world.transport.wait(work, None)

    def finish(self, had: Sequence[Had]) -> None:
        """`had` is every rank's. A weight that got no gradient anywhere keeps None."""
        for bucket, flat, _ in self._started:
            for state, part in zip(bucket.states, flat.split([s.tensor.numel() for s in bucket.states]), strict=True):
                sparse = [had[rank][state.index] for rank in bucket.ranks if state.index in had[rank]]
                if sparse:
                    gradient = part.view(state.tensor.shape)
                    if not state.tensor.is_contiguous():
                        gradient = _like(state.tensor).copy_(gradient)
                    if None not in sparse:  # a row of zeros stays in it, since a sparse optimizer updates that too
                        rows = torch.tensor(sorted({row for own in sparse for row in own or ()}), dtype=torch.int64)
                        rows = rows.to(gradient.device)
                        gradient = torch.sparse_coo_tensor(
                            rows[None], gradient[rows], gradient.shape, check_invariants=False, is_coalesced=True
                        )
                    state.tensor.grad = gradient


def add_late(weights: Weights, late: Mapping[State, Tensor]) -> None:
    """After the sums have finished. Every rank calls this."""
    sums = Sums(weights)
    sums.begin()
    for state, gradient in late.items():
        state.tensor.grad = gradient if state.tensor.grad is None else state.tensor.grad + gradient
    for bucket in sums.buckets:
        sums.start(bucket)
    sums.wait()
    sums.finish(weights.world.exchange("summing late gradients", Had, sums.had))


def _like(weight: Tensor) -> Tensor:
    return torch.empty_like(weight, dtype=private.gradient_dtype(weight))


def fill_buckets(states: list[State]) -> Iterator[list[State]]:
    share: list[State] = []
    size = 0
    for state in states:
        if share and size + state.tensor.nbytes > BUCKET_BYTES:
            yield share
            share, size = [], 0
        share.append(state)
        size += state.tensor.nbytes
    yield share


def sum_over_ranks(world: World, leaves: Sequence[Tensor]) -> list[Tensor | None]:
    """Takes the gradients of tensors of which any stage may have used a copy. Every rank calls this."""
    if not leaves:
        return []
    had = world.exchange("summing the inputs' gradients", list[bool], [leaf.grad is not None for leaf in leaves])
    everyone, transport, sums = tuple(range(world.size)), world.transport, list[Tensor | None]()
    for leaf, flags in zip(leaves, zip(*had, strict=True), strict=True):
        total, leaf.grad = leaf.grad, None
        if any(flags) and world.size > 1:
            total = (torch.zeros_like(leaf) if total is None else total.to_dense()).to(world.device.torch).contiguous()
            transport.form_team(everyone)
            with transport.blaming(None):
                real = torch.view_as_real(total) if total.is_complex() else total
                transport.wait(transport.wire.sum(real, everyone), None)
        sums.append(None if total is None else total.to(leaf.device))
    return sums
