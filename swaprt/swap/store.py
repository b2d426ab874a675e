"""Moves bytes out of the device's memory and back, beside compute.

    out:  the copy stream waits for the producer, and the source is held until the copy is done
    in:   the target is allocated on the compute stream, the copy stream waits for that, compute waits for the copy

An extent of the pinned pool can be reused as soon as it is freed. Whoever used the last copy from it has made compute
wait, and the next copy to it waits for compute. Copies to disk are all on one thread, to the same effect.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.devices.device import Device, Mark
from swaprt.errors import SwapError
from swaprt.support import private
from swaprt.swap.tiers import Disk, Pool

PROBES = 2 << 20, 128 << 20  # the fewest and the most bytes with which bandwidth is measured

Geometry = tuple[Any, ...]  # dtype, offset, shape and strides
Events = list[tuple[str, float, float]]  # for a trace: name, start and end
Copy = Future[None] | Mark  # under way to or from the disk, or the pool


class Origin(NamedTuple):
    """Where a weight's values came from."""

    read: Callable[[], Tensor]
    dtype: torch.dtype
    version: int  # of the weight, while it has them


class Ticket:
    """Bytes in a lower tier. Their place is freed with the ticket."""

    def __init__(self, store: Store, source: Tensor, pooled: bool, offset: int) -> None:
        self.store, self.size, self.pooled, self.offset = store, source.numel(), pooled, offset
        self.source: Tensor | None = source  # until it is safely out
        self.loading: tuple[Tensor, Copy] | None = None
        self.origin: Origin | None = None  # then it has no place of its own

    def abandon(self) -> None:
        """Drop what was fetched early."""
        if self.loading is not None and self.pooled:
            self.store.device.leave_to_copies(self.loading[0])
        self.loading = None

    def __del__(self) -> None:
        self.abandon()
        if self.origin is None:
            self.store.freed.append((self.pooled, self.offset, self.size))  # any thread may get here


class Store:
    def __init__(self, device: Device, folder: Path, window: int) -> None:
        """At most `window` bytes wait to go out, besides the newest ticket's."""
        self.device, self.disk, self.window = device, Disk(folder), window
        self.freed: deque[tuple[bool, int, int]] = deque()
        self.events: Events | None = None  # set it to a list to trace
        self.held = self.most_held = self.leaving_bytes = 0
        self.pool = Pool(device.large_host_buffer)
        self._thread = ThreadPoolExecutor(1, "swaprt-swap", initializer=device.enter_thread)
        self._leaving: deque[tuple[Ticket, Copy]] = deque()

    def reserve(self, wanted: int, allowed: int) -> None:
        """Pinning is slow, so do it now and at once. The pool grows later too, if it must."""
        self.pool.allowed = allowed
        self.pool.grow(wanted - self.pool.size)

    def close(self) -> None:
        self._thread.shutdown()
        self.device.synchronize()
        self._leaving.clear()
        self.disk.close()

    def collect(self) -> int:
        """The bytes that are swapped out."""
        while self.freed:
            pooled, offset, size = self.freed.popleft()
            (self.pool if pooled else self.disk).extents.give(offset, size)
            self.held -= size
        return self.held

    def put(self, source: Tensor, origin: Origin | None = None) -> Ticket:
        """`source` is flat bytes, and must not change until the ticket is used or dropped."""
        self.drain(self.window - source.numel())
        self.collect()
        offset = self.pool.take(source.numel())
        if offset is None and origin is not None:  # its own file is as good as the swap file
            ticket = Ticket(self, source, False, 0)
            ticket.origin, ticket.source = origin, None
            return ticket
        ticket = Ticket(
            self, source, offset is not None, self.disk.extents.take(source.numel()) or 0 if offset is None else offset
        )
        self._leaving.append((ticket, self._copy(ticket, source, out=True)))
        self.held += ticket.size
        self.most_held = max(self.most_held, self.held)
        self.leaving_bytes += ticket.size
        return ticket

    def drain(self, limit: int = 0) -> None:
        """Let go of the sources that are out, and wait until at most `limit` bytes are not.

        If a write failed this raises, once for all that are under way, and their tickets keep their sources.
        """
        failure = None
        while self._leaving:
            ticket, copy = self._leaving[0]
            on_disk = isinstance(copy, Future)
            if failure is None and self.leaving_bytes <= limit:
                if not (copy.done() if on_disk else self.device.reached(copy)):
                    break
            self._leaving.popleft()
            self.leaving_bytes -= ticket.size
            try:
                copy.result() if on_disk else self.device.wait_for(copy)
                ticket.source = None
            except SwapError as error:
                failure = error
        if failure is not None:
            raise failure

    def prefetch(self, ticket: Ticket) -> None:
        if ticket.loading is None:
            if ticket.source is not None:
                ticket.loading = ticket.source, None
            else:
                target = torch.empty(ticket.size, dtype=torch.uint8, device=self.device.torch)
                ticket.loading = target, self._copy(ticket, target, out=False)

    def get(self, ticket: Ticket) -> Tensor:
        """The bytes, ready for the compute stream. The ticket stays good."""
        self.prefetch(ticket)
        assert ticket.loading is not None
        (target, done), ticket.loading = ticket.loading, None
        if isinstance(done, Future):
            if ticket.origin is not None and done.exception():  # its file may have been put back since
                done = self._copy(ticket, target, out=False)
            done.result()
        elif done is not None:
            self.device.compute_after(done)
        return target

    def _copy(self, ticket: Ticket, data: Tensor, out: bool) -> Copy:
        """Start a copy. Returns a `Future` for the disk, and a mark of the device for the pool."""
        ready = self.device.mark()
        if ticket.origin is not None:
            return self._thread.submit(self._from_origin, [data], ticket.origin, ready)
        if not ticket.pooled:
            return self._thread.submit(self._through_disk, [data], ticket.offset, ready, out)
        start, place = time.time(), self.pool.place(ticket.offset, ticket.size)
        with self.device.copying(ready, out):
            place.copy_(data, non_blocking=True) if out else data.copy_(place, non_blocking=True)
            self._note(out, start)
            return self.device.mark()

    def _through_disk(self, holder: list[Tensor], offset: int, ready: Mark, out: bool) -> None:
        data, start = holder.pop(), time.time()  # so that the finished task does not keep it alive
        with private.no_torch_function(), self.device.copying(ready, out):
            staged = data.cpu() if out or data.is_cpu else torch.empty(data.shape, dtype=data.dtype, device="cpu")
            self.disk.transfer(staged, offset, out)
            if staged is not data and not out:
                data.copy_(staged)
        self._note(out, start)

    def _from_origin(self, holder: list[Tensor], origin: Origin, ready: Mark) -> None:
        data, start = holder.pop(), time.time()
        with private.no_torch_function(), self.device.copying(ready):
            data.view(origin.dtype).copy_(origin.read().reshape(-1))
        self._note(False, start)

    def _note(self, out: bool, start: float) -> None:
        if self.events is not None:
            self.events.append(("swap out" if out else "swap in", start, time.time()))

    def bandwidth(self) -> float:
        """Bytes a second, by a round trip. A small one would time a GPU's host, and not its copies."""
        size = min(max(self.window // 2, PROBES[0]), PROBES[1])
        data, times = torch.ones(size, dtype=torch.uint8, device=self.device.torch), []
        self.pool.allowed += 2 * size * bool(self.pool.allowed)  # a full pool must not make this time the disk
        for _ in range(3):
            start = time.perf_counter()
            ticket = self.put(data)
            self.drain()
            self.get(ticket)
            self.device.synchronize()
            times.append(time.perf_counter() - start)
            del ticket
        return 2 * data.numel() / min(times)


def storage_bytes(tensor: Tensor) -> Tensor:
    """All of the storage under `tensor`."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def geometry(tensor: Tensor) -> Geometry:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def view_of(data: Tensor, where: Geometry) -> Tensor:
    """The view with this `geometry` of the storage under `data`."""
    return torch.empty(0, dtype=where[0], device=data.device).set_(data.untyped_storage(), *where[1:])
