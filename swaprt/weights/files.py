"""Reads single tensors from safetensors files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

MAPPED = 16 << 20  # bytes


class TensorFiles:
    """Opening a file parses its whole index, and what was read from an open one stays mapped. So each is opened
    again once in a while."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._read = 0

    def read(self, path: Path, key: str, dtype: torch.dtype | None = None) -> Tensor:
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        mapped = self._open[path].get_tensor(key)
        self._read += mapped.nbytes
        if self._read > MAPPED:
            self.close()
        return mapped.to(dtype or mapped.dtype, copy=True)

    def close(self) -> None:
        self._open, self._read = {}, 0
