"""accelerate's `Accelerator` under `swaprt run`. To accelerate each rank is the only process, so little has to change.

A model that is prepared stays where it is, and is split at its first call, with the optimizers that hold its weights.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from swaprt import build
from swaprt.compat.methods import wrap
from swaprt.compat.splits import shares_in
from swaprt.formats.deferring import tensors_in
from swaprt.integrations import first_use
from swaprt.integrations.hosting import Host, mapped_files
from swaprt.integrations.script import Script
from swaprt.job import init
from swaprt.model import deferral
from swaprt.support import patches
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights.optimizers import parameters_of, unwrapped

_PATCH = "Accelerator's methods"


def install(cls: type, script: Script) -> None:
    prepared = _Prepared(script)
    patches.method(_PATCH, cls, prepared.model, "prepare_model", "self model device_placement")
    patches.method(_PATCH, cls, prepared.optimizer, "prepare_optimizer", "self optimizer device_placement")
    patches.method(_PATCH, cls, prepared.load_state, "load_state")
    patches.method(
        _PATCH, importlib.import_module("accelerate.checkpointing"), _load_model, "load_model", "model filename"
    )
    if not init().is_main:
        patches.method(_PATCH, cls, lambda *_, **__: None, "init_trackers")


def _load_model(original: Function, model: nn.Module, file: object, strict: bool = True, **options: object) -> object:
    """A model that is still in its files takes the checkpoint's in their place, so that no rank reads all of it."""
    if not any(map(deferral.pending_of, model.parameters())):
        return original(model, file, strict, **options)
    saved, own = tensors_in([str(file)]), model.state_dict(keep_vars=True)
    by_tensor = {id(own[name]): tensor for name, tensor in saved.items() if name in own}  # a tied one is there once
    return model.load_state_dict({k: by_tensor[id(t)] for k, t in own.items() if id(t) in by_tensor} | saved, strict)


class _Prepared:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._unrounded: weakref.WeakKeyDictionary[Optimizer, Kwargs] = weakref.WeakKeyDictionary()

    def model(
        self,
        original: Function,
        accelerator: Any,
        model: nn.Module,
        device_placement: bool | None = None,
        **options: Any,
    ) -> nn.Module:
        """A trainer's accelerator, and one that prepares a model for evaluation, are left alone."""
        if (
            hasattr(accelerator, "is_a_trainers")
            or options.get("evaluation_mode")
            or not any(map(_trains, model.parameters()))
        ):
            return original(accelerator, model, device_placement, **options)
        if model not in self._script.trained and not shares_in(model):
            self._script.trained.add(model)
            host = Host(self._script.options, "", lambda: None)
            host.on_whole = functools.partial(
                first_use.wait_for, model, functools.partial(self._split, host, accelerator)
            )
            host.on_whole()
        return original(accelerator, model, False, **options)

    def optimizer(
        self, original: Function, accelerator: Any, optimizer: Optimizer, device_placement: bool | None = None
    ) -> object:
        if unwrapped(optimizer) not in self._living():
            self._optimizers.append(weakref.ref(unwrapped(optimizer)))
        return original(accelerator, optimizer, False)

    def load_state(self, original: Function, *args: object, **kwargs: object) -> object:
        """Before the split, an optimizer rounds the master copies in its state. So it gets that again afterwards."""

        def noted(optimizer: Optimizer, load: Function, state: Kwargs) -> None:
            self._unrounded[optimizer] = state
            load(state)

        with mapped_files(), contextlib.ExitStack() as stack:
            if self._script.options.get("master_weights") and not any(map(shares_in, self._script.trained)):
                for optimizer in self._living():
                    stack.enter_context(wrap(optimizer, "load_state_dict", functools.partial(noted, optimizer)))
            return original(*args, **kwargs)

    def _living(self) -> Iterator[Optimizer]:
        return filter(None, (reference() for reference in self._optimizers))

    def _split(
        self, host: Host, accelerator: Any, model: nn.Module, work: first_use.Work, inputs: tuple[Args, Kwargs]
    ) -> bool:
        own = set(map(id, model.parameters()))
        optimizers = [found for found in self._living() if not own.isdisjoint(map(id, parameters_of(found)))]
        if build.preview is not None and not torch.is_grad_enabled():  # the plan that is asked for is for training
            return False
        host.split(model, first_use.Probe(work, trains=bool(optimizers)), inputs, optimizers, accelerator.scaler)
        for optimizer in filter(self._unrounded.__contains__, optimizers):
            settings = list(map(dict, optimizer.param_groups))
            optimizer.load_state_dict(self._unrounded.pop(optimizer))
            for group, current in zip(optimizer.param_groups, settings, strict=True):
                group.update(current)
        return True


def _trains(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad
