"""Operations in glue that need an earlier part of the autograd graph on their own rank."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from swaprt.support import tree
from swaprt.support.signatures import Args, Function, Kwargs

_HOOKS = Tensor.register_hook, Tensor.retain_grad
BACKWARD = Tensor.backward, torch.autograd.backward
_STRIDING = Tensor.as_strided, torch.as_strided
TYING = frozenset([*_HOOKS, *BACKWARD, *_STRIDING, torch.autograd.grad])
CALLS_BACKWARD = "the loss function calls backward itself. Return the loss instead"


def tied_from(func: Function, args: Args, kwargs: Kwargs, born: Callable[[Tensor], int]) -> tuple[int, str] | None:
    """The first site before which there may be no cut, and why. `born` gives a value's site, and otherwise -1."""
    if func in BACKWARD:
        return 0, CALLS_BACKWARD
    if func in _STRIDING:
        site = born(args[0])
        return None if site < 0 else (site + 1, "as_strided reads the memory around a tensor, which does not travel")
    if func in _HOOKS:
        site = born(args[0])
        return None if site < 0 else (site + 1, "a gradient hook must be set on the rank that makes its tensor")
    sources = tree.tensors(args[1] if len(args) > 1 else kwargs["inputs"])
    return min(map(born, sources), default=-1) + 1, "torch.autograd.grad in the loss function differentiates through it"
