"""Has transformers' arguments and accelerate take each rank for the only process."""

from __future__ import annotations

import functools
import sys
import types
import warnings
from typing import Any

import transformers
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.data_loader import DataLoaderDispatcher
from transformers.training_args import ParallelMode

from swaprt.errors import UsageError
from swaprt.job import Job
from swaprt.support import patches
from swaprt.support.signatures import Function

_CONFLICTS = {
    "fsdp": "also splits the model",
    "deepspeed": "also splits the model",
    "parallelism_config": "also splits the model",
}


def _while_being_made(alone: object, real: Function, args: Any) -> object:
    return alone if sys._getframe(1).f_code.co_name == "__post_init__" else real(args)


def _as_a_loader_sees_it(_: object) -> Any:
    """Only the process numbered 0 reads a stream, and sends its batches to the others."""
    state = PartialState()
    return types.SimpleNamespace(**vars(state) | {"process_index": 0}) if state.num_processes == 1 else state


@functools.cache
def count_one_process() -> None:
    """Some arguments work out batch sizes as they are made, which is before any trainer has seen them."""
    arguments = transformers.TrainingArguments
    for name, alone in (("world_size", 1), ("parallel_mode", ParallelMode.NOT_PARALLEL)):
        one = property(functools.partial(_while_being_made, alone, patches.found(arguments, name).fget))
        patches.for_good.enter_context(patches.attribute(f"TrainingArguments.{name}", arguments, name, one))


@functools.cache
def _read_streams_everywhere() -> None:
    state = property(_as_a_loader_sees_it, lambda *_: None)
    patches.for_good.enter_context(
        patches.attribute("DataLoaderDispatcher.state", DataLoaderDispatcher, "state", state)
    )


def refuse_conflicts(args: Any) -> None:
    for name, why in _CONFLICTS.items():
        if getattr(args, name, None):
            raise UsageError(f"{name}= {why}. Remove it from the arguments of a pipelined trainer.")


def as_one_process(args: Any, job: Job) -> None:
    """Every rank takes itself for the only one, and rank 0 for the main one."""
    refuse_conflicts(args)
    device = job._world.device.torch if args.use_cpu else job.device  # they differ under `swaprt plan`
    if args.use_cpu and device.type != "cpu":
        raise UsageError("use_cpu=True conflicts with this rank's GPU. Set CUDA_VISIBLE_DEVICES= to train on CPUs.")
    _read_streams_everywhere()
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1, "backend": None, "device": device}
    vars(PartialState(args.use_cpu)).update(alone, process_index=job.rank, local_process_index=job.rank)
    vars(args).update(_setup_devices=device, _n_gpu=min(args.n_gpu, 1), distributed_state=PartialState())
    if getattr(args, "activation_offloading", False) and job.is_main:
        warnings.warn(
            "activation_offloading=True has no effect on a pipelined trainer. Its plan swaps activations to the host "
            "when they do not fit, and says so. To have it swap more, lower memory_budget.",
            stacklevel=2,
        )
    job._world.device.enter_thread()


class OnlyProcess(Accelerator):
    process_index = 0  # by which trainers take their part of what all processes have made
