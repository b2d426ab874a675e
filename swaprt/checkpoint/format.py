"""The checkpoint format: a JSON manifest that names tensors in safetensors files. See docs/checkpoints.md."""

from __future__ import annotations

import base64
import hashlib
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from swaprt.errors import CheckpointError
from swaprt.support import sparse, tree

FORMAT, VERSION = "swaprt-checkpoint", 4
MANIFEST = "manifest.json"
DATA_FOLDER = re.compile(r"data-\d+-[0-9a-f]{8}")
UNFINISHED = "unfinished"  # a file in a data folder, until the manifest names that folder


class Position(NamedTuple):
    """How far a run has come. It seeds the random streams."""

    step: int
    calls: int  # without gradients, since the last step
    seed: int


@dataclass
class Stored:
    file: str  # relative to the checkpoint's folder
    dtype: str
    shape: list[int]
    crc32: int


@dataclass
class SavedOptimizer:
    kind: str
    groups: list[Any]  # encoded, with the parameters by name, or None if they are outside the model
    outside: Any = None  # encoded: its state for each of those, and then any that belongs to no parameter


@dataclass
class Part:
    """What one rank wrote. Values are encoded."""

    files: dict[str, int]  # their sizes
    tensors: dict[str, Stored]
    states: dict[str, Any]  # by name: {"value", "gradient", "optimizers"}
    attributes: dict[str, Any]  # each is a module's name, one of its attributes, and the value. See `layer_state`.
    left_out: dict[str, Stored] = field(default_factory=dict, kw_only=True)  # by name: weights that are in no file


@dataclass
class Export:
    """What it takes to export the weights without the model."""

    file: str
    keys: dict[str, str]  # the names of the states, by their keys in that file
    texts: dict[str, str]  # by the names of the files that go beside it


@dataclass
class Manifest(Part):
    step: int
    calls: int
    seed: int
    microbatches: int
    optimizers: list[SavedOptimizer]
    scaler: Any
    random: Any
    extra: object
    trained: list[str] = field(default_factory=list)  # the weights that have ever been trained
    export: Export | None = None


def encode(value: object, keep: Callable[[str, Tensor], None], key: str) -> Any:
    """`value` as JSON. Each tensor goes to `keep`, under `key` and its path."""
    if isinstance(value, Tensor) and value.layout is not torch.strided:
        return {"$sparse": encode(list(sparse.take_apart(value)), keep, key)}
    if isinstance(value, Tensor):
        keep(key, value)
        return {"$tensor": key}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"$array": [value.dtype.str, list(value.shape), base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple | set):
        items = [encode(item, keep, f"{key}/{index}") for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple" if isinstance(value, tuple) else "$set": items}
    if isinstance(value, dict):
        if not isinstance(value, Counter) and all(type(k) is str and "$" not in k and "/" not in k for k in value):
            return {name: encode(item, keep, f"{key}/{name}") for name, item in value.items()}
        return {
            "$counter" if isinstance(value, Counter) else "$dict": encode([list(p) for p in value.items()], keep, key)
        }
    raise CheckpointError(
        f"{key} is a {type(value).__name__}, which a checkpoint cannot hold. Save numbers, text, tensors, and lists "
        "and dicts of them, such as an object's state_dict()."
    )


_DECODERS: dict[str, Callable[[Any], object]] = {
    "$array": lambda a: np.frombuffer(base64.b64decode(a[2]), a[0]).reshape(a[1]).copy(),
    "$float": float,
    "$sparse": lambda parts: sparse.put_together(*parts),
    "$bytes": base64.b64decode,
    "$tuple": tuple,
    "$set": set,
    "$dict": dict,
    "$counter": lambda pairs: Counter(dict(pairs)),
}


def decode(value: object, fetch: Callable[[str], object]) -> Any:
    if isinstance(value, list):
        return [decode(item, fetch) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return fetch(value["$tensor"])
    decoded = {key: decode(item, fetch) for key, item in value.items()}
    tag = next(iter(decoded), "")
    return _DECODERS[tag](decoded[tag]) if tag in _DECODERS else decoded


def describe(file: str, tensor: Tensor) -> Stored:
    """`tensor` is contiguous, on the host."""
    data = tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else b""
    return Stored(file, tree.dtype_name(tensor.dtype), list(tensor.shape), zlib.crc32(data))


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str, scratch: Path) -> None:
    """Afterwards `path` has its old contents or the new ones, whenever the process dies."""
    scratch.write_text(text)
    sync(scratch)
    scratch.replace(path)
    sync(path.parent)


def write_manifest(folder: Path, manifest: Manifest, scratch: Path) -> None:
    content = msgspec.to_builtins(manifest)
    document = {"format": FORMAT, "version": VERSION, "sha256": _digest(content), "content": content}
    write_whole(folder / MANIFEST, json.dumps(document), scratch)


def holds_checkpoint(folder: Path) -> bool:
    """What a killed save has left is none. One that has lost its manifest raises."""
    if (folder / MANIFEST).exists():
        return True
    for data in sorted(path for path in folder.glob("data-*") if DATA_FOLDER.fullmatch(path.name)):
        if not (data / UNFINISHED).exists() and any(data.glob("*.safetensors")):
            raise CheckpointError(
                f"The checkpoint in {folder} has lost its {MANIFEST}. Restore that from a copy, or move {data.name} "
                "away to start afresh."
            )
    return False


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        holds_checkpoint(folder)
        raise CheckpointError(
            f"There is no checkpoint in {folder}: it has no {MANIFEST}. For exported weights, use weights=."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise CheckpointError(f"{path} is truncated or altered: it is not JSON. Restore it from a copy.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT or type(document.get("version")) is not int:
        raise CheckpointError(f"{path} is not a swaprt checkpoint's manifest. Choose another folder.")
    if document["version"] > VERSION:
        raise CheckpointError(
            f"{folder} is in format {document['version']}, which is newer than this "
            f"release's, {VERSION}. Upgrade swaprt."
        )
    try:
        manifest = msgspec.convert(document.get("content"), Manifest)
    except msgspec.ValidationError:
        manifest = None
    if manifest is None or _digest(document["content"]) != document.get("sha256"):
        raise CheckpointError(f"{path} was altered: its checksum does not match. Restore it from a copy.")
    if document["version"] == 1:
        manifest.attributes = _attributes_of_format_1(manifest.attributes)
    return manifest


def _attributes_of_format_1(layers: dict[str, Any]) -> dict[str, object]:
    """It has a dict for each layer, by the path of a module in it and an attribute's name."""
    found: dict[str, object] = {}
    for layer, encoded in layers.items():
        for key, value in encoded["$dict"]:
            path, name = key["$tuple"]
            module = ".".join(filter(None, (layer, path)))
            found[f"{module}:{name}"] = {"$tuple": [module, name, value]}
    return found
