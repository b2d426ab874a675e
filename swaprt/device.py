"""The few things that differ between a GPU and a CPU, so that the rest has one code path."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

_MMAP_THRESHOLD = -3
HEADROOM = 0.1  # of free memory, left for fragmentation, library workspaces and the user's own tensors


class Device:
    """A CPU. Work is finished when its call returns, so a mark is just the time."""

    asynchronous = False

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self.generators = [torch.default_generator]

    def enter_thread(self) -> None:
        """Call this first in any new thread that will use the device."""

    def mark(self) -> Any:
        """A point in the device's work, for `seconds` and `wait_for`."""
        return time.perf_counter()

    def seconds(self, start: Any, end: Any) -> float:
        return end - start

    def reached(self, mark: Any) -> bool:
        return True

    def wait_for(self, mark: Any) -> None:
        """Block the host until the device has reached `mark`."""

    def synchronize(self) -> None:
        """Block the host until the device is idle."""

    def beside_compute(self) -> contextlib.AbstractContextManager[Any]:
        """Work issued in this context does not wait for the compute that is already queued."""
        return contextlib.nullcontext()

    def hand_to_compute(self, tensor: Tensor) -> None:
        """Note that compute will use `tensor`, which was allocated in `beside_compute`."""

    def copying(self, after: Any) -> contextlib.AbstractContextManager[Any]:
        """Copies in this context run beside compute, once that has reached the mark `after`.

        The caller keeps their tensors until it, or compute, has waited for them.
        """
        return contextlib.nullcontext()

    def leave_to_copies(self, tensor: Tensor) -> None:
        """Note that `tensor` is dropped although nothing has waited for its copy."""

    def compute_after(self, mark: Any) -> None:
        """Make later compute wait for a mark that was taken while `copying`."""

    def return_freed_memory(self) -> None:
        """From now on, freed tensors go back to the system. glibc would keep those of up to 32 MiB."""
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 18)

    @contextlib.contextmanager
    def starting_polite_threads(self) -> Iterator[None]:
        """Threads that start in this context take a free core or wait their turn, and never interrupt compute.

        Otherwise each notice of a transfer wakes a thread of gloo's, which takes the core from the sender.
        """
        changed = _switch_policy(os.SCHED_OTHER, os.SCHED_BATCH)  # a new thread inherits its creator's
        try:
            yield
        finally:
            if changed:
                _switch_policy(os.SCHED_BATCH, os.SCHED_OTHER)

    def upload(self, tensor: Tensor) -> Tensor:
        """`tensor` on this device, without stalling the host."""
        return tensor.to(self.torch)

    def host_buffer(self, size: int) -> Tensor:
        """Bytes on the host that the device can copy to and from without stalling."""
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def free_bytes(self, sharing: int) -> int:
        """What this rank may allocate, given that `sharing` ranks run on its host."""
        return int(host_free_bytes() * (1 - HEADROOM)) // sharing

    def used_bytes(self) -> int:
        return psutil.Process().memory_info().rss


class CudaDevice(Device):
    asynchronous = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()
        self.generators.append(torch.cuda.default_generators[device.index])
        self._side, self._copies = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.torch)  # or it would open a context on the first GPU

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.torch))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1e3

    def reached(self, mark: Any) -> bool:
        return mark.query()

    def wait_for(self, mark: Any) -> None:
        mark.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    @contextlib.contextmanager
    def beside_compute(self) -> Iterator[None]:
        with torch.cuda.stream(self._side):
            yield

    def hand_to_compute(self, tensor: Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self.torch))

    @contextlib.contextmanager
    def copying(self, after: Any) -> Iterator[None]:
        self._copies.wait_event(after)
        with torch.cuda.stream(self._copies):
            yield

    def leave_to_copies(self, tensor: Tensor) -> None:
        # Done for every copy, this would keep memory from reuse while the host runs ahead.
        tensor.record_stream(self._copies)

    def compute_after(self, mark: Any) -> None:
        torch.cuda.current_stream(self.torch).wait_event(mark)

    def return_freed_memory(self) -> None:
        """The caching allocator reuses it."""

    @contextlib.contextmanager
    def starting_polite_threads(self) -> Iterator[None]:
        yield  # no thread on the host can interrupt a GPU

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad:
            staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)  # the user may refill a pinned one
            return staged.to(self.torch, non_blocking=True)
        return tensor.to(self.torch)

    def host_buffer(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def free_bytes(self, sharing: int) -> int:
        free, _ = torch.cuda.mem_get_info(self.torch)
        cached = torch.cuda.memory_reserved(self.torch) - torch.cuda.memory_allocated(self.torch)
        return int((free + cached) * (1 - HEADROOM))

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.torch)


def _switch_policy(old: int, new: int) -> bool:
    """Of this thread's scheduling. One that the user has set, or that a sandbox fixes, stays."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
            return True
    return False


def open_device(device: torch.device) -> Device:
    return CudaDevice(device) if device.type == "cuda" else Device(device)


def host_free_bytes() -> int:
    """Available host memory, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no cgroup, or a limit of "max"
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]))
    return free
