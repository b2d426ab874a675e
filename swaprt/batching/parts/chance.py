"""Keeps random numbers out of a comparison of two real runs."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swaprt.support.signatures import Args, Function, Kwargs

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout}
_ATTENTIONS: dict[Function, int] = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}  # dropout_p
_DRAWS = {
    torch.rand,
    torch.rand_like,
    torch.randn,
    torch.randn_like,
    Tensor.uniform_,
    Tensor.normal_,
    Tensor.bernoulli_,
}


class NoChance(TorchFunctionMode):
    """What is drawn depends on shapes, so it would hide whether two runs compute the same."""

    def __torch_function__(self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and kwargs.get("p") != 0 and kwargs.get("training") is not False:
            return args[0].clone()
        if (place := _ATTENTIONS.get(func)) is not None and len(args) > place:
            args = *args[:place], 0.0, *args[place + 1 :]
        elif place is not None:
            kwargs = kwargs | {"dropout_p": 0.0}
        result = func(*args, **kwargs)
        return result.fill_(0.75) if func in _DRAWS and not result.requires_grad else result
