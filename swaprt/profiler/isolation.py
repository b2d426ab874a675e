"""Keeps a profiled call's fake tensors out of what outlives it: caches, optimizers and other models."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from swaprt.state.contents import Contents
from swaprt.support.objects import named_by, reachable


def _tensors(value: object) -> dict[int, Tensor]:
    return {id(found): found for _, found in reachable(value) if isinstance(found, Tensor)}


@contextlib.contextmanager
def restored(target: object, arguments: object) -> Iterator[None]:
    """Put back the arguments, and each module that is called and optimizer that steps.

    Anything else that `target` names is put back only if it took in a tensor, since other threads may be using it.
    """
    snapshot, others = Contents(), []
    snapshot.keep(arguments)
    for value in named_by(target):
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
