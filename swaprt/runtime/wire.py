"""Tensor traffic on a process group of swaprt's own: NCCL between GPUs, gloo between CPUs.

Callers keep to NCCL's rules, which gloo would let them break:

- There are no tags. All ranks issue their share of one global order, from one thread.
- Both sides give contiguous tensors of the same size and dtype. Everything travels as bytes.
- A tensor stays alive and unchanged until its work has been waited for, which happens exactly once.

No operation is batched, so a batched one never meets an unbatched one.
"""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

# Heartbeats find a stuck rank. A timeout here would close healthy links and blame the wrong one.
PATIENCE = datetime.timedelta(days=20)


class Work(Protocol):
    def wait(self) -> Any: ...


class Wire:
    def __init__(self, device: torch.device) -> None:
        self._backend = "nccl" if device.type == "cuda" else "gloo"
        self._group: Any = dist.new_group(backend=self._backend, timeout=PATIENCE)
        self._teams: dict[tuple[int, ...], Any] = {tuple(range(dist.get_world_size())): self._group}

    def send(self, tensor: Tensor, peer: int) -> Work:
        return self._group.send([tensor], peer, 0)

    def receive(self, tensor: Tensor, peer: int) -> Work:
        return self._group.recv([tensor], peer, 0)

    def form_team(self, ranks: tuple[int, ...]) -> None:
        """Prepare sums among `ranks`. Every rank of the job calls this, in the same order."""
        if ranks not in self._teams:
            self._teams[ranks] = dist.new_group(list(ranks), backend=self._backend, timeout=PATIENCE)

    def sum(self, tensor: Tensor, ranks: tuple[int, ...]) -> Work:
        return self._teams[ranks].allreduce([tensor])

    def gather(self, gathered: Sequence[Tensor], tensor: Tensor) -> Work:
        return self._group.allgather([list(gathered)], [tensor])
