"""Runs operators on fake tensors quickly. A model's blocks repeat, so most calls have been seen before."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs

_aten = torch.ops.aten
_VIEWS = frozenset(
    [
        _aten.view.default,
        _aten._unsafe_view.default,
        _aten.detach.default,
        _aten.t.default,
        _aten.transpose.int,
        _aten.expand.default,
        _aten.slice.Tensor,
        _aten.unsqueeze.default,
        _aten.permute.default,
    ]
)
_PLAIN = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device, torch.layout, torch.memory_format])


class _Unusual(Exception):
    pass


def _describe(value: Any) -> Hashable:
    if type(value) in _PLAIN:
        return type(value).__name__, value
    if type(value) in (list, tuple):
        return tuple(map(_describe, value))
    if not isinstance(value, Tensor) or not private.is_fake(value) or not _is_simple(value):
        raise _Unusual
    return value.shape, value.stride(), value.dtype, private.fake_device(value)


def _is_simple(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_complex() and not tensor.is_nested and tensor.dim() > 0


class Shortcuts:
    def __init__(self, mode: Any) -> None:
        self._mode = mode
        self._results: dict[Hashable, Any] = {}  # each is one new tensor

    def run(self, operator: private.Operator, args: Args, kwargs: Kwargs) -> Any:
        """The operator writes to none of its arguments."""
        try:
            key = operator, _describe(args), tuple(kwargs), _describe(list(kwargs.values()))
        except _Unusual:
            return operator(*args, **kwargs)
        if operator in _VIEWS:
            return private.fake_view(operator, args, kwargs)
        if key in self._results:
            return private.fake_like(self._mode, *self._results[key])
        result = operator(*args, **kwargs)
        if (
            isinstance(result, Tensor)
            and private.is_fake(result)
            and _is_simple(result)
            and operator.namespace == "aten"
        ):
            given = set(map(private.storage_id, tree.tensors((args, kwargs))))
            if private.storage_id(result) not in given and not result.storage_offset():
                self._results[key] = _describe(result)
        return result
