"""Finds a model's weights files, and reads single tensors from them."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import pickle
import re
import socket
import weakref
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from swaprt.errors import CheckpointError
from swaprt.support import whole_files

Location = str | os.PathLike[str]  # a file, a folder or a hub id

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
PICKLED_INDEX, PICKLED = "pytorch_model.bin.index.json", "pytorch_model.bin"
_PICKLED_SUFFIXES = ".bin", ".pt", ".pth", ".ckpt"
MAPPED = 16 << 20  # bytes


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]


class _Held:
    """A file that stays readable even if its name is given to another, and that notices another program's write."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        whole_files.spare(path)
        weakref.finalize(self, os.close, self._descriptor)
        self.name, self._stamp = f"/proc/self/fd/{self._descriptor}", self._now()
        self.checksums: dict[str, int] = {}
        self._path = path.absolute()

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker. On this host it opens the very same file, whatever has become of its name."""
        return _held_again, (
            socket.gethostname(),
            f"/proc/{os.getpid()}/fd/{self._descriptor}",
            self._path,
            self._stamp,
        )

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def was_written(self) -> bool:
        return self._now() != self._stamp


def _held_again(host: str, descriptor: str, path: Path, stamp: tuple[int, int]) -> _Held:
    for name in [Path(descriptor)] * (host == socket.gethostname()) + [path]:
        if name.is_file() and name.stat().st_size == stamp[0]:
            return _Held(name)
    raise CheckpointError(f"{socket.gethostname()} has no {path} like that of the script's host. Copy it there.")


class TensorFiles:
    """Opening a file parses its whole index, and what was read from an open one stays mapped. So each is opened
    again once in a while."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._held: dict[Path, _Held] = {}
        self._read = 0

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": {}}

    def hold(self, path: Path) -> None:
        """For a file that may be read much later."""
        self._held[path] = _Held(path)

    def read(self, path: Path, key: str) -> Tensor:
        """It lies in the mapped file, so copy it."""
        if (held := self._held.get(path)) is None:
            return self._mapped(path, path, key)
        if not held.was_written():
            mapped = self._mapped(path, held.name, key)
            if key not in held.checksums:
                held.checksums[key] = _checksum(mapped)
            return mapped
        self.close()
        with contextlib.suppress(OSError, SafetensorError):
            if _checksum(mapped := self._mapped(path, held.name, key)) == held.checksums.get(key):
                return mapped
        raise _changed(path, key)

    def _mapped(self, path: Path, name: str | Path, key: str) -> Tensor:
        file = self._open.get(path) or self._open.setdefault(path, safe_open(name, "pt"))
        mapped = file.get_tensor(key)
        self._read += mapped.nbytes
        if self._read > MAPPED:
            self.close()
        return mapped

    def close(self) -> None:
        self._open, self._read = {}, 0


def _changed(path: Path, key: str) -> CheckpointError:
    return CheckpointError(
        f"{path} has been changed or truncated since the model was loaded, and {key} is read from it as it is "
        "needed. Nothing that was trained is lost. Put the file back as it was, and go on or load the model again."
    )


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise CheckpointError(f"weights is {name!r}, which is neither a file, a folder nor a hub id.")
    try:
        from huggingface_hub import snapshot_download

        wanted = [
            "model*.safetensors",
            "adapter_model.safetensors",
            INDEX,
            "generation_config.json",
            "adapter_config.json",
        ]
        folder = Path(snapshot_download(name, allow_patterns=wanted))
        if not any(folder.glob("*.safetensors")):
            folder = Path(snapshot_download(name, allow_patterns=["pytorch_model*.bin", PICKLED_INDEX]))
        return folder
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"weights is {name!r}. There is no such folder, and the hub did not give it: {reason}"
        ) from None


def locate(weights: Location) -> Path:
    path = Path(weights).expanduser()
    return path if path.exists() else _download(str(weights))


def _homes(path: Path) -> Mapping[Path, set[str] | None]:
    """The files, each with the keys that an index gives it."""
    if path.is_file():
        return {path: None}
    for single, index in ((SINGLE, INDEX), (PICKLED, PICKLED_INDEX)):
        if (path / single).exists():
            return {path / single: None}
        if (path / index).exists():
            return _read_index(path / index)
    if not (found := sorted(path.glob("*.safetensors"))):
        raise CheckpointError(
            f"{path} has no safetensors file, {PICKLED} or checkpoint. Name the file with the weights."
        )
    return dict.fromkeys(found)


def _read_index(index: Path) -> Mapping[Path, set[str]]:
    homes = defaultdict(set)
    try:
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            homes[index.parent / name].add(key)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{index} is not an index of shards. Download or export it again.") from None
    return homes


def list_tensors(path: Path, files: TensorFiles) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for home, keys in _homes(path).items():
        try:
            own = _list_pickled(home) if home.suffix in _PICKLED_SUFFIXES else _list_safetensors(home, files)
        except (OSError, SafetensorError, RuntimeError, EOFError, KeyError) as error:
            raise CheckpointError(f"Cannot read {home}: {error}. Download or export it again.") from None
        except pickle.UnpicklingError:
            raise CheckpointError(
                f"{home} is damaged, or holds objects whose loading would run code. Save the state dict alone."
            ) from None
        found |= {key: stored for key, stored in own.items() if keys is None or key in keys}
    return found


def _list_safetensors(home: Path, files: TensorFiles) -> dict[str, Stored]:
    files.hold(home)
    with safe_open(home, "pt") as file:
        parts = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - it is no dict
        return {
            key: Stored(tuple(part.get_shape()), _dtype(part), functools.partial(files.read, home, key))
            for key, part in parts.items()
        }


def _dtype(part: Any) -> torch.dtype:
    """safetensors says it in its own words, so it is asked for an empty part."""
    return (part[:0] if part.get_shape() else part[...]).dtype


def _list_pickled(home: Path) -> dict[str, Stored]:
    """The file is mapped, unless it is from before torch 1.6. A dict in a dict gives its keys a prefix."""
    held = _Held(home)

    def read(key: str, mapped: Tensor) -> Tensor:
        if held.was_written():
            raise _changed(home, key)
        return mapped.detach()

    pending = [("", torch.load(home, "cpu", weights_only=True, mmap=zipfile.is_zipfile(home)))]
    found = {}
    for key, value in pending:
        if isinstance(value, Mapping):
            pending += [(f"{key}.{name}" if key else str(name), item) for name, item in value.items()]
        elif isinstance(value, Tensor):
            found[key] = Stored(tuple(value.shape), value.dtype, functools.partial(read, key, value))
    return found


def on_host(tensor: Tensor) -> Tensor:
    """A contiguous copy: safetensors refuses tensors that share memory."""
    return tensor.detach().to_dense().to("cpu", copy=True, memory_format=torch.contiguous_format)
