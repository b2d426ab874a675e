"""The few things that differ between a GPU and a CPU, so that the rest has one code path."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch import Tensor

from swaprt.devices import host
from swaprt.support import private

HEADROOM = 0.1  # of free memory, left for fragmentation, library workspaces and the user's own tensors
LINK_BYTES = 384 << 20  # what an NCCL communicator may take on a GPU, outside torch's allocator

Mark = Any  # a point in a device's work: a time on a CPU, and an event on a GPU


class Device:
    """A CPU. Work is finished when its call returns, so a mark is just the time."""

    asynchronous = False
    link_bytes = 0

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self.generators = [torch.default_generator]
        self._besides: int | None = None  # what the process takes for other things than tensors
        self._peak = 0

    def enter_thread(self) -> None:
        """Call this first in any new thread that will use the device."""

    def mark(self) -> Mark:
        """A point in the device's work, for `seconds` and `wait_for`."""
        return time.perf_counter()

    def seconds(self, start: Mark, end: Mark) -> float:
        return end - start

    def reached(self, mark: Mark) -> bool:
        return True

    def wait_for(self, mark: Mark) -> None:
        """Block the host until the device has reached `mark`."""

    def synchronize(self) -> None:
        """Block the host until the device is idle."""

    def beside_compute(self) -> contextlib.AbstractContextManager[object]:
        """Work issued in this context does not wait for the compute that is already queued."""
        return contextlib.nullcontext()

    def hand_to_compute(self, tensor: Tensor) -> None:
        """Note that compute will use `tensor`, which was allocated in `beside_compute`."""

    def copying(self, after: Mark, out: bool = False) -> contextlib.AbstractContextManager[object]:
        """Copies in this context run beside compute, once that has reached the mark `after`. Each way has a stream.

        The caller keeps their tensors until it, or compute, has waited for them.
        """
        return contextlib.nullcontext()

    def leave_to_copies(self, tensor: Tensor) -> None:
        """Note that `tensor` is dropped although nothing has waited for its copy."""

    def compute_after(self, mark: Mark) -> None:
        """Make later compute wait for a mark that was taken while `copying`."""

    def return_freed_memory(self) -> None:
        """From now on, what tensors free is free for others."""
        host.keep_no_freed_memory()

    def release_cache(self) -> None:
        """Make the memory that torch has cached available to NCCL."""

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

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which is complete once the device has reached a later mark."""
        return self.host_buffer(tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=True)

    def host_buffer(self, size: int) -> Tensor:
        """Bytes on the host that the device can copy to and from without stalling."""
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def large_host_buffer(self, size: int) -> Tensor:
        """The same for one that lasts. It takes exactly so many bytes, and gives them back when it is dropped."""
        return self.host_buffer(size)

    def identity(self) -> str:
        """Equal for the ranks of a host that take their memory from the same device."""
        return "cpu"

    def free_bytes(self) -> int:
        """What the ranks on this device may still allocate, all together."""
        return int(host.free_bytes() * (1 - HEADROOM))

    def used_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def start_counting(self, weights: int) -> None:
        """For `peak_bytes`, once the first model is placed. This rank holds so many bytes of it."""
        if self._besides is None:
            self._besides = max(0, self.used_bytes() - weights)

    def peak_bytes(self) -> int:
        """As a plan counts them. A CPU knows only the moments at which it is asked."""
        if self._besides is not None:
            self._peak = max(self._peak, self.used_bytes() - self._besides)
        return self._peak


class CudaDevice(Device):
    asynchronous = True
    link_bytes = LINK_BYTES

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        torch.cuda.init()
        self.generators.append(torch.cuda.default_generators[device.index])
        self._side, self._copies, self._outgoing = (torch.cuda.Stream(device) for _ in range(3))

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.torch)  # or it would open a context on the first GPU

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.torch))
        return event

    def seconds(self, start: Mark, end: Mark) -> float:
        return start.elapsed_time(end) / 1e3

    def reached(self, mark: Mark) -> bool:
        return mark.query()

    def wait_for(self, mark: Mark) -> None:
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
    def copying(self, after: Mark, out: bool = False) -> Iterator[None]:
        stream = self._outgoing if out else self._copies
        stream.wait_event(after)
        with torch.cuda.stream(stream):
            yield

    def leave_to_copies(self, tensor: Tensor) -> None:
        # Done for every copy, this would keep memory from reuse while the host runs ahead.
        tensor.record_stream(self._copies)

    def compute_after(self, mark: Mark) -> None:
        torch.cuda.current_stream(self.torch).wait_event(mark)

    def return_freed_memory(self) -> None:
        """The caching allocator reuses it."""

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def starting_polite_threads(self) -> Iterator[None]:
        yield  # no thread on the host can interrupt a GPU

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and tensor.layout is torch.strided and not tensor.requires_grad:
            # A copy, since the user may refill theirs
            staged = self._pinned(functools.partial(torch.empty_like, tensor)).copy_(tensor)
            return staged.to(self.torch, non_blocking=True)
        return tensor.to(self.torch)

    def host_buffer(self, size: int) -> Tensor:
        return self._pinned(functools.partial(torch.empty, size, dtype=torch.uint8, device="cpu"))

    def _pinned(self, make: Callable[..., Tensor]) -> Tensor:
        """A host may allow little pinned memory, as WSL2 does. Copies with other memory are slower, and as right."""
        try:
            return make(pin_memory=True)
        except RuntimeError:
            self._forget_error()
            return make()

    def _forget_error(self) -> None:
        """The next launch would report a call that has failed, so let one do that now."""
        with contextlib.suppress(RuntimeError), private.no_torch_function(), private.no_dispatch_modes():
            torch.ones(1, device=self.torch)

    def large_host_buffer(self, size: int) -> Tensor:
        # torch's own allocator would round the size up to a power of two, and keep the memory for ever.
        view, runtime = memoryview(pages := host.huge_pages(size)), torch.cuda.cudart()
        with private.no_torch_function(), private.no_dispatch_modes():
            buffer = torch.frombuffer(view, dtype=torch.uint8)
        if int(runtime.cudaHostRegister(address := buffer.data_ptr(), size, 0)):
            self._forget_error()
            warnings.warn("This host cannot pin the memory that swaprt swaps to, so swapping is slower.", stacklevel=2)
            return buffer

        def unpin(_: object) -> None:
            self.synchronize()
            runtime.cudaHostUnregister(address)

        weakref.finalize(view, unpin, pages).atexit = False
        return buffer

    def identity(self) -> str:
        return str(torch.cuda.get_device_properties(self.torch).uuid)

    def free_bytes(self) -> int:
        self.release_cache()
        return int(torch.cuda.mem_get_info(self.torch)[0] * (1 - HEADROOM))

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self.torch)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self.torch)


def _switch_policy(old: int, new: int) -> bool:
    """Of this thread's scheduling. One that the user has set, or that a sandbox fixes, stays."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == old:
            os.sched_setscheduler(0, new, os.sched_param(0))
            return True
    return False


def open_device(device: torch.device) -> Device:
    return CudaDevice(device) if device.type == "cuda" else Device(device)
