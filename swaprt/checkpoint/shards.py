"""Writes tensors to safetensors files of a bounded size, so that few are ever copied at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from swaprt.checkpoint.format import sync
from swaprt.errors import CheckpointError
from swaprt.weights.store import Weights

SHARD_BYTES = 256 << 20


def shard_bytes(weights: Weights) -> int:
    swapper = weights.memory.swapper
    return SHARD_BYTES if swapper is None else min(SHARD_BYTES, swapper.store.window)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CheckpointError(f"Cannot write to {folder}: {reason}. What it held before is unchanged.") from None


def write_shards(
    tensors: Iterable[tuple[str, Tensor]], path_of: Callable[[int], Path], limit: int
) -> Iterator[tuple[Path, dict[str, Tensor]]]:
    """Yields each file, with its tensors, once it is on disk."""
    shard: dict[str, Tensor] = {}
    number = size = 0

    def flush() -> tuple[Path, dict[str, Tensor]]:
        save_file(shard, path := path_of(number), metadata={"format": "pt"})
        path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
        sync(path)
        return path, shard

    for key, tensor in tensors:
        shard[key], size = tensor, size + tensor.nbytes
        if size >= limit:
            yield flush()
            shard.clear()
            number, size = number + 1, 0
    if shard:
        yield flush()
