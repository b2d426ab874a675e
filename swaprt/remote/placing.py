"""Keeps a large model off the script's card until it is split, and one that comes from files out of its memory."""

from __future__ import annotations

import functools
import os
import zipfile
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.loading import deferral
from swaprt.loading.loaders import tensors_in
from swaprt.model import absent
from swaprt.remote import crew, models
from swaprt.remote.choosing import WORTH_SPLITTING, Chooser
from swaprt.support import patches, private, tree, whole_files
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Function

LARGE_FILE = 256 << 20  # bytes


def install(chooser: Chooser) -> None:
    def in_safetensors(module: Any) -> None:
        intercept = functools.partial(private.intercept_plain, patches.found(module, "load_file", "filename device"))
        patches.detour("torch.load and load_file", intercept, functools.partial(_load_file, chooser), "load_file")

    patches.method(
        "Module.to and the like", nn.Module, functools.partial(_convert, chooser), private.CONVERT, "self fn"
    )
    patches.method("torch.load and load_file", torch, functools.partial(_load, chooser), "load", "f")
    when_imported("safetensors.torch", in_safetensors)


def _target(change: Callable[[Tensor], Tensor], like: Tensor) -> tuple[torch.dtype, torch.device]:
    with crew.passing_through():
        changed = change(torch.empty((1,) * like.dim(), dtype=like.dtype, device=like.device))
    return changed.dtype, changed.device


def _convert(
    chooser: Chooser,
    original: Function,
    module: nn.Module,
    change: Callable[[Tensor], Tensor],
    *args: Any,
    **options: Any,
) -> object:
    """A split model cannot be converted, so it becomes whole first."""
    if crew.thread.in_request or not (weights := list(module.parameters())):
        return original(module, change, *args, **options)
    for model in models.having(weights):
        own = set(map(id, model.weights))
        kinds = {(weight.dtype, weight.dim()): weight for weight in weights if id(weight) in own}.values()
        if any(_target(change, weight) != (weight.dtype, weight.device) for weight in kinds):
            chooser.make_whole(model)
        elif module in model.modules:
            return module
    on_the_host = [
        w for w in weights if type(w) is nn.Parameter and w.is_cpu and w.grad is None and not absent.is_away(w)
    ]
    if on_the_host and _target(change, on_the_host[0])[1].type == "cuda":
        models.free_the_unused()
        if chooser.is_large(module):
            chooser.loaded.add(module)
            for weight in on_the_host:
                deferral.give(weight, deferral.waiting_on_the_host(weight.detach(), weight.device))
    return original(module, change, *args, **options)


def _is_large(chooser: Chooser, file: object) -> bool:
    if crew.thread.in_request or not isinstance(file, str | os.PathLike) or not os.path.isfile(file):
        return False
    return os.path.getsize(file) > min(LARGE_FILE, WORTH_SPLITTING * chooser.budget)


def _load_file(chooser: Chooser, original: Function, filename: Any, device: Any = "cpu", **options: Any) -> object:
    if not _is_large(chooser, filename):
        return original(filename, device, **options)
    return {key: tensor.to(device) for key, tensor in tensors_in([os.fspath(filename)]).items()}


def _load(chooser: Chooser, original: Function, f: Any, map_location: Any = None, *args: Any, **options: Any) -> object:
    """A large file is mapped. Its tensors that belong on a GPU wait there."""
    if not _is_large(chooser, f) or "mmap" in options or not zipfile.is_zipfile(f):
        return original(f, map_location, *args, **options)
    whole_files.spare(f)
    if not torch.cuda.is_available() or not isinstance(map_location, str | torch.device | None):
        return original(f, map_location, *args, mmap=True, **options)
    devices: dict[int, torch.device] = {}

    def stay(storage: Any, location: str) -> object:
        devices[storage.data_ptr()] = torch.device(map_location or location)
        return storage

    def place(tensor: Tensor) -> Tensor:
        device = devices.get(tensor.untyped_storage().data_ptr(), tensor.device)
        if device.type != "cuda" or type(tensor) is not Tensor:
            return tensor.to(device)
        return deferral.waiting_on_the_host(tensor, torch.device("cuda", torch.cuda.current_device()))

    loaded = original(f, stay, *args, mmap=True, **options)
    return (
        loaded.to(max(devices.values(), key=str)) if isinstance(loaded, nn.Module) else tree.map_tensors(place, loaded)
    )
