"""The kernels that libraries launch past torch, and the speeds that swaprt would measure."""

import functools

import torch

from fake_gpus import kernels


def in_bitsandbytes(library):
    ops = torch.ops.bitsandbytes

    def into(op, *args):
        args[-1].copy_(op(*args[:-1]).view_as(args[-1]))

    def product(x, packed, shape, scales, block, kind, bias=None, scales_8bit=None, code=None, offset=None):
        """As on a GPU for all but a few rows, the weight is dequantised into the card's memory."""
        if scales_8bit is not None:
            scales = ops.dequantize_blockwise(scales_8bit, scales, code, 256, torch.float32) + offset
        return torch.nn.functional.linear(x, ops.dequantize_4bit(packed, scales, block, kind, shape, x.dtype), bias)

    found = {
        op: functools.partial(into, op.overloadpacket.default) if op._overloadname == "out" else op
        for _, op in kernels.operators("bitsandbytes")
        if op is not ops.gemm_4bit.default
    }
    kernels.replace("bitsandbytes", found)
    kernels.register("bitsandbytes", {ops.gemm_4bit.default: product})
    library.functional.fill = lambda paged, value, **_: paged.fill_(value)


def in_trl(module):
    """Triton's interpreter takes minutes for a real vocabulary. TRL has the same computations in torch."""

    def launch(plain, *args, grid, warmup, enable_fp_fusion=None, **options):
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(kernels.ABOVE_KERNELS):
            plain(*kernels.each(kernels.on_host, args), **options)

    module._forward_kernel.run = functools.partial(launch, module._forward_tile)
    module._backward_kernel.run = functools.partial(launch, module._backward_tile)


def in_swaprt(hardware):
    """Probes that fill a GPU would take a CPU minutes. At about a CPU's rates, a toy model is worth splitting."""
    rates = hardware.Rates(5e10, 1e10, 5e-6, True, dict.fromkeys(hardware.HALF_DTYPES, 1e11))
    measure, nominal = hardware.measure_rates, hardware._nominal
    hardware.measure_rates = lambda device: rates if device.asynchronous else measure(device)
    hardware._nominal = lambda device: rates if device.type == "cuda" else nominal(device)
