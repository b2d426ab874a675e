"""Reads single tensors from a checkpoint, in any one process."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from swaprt.checkpoint import format
from swaprt.errors import CheckpointError
from swaprt.loading.files import INDEX, SINGLE, Stored, TensorFiles, on_host
from swaprt.model.absent import is_away
from swaprt.model.anatomy import Anatomy
from swaprt.support import tree


class Reader:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, format.read_manifest(folder)
        self._files = TensorFiles()

    def check_files(self) -> None:
        for file, size in self.manifest.files.items():
            path = self.folder / file
            if not path.is_file():
                raise CheckpointError(f"The checkpoint is missing its shard {path}. Copy the whole folder again.")
            if (found := path.stat().st_size) != size:
                damage = "truncated" if found < size else "altered"
                raise CheckpointError(f"{path} is {damage}: it has {found} bytes, not {size}. Restore it from a copy.")

    def tensor(self, key: str) -> Tensor:
        stored = self.manifest.tensors[key]
        path = self.folder / stored.file
        try:
            tensor = self._files.read(path, key).clone()
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{path} is altered or unreadable: {error}. Restore it from a copy.") from None
        if format.describe(stored.file, tensor) != stored:
            raise CheckpointError(f"{path} is altered: the checksum of {key} does not match. Restore it from a copy.")
        return tensor

    def value(self, encoded: object) -> Any:
        return format.decode(encoded, self.tensor)

    def check_base(self, name: str, tensor: Tensor) -> None:
        """`tensor` is the model's own value of a weight that the checkpoint has left out."""
        if format.describe("", on_host(tensor)) != self.manifest.left_out[name]:
            raise CheckpointError(
                f"{self.folder} was saved with frozen=False on another base: its {name} was not this model's. Build "
                "the model from the base weights, and in the dtype, that it was trained with."
            )


def is_checkpoint(path: Path) -> bool:
    """An export may lie in the same folder."""
    exported = (path / SINGLE).exists() or (path / INDEX).exists()
    return not exported and any(path.glob("data-*")) and format.holds_checkpoint(path)


def as_weights(folder: Path, anatomy: Anatomy) -> dict[str, Stored]:
    reader = Reader(folder)
    reader.check_files()
    manifest = reader.manifest
    for state in (state for state in anatomy.parameters if state.name in manifest.left_out):
        if state.tensor.is_meta:
            raise CheckpointError(
                f"{folder} was saved with frozen=False, so it lacks {state.name}. Pass the base as weights=, and then "
                "call pipe.load(folder, optimizer=False)."
            )
        if not is_away(state.tensor):
            reader.check_base(state.name, state.tensor)
    names = {name: name for name in manifest.states} | (manifest.export.keys if manifest.export else {})
    stored = {key: (name, manifest.tensors[name]) for key, name in names.items() if name in manifest.states}
    return {
        key: Stored(tuple(own.shape), tree.DTYPES[own.dtype], functools.partial(reader.tensor, name))
        for key, (name, own) in stored.items()
    }
