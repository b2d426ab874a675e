"""Which GPU a rank takes, and the settings that CUDA and NCCL must have before their first use."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from swaprt.errors import UsageError
from swaprt.support import private

SHARE_VARIABLE = "SWAPRT_SHARE_GPUS"
VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Seat:
    """Where a rank computes."""

    host: str
    device: str  # see `Device.identity`


def _may_share() -> bool:
    return os.environ.get(SHARE_VARIABLE) == "1"


def take(local_rank: int) -> torch.device:
    """A scheduler may show each process only its own GPU, which then has the index 0."""
    count = torch.cuda.device_count()
    if local_rank >= count > 1 and not _may_share():
        raise UsageError(
            f"This is process {local_rank + 1} on a host with {count} GPUs. Start one process for each GPU."
        )
    torch.cuda.set_device(local_rank % count)
    # Without this, batches of changing shapes fragment the memory.
    if torch.cuda.get_allocator_backend() == "native" and not private.allocator_settings():
        private.set_allocator("expandable_segments:True")
    return torch.device("cuda", local_rank % count)


def only(local_rank: int) -> dict[str, str]:
    """The environment of a process that is to see no GPU but its own, which a script for one process calls number 0."""
    if not (count := torch.cuda.device_count()):
        return {}
    named = os.environ.get(VISIBLE_VARIABLE)
    return {VISIBLE_VARIABLE: named.split(",")[local_rank % count].strip() if named else str(local_rank % count)}


def explain_numbers(error: BaseException) -> None:
    """For an error in a script that sees one GPU."""
    if any(words in str(error).lower() for words in ("invalid device ordinal", "invalid device id")):
        error.add_note('Under swaprt run the script has one GPU, and swaprt spreads its models. Name that one "cuda".')


def warn_of_other_contexts(device: torch.device) -> None:
    """Under `swaprt launch`, as under torchrun, a number names the same GPU on every rank."""
    if device.type == "cuda" and "LOCAL_RANK" in os.environ:
        used = min(int(os.environ.get("LOCAL_WORLD_SIZE", 0)), torch.cuda.device_count())
        if others := [index for index in range(used) if index != device.index and private.has_context(index)]:
            warnings.warn(
                f"The rank on {device} has also used cuda:{others[0]}, which takes memory from that GPU's rank. Name "
                'the device "cuda" or job.device, without a number.',
                stacklevel=2,
            )


def reserve(local_rank: int) -> None:
    """Whatever first uses CUDA finds this rank's GPU current. Until then, the script may set CUDA's variables."""
    private.when_cuda_starts(lambda: torch.cuda.set_device(local_rank % torch.cuda.device_count()))


def prepare_nccl(rank: int, seats: Sequence[Seat]) -> None:
    """Call this before any link is opened. NCCL reads its environment only once."""
    twin = next((r for r, seat in enumerate(seats) if seats.index(seat) != r), None)
    if twin is not None and not _may_share():
        raise UsageError(
            f"Ranks {seats.index(seats[twin])} and {twin} are on the same GPU. Give each process its own. To try a "
            f"job on too few GPUs, use swaprt launch --share-gpus, or set {SHARE_VARIABLE}=1."
        )
    if twin is not None:
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts and joins them by sockets.
        os.environ["NCCL_HOSTID"] = f"swaprt-rank-{rank}"
        os.environ.setdefault("NCCL_NET", "Socket")
    elif _hidden_from_each_other(seats) and "NCCL_P2P_DISABLE" not in os.environ:
        os.environ["NCCL_P2P_DISABLE"] = "1"
        if rank == 0:
            print(
                "swaprt: Slurm shows each task only its own GPU, so tensors go through the host's memory. For "
                "direct links, use --gpus-per-node in place of --gpus-per-task.",
                file=sys.stderr,
            )


def _hidden_from_each_other(seats: Sequence[Seat]) -> bool:
    """NCCL would try to map a neighbour's memory, which fails when Slurm's cgroups hide that GPU."""
    neighbours = len({seat.host for seat in seats}) < len(seats)
    tasks = "SLURM_STEP_NODELIST" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ  # no launcher's children
    return neighbours and tasks and torch.cuda.device_count() == 1
