"""Tensor traffic on process groups of swaprt's own: NCCL between GPUs, gloo between CPUs.

Callers keep to NCCL's rules, which gloo would let them break:

- There are no tags. All ranks issue their share of one global order, from one thread.
- Both sides give contiguous tensors of the same size and dtype. Everything travels as bytes.
- A tensor stays alive and unchanged until its work has been waited for, which happens exactly once.

No operation is batched, so a batched one never meets an unbatched one.

The groups are built straight on the job's store. `new_group` would derive them from a default group
that has a `device_id`, and then all pairs of ranks would share one communicator and its one stream.
"""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from swaprt import private

# Heartbeats find a stuck rank. A timeout here would close healthy links and blame the wrong one.
PATIENCE = datetime.timedelta(days=20)
LINK_BLOCKS = 4  # a receive that is posted early is a kernel that spins, on at most this many multiprocessors


Group = Any  # a ProcessGroupGloo or ProcessGroupNCCL. torch has no types for their methods.


class Work(Protocol):
    def wait(self) -> object: ...


def make_group(name: str, rank: int, ranks: Sequence[int], nccl: bool = False, blocks: int | None = None) -> Group:
    """Only `ranks` call this. NCCL connects on first use."""
    store = dist.PrefixStore(f"swaprt/{name}", private.default_store())
    if not nccl:
        return dist.ProcessGroupGloo(store, ranks.index(rank), len(ranks), PATIENCE)
    options: Any = dist.ProcessGroupNCCL.Options()
    options.group_name, options.global_ranks_in_group = f"swaprt {name}", list(ranks)
    private.set_timeout(options, PATIENCE)
    if blocks is not None:
        options.config.min_ctas, options.config.max_ctas = 1, blocks
    return dist.ProcessGroupNCCL(store, ranks.index(rank), len(ranks), options)


class Wire:
    def __init__(self, rank: int, size: int, device: torch.device, name: str = "job") -> None:
        self._name = name
        self._rank, self._everyone, self._nccl = rank, tuple(range(size)), device.type == "cuda"
        self._links = make_group(f"{name} links", rank, self._everyone, self._nccl, LINK_BLOCKS)
        self._teams: dict[tuple[int, ...], Group] = {}  # sums run at full width, and never queue behind a transfer

    def send(self, tensor: Tensor, peer: int) -> Work:
        return self._links.send([tensor], peer, 0)

    def receive(self, tensor: Tensor, peer: int) -> Work:
        return self._links.recv([tensor], peer, 0)

    def form_team(self, ranks: tuple[int, ...]) -> None:
        """Prepare sums among `ranks`. Each of them calls this once, and all form their teams in the same order."""
        self._teams[ranks] = make_group(f"{self._name} sums {ranks}", self._rank, ranks, self._nccl)

    def sum(self, tensor: Tensor, ranks: tuple[int, ...]) -> Work:
        return self._teams[ranks].allreduce([tensor])

    def broadcast(self, tensor: Tensor, source: int, ranks: tuple[int, ...]) -> Work:
        return self._teams[ranks].broadcast(tensor, ranks.index(source))

    def gather(self, gathered: Sequence[Tensor], tensor: Tensor) -> Work:
        """On the team of all ranks."""
        return self._teams[self._everyone].allgather([list(gathered)], [tensor])

    def close(self, failed: bool) -> None:
        """After a failure the peers may never answer, and an orderly end would wait for them."""
        groups = [self._links, *self._teams.values()] if self._nccl else []
        if failed and groups:
            private.abort_together(groups)
        for group in () if failed else groups:
            group.shutdown()
