"""Has a script's writes replace a file, and not write into it, where that could do harm.

Two ranks that write one file at once leave a torn one. And a weight that is still in its file changes with that file,
or kills the process if the file shrinks. A new file under the old name does neither: readers keep the old one.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch

from swaprt.support import patches, private
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Function

_PATCH = "torch.save and save_file"
_spared: set[tuple[int, int]] = set()  # files, by device and inode
publish: Callable[[str, str], None] | None = None  # takes the place of the final rename


@functools.cache
def install() -> None:
    """For the rest of the process. These two write from native code."""

    def in_safetensors(module: Any) -> None:
        for name, takes, around in (
            ("save_file", "tensors filename", _save_file),
            ("save_model", "model", _save_model),
            ("save", "tensors", lambda own, tensors, *a, **k: own(_with_values(tensors), *a, **k)),
        ):
            intercept = functools.partial(private.intercept_plain, patches.found(module, name, takes))
            patches.detour(_PATCH, intercept, around, f"safetensors' {name}")

    patches.detour(_PATCH, functools.partial(private.intercept_plain, torch.serialization.save), _save, "save")
    when_imported("safetensors.torch", in_safetensors)


def spare(path: str | os.PathLike[str]) -> None:
    """From now on, whatever this process writes under that name goes to a new file."""
    if not _spared:
        install()
        sys.addaudithook(_step_aside)
    _spared.add(_identity(os.stat(path)))


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _step_aside(event: str, args: tuple[Any, ...]) -> None:
    if event == "os.truncate" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        if not isinstance(args[0], int) and os.path.isfile(args[0]) and _identity(os.stat(args[0])) in _spared:
            with _replacing(args[0]) as new:
                emptied = event == "open" and args[2] & os.O_TRUNC
                shutil.copyfile(os.devnull if emptied else args[0], new)


@contextlib.contextmanager
def _replacing(given: Any) -> Iterator[str]:
    """Yields the name to write to. A pipe, a device, or a file in a folder that takes no other, stays itself."""
    folder, name = os.path.split(path := os.path.realpath(os.fsdecode(given)))
    old = os.stat(path) if os.path.exists(path) else None
    if not os.access(folder, os.W_OK) or (old and not (stat.S_ISREG(old.st_mode) and os.access(path, os.W_OK))):
        yield os.fsdecode(given)
        return
    new = os.path.join(folder, f".{name[:100]}.{uuid.uuid4().hex}.part")
    open(new, "xb").close()
    try:
        yield new
        if old is not None:
            os.chmod(new, stat.S_IMODE(old.st_mode))
        (publish or os.replace)(new, path)
    finally:
        if os.path.exists(new):
            os.unlink(new)


def _save(original: Function, obj: object, f: Any, *args: object, **options: object) -> None:
    if isinstance(f, str | os.PathLike) and "://" not in str(f):
        with _replacing(f) as new:
            original(obj, new, *args, **options)
    elif type(f) is io.BufferedWriter and _is_new(f):
        with _replacing(f.name) as new:
            with open(new, "wb") as own:  # so that what the script writes next follows in the same file
                os.dup2(own.fileno(), f.fileno(), inheritable=False)
            original(obj, f, *args, **options)
            f.flush()
    else:
        original(obj, f, *args, **options)


def _is_new(file: io.BufferedWriter) -> bool:
    """Whether it was opened to be written from its start, and is the file that has its name."""
    if file.mode != "wb" or not isinstance(file.name, str) or not os.path.isfile(file.name) or file.tell():
        return False
    own = os.fstat(file.fileno())
    return os.path.samestat(own, os.stat(file.name))


def _save_model(original: Function, model: torch.nn.Module, *args: object, **options: object) -> None:
    """It finds the tied weights by their memory."""
    for tensor in (*model.parameters(), *model.buffers()):
        if hasattr(tensor, "with_values"):
            tensor.read_for_good()  # type: ignore[attr-defined]
    original(model, *args, **options)


def _save_file(original: Function, tensors: Any, filename: Any, *args: object, **options: object) -> None:
    with _replacing(filename) as new:
        original(_with_values(tensors), new, *args, **options)


def _with_values(tensors: Any) -> Any:
    """safetensors reads through addresses, so a tensor that is still in its file has to be asked for its values."""
    if not isinstance(tensors, dict):
        return tensors
    return {key: own.with_values() if hasattr(own, "with_values") else own for key, own in tensors.items()}
