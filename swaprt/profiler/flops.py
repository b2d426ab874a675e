"""FLOPs of one operator: a multiply and an add for each term of a product, convolution or attention.

Operators that only stream through memory count zero. Their cost is the bytes that they move.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from swaprt.support import private
from swaprt.support.signatures import Args

Formula = Callable[[Any, Any], int]

_STREAMING = re.compile(
    r"norm|softmax|loss|entropy|embedding|index|gather|scatter|cat|stack|copy|clone|view|fill|zero|ones|full|"
    r"empty|range|linspace|eye|rand|normal|uniform|bernoulli|exponential|multinomial|dropout|pool|pad|sample|"
    r"sort|topk|cum|sum|mean|var|std|max|min|all|any|prod|tri[lu]$|tri[lu]_|roll|flip|repeat|mask|where|hist|"
    r"bincount|bucket|unique|nonzero|scalar|lift|select|slice|split|unfold|diag|shuffle|im2col|col2im|isin|"
    r"dequantize|equal|assert|elu|glu|sigmoid|swish|hard|mish|softplus|threshold|floor_divide|resize|set_|device|sym_"
)


def _product(left: int) -> Formula:
    """For an operator whose factors are arguments `left` and `left + 1`."""
    return lambda args, out: 2 * args[left].numel() * (args[left + 1].shape[-1] if args[left + 1].dim() > 1 else 1)


def _grouped_product(args: Args, out: Any) -> int:
    left, right = args[:2]
    groups = left.shape[0] if left.dim() == right.dim() == 3 else 1  # otherwise the groups share one axis
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _convolution(source: Any, weight: Any, result: Any, transposed: bool) -> int:
    return 2 * (source if transposed else result).numel() * math.prod(weight.shape[1:])


def _attention(query: Any, key: Any, value: Any) -> int:
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent(args: Args, out: Any) -> int:
    return 2 * math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel())


_QUANTISED = [f"bitsandbytes::{name}" for name in ("gemm_4bit", "gemv_4bit", "int8_linear_matmul", "int8_scaled_mm")]
_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "vdot", "_int_mm", "_scaled_mm"], _product(0)),
    **dict.fromkeys(["addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv", "addmv_"], _product(1)),
    **dict.fromkeys(_QUANTISED, lambda a, out: 2 * a[0].numel() * out.shape[-1]),
    "_grouped_mm": _grouped_product,
    "convolution": lambda a, out: _convolution(a[0], a[1], out, a[6]),
    "convolution_backward": lambda a, out: _convolution(a[1], a[2], a[0], a[7]) * sum(a[10][:2]),
    "mkldnn_rnn_layer": _recurrent,
    "mkldnn_rnn_layer_backward": lambda a, out: 2 * _recurrent(a, out),
}


def workspace(operator: private.Operator, args: Args) -> int:
    """The bytes that it writes and reads again on the way. A 4-bit product dequantises its whole weight each time."""
    return math.prod(args[2]) * args[0].itemsize if private.operator_name(operator) == _QUANTISED[0] else 0


@functools.cache
def formula(operator: private.Operator) -> Formula | None:
    """How to count `operator` from its arguments and result, or None if that is not known."""
    name = private.operator_name(operator)
    if name in _FORMULAS:
        return _FORMULAS[name]
    if name.startswith("_scaled_dot_product"):
        # Backward is twice forward whatever the kernel: what a fused one recomputes is not counted.
        return (lambda a, out: 2 * _attention(*a[1:4])) if "backward" in name else lambda a, out: _attention(*a[:3])
    streaming = operator.is_view or {torch.Tag.pointwise, torch.Tag.inplace_view} & set(operator.tags)
    if streaming or (
        operator.namespace in ("aten", "prim", "bitsandbytes") and "linalg" not in name and _STREAMING.search(name)
    ):
        return lambda args, out: 0
    if name == "linalg_vector_norm" or (name.endswith("_") and hasattr(torch.Tensor, name)):
        return lambda args, out: 0
    return None
