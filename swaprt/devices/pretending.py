"""For `swaprt plan`: has a script take the branches that it would take on a GPU, on a host that may have none.

The script and its training libraries are told of one GPU, and whatever they put there stays on the CPU. torch, swaprt
and the libraries that would load kernels for it are told the truth.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swaprt.support import patches, private
from swaprt.support.signatures import Args, Function, Kwargs

_PATCH = "torch.cuda"
_TOLD_THE_TRUTH = "torch", "swaprt", "bitsandbytes", "triton", "kernels", "deepspeed", "torchao", "xformers"
_CAPABILITY, _NAME = (8, 9), "a planned GPU"
_WITHOUT_EFFECT = "set_device synchronize init reset_peak_memory_stats reset_max_memory_allocated ipc_collect"
_COUNTERS = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved current_device"


def _on_the_cpu(device: object) -> object:
    names_a_gpu = isinstance(device, str | torch.device) and str(device).startswith("cuda")
    return "cpu" if names_a_gpu or type(device) is int else device


class _StayOnTheCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda or func is Tensor.pin_memory:
            return args[0]
        if func is Tensor.to or func is private.PARSE_TO:
            args = tuple(map(_on_the_cpu, args))
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_the_cpu(kwargs["device"])}
        return func(*args, **(kwargs | {"pin_memory": False} if "pin_memory" in kwargs else kwargs))


def _answering(answer: object) -> Function:
    def around(original: Function, *args: object, **kwargs: object) -> object:
        asker = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
        return original(*args, **kwargs) if asker in _TOLD_THE_TRUTH else answer

    return around


def _autocast(
    original: Function, own: object, device_type: str, dtype: object = None, *more: Any, **options: Any
) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(own, device_type, dtype, *more, **options)


def _for_the_cpu(original: Function, own: object, device: object = "cuda", *more: Any, **options: Any) -> None:
    original(own, _on_the_cpu(device), *more, **options)


@contextlib.contextmanager
def a_gpu(memory: int) -> Iterator[None]:
    major, minor = _CAPABILITY
    card = types.SimpleNamespace(name=_NAME, major=major, minor=minor, total_memory=memory, multi_processor_count=128)
    answers: dict[str, object] = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "get_device_name": _NAME,
        "get_device_capability": _CAPABILITY,
        "get_device_properties": card,
        "mem_get_info": (memory, memory),
        **dict.fromkeys(_WITHOUT_EFFECT.split()),
        **dict.fromkeys(_COUNTERS.split(), 0),
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.callback(patches.method(_PATCH, torch.cuda, _answering(answer), name))
        stack.callback(patches.method(_PATCH, torch.autocast, _autocast, "__init__", "self device_type dtype"))
        for cls in (torch.amp.GradScaler, private.default_device_mode()):
            stack.callback(patches.method(_PATCH, cls, _for_the_cpu, "__init__", "self device"))
        with _StayOnTheCpu():
            yield
