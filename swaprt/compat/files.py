"""For `swaprt run`, where every rank is the main process: a change to a file is made once, by rank 0.

    all ranks arrive ──> rank 0 makes the change ──> all hear how it went

So each rank finds the files as one process would. That needs all ranks to make the same changes, which the script and
the libraries that save for it do. A library's caches and temporary files are left to each rank.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import re
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from swaprt.comm.survival import Changes, surviving
from swaprt.comm.world import World
from swaprt.compat.collectives import barrier
from swaprt.support import patches, tree
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Function
from swaprt.support.tracebacks import is_users

_PATCH = "functions that change files"
# Each with the positions of the argument that names what it changes
_CHANGES: dict[Any, dict[str, int]] = {
    os: {"mkdir": 0, "makedirs": 0, "remove": 0, "unlink": 0, "rmdir": 0, "rename": 1, "replace": 1, "symlink": 1},
    shutil: {"rmtree": 0, "copyfile": 1, "copy": 1, "copy2": 1, "copytree": 1, "move": 1},
    torch: {"save": 1},
}
_IN_LIBRARIES = [
    ("safetensors.torch", "", "save_file", 1),
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase", "save_pretrained", 1),
]
_SAVERS = re.compile(
    "(accelerate|diffusers|fsspec|huggingface_hub.repocard|lightning|lightning_fabric|lightning_utilities|matplotlib.figure"
    "|matplotlib.backend.*|matplotlib.pyplot|matplotlib.image|numpy|pandas|peft|PIL|pytorch_lightning|safetensors"
    "|sentence_transformers|swaprt|tensorboard|tensorboardX|torch.serialization|torch.utils|torchvision|transformers|trl"
    r"|yaml)(\.|$)"
)
# Whatever these call, also in the script, runs on some ranks only
_ON_SOME_RANKS = re.compile(
    r"(accelerate.tracking|datasets|tempfile|transformers.integrations.integration_utils|.*dynamic_module.*|.*\.hub"
    r"|torch.utils.cpp_extension|.*lightning.*\.loggers\.(comet|litlogger|mlflow|neptune|wandb))(\.|$)"
)

current: Files | None = None


def once(name: str, work: Callable[[], Any]) -> Any:
    """For work that writes files, and that each rank would otherwise do."""
    return work() if current is None or current.world.in_call else current.once(name, work)


def caches() -> set[str]:
    """The folders in which libraries keep what they can fetch or make again."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    named = (os.environ.get(name, cache) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"))
    return {os.path.abspath(os.path.expanduser(path)) for path in (cache, *named)}


class Files:
    def __init__(self, world: World) -> None:
        self.world, self._pid = world, os.getpid()
        self._opened: set[str] = set()  # for writing, by rank 0 in the name of all
        self._private = caches()

    def install(self) -> None:
        """For the rest of the process."""
        global current
        current = self
        sys.addaudithook(self._note_temporary)
        for owner in (builtins, io):
            patches.method(_PATCH, owner, self._open, "open")
        for owner, names in _CHANGES.items():
            for name, place in names.items():
                self._patch("", name, place, owner)
        for module, *where in _IN_LIBRARIES:
            when_imported(module, functools.partial(self._patch, *where))  # type: ignore[arg-type]

    def _patch(self, inner: str, name: str, place: int, module: object) -> None:
        owner = getattr(module, inner) if inner else module
        patches.method(_PATCH, owner, functools.partial(self._change, name, place), name)

    def _note_temporary(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp" or event == "tempfile.mkstemp":
            self._private.add(os.path.abspath(os.fsdecode(args[0])))

    def _in_step(self, path: str) -> bool:
        """Whether all ranks are here, with this file of the job's."""
        if self.world.in_call or os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return False
        if path.startswith(("/dev/", "/proc/")) or not self._private.isdisjoint(map(str, (path, *Path(path).parents))):
            return False
        asked = first = False  # by the script, and by the nearest code that is not Python's own
        for frame, _ in traceback.walk_stack(None):
            name = frame.f_globals.get("__name__", "")
            if name in (__name__, patches.__name__):
                continue
            if _ON_SOME_RANKS.match(name):
                return False
            if name.partition(".")[0] in sys.stdlib_module_names and (asked or "importlib" not in name):
                continue
            ours = (frame.f_globals.get("__package__") or "").startswith("swaprt")
            asked |= not ours and "importlib" not in name and (name == "__main__" or is_users(frame.f_code.co_filename))
            if (ours and not first) or not (asked or _SAVERS.match(name)):
                return False
            first = True
        return asked

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        """The others get its result if that is plain, and its error of the operating system as such."""
        world, own = self.world, list[Any]()

        def attempt() -> tuple[bytes, tuple[int, str, str] | None]:
            try:
                own.append(result := work())
            except OSError as error:
                own.append(error)
                return b"", (error.errno or 0, error.strerror or str(error), str(error.filename or ""))
            leaves, _ = flat = tree.flatten(os.fspath(result) if isinstance(result, os.PathLike) else result)
            return tree.pack(flat if all(map(tree.is_plain, leaves)) else tree.flatten(None)), None

        def together() -> tuple[bytes, tuple[int, str, str] | None]:
            with world.transport.unhurried(), world.call(name, None, lambda: None):
                return world.from_main("changing a file", tuple[bytes, tuple[int, str, str] | None], attempt)

        result, failure = surviving(name, Changes.NOTHING, together)
        if failure is not None:
            raise own[-1] if own else OSError(*failure)
        return own[-1] if own else tree.unflatten(*tree.unpack(result))

    def _change(self, name: str, place: int, original: Function, *args: object, **kwargs: object) -> object:
        given = [*args, *kwargs.values()][place:][:1]
        if not given or kwargs.get("dir_fd") or (path := _path(given[0])) is None or not self._in_step(path):
            return original(*args, **kwargs)
        return self.once(f"{name}() on a file", lambda: original(*args, **kwargs))

    def _open(self, original: Function, file: object, mode: str = "r", *args: object, **kwargs: Any) -> object:
        real = functools.partial(original, file, mode, *args, **kwargs)
        writes = mode.strip("rbt") != ""
        if not (writes or self._opened) or (path := _path(file)) is None:
            return real()
        if not writes:
            if path in self._opened and self._in_step(path):
                barrier(self.world, "reading a file that the script has written")
            return real()
        if "a" not in mode or path not in self._opened:  # adding to a log needs no meeting, whenever it happens
            if not self._in_step(path):
                return real()
            opened = self.once("open() for writing", real)
            self._opened.add(path)
            if self.world.rank == 0:
                return opened
        return real() if self.world.rank == 0 else real(opener=functools.partial(_scratch, "r" in mode))


def _path(given: object) -> str | None:
    return os.path.abspath(os.fsdecode(given)) if isinstance(given, str | bytes | os.PathLike) else None


def _scratch(copied: bool, path: str, _: int) -> int:
    """A file without a name, for what the other ranks write."""
    with tempfile.TemporaryFile() as file, contextlib.ExitStack() as stack:
        if copied:
            shutil.copyfileobj(stack.enter_context(open(path, "rb")), file)
            file.seek(0)
        return os.dup(file.fileno())
