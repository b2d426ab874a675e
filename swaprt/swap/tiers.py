"""Where swapped bytes go: a pinned pool on the host for a GPU, and a file on disk."""

from __future__ import annotations

import bisect
import ctypes
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import psutil
from torch import Tensor

from swaprt.errors import SwapError

PAGE = 4096
BLOCK = 1 << 50


class Extents:
    """First-fit allocation in a range. Freed neighbours merge, so steady use stays at its peak size."""

    def __init__(self, size: int) -> None:
        self._free = [(0, size)]

    def take(self, size: int) -> int | None:
        size = -(-size // PAGE) * PAGE
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] * (end - start > size)
                return start
        return None

    def give(self, start: int, size: int) -> None:
        end = start + -(-size // PAGE) * PAGE
        first = last = bisect.bisect(self._free, (start, end))
        if last < len(self._free) and self._free[last][0] == end:
            end, last = self._free[last][1], last + 1
        if first and self._free[first - 1][1] == start:
            start, first = self._free[first - 1][0], first - 1
        self._free[first:last] = [(start, end)]


class Pool:
    """Pinned memory, in blocks that are added as they are needed. Their offsets lie `BLOCK` apart."""

    def __init__(self, allocate: Callable[[int], Tensor]) -> None:
        self.extents, self.size, self.allowed = Extents(0), 0, 0
        self._allocate = allocate
        self._blocks: list[Tensor] = []

    def grow(self, size: int) -> None:
        """By so many bytes, or as many as are allowed."""
        if (size := min(size + -size % PAGE, (self.allowed - self.size) // PAGE * PAGE)) > 0:
            self._blocks.append(self._allocate(size))
            self.extents.give(len(self._blocks) * BLOCK, size)
            self.size += size

    def take(self, size: int) -> int | None:
        if (offset := self.extents.take(size)) is None and self.size + size <= self.allowed:
            self.grow(max(size, self.size // 8))
            return self.extents.take(size)
        return offset

    def place(self, offset: int, size: int) -> Tensor:
        number, start = divmod(offset, BLOCK)
        return self._blocks[number - 1][start : start + size]


def _in_memory(folder: Path) -> bool:
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(m.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype in ("tmpfs", "ramfs")


def choose_folder(given: str | os.PathLike[str] | None) -> Path:
    """A folder that is known to take a file."""
    usual = [path for path in (Path(tempfile.gettempdir()), Path("/var/tmp")) if os.access(path, os.W_OK)]
    folder = Path(given).expanduser() if given else next((path for path in usual if not _in_memory(path)), usual[0])
    Disk(folder).close()
    if _in_memory(folder):
        warnings.warn(
            f"The swap folder {folder} is in memory, so swapping to it frees none. Set swap_dir to a disk.",
            stacklevel=2,
        )
    return folder


class Disk:
    """One file with no name: nobody else can open it, and it is gone with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.extents = folder, Extents(1 << 60)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> SwapError:
        return SwapError(
            f"Cannot swap to {self.folder}: {error.strerror}. Nothing was lost. Free some space, set swap_dir to a "
            "writable folder with more, or raise memory_budget."
        )

    def transfer(self, data: Tensor, offset: int, write: bool) -> None:
        """`data` is bytes on the host."""
        view = memoryview((ctypes.c_char * data.numel()).from_address(data.data_ptr()))
        try:
            while len(view):
                done = (os.pwritev if write else os.preadv)(self._file.fileno(), [view], offset)
                if not done:
                    raise OSError(0, "the file is shorter than what was written to it")
                view, offset = view[done:], offset + done
        except OSError as error:
            raise self._failure(error) from None

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
