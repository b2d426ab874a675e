"""Tensors as flat bytes and back. The order of dimensions in memory survives, since kernels round by it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swaprt import tree
from swaprt.device import Device
from swaprt.errors import UsageError

Layout = tuple[str, Sequence[int], Sequence[int], bool, int]  # dtype, shape, strides, on the host, sparse dimensions


def dense(tensor: Tensor) -> tuple[Tensor, Layout]:
    """`tensor` without gaps or overlaps in memory, and how to rebuild it."""
    if (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_complex()
        and not tensor.is_neg()
    ):
        return tensor, (tree.dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cpu, 0)
    tensor, sparse = tensor.detach(), 0
    if tensor.layout is not torch.strided:
        tensor, sparse = tensor.to_dense(), tensor.sparse_dim()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.is_contiguous():
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if not tensor.permute(order).is_contiguous():
            tensor = tensor.clone()  # keeps the order of the dimensions
    return tensor, (tree.dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cpu, sparse)


def size_of(layout: Layout) -> int:
    return math.prod(layout[1]) * tree.DTYPES[layout[0]].itemsize


def as_bytes(tensor: Tensor) -> Tensor:
    """The memory of a tensor that `dense` returned."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def empty(layout: Layout, device: Any) -> Tensor:
    return torch.empty_strided(layout[1], layout[2], dtype=tree.DTYPES[layout[0]], device=device)


def from_bytes(data: Tensor, layout: Layout) -> Tensor:
    if not data.numel():
        return empty(layout, data.device)
    return data.view(tree.DTYPES[layout[0]]).as_strided(layout[1], layout[2]).detach()


def finish(tensor: Tensor, layout: Layout, device: Device) -> Tensor:
    """Undo what `dense` and the journey did."""
    if layout[3] and device.asynchronous:
        tensor = tensor.cpu()
    return tensor.to_sparse(layout[4]) if layout[4] else tensor


def take_apart(value: Any, owner: str) -> tuple[Any, list[Tensor]]:
    """Plain data that describes `value`, and its distinct tensors in dense form."""
    leaves, structure = tree.flatten(value)
    positions: dict[int, int] = {}
    tensors: list[Tensor] = []
    described: list[Layout] = []
    plain: list[tuple[bool, Any]] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if id(leaf) not in positions:
                positions[id(leaf)] = len(tensors)
                tensor, layout = dense(leaf)
                tensors.append(tensor)
                described.append(layout)
            plain.append((True, positions[id(leaf)]))
        elif tree.is_plain(leaf):
            plain.append((False, tree.pack(leaf)))
        else:
            raise UsageError(
                f"{owner} holds a {type(leaf).__name__}, which cannot travel. Use tensors and plain values."
            )
    return (structure, plain, described), tensors


def put_together(described: Any, tensors: Sequence[Tensor]) -> Any:
    structure, plain, _ = described
    return tree.unflatten([tensors[leaf] if is_tensor else tree.unpack(leaf) for is_tensor, leaf in plain], structure)
