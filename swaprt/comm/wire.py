"""Tensor traffic on process groups of swaprt's own: NCCL between GPUs, gloo between CPUs.

Callers keep to NCCL's rules, which gloo would let them break:

- There are no tags. All ranks issue their share of one global order, from one thread.
- Both sides give contiguous tensors of the same size and dtype. Everything travels as bytes.
- A tensor stays alive and unchanged until its work has been waited for, which happens exactly once.

No operation is batched, so a batched one never meets an unbatched one.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from swaprt.comm.groups import Group, Groups, Work

LINK_BLOCKS = 4  # a receive that is posted early is a kernel that spins, on at most this many multiprocessors


class Wire:
    def __init__(self, rank: int, size: int, device: torch.device, groups: Groups) -> None:
        self._groups = groups
        self._rank, self._everyone, self._nccl = rank, tuple(range(size)), device.type == "cuda"
        self._links: dict[int, Group] = {}  # by peer. Each is a group, so that each can be aborted by its own thread.
        self._teams: dict[tuple[int, ...], Group] = {}  # sums run at full width, and never queue behind a transfer

    def open(self, peer: int) -> None:
        """Both ends call this, and all ranks open their links in the same order."""
        if peer not in self._links:
            pair = sorted((self._rank, peer))
            self._links[peer] = self._groups.make(f"link {pair}", self._rank, pair, self._nccl, LINK_BLOCKS)

    def send(self, tensor: Tensor, peer: int) -> Work:
        return self._links[peer].send([tensor], int(peer > self._rank), 0)

    def receive(self, tensor: Tensor, peer: int) -> Work:
        return self._links[peer].recv([tensor], int(peer > self._rank), 0)

    def form_team(self, ranks: tuple[int, ...]) -> None:
        """Prepare sums among `ranks`. Each of them calls this once, and all form their teams in the same order."""
        self._teams[ranks] = self._groups.make(f"sums {ranks}", self._rank, ranks, self._nccl)

    def sum(self, tensor: Tensor, ranks: tuple[int, ...]) -> Work:
        return self._teams[ranks].allreduce([tensor])

    def broadcast(self, tensor: Tensor, source: int, ranks: tuple[int, ...]) -> Work:
        return self._teams[ranks].broadcast(tensor, ranks.index(source))

    def gather(self, gathered: Sequence[Tensor], tensor: Tensor) -> Work:
        """On the team of all ranks."""
        return self._teams[self._everyone].allgather([list(gathered)], [tensor])
