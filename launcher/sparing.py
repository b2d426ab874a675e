"""For `swaprt plan`, which runs a script up to its training: no file that exists is changed or removed.

A write to one goes to a scratch copy, which later reads see. A removal does nothing. The script may make new files.
Those that it makes once it has a model whose weights are made up are taken away at the end, or a real run might
use them. Programs that it starts can write to no file, unless they guard them in this way too.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import functools
import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from swaprt.support import patches, whole_files
from swaprt.support.imports import when_imported
from swaprt.support.signatures import Function

_PATCH = "functions that would change files"
_SKIPPED = {os: "remove unlink rmdir truncate chmod chown utime", shutil: "rmtree"}
_NEW_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38  # Linux's, for Landlock
_CHANGING = 1 << 1 | 1 << 4 | 1 << 5  # the rights to write to a file, and to remove a folder or a file


def caches() -> set[str]:
    """The folders in which libraries keep what they can fetch or make again."""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    named = (os.environ.get(name, cache) for name in ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE"))
    return {os.path.abspath(os.path.expanduser(path)) for path in (cache, *named)}


class _Files:
    def __init__(self, scratch: str, made_up: Callable[[], bool]) -> None:
        self.scratch, self._made_up = scratch, made_up
        self._unwatched = {scratch, "/dev", "/proc", *caches()}
        self._free = set(self._unwatched)  # with what the script has made
        self._passing: list[str] = []  # what it has made that must not stay
        self._copies: dict[str, str] = {}
        self._removed: set[str] = set()
        self.as_guarded: Callable[[list[str]], list[str] | None] = lambda _: None  # a command that spares files itself

    def _existed(self, given: Any, follow: bool = True) -> str | None:
        """Its full name, if it is one of the user's."""
        if not isinstance(given, str | bytes | os.PathLike):
            return None
        path = (os.path.realpath if follow else os.path.abspath)(os.fsdecode(given))
        if not self._free.isdisjoint(map(str, (path, *Path(path).parents))):
            return None
        if os.path.lexists(path) or path in self._copies:
            return path
        self._free.add(path)
        return None

    @contextlib.contextmanager
    def _making(self, given: Any, passing: bool = False) -> Iterator[None]:
        named = isinstance(given, str | bytes | os.PathLike) and (passing or self._made_up())
        path = Path(os.path.abspath(os.fsdecode(given))) if named and not os.path.lexists(given) else None
        yield
        if path and os.path.lexists(path) and self._unwatched.isdisjoint(map(str, path.parents)):
            self._passing.append(str(path))

    def clear_away(self, unlink: Function, rmdir: Function) -> None:
        for path in map(Path, reversed(self._passing)):
            if path.is_symlink() or path.is_file():
                unlink(path)
            elif path.is_dir() and not any(path.iterdir()):
                rmdir(path)

    def _copy_of(self, path: str, filled: bool) -> str:
        if path not in self._copies:
            copy = os.path.join(tempfile.mkdtemp(dir=self.scratch), os.path.basename(path))
            if filled and os.path.isfile(path):
                shutil.copyfile(path, copy)
            self._copies[path] = copy
        return self._copies[path]

    def _to_open(self, given: Any, writes: bool, empties: bool) -> Any:
        if writes and (path := self._existed(given)) is not None and not os.path.isdir(path):
            return self._copy_of(path, not empties and path not in self._removed)
        known = self._copies and isinstance(given, str | bytes | os.PathLike)
        return self._copies.get(os.path.realpath(os.fsdecode(given)), given) if known else given

    def open(self, original: Function, file: Any, mode: str = "r", *args: object, **options: object) -> object:
        with self._making(file if (writes := mode.strip("rbt") != "") else None):
            return original(self._to_open(file, writes, "w" in mode), mode, *args, **options)

    def os_open(self, original: Function, path: Any, flags: int, *args: object, **options: object) -> object:
        writes, empties = bool(flags & (os.O_WRONLY | os.O_RDWR)), bool(flags & os.O_TRUNC)
        if options.get("dir_fd"):
            return original(path, flags, *args, **options)
        with self._making(path if writes else None):
            return original(self._to_open(path, writes, empties), flags, *args, **options)

    def save(self, original: Function, owner: object, path: Any, *args: object, **options: object) -> object:
        """For a method that writes a file from native code."""
        with self._making(path):
            return original(owner, self._to_open(path, True, True), *args, **options)

    def link(self, original: Function, src: Any, dst: Any, *args: object, **options: object) -> object:
        with self._making(dst):
            return None if self._existed(dst, follow=False) in self._removed else original(src, dst, *args, **options)

    def connect(self, original: Function, database: Any, *args: object, **options: object) -> object:
        return original(self._to_open(database, True, False), *args, **options)

    def into_a_folder(self, original: Function, owner: object, save_directory: Any, *args: Any, **options: Any) -> Any:
        """For a method that writes from native code."""
        folder = tempfile.mkdtemp(dir=self.scratch) if self._existed(save_directory) else save_directory
        return original(owner, folder, *args, **options)

    def skip(self, original: Function, path: Any, *args: object, **options: object) -> object:
        if options.get("dir_fd") or (own := self._existed(path, follow=False)) is None:
            return original(path, *args, **options)
        self._removed.add(own)
        return None

    def mkdir(self, original: Function, path: Any, *args: object, **options: object) -> object:
        own = self._existed(path, follow=False)
        gone = own is not None and not self._removed.isdisjoint(map(str, (own, *Path(own).parents)))
        with self._making(path):
            return None if gone else original(path, *args, **options)

    def rename(self, original: Function, src: Any, dst: Any, **options: object) -> None:
        old, replaced = self._existed(src, follow=False), self._existed(dst, follow=False)
        if old is not None:
            self._removed.add(old)
            if os.path.isfile(old):
                self._copies[os.path.realpath(os.fsdecode(dst))] = self._copies.get(old) or self._copy_of(old, True)
            elif not os.path.lexists(dst):
                with self._making(dst, passing=True):
                    os.symlink(old, dst)
                self._free.discard(os.path.abspath(os.fsdecode(dst)))
        elif replaced is not None:
            shutil.move(src, self._copy_of(replaced, False))
        else:
            with self._making(dst):
                original(src, dst, **options)

    def publish(self, new: str, path: str) -> None:
        if self._made_up():
            shutil.move(new, self._copy_of(path, False))
            self._free.discard(path)
        else:
            os.replace(new, path)


def _forbid_writes() -> None:
    """In a new process, by Landlock. A kernel without that answers with an error, and nothing changes."""
    system, rights = ctypes.CDLL(None), ctypes.c_uint64(_CHANGING)
    rules = system.syscall(_NEW_RULESET, ctypes.byref(rights), 8, 0)
    for folder in filter(os.path.isdir, ("/dev", *caches())):
        system.syscall(_ADD_RULE, rules, 1, (ctypes.c_uint64 * 2)(_CHANGING, os.open(folder, os.O_PATH)), 0)
    system.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    system.syscall(_RESTRICT_SELF, rules, 0)


def _start(files: _Files, original: Function, process: object, args: Any, *more: object, **options: object) -> object:
    is_a_list = isinstance(args, list | tuple) and args and not more and not options.get("shell")
    if is_a_list and (guarded := files.as_guarded(list(map(os.fsdecode, args)))) is not None:
        return original(process, guarded, **options)
    return original(process, args, *more, **options | {"preexec_fn": _forbid_writes})


@contextlib.contextmanager
def what_exists(made_up: Callable[[], bool]) -> Iterator[_Files]:
    """The patches stay, for what the script does as the process ends."""
    with tempfile.TemporaryDirectory(prefix="swaprt-plan-") as scratch:
        files, patch = _Files(os.path.realpath(scratch), made_up), functools.partial(patches.method, _PATCH)
        clear_away = functools.partial(files.clear_away, os.unlink, os.rmdir)
        for owner, names in _SKIPPED.items():
            for name in names.split():
                patch(owner, files.skip, name)
        for owner in (builtins, io):
            patch(owner, files.open, "open")
        patch(os, files.os_open, "open")
        patch(os, files.mkdir, "mkdir")
        for name in ("symlink", "link"):
            patch(os, files.link, name)
        for name in ("rename", "replace"):
            patch(os, files.rename, name)
        patch(subprocess.Popen, functools.partial(_start, files), "__init__")
        patch(os, lambda _, command: subprocess.call(command, shell=True) << 8, "system")
        when_imported("sqlite3", lambda module: patch(module, files.connect, "connect"))
        when_imported(
            "transformers.tokenization_utils_base",
            lambda module: patch(module.PreTrainedTokenizerBase, files.into_a_folder, "save_pretrained"),
        )
        when_imported("tokenizers", lambda module: patch(module.Tokenizer, files.save, "save"))
        whole_files.install()
        whole_files.publish = files.publish
        try:
            yield files
        finally:
            clear_away()
