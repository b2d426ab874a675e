"""A head's product and what follows it, in chunks of rows, so that the logits of all rows never exist at once.

Each function takes a `tail(logits, *extras)` that treats every row alone. The sizes of chunks follow from shapes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swaprt.autograd import weight_grads
from swaprt.support import private

CHUNK = 1 << 22  # logits
WIDTH_SHARE = 8  # a chunk has at least this share of the width in rows, or reading the weight would take longer

Tail = Callable[..., Tensor]


def chunk_rows(weight: Tensor) -> int:
    return max(CHUNK // weight.shape[0], weight.shape[1] // WIDTH_SHARE, 1)


def most_kept(weight: Tensor) -> int:
    """The bytes that one use leaves for backward: the weight's gradient, or one chunk's logits and their softmax."""
    return max(weight.itemsize, 4) * max(weight.numel() * weight.requires_grad, 2 * chunk_rows(weight) * len(weight))


def _chunks(x: Tensor, weight: Tensor, extras: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
    size = -(-len(x) // -(-len(x) // chunk_rows(weight)))  # all about equal
    for start in range(0, len(x), size):
        yield slice(start, start + size), [extra[start : start + size] for extra in extras]


@contextlib.contextmanager
def _own_graph() -> Iterator[None]:
    with torch.enable_grad(), private.no_saved_tensor_hooks():
        yield


def _slope(tail: Tail, logits: Tensor, extras: Sequence[Tensor], gradient: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tail's result, and the gradient of the logits. Without a `gradient`, the result is one number."""
    with _own_graph():
        result = tail(logits.requires_grad_(), *extras)
        with private.no_autocast():
            slope = private.gradient_of(result, logits, torch.ones_like(result) if gradient is None else gradient)
    return result.detach(), slope


def _differentiably(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gradient: Tensor) -> list[Tensor | None]:
    """For a second derivative, which needs the whole graph."""
    result = ctx.tail(F.linear(x, weight.to(x.dtype), bias), *ctx.extras)
    inputs = [tensor for tensor, needed in zip((x, weight, bias), ctx.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(result, inputs, gradient, create_graph=True))  # type: ignore[arg-type]
    return [next(found) if needed else None for needed in ctx.needs_input_grad[:3]]


def _accumulate(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return left.mm(right).to(dtype)
    return total.addmm_(left, right) if left.dtype is dtype else total.add_(left.mm(right))


class Rows(torch.autograd.Function):
    """The tail's results for all rows. Backward computes each chunk's logits again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tail, extras: list[Tensor]) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.weight, ctx.tail, ctx.extras, cast = weight, tail, extras, weight.detach().to(x.dtype)
        return torch.cat([tail(F.linear(x[rows], cast, bias), *own) for rows, own in _chunks(x, cast, extras)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, bias = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiably(ctx, x, weight, bias, gradient), None, None
        needs, cast, dtype = ctx.needs_input_grad, weight.detach().to(x.dtype), private.gradient_dtype(ctx.weight)
        for_x, for_weight, for_bias = [], None, []
        for rows, own in _chunks(x, cast, ctx.extras):
            _, slope = _slope(ctx.tail, F.linear(x[rows], cast, bias), own, gradient[rows])
            for_x += [slope.mm(cast)] if needs[0] else []
            for_bias += [slope.sum(0)] if needs[2] else []
            if needs[1] and not weight_grads.add_gradient(ctx.weight, slope.t(), x[rows], urgent=True):
                for_weight = _accumulate(for_weight, slope.t(), x[rows], dtype)
        return (
            torch.cat(for_x) if for_x else None,
            for_weight,
            torch.stack(for_bias).sum(0) if for_bias else None,
            None,
            None,
        )


class Total(torch.autograd.Function):
    """The sum of the tail's results. Forward also takes each chunk's gradients, so that no product is repeated.

    For the weight's gradient it keeps the gradients of the logits, or their product if that is smaller.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tail: Tail, extras: list[Tensor]) -> Tensor:
        needs, cast, dtype = ctx.needs_input_grad, weight.detach().to(x.dtype), private.gradient_dtype(weight)
        as_factor = needs[1] and len(x) * x.itemsize <= x.shape[1] * dtype.itemsize
        results, for_x, for_bias = [], [], []
        for_weight = x.new_empty(len(x), len(cast)) if as_factor else None
        for rows, own in _chunks(x, cast, extras):
            result, slope = _slope(tail, F.linear(x[rows], cast, bias), own, None)
            results.append(result)
            for_x += [slope.mm(cast)] if needs[0] else []
            for_bias += [slope.sum(0)] if needs[2] else []
            if as_factor:
                for_weight[rows] = slope  # type: ignore[index]
            elif needs[1]:
                for_weight = _accumulate(for_weight, slope.t(), x[rows], dtype)
            del slope
        slopes = torch.cat(for_x) if for_x else None, for_weight, torch.stack(for_bias).sum(0) if for_bias else None
        ctx.save_for_backward(x, weight, bias, *slopes)
        ctx.weight, ctx.tail, ctx.extras, ctx.as_factor = weight, tail, extras, as_factor
        return torch.stack(results).sum()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        x, weight, bias, for_x, for_weight, for_bias = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiably(ctx, x, weight, bias, gradient), None, None
        if ctx.as_factor:
            factors = for_weight.t(), x * gradient
            for_weight = None if weight_grads.add_gradient(ctx.weight, *factors, urgent=False) else torch.mm(*factors)
        elif for_weight is not None:
            for_weight = for_weight * gradient if private.retaining_graph() else for_weight.detach().mul_(gradient)
        scaled = [None if slope is None else slope * gradient for slope in (for_x, for_bias)]
        return scaled[0], for_weight, scaled[1], None, None
