"""Keeps a rank that makes a pipeline call from waiting for ever on ranks that are in a collective of the script's own.

    if job.is_main:
        model.save_pretrained(folder)    raises, since it hears that the others wait in the barrier
    dist.barrier()

So a collective of all ranks first meets the others where pipeline calls do.
"""

from __future__ import annotations

import functools
import inspect
import threading

import torch.distributed as dist

from swaprt.comm.transactions import Changes, surviving
from swaprt.comm.world import World
from swaprt.support import patches, private
from swaprt.support.signatures import Function

_NAMES = "barrier", "broadcast", "all_reduce", "reduce", "all_gather", "gather"  # those on objects call these
_OTHERS: tuple[str, ...] = (
    "send",
    "recv",
    "isend",
    "irecv",
    "batch_isend_irecv",
    "scatter",
    "monitored_barrier",
    "new_group",
)
_OTHERS += "all_gather_into_tensor", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"


def barrier(world: World, name: str) -> None:
    """However long it takes, the coordinator sees no stall in it."""
    with world.transport.unhurried():
        surviving(name, Changes.NOTHING, lambda: world.wait_for_all(name))


@functools.cache
def watch(world: World) -> None:
    """For the rest of the process, since ranks may close their pipelines on either side of a barrier."""

    def around(
        signature: inspect.Signature, name: str, collective: Function, *args: object, **kwargs: object
    ) -> object:
        given = signature.bind_partial(*args, **kwargs).arguments
        if kwargs.get("device_ids"):  # accelerate names the local rank's number, which no shared GPU has
            kwargs["device_ids"] = [world.device.torch.index] if world.device.torch.type == "cuda" else None
        group = given.get("group")
        of_all = group is None or (isinstance(group, dist.ProcessGroup) and group.size() == world.size)
        if not world.in_call and threading.current_thread() is threading.main_thread():
            if of_all and name in _NAMES and not given.get("async_op"):  # meeting the others makes it wait for them
                barrier(world, f"torch.distributed.{name}()")
            else:
                world.settle()  # or a rank that needs its gradients for this would wait for one that is in here
        return collective(*args, **kwargs)

    for name in _NAMES + _OTHERS:
        function = getattr(dist, name)
        detour = functools.partial(around, inspect.signature(function), name)
        way = private.intercept_decorated if function.__closure__ else private.intercept_plain
        intercept = functools.partial(way, function)
        patches.detour("torch.distributed collectives", intercept, detour, name)
