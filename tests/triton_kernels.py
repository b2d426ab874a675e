"""Triton kernels, which run under its interpreter on CPUs, and a way to have TRL launch its own there."""

import contextlib
import types
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import nn


@triton.jit
def _scale(source, factors, target, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(source + row * width + columns, mask=inside)
    tl.store(target + row * width + columns, values * tl.load(factors + columns, mask=inside), mask=inside)


@triton.jit
def _times_slope(gradient, result, width, BLOCK: tl.constexpr):
    """Of a sigmoid, from its result, which it overwrites."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(result + places, mask=places < width)
    tl.store(result + places, tl.load(gradient + places, mask=places < width) * y * (1 - y), mask=places < width)


def scale(x, factors, target=None):
    target = torch.empty_like(x) if target is None else target
    _scale[(x.numel() // x.shape[-1],)](
        x.contiguous(), factors, target, x.shape[-1], triton.next_power_of_2(x.shape[-1])
    )
    return target


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return scale(x, weight)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        if torch.equal(gradient, torch.zeros_like(gradient)):  # Liger's losses look at their gradients too
            return gradient, None
        return scale(gradient.contiguous(), weight), (gradient * x).flatten(0, -2).sum(0)


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return _Scaled.apply(x, self.weight)


class _FrugalSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.sigmoid())
        return result

    @staticmethod
    def backward(ctx, gradient):
        (result,) = ctx.saved_tensors
        _times_slope[(triton.cdiv(result.numel(), 1024),)](gradient.contiguous(), result, result.numel(), 1024)
        return result


class FrugalSigmoid(nn.Module):
    """Its backward reuses the memory of its result, which the next layer has saved too."""

    def forward(self, x):
        return _FrugalSigmoid.apply(x)


@contextlib.contextmanager
def trl_as_on_a_gpu():
    """The interpreter has no libdevice, so one function of that is spelt out. It yields the mock of the launches."""
    from triton.runtime.interpreter import InterpretedFunction
    from trl.kernels import chunked_logprob
    from trl.trainer import utils

    with contextlib.ExitStack() as stack:
        for module in (chunked_logprob, utils):
            stack.enter_context(mock.patch.object(module, "_use_triton", lambda _: True))
        if torch.cuda.is_available():
            yield None
            return
        stack.enter_context(
            mock.patch.object(chunked_logprob, "libdevice", types.SimpleNamespace(expm1=lambda x: tl.exp(x) - 1))
        )
        run = InterpretedFunction.run
        yield stack.enter_context(mock.patch.object(InterpretedFunction, "run", autospec=True, side_effect=run))
