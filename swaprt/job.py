"""`swaprt.init`: join the job that this process was started in."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from swaprt.comm import sharing
from swaprt.comm.transactions import Changes, survives
from swaprt.comm.world import World
from swaprt.control import registry
from swaprt.control.agent import Agent
from swaprt.control.messages import JOINING, Heartbeat
from swaprt.devices import gpus
from swaprt.errors import UsageError
from swaprt.model import randomness
from swaprt.model.randomness import RandomState
from swaprt.support import whole_files
from swaprt.support.arguments import wrong
from swaprt.support.environment import RUN_VARIABLE

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Job:
    device: torch.device
    name: str  # for `swaprt.connect` and `--job`
    _world: World = field(compare=False)
    _pretended_size: int = 0

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, world_size={self.world_size}, device={self.device!r}, name={self.name!r})"

    @property
    def rank(self) -> int:
        """With redundancy, the survivors of a loss get new ones."""
        return self._world.rank

    @property
    def world_size(self) -> int:
        return self._pretended_size or self._world.size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print(self, *args: object, **kwargs: Any) -> None:
        """`print`, on rank 0 only."""
        if self.is_main:
            builtins.print(*args, **{"flush": True, **kwargs})

    @survives("job.any()", Changes.NOTHING)
    def any(self, flag: object) -> bool:
        """Whether `flag` is true on any rank. Signals reach ranks at different steps, so agree on them with this."""
        with self._world.call("job.any()", bool, lambda: _truth(flag), patient=True) as flags:
            return builtins.any(flags)

    def share(self, iterable: Iterable[T] | None) -> Iterable[T]:
        """Only rank 0 iterates, and every rank gets its items. The result keeps `len`, and can be iterated again."""
        return sharing.share(self._world, iterable)


def _truth(flag: object) -> bool:
    try:
        return bool(flag)
    except (RuntimeError, ValueError):
        raise wrong("flag", flag, "Give one truth value.") from None


_job: Job | None = None


def init() -> Job:
    """Join the job, under `swaprt launch`, torchrun, srun or plain python. Later calls return the same `Job`.

    All ranks get rank 0's random state, so that a script that sets no seed is still one program.
    """
    global _job
    if _job is None:
        if RUN_VARIABLE in os.environ and "WORLD_SIZE" not in os.environ:
            raise UsageError("This script uses swaprt itself. Start it with swaprt launch, in place of swaprt run.")
        os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")  # loading a kernel late can wait on a pending receive
        with contextlib.closing(_announce_arrival()) as arrival:
            device = _adopt_group() if dist.is_initialized() else _start_group()
            rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
            world = World(rank, size, device, joined=arrival.close)
        share_random_state(world)
        if world.size > 1:  # every rank runs the script's saves
            whole_files.install()
        _job = Job(device, world.name, world)
    return _job


def share_random_state(world: World) -> None:
    state = world.from_main("sharing the random state", RandomState, lambda: randomness.capture(world.device))
    randomness.restore(world.device, state)


def _announce_arrival() -> Agent:
    """Tell the launcher that this rank waits for the others, so that it can name one that never comes."""
    name, rank, size = (os.environ.get(variable, "") for variable in (registry.JOB_VARIABLE, "RANK", "WORLD_SIZE"))
    beat = Heartbeat(
        int(rank or 0), int(rank or 0), activity=JOINING, waiting=True, progress=-1, world_size=int(size or 1)
    )
    return Agent(registry.find(name) if name else None, beat, lambda: (0, False))


def joined() -> Job | None:
    return _job


def adopt(world: World) -> None:
    """Make `init` report a job that `swaprt run` has set up."""
    global _job
    _job = Job(world.device.torch, world.name, world)


def pretend(size: int, world: World) -> None:
    """Make `init` report a GPU and `size` ranks while there is only this process, for `swaprt plan`."""
    global _job
    _job = Job(torch.device("cuda", 0), world.name, world, size)


def _adopt_group() -> torch.device:
    if not torch.cuda.is_available() or dist.get_backend() == "gloo":
        return torch.device("cpu")
    bound = dist.group.WORLD and dist.group.WORLD.bound_device_id
    if bound and bound.index is not None:
        return gpus.take(bound.index)
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "0")
    return gpus.take(torch.cuda.current_device() or int(local_rank))


def _start_group() -> torch.device:
    environment = os.environ
    if "RANK" not in environment and "SLURM_STEP_NODELIST" in environment:
        environment.update(slurm_variables(environment))
    device = gpus.take(int(environment.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    if "RANK" in environment and "WORLD_SIZE" in environment:
        if environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                environment.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_end_group, os.getpid())
    return device


def _end_group(pid: int) -> None:
    # After a failure the peers may never answer, and NCCL's shutdown would wait for them.
    if os.getpid() == pid and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def slurm_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables, from those that srun sets."""
    size = environment.get("SLURM_STEP_NUM_TASKS") or environment["SLURM_NTASKS"]
    hosts = environment["SLURM_STEP_NODELIST"]  # such as "gpu[03-05,09],big1"
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
    one_host = environment.get("SLURM_STEP_NUM_NODES", environment.get("SLURM_NNODES")) == "1"
    port = 20000 + (int(environment["SLURM_JOB_ID"]) * 16 + int(environment.get("SLURM_STEP_ID", 0))) % 10000
    return {
        "RANK": environment["SLURM_PROCID"],
        "WORLD_SIZE": size,
        "LOCAL_RANK": environment.get("SLURM_LOCALID", "0"),
        "MASTER_ADDR": environment.get("MASTER_ADDR", "127.0.0.1" if one_host else first),
        "MASTER_PORT": environment.get("MASTER_PORT", str(port)),
    } | ({"LOCAL_WORLD_SIZE": size} if one_host else {})
