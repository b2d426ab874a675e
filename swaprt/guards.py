"""Puts the `habits` in place for one pipeline, and sends the script's own calls of its model to the executor."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from swaprt import patches, private
from swaprt.comm.survival import Changes, survives
from swaprt.driver.calls import Calls
from swaprt.driver.driver import Driver
from swaprt.errors import UsageError
from swaprt.habits import collectives, gradients, methods, splits, state_dicts
from swaprt.habits.splits import Split
from swaprt.hooks.handle import Handle
from swaprt.hooks.steps import Depth, Step, around_step
from swaprt.integrations.files import mergers_of, saver_of
from swaprt.integrations.plain_trainers import refuse_plain_trainers
from swaprt.profiler.optimizers import Traits
from swaprt.signatures import Args, Function, Kwargs
from swaprt.swap.pager import in_shares
from swaprt.weights import journal, sharding
from swaprt.weights.store import Weights

_METHODS: list[tuple[type, str, Function]] = [
    (nn.Module, "state_dict", state_dicts.of_module),
    (nn.Module, "load_state_dict", state_dicts.into_module),
    (nn.Module, private.CONVERT, methods.convert),
    (nn.Module, "zero_grad", gradients.clear),
    (Optimizer, "zero_grad", gradients.clear),
    (Optimizer, "state_dict", state_dicts.of_optimizer),
]
_patches = contextlib.ExitStack()  # of torch's classes and functions, while any pipeline is open
_users: set[int] = set()


def _patch_method(cls: type, name: str, around: Function) -> Callable[[], None]:
    original = vars(cls)[name]
    setattr(cls, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))
    return lambda: setattr(cls, name, original)


def _loaders(optimizers: Iterable[Optimizer]) -> set[type]:
    """The classes of these that have a `load_state_dict` of their own."""
    return {Optimizer, *(cls for own in optimizers for cls in type(own).__mro__ if "load_state_dict" in vars(cls))}


def _register(split: Split) -> Handle:
    def release() -> None:
        splits.living.pop(number, None)
        _users.remove(number)
        if not _users:
            _patches.close()

    if not _users:
        for entry in _METHODS:
            _patches.callback(_patch_method(*entry))
        _patches.callback(private.intercept_backward(gradients.backward))
        _patches.callback(private.intercept_decorated(torch.nn.utils.clip_grad_norm_, gradients.clip_by_norm))
    _users.add(number := split.number)
    splits.living[number] = split
    return Handle(release)


class _Uncopyable:
    """A hook that does nothing, and stops pickle."""

    def __call__(self, *_: object) -> None:
        pass

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "This model is split across ranks, so it cannot be pickled or copied. Copy it before you build the "
            "Pipeline, or call model.state_dict(), pipe.state_dict() or pipe.export(folder) on every rank."
        )


class Guards(Handle):
    def __init__(self, driver: Driver, weights: Weights, calls: Calls) -> None:
        super().__init__()
        world, model, settings = weights.world, weights.anatomy.model, driver.planner.settings
        self._world, self._split, self._advised = world, Split(driver.number, weights, calls), False
        self.add(_register(self._split).remove)
        self.add(calls.open_calls.close)
        for cls in _loaders(settings.optimizers):
            self.add(patches.method("Optimizer.load_state_dict", cls, state_dicts.into_optimizer))
        if settings.scaler is not None and settings.scaler.is_enabled():
            settings.scaler.scale(torch.zeros((), device=world.device.torch))  # it sets itself up on first use
            self.add(private.share_overflow(settings.scaler, in_shares, self._any_overflow, journal.noting))
        for optimizer in weights.shares.optimizers:
            self.add(around_step(optimizer, Depth.SHARDING, functools.partial(self._step_share, optimizer)).remove)
        if settings.may_split(world.size) or weights.shares.optimizers:
            collectives.watch(world)
        if settings.may_split(world.size) or settings.master_weights:
            self.add(register_optimizer_step_pre_hook(functools.partial(_adopt, weakref.ref(driver))).remove)
        if not settings.may_split(world.size):
            return
        driver.situations.outside = self._call
        self.add(lambda: setattr(driver.situations, "outside", None))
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

    def _call(self, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        if torch.compiler.is_compiling():
            return self._call_eagerly(module, call, args, kwargs)
        anatomy = self._split.weights.anatomy
        if self._world.in_call or self._split.runs_anywhere(module) or private.is_fake(anatomy.states[0].tensor):
            return call(*args, **kwargs)
        refuse_plain_trainers()
        result = self._split.calls.module(anatomy.names[id(module)], args, kwargs)
        if self._split.calls.open_calls.open and not self._advised and self._world.rank == 0:
            self._advised = True
            print(
                "swaprt: calling the model runs one rank at a time. With a loss function, pipe.step(batch) would "
                "overlap the ranks.",
                file=sys.stderr,
                flush=True,
            )
        return result

    _call_eagerly = private.never_compiled(_call)

    @survives("the GradScaler's check for overflow", Changes.NOTHING)
    def _any_overflow(self, found: Tensor) -> Tensor:
        with self._world.call("the GradScaler's check for overflow", None, lambda: None):
            _, flags = self._world.exchange_numbers("checking for overflow", None, None, found.double().reshape(1))
        return torch.cat(flags).max().to(found)


def _adopt(reference: weakref.ref[Driver], optimizer: Optimizer, *_: object) -> None:
    """An optimizer that the pipeline was not told of would lose its state when layers move."""
    if (driver := reference()) is None or optimizer in (settings := driver.planner.settings).optimizers:
        return
    anatomy = driver.planner.anatomy
    own = {id(state.tensor) for state in anatomy.parameters}
    if any(id(parameter) in own for group in optimizer.param_groups for parameter in group["params"]):
        if settings.master_weights:
            raise UsageError(f"With master_weights, pass this {type(optimizer).__name__} to Pipeline as its optimizer.")
        replace(settings, optimizers=[optimizer]).check(anatomy.model, len(driver.plan.ranks) * settings.replicas)
        settings.optimizers.append(optimizer)
        driver.planner.costs.traits.append(Traits())
