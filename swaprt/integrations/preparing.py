"""accelerate's `Accelerator` under `swaprt run`. To accelerate each rank is the only process, so little has to change.

A model that is prepared stays where it is, and is split at its first call, with the optimizers that hold its weights.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from swaprt import build
from swaprt.compat.splits import shares_in
from swaprt.integrations import first_use
from swaprt.integrations.hosting import Host
from swaprt.integrations.script import Script
from swaprt.job import init
from swaprt.support import patches
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights.optimizers import parameters_of, unwrapped

_PATCH = "Accelerator's methods"


def install(cls: type, script: Script) -> None:
    prepared = _Prepared(script)
    patches.method(_PATCH, cls, prepared.model, "prepare_model")
    patches.method(_PATCH, cls, prepared.optimizer, "prepare_optimizer")
    if not init().is_main:
        patches.method(_PATCH, cls, lambda *_, **__: None, "init_trackers")


class _Prepared:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._optimizers: list[weakref.ref[Optimizer]] = []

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
        return True


def _trains(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad
