"""Keeps a profiled call's fake tensors out of what outlives it: caches, optimizers and other models."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from swaprt.model.contents import Contents
from swaprt.objects import reachable


def _named_by(target: object) -> list[Any]:
    """What a function reaches without being given it."""
    if isinstance(target, functools.partial):
        return [*target.args, *target.keywords.values(), *_named_by(target.func)]
    if not (inspect.isfunction(target) or inspect.ismethod(target)):
        return []
    with contextlib.suppress(ValueError, TypeError):  # a variable that has no value yet, or no Python function
        found = inspect.getclosurevars(target)
        return [*found.nonlocals.values(), *found.globals.values(), getattr(target, "__self__", None)]
    return []


def _tensors(value: object) -> dict[int, Tensor]:
    return {id(found): found for _, found in reachable(value) if isinstance(found, Tensor)}


@contextlib.contextmanager
def restored(target: object, arguments: object) -> Iterator[None]:
    """Put back the arguments, and each module that is called and optimizer that steps.

    Anything else that `target` names is put back only if it took in a tensor, since other threads may be using it.
    """
    snapshot, others = Contents(), []
    snapshot.keep(arguments)
    for value in _named_by(target):
        others.append((value, _tensors(value), Contents()))
        others[-1][2].keep(value)
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda module, _: snapshot.keep(vars(module))),
        register_optimizer_step_pre_hook(lambda optimizer, *_: snapshot.keep(vars(optimizer))),
    ):
        try:
            yield
        finally:
            snapshot.restore()
            for value, tensors, own in others:
                if _tensors(value).keys() - tensors.keys():
                    own.restore()
