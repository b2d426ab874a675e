"""The tensor functions that read or set a tensor's description and never its contents."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from swaprt.support import private

_ATTRIBUTES = """shape dtype device ndim layout requires_grad is_leaf grad_fn is_cuda is_cpu is_meta is_mps is_xpu
    is_xla is_sparse is_sparse_csr is_mkldnn is_quantized is_nested itemsize nbytes retains_grad output_nr"""
_METHODS = """size dim ndimension numel nelement element_size is_floating_point is_complex is_signed is_inference
    get_device __len__ __hash__ __repr__"""

METADATA: frozenset[Any] = frozenset(
    [getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.numel, torch.is_floating_point, torch.is_complex, private.VERSION_GETTER, private.BASE_GETTER]
    + [torch.ops.prim.device.default]  # how C++ asks a fake tensor
)

# What changes whether a tensor needs a gradient. On a parameter, every rank does it.
FLAG_SETTERS: frozenset[Any] = frozenset([Tensor.requires_grad_, Tensor.requires_grad.__set__])  # type: ignore[attr-defined]


def is_in_place(func: object) -> bool:
    name = getattr(func, "__name__", "")
    return (name.endswith("_") and not name.endswith("__")) or name in ("__iadd__", "__isub__", "__imul__")
