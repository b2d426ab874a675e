"""The host's memory: how much of it this process may take, and giving back what it has freed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

OWN_GROUPS, GROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_MMAP_THRESHOLD = -3
_STRIPE = 64 << 20
PINNABLE = 0.8  # of free memory, for what GPUs swap. Pinned memory cannot be reclaimed, and saves need room too.

# By controller (none in version 2): the file with the limit, and the entries of memory.stat that cannot be reclaimed.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_bytes() -> int:
    """Available memory, within the limits of a container or a Slurm job."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """A limit may be on this process's group or on any group around it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, counted = _CGROUP_FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = GROUP_ROOT / controller / group
            with contextlib.suppress(OSError, ValueError):  # a group that is not mounted here, or a limit of "max"
                limit = int((folder / limit_file).read_text())
                usage = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit - sum(int(usage.get(key, 0)) for key in counted)


def huge_pages(size: int) -> mmap.mmap:
    """Zeros that are in memory already. A forked process, such as a data loader's, gets no copy of them."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        threads.map(lambda at: ctypes.memset(start + at, 0, min(_STRIPE, size - at)), range(0, size, _STRIPE))
    return pages


def keep_no_freed_memory() -> None:
    """From now on, freed tensors go back to the system. glibc would keep those of up to 32 MiB."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 18)


def return_freed_memory() -> None:
    """Give the system what glibc has kept so far."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def no_full_collections() -> Iterator[None]:
    """With the training libraries loaded, each takes a quarter of a second. Young garbage is still collected."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def no_collections() -> Iterator[None]:
    """For work that makes many small objects, and would have Python's collector walk the whole heap time and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
