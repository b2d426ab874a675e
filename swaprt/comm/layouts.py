"""Tensors as flat bytes and back. The order of dimensions in memory survives, since kernels round by it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.devices.device import Device
from swaprt.errors import UsageError
from swaprt.support import sparse, tree

GAP = 8  # elements, which keeps rows aligned


class Layout(NamedTuple):
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    on_host: bool
    sparsity: bytes  # if it is sparse: where it has entries, and in which layout. It travels dense.


class Outline(NamedTuple):
    """A nest of tensors and plain values, without the tensors' contents."""

    structure: tree.Structure
    leaves: Sequence[int | bytes]  # the index of a tensor, or a packed value
    layouts: Sequence[Layout]


def dense(tensor: Tensor) -> tuple[Tensor, Layout]:
    """`tensor` without gaps or overlaps in memory, and how to rebuild it."""
    if (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_complex()
        and not tensor.is_neg()
    ):
        return tensor, Layout(tree.dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cpu, b"")
    tensor, sparsity = tensor.detach(), b""
    if tensor.layout is not torch.strided:
        parts = sparse.take_apart(tensor)
        tensor, sparsity = tensor.to_dense(), tree.pack((parts.indices.cpu().numpy(), parts.layout, parts.block))
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if not tensor.permute(order).is_contiguous():
            tensor = tensor.clone()  # keeps the order of the dimensions
    return tensor, Layout(tree.dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cpu, sparsity)


def size_of(layout: Layout) -> int:
    return math.prod(layout.shape) * tree.DTYPES[layout.dtype].itemsize


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that `dense` returned."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def empty(layout: Layout, device: torch.device) -> Tensor:
    return torch.empty_strided(layout.shape, layout.strides, dtype=tree.DTYPES[layout.dtype], device=device)


def from_bytes(data: Tensor, layout: Layout) -> Tensor:
    if not data.numel():
        return empty(layout, data.device)
    return data.view(tree.DTYPES[layout.dtype]).as_strided(layout.shape, layout.strides).detach()


def finish(tensor: Tensor, layout: Layout, device: Device) -> Tensor:
    """Undo what `dense` and the journey did."""
    if layout.on_host and device.asynchronous:
        tensor = tensor.cpu()
    return as_it_was(tensor, layout)


def as_it_was(tensor: Tensor, layout: Layout) -> Tensor:
    if not layout.sparsity:
        return tensor
    entries, *kind = tree.unpack(layout.sparsity)
    indices = torch.from_numpy(entries).to(tensor.device)
    return sparse.put_together(indices, tensor[tuple(indices)], layout.shape, *kind)


def take_apart(value: object, owner: str) -> tuple[Outline, list[Tensor]]:
    """Plain data that describes `value`, and its distinct tensors in dense form."""
    leaves, structure = tree.flatten(value)
    positions: dict[int, int] = {}
    tensors: list[Tensor] = []
    described: list[Layout] = []
    plain: list[int | bytes] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if id(leaf) not in positions:
                positions[id(leaf)] = len(tensors)
                tensor, layout = dense(leaf)
                tensors.append(tensor)
                described.append(layout)
            plain.append(positions[id(leaf)])
        elif tree.is_plain(leaf):
            plain.append(tree.pack(leaf))
        else:
            raise UsageError(
                f"{owner} holds a {type(leaf).__name__}, which cannot travel. Use tensors and plain values."
            )
    return Outline(structure, plain, described), tensors


def put_together(outline: Outline, tensors: Sequence[Tensor]) -> Any:
    leaves = [tensors[leaf] if isinstance(leaf, int) else tree.unpack(leaf) for leaf in outline.leaves]
    return tree.unflatten(leaves, outline.structure)


def spread(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """With gaps and repeats wherever these strides have them, since whether `reshape` copies depends on it.

    The gaps are small.
    """
    if not tensor.numel() or tensor.stride() == tuple(strides):
        return tensor
    own, extent, theirs = list(strides), 1, 1
    for axis in sorted((a for a in range(tensor.dim()) if tensor.shape[a] > 1 and strides[a]), key=strides.__getitem__):
        own[axis] = extent + (0 if strides[axis] == theirs else 1 if extent == 1 else GAP)
        extent, theirs = own[axis] * tensor.shape[axis], strides[axis] * tensor.shape[axis]
    once = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    made = torch.empty_strided(once.shape, own, dtype=tensor.dtype, device=tensor.device).copy_(once)
    return made.as_strided(tensor.shape, own).detach()
