"""What a script that runs once needs from each library, beyond what any loop gets. See `swaprt.remote`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from swaprt.errors import UsageError
from swaprt.integrations.hosting import check_options
from swaprt.integrations.lightning_stopping import saving_when_stopped
from swaprt.integrations.stopping import Stopping
from swaprt.loading import deferral, loaders
from swaprt.remote import crew, leading, models, packing, updates
from swaprt.remote.choosing import Chooser
from swaprt.support import patches, versions
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Function, Kwargs

_ACCELERATE = "accelerate's loading and clipping"
_LIGHTNING = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def install(options: Kwargs, find_workers: Callable[[], crew.Crew | None]) -> Chooser:
    """For the rest of the process. `options` are `Pipeline`'s."""
    check_options(options)
    chooser = leading.install(options, find_workers)
    loaders.on_load = chooser.loaded.add
    patches.for_good.enter_context(loaders.deferred())
    for library in versions.RANGES:
        when_imported(library, lambda module: versions.require(module.__name__))
    when_imported("accelerate.accelerator", _in_accelerate)
    when_imported("transformers.trainer", functools.partial(_in_transformers, chooser))
    for package, fabric in _LIGHTNING.items():
        chooser.wrappers.add(fabric)
        packing.substitutes[package.partition(".")[0], "Trainer"] = None
        packing.substitutes[fabric.partition(".")[0], "Fabric"] = None
        when_imported(f"{package}.trainer.trainer", _in_lightning)
    return chooser


def _in_accelerate(module: Any) -> None:
    checkpointing = importlib.import_module("accelerate.checkpointing")
    patches.method(_ACCELERATE, checkpointing, _load_model, "load_model", "model filename")
    patches.method(_ACCELERATE, module.Accelerator, _clip, "clip_grad_norm_", "self parameters max_norm norm_type")


def _load_model(original: Function, model: nn.Module, file: object, strict: bool = True, **options: object) -> object:
    """A model that is still in its files takes the checkpoint's in their place, so that no rank reads all of it."""
    if not any(map(deferral.pending_of, model.parameters())) and not models.having(list(model.parameters())):
        return original(model, file, strict, **options)
    saved, own = loaders.tensors_in([str(file)]), model.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): tensor for name, tensor in saved.items() if name in own}  # a tied one is there once
    return model.load_state_dict({k: by_tensor[id(t)] for k, t in own.items() if id(t) in by_tensor} | saved, strict)


def _clip(original: Function, own: Any, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> object:
    """It would fetch each gradient for its norm."""
    if not models.having(listed := updates.listed(parameters)):
        return original(own, listed, max_norm, norm_type)
    own.unscale_gradients()
    return nn.utils.clip_grad_norm_(listed, max_norm, norm_type)


def _in_transformers(chooser: Chooser, module: Any) -> None:
    def new(cls: type, *_: object, **__: object) -> object:
        if not crew.thread.in_request:
            cls = importlib.import_module("swaprt.integrations.unchanged_trainers").subclass(cls, chooser)
        return object.__new__(cls)

    patches.for_good.enter_context(patches.attribute("Trainer.__new__", module.Trainer, "__new__", staticmethod(new)))


def _in_lightning(module: Any) -> None:
    def on_one_device(original: Function, trainer: Any, *args: object, **settings: Any) -> None:
        given = settings.get("strategy", "auto")
        name = (given if isinstance(given, str) else type(given).__name__).lower()
        if any(word in name for word in ("fsdp", "deepspeed", "modelparallel")):
            raise UsageError(f"The strategy {name} also splits the model. Run the script with the strategy auto.")
        original(trainer, *args, **settings | {"strategy": "auto", "devices": 1, "num_nodes": 1})

    patches.method("lightning Trainer.__init__", module.Trainer, on_one_device)
    patches.method("lightning's loop of epochs", module._FitLoop, _fit, "run", "self")


def _fit(original: Function, loop: Any) -> object:
    with saving_when_stopped(loop.trainer.lightning_module, Stopping()):
        return original(loop)
