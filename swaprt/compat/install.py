"""Puts this package in place for one pipeline, and sends the script's own calls of its model to the executor."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from swaprt.comm.world import World
from swaprt.compat import collectives, gradients, methods, splits, state_dicts
from swaprt.compat.plain_trainers import refuse_plain_trainers
from swaprt.compat.splits import Split, together
from swaprt.driver.driver import Driver
from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.hooks.steps import Depth, Step, around_step
from swaprt.loading.libraries import mergers_of, saver_of
from swaprt.own_calls.calls import OwnCalls
from swaprt.support import patches, private
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights import sharding
from swaprt.weights.store import Weights

_METHODS: dict[str, tuple[type, Function, str]] = {  # with the first parameters of each
    "Module.state_dict": (nn.Module, state_dicts.of_module, "self"),
    "Module.load_state_dict": (nn.Module, state_dicts.into_module, "self state_dict"),
    f"Module.{private.CONVERT}": (nn.Module, methods.convert, "self fn"),
    "Module.zero_grad": (nn.Module, gradients.clear, "self set_to_none"),
    "Optimizer.zero_grad": (Optimizer, gradients.clear, "self set_to_none"),
    "Optimizer.state_dict": (Optimizer, state_dicts.of_optimizer, "self"),
    "Optimizer.load_state_dict": (Optimizer, state_dicts.into_optimizer, "self state_dict"),
    f"GradScaler.{private.UNSCALE}": (torch.amp.GradScaler, gradients.unscale, "self optimizer inv_scale found_inf"),
}
_CLIPPING: dict[Function, Function] = {
    nn.utils.clip_grad_norm_: gradients.clip_by_norm,
    nn.utils.get_total_norm: gradients.total_norm,
    nn.utils.clip_grads_with_norm_: gradients.clip_with_norm,
    nn.utils.clip_grad_value_: gradients.clip_by_value,
}
_GRAD_NORMS = "lightning.pytorch.utilities.grads", "pytorch_lightning.utilities.grads"


def _patch_libraries() -> Handle:
    handle = Handle()
    for name, (cls, own, takes) in _METHODS.items():
        handle.add(patches.method(name, cls, together(own), takes=takes))
    handle.add(patches.detour("torch.autograd.backward", private.intercept_backward, gradients.backward))
    for function, own in _CLIPPING.items():
        intercept = functools.partial(private.intercept_decorated, function)
        handle.add(patches.detour("torch.nn.utils clipping", intercept, together(own), function.__name__))

    def in_lightning(module: Any) -> None:
        def intercept(around: Function) -> patches.Undo:
            return private.intercept_plain(patches.found(module, "grad_norm", "module norm_type"), around)

        handle.add(patches.detour("lightning grad_norm", intercept, together(gradients.norms_by_name), module.__name__))

    def in_accelerate(module: Any) -> None:
        own, takes = together(gradients.clip_for_accelerate), "self parameters max_norm norm_type"
        handle.add(patches.method("accelerate's clipping", module.Accelerator, own, "clip_grad_norm_", takes))

    for name in _GRAD_NORMS:
        handle.add(when_imported(name, in_lightning))
    handle.add(when_imported("accelerate.accelerator", in_accelerate))
    return handle


def _watch_state_dicts(optimizer: Optimizer) -> patches.Undo:
    """A library's `load_state_dict` need not call torch's."""
    if not private.has_state_dict_hook(optimizer, state_dicts.refuse_partial_state):
        optimizer.register_state_dict_pre_hook(state_dicts.refuse_partial_state)
    classes = [cls for cls in type(optimizer).__mro__ if "load_state_dict" in vars(cls)]
    load = together(state_dicts.into_optimizer)
    return Handle(*(patches.method("Optimizer.load_state_dict", cls, load) for cls in classes)).remove


class _Uncopyable:
    """A hook that does nothing, and stops pickle."""

    def __call__(self, *_: object) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "This model is split across ranks, so it cannot be pickled or copied. Copy it before you build the "
            "Pipeline, or call model.state_dict(), pipe.state_dict() or pipe.export(folder) on every rank."
        )


class Compatibility(Handle):
    def __init__(self, driver: Driver, weights: Weights, calls: OwnCalls) -> None:
        super().__init__()
        world, model, settings = weights.world, weights.anatomy.model, driver.planner.settings
        self._world, self._split = world, Split(driver.number, weights, calls)
        self._split.adopt = functools.partial(_adopt, world, weakref.ref(driver))
        splits.living[driver.number] = self._split
        self.add(functools.partial(splits.living.pop, driver.number, None))
        self.add(_patch_libraries().remove)
        self.add(calls.open_calls.close)
        self.add(calls.open_step.abandon)
        self.add(weights.optimizers.for_each(_watch_state_dicts).remove)
        if world.relay is None:
            self.add(register_optimizer_step_pre_hook(self._split.adopt).remove)
        if settings.scaler is not None and settings.scaler.is_enabled():
            settings.scaler.scale(torch.zeros((), device=world.device.torch))  # it sets itself up on first use
        for optimizer in weights.shares.optimizers:
            self.add(around_step(optimizer, Depth.SHARDING, functools.partial(self._step_share, optimizer)).remove)
        if world.relay is None and (settings.may_split(world.size) or weights.shares.optimizers):
            collectives.watch(world)
        self._is_whole = not settings.may_split(world.size)
        driver.cache_keys.outside = self._call  # through which the model keeps all this alive
        self.add(lambda: setattr(driver.cache_keys, "outside", None))
        if self._is_whole or world.relay is not None:  # the script's own calls reach any weight
            return
        self.add(model.register_state_dict_pre_hook(_Uncopyable()).remove)
        for module in weights.anatomy.modules:
            if hasattr(type(module), "generate"):
                self.add(methods.wrap(module, "generate", functools.partial(methods.generate, self._split)).remove)
            for name in mergers_of(module):
                self.add(methods.wrap(module, name, functools.partial(methods.merge, module)).remove)
            if (saver := saver_of(module)) is not None:
                self.add(methods.wrap(module, saver.method, functools.partial(methods.save, module, saver)).remove)

    def _step_share(self, optimizer: Optimizer, step: Step) -> None:
        sharding.step_share(self._split.weights, self._split.number, optimizer, step)

    def _needs_the_plan(self) -> bool:
        """A rank that has the whole model could run it as it is, but then not within its budget."""
        if self._world.size > 1 and self._world.relay is None:  # each replica's script may make calls of its own
            return False
        plan = self._split.calls.core.driver.plan
        return plan.swaps or (torch.is_grad_enabled() and bool(self._world.relay or plan.ranks[0].recompute))

    def _call(self, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        if self._is_whole and not self._needs_the_plan():
            return call(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self._call_eagerly(module, call, args, kwargs)
        anatomy = self._split.weights.anatomy
        is_plain = self._world.in_call or (not self._is_whole and self._split.runs_anywhere(module))
        if is_plain or private.is_fake(anatomy.states[0].tensor):
            return call(*args, **kwargs)
        if self._split.relay is not None:
            return self._split.relay(anatomy.names[id(module)], args, kwargs)
        refuse_plain_trainers()
        return self._split.calls.module(anatomy.names[id(module)], args, kwargs)

    _call_eagerly = private.never_compiled(_call)


def _adopt(world: World, reference: weakref.ref[Driver], optimizer: Optimizer, *_: object) -> None:
    """Before a step. An optimizer that the pipeline was not told of would lose its state when layers move."""
    if (driver := reference()) is None:
        return
    if optimizer in (known := driver.planner.costs.optimizers) or known.holds_weights(optimizer):
        world.settle()
        if optimizer not in known:
            driver.adopt(optimizer)
