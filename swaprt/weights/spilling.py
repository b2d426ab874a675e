"""Tensors that one rank collects from all others, kept in files so that they take none of the host's own memory."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from swaprt.errors import CheckpointError

SMALLEST = 1 << 20  # bytes: a smaller tensor stays in memory


def on_the_host(folder: Path | None, tensor: Tensor) -> Tensor:
    """A copy. With a `folder`, a large one lies in a mapped file there, which has no name and goes with it."""
    size = tensor.numel() * tensor.itemsize
    if folder is None or size < SMALLEST or tensor.layout is not torch.strided:
        return tensor.detach().to("cpu", copy=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)  # a write to a mapping of a full disk would kill the process
            mapped = torch.from_file(
                f"/proc/self/fd/{file.fileno()}", True, tensor.numel(), dtype=tensor.dtype, device="cpu"
            )
    except OSError as error:
        raise CheckpointError(
            f"Cannot write to {folder}: {error.strerror}. What it held before is unchanged."
        ) from None
    return mapped.view(tensor.shape).copy_(tensor.detach())
