"""A sparse tensor of any layout as dense tensors and plain values, with the zeros that it stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Parts(NamedTuple):
    indices: Tensor
    values: Tensor
    shape: Sequence[int]
    layout: str
    block: Sequence[int]  # if it stores blocks


def take_apart(tensor: Tensor) -> Parts:
    blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    listed = tensor.detach().to_sparse_coo().coalesce()
    block = list(tensor.values().shape[1:3]) if blocked else []
    return Parts(
        listed.indices(), listed.values(), list(tensor.shape), str(tensor.layout).removeprefix("torch."), block
    )


def put_together(indices: Tensor, values: Tensor, shape: Sequence[int], layout: str, block: Sequence[int]) -> Tensor:
    listed = torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=False, is_coalesced=True)
    return (
        listed
        if layout == "sparse_coo"
        else listed.to_sparse(layout=getattr(torch, layout), blocksize=tuple(block) or None)
    )
