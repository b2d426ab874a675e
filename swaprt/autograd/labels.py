"""Keeps a copy of a GPU's labels on the host, through shifts and reshapes, so that counting them takes no wait."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

_FOLLOWED = {F.pad, torch.roll, torch.flatten, Tensor.__getitem__}
_FOLLOWED |= {getattr(Tensor, name) for name in ("contiguous", "clone", "view", "reshape", "flatten", "roll")}
_copies = WeakIdKeyDictionary()


def note(placed: Tensor, copy: Tensor) -> Tensor:
    if placed is not copy and copy.is_cpu and copy.dtype is torch.int64:
        _copies[placed] = copy, private.version(placed)
    return placed


def on_the_host(tensor: Tensor) -> Tensor | None:
    copy, version = (tensor, private.version(tensor)) if tensor.is_cpu else _copies.get(tensor, (None, None))
    return copy if version == private.version(tensor) else None


def follow(func: Function, args: Args, kwargs: Kwargs, result: object) -> None:
    """After an operation on tensors that come from the batch alone."""
    if func in _FOLLOWED and isinstance(result, Tensor) and len(tree.tensors((args, kwargs))) == 1 and args:
        if not args[0].is_cpu and (copy := on_the_host(args[0])) is not None:
            note(result, func(copy, *args[1:], **kwargs))
