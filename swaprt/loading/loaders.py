"""`swaprt.deferred()`: the libraries' own loaders run as ever, on tensors that are still in their files."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from swaprt.loading import deferral
from swaprt.loading.files import TensorFiles, list_tensors
from swaprt.support import patches, versions
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Function

_PATCH = "from_pretrained's helpers"
without_files = False  # for `swaprt plan`: a model's configuration is enough, and its weights are never fetched
has_made_up = False  # some model's weights, for that reason
on_load: Callable[[Any], None] | None = None  # gets each model that has been deferred


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Meanwhile `from_pretrained` builds its model, and reads no weights. A `Pipeline` reads each rank's own."""
    with contextlib.ExitStack() as stack:
        for library in ("transformers", "diffusers"):
            stack.callback(when_imported(library, lambda module: versions.require(module.__name__)))
        stack.callback(when_imported("transformers.modeling_utils", functools.partial(_in_transformers, stack)))
        stack.callback(when_imported("diffusers.models.modeling_utils", functools.partial(_in_diffusers, stack)))
        yield


def _patch(stack: contextlib.ExitStack, owner: object, name: str, around: Function, takes: str = "") -> None:
    stack.callback(patches.method(_PATCH, owner, around, name, takes))


def tensors_in(files: Sequence[str]) -> dict[str, Tensor]:
    reader = TensorFiles()
    listed = {key: stored for file in files for key, stored in list_tensors(Path(file), reader).items()}
    return {key: deferral.defer(stored.read, stored.shape, stored.dtype) for key, stored in listed.items()}


def _load(original: Function, *args: object, **options: Any) -> object:
    """`from_pretrained`."""
    if "device_map" in options or without_files:
        options["device_map"] = _on_one_device(options.get("device_map"))
    attention = options.get("attn_implementation") or getattr(options.get("config"), "_attn_implementation", None)
    if without_files and "flash" in str(attention):  # torch's own takes the same memory, and needs no GPU to load
        options["attn_implementation"] = "sdpa"
    with deferral.in_a_loader():
        loaded = original(*args, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    for module in model.modules():
        for tensor in module.parameters(recurse=False):
            deferral.mark(tensor)
        for tensor in module.buffers(recurse=False):
            deferral.load(tensor)
    if on_load is not None:
        on_load(model)
    return loaded


def _on_one_device(device_map: object) -> object:
    """One that spreads the model would add hooks that move tensors. Any GPU that it names stands for this rank's."""
    if without_files:
        return "cpu"
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        device_map = "cuda" if torch.cuda.is_available() else None
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    if any(isinstance(place, int) or str(place).startswith("cuda") for place in places) and torch.cuda.is_available():
        return {"": torch.cuda.current_device()}
    return device_map


def _nothing(*_: object, **__: object) -> None:
    """In place of reserving the whole model's memory on a GPU."""


def _in_transformers(stack: contextlib.ExitStack, module: ModuleType) -> None:
    def no_files(original: Function, *args: object, **options: object) -> object:
        return ([], {"dtype": torch.float32}) if without_files else original(*args, **options)

    read: Function = _read
    takes = "model state_dict checkpoint_files load_config"
    if versions.is_before("transformers", "5.0"):
        read, takes = _read_in_version_4, "cls model state_dict checkpoint_files"
        if hasattr(module, "dispatch_model"):  # only with accelerate
            _patch(stack, module, "dispatch_model", _dispatch, "model device_map")
    elif versions.is_before("transformers", "5.1"):
        read, takes = _read_as_class_method, f"cls {takes}"
    _patch(stack, module.PreTrainedModel, "from_pretrained", _load)
    _patch(stack, module.PreTrainedModel, "_load_pretrained_model", read, takes)
    _patch(stack, module, "_get_resolved_checkpoint_files", no_files)
    _patch(stack, module, "caching_allocator_warmup", _nothing)


def _read(
    original: Function, model: Any, given: object, files: Sequence[str], config: Any, *more: Any, **options: Any
) -> object:
    """`_load_pretrained_model`, which reads no file if it is given a state dict."""
    if given is None:
        given = _made_up(model, config.hf_quantizer, config.dtype) if without_files else tensors_in(files)
    return original(model, given, files, config, *more, **options)


def _read_as_class_method(original: Function, cls: type, *args: Any, **options: Any) -> object:
    return _read(functools.partial(original, cls), *args, **options)


def _read_in_version_4(
    original: Function, cls: type, model: Any, given: object, files: Sequence[str], *more: Any, **options: Any
) -> object:
    if given is None and without_files:
        given = _made_up(model, options.get("hf_quantizer"), options.get("dtype") or torch.get_default_dtype())
        options |= {"sharded_metadata": None, "key_mapping": None}  # both are about the keys in the files
    return original(cls, model, tensors_in(files) if given is None else given, files, *more, **options)


def _dispatch(original: Function, model: Any, device_map: dict[str, Any], **options: object) -> object:
    """For one device, accelerate's is not needed. It takes a state dict, for which 4-bit weights may be read."""
    places = set(device_map.values())
    if len(places) > 1 or "disk" in places or options.get("force_hooks"):
        return original(model, device_map, **options)
    model.hf_device_map = dict(device_map)
    return torch.nn.Module.to(model, places.pop())  # the model's own `to` refuses 8-bit weights


def _made_up(model: Any, quantizer: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """A state dict of zeros, as an unquantised file would have it."""
    global has_made_up
    has_made_up = True
    if quantizer is not None:
        quantizer.pre_quantized = False
    tied = getattr(model, "all_tied_weights_keys", ())  # version 4 ties them whatever the file has
    return {key: _zeros(tensor, dtype) for key, tensor in model.state_dict().items() if key not in tied}


def _zeros(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A matrix that is to be quantised has an integer dtype already."""
    dtype = dtype if like.is_floating_point() or like.dim() == 2 else like.dtype
    return deferral.defer(functools.partial(torch.zeros, like.shape, dtype=dtype, device="cpu"), like.shape, dtype)


def _in_diffusers(stack: contextlib.ExitStack, module: ModuleType) -> None:
    def read(original: Function, file: object, *args: object, **options: object) -> object:
        lazily = not isinstance(file, dict) and not str(file).endswith(".gguf")
        return tensors_in([str(file)]) if lazily else original(file, *args, **options)

    _patch(stack, module.ModelMixin, "from_pretrained", _load)
    _patch(stack, module, "_caching_allocator_warmup", _nothing)
    for owner in (module, importlib.import_module("diffusers.models.model_loading_utils")):
        _patch(stack, owner, "load_state_dict", read, "checkpoint_file")
