"""Finds a model's safetensors files, and reads single tensors from them."""

from __future__ import annotations

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from swaprt.errors import CheckpointError

Location = str | os.PathLike[str]  # a file, a folder or a hub id

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MAPPED = 16 << 20  # bytes


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it
    read: Callable[[], Tensor]


class TensorFiles:
    """Opening a file parses its whole index, and what was read from an open one stays mapped. So each is opened
    again once in a while."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._read = 0

    def read(self, path: Path, key: str) -> Tensor:
        """It lies in the mapped file, so copy it."""
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        mapped = self._open[path].get_tensor(key)
        self._read += mapped.nbytes
        if self._read > MAPPED:
            self.close()
        return mapped

    def close(self) -> None:
        self._open, self._read = {}, 0


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise CheckpointError(f"weights is {name!r}, which is neither a file, a folder nor a hub id.")
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX, "generation_config.json"]))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"weights is {name!r}. There is no such folder, and the hub did not give it: {reason}"
        ) from None


def locate(weights: Location) -> Path:
    path = Path(weights).expanduser()
    return path if path.exists() else _download(str(weights))


def _homes(path: Path) -> dict[Path, set[str] | None]:
    """The files, each with the keys that an index gives it."""
    if path.is_file() or (path / SINGLE).exists():
        return {path if path.is_file() else path / SINGLE: None}
    if (path / INDEX).exists():
        homes = defaultdict(set)
        try:
            for key, name in json.loads((path / INDEX).read_bytes())["weight_map"].items():
                homes[path / name].add(key)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{path / INDEX} is not an index of shards. Download or export it again.") from None
        return dict(homes)
    if not (found := sorted(path.glob("*.safetensors"))):
        raise CheckpointError(
            f"{path} has no safetensors file. Convert the weights, or use pipe.load for a checkpoint."
        )
    return dict.fromkeys(found)


def list_tensors(path: Path, files: TensorFiles) -> dict[str, Stored]:
    found = {}
    for home, keys in _homes(path).items():
        try:
            with safe_open(home, "pt") as file:
                for key in file.keys() if keys is None else sorted(keys.intersection(file.keys())):
                    part = file.get_slice(key)
                    found[key] = Stored(
                        tuple(part.get_shape()), part.get_dtype(), functools.partial(files.read, home, key)
                    )
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"Cannot read {home}: {error}. Download or export it again.") from None
    return found
