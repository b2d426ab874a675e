"""Copies of nests of tensors in the host's memory, packed into slabs that can be sent whole and are used again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from swaprt.comm import layouts
from swaprt.comm.layouts import Layout, Outline
from swaprt.devices.device import Device
from swaprt.support import private

SLAB_BYTES = 16 << 20
ALIGNMENT = 64


class Copy(NamedTuple):
    outline: Outline
    places: Sequence[tuple[Tensor, int]]  # of each tensor: a slab, and where in that it starts

    def value(self) -> Any:
        """In new memory on the host."""
        tensors = []
        for given, (slab, start) in zip(self.outline.layouts, self.places, strict=True):
            layout = Layout(*given)
            tensor = layouts.from_bytes(slab[start : start + layouts.size_of(layout)].clone(), layout)
            tensors.append(layouts.as_it_was(tensor, layout))
        return layouts.put_together(self.outline, tensors)


class Pool:
    """New memory costs more than the copy does."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._slabs: dict[int, list[Tensor]] = defaultdict(list)

    def take(self, size: int) -> Tensor:
        """It is the caller's for as long as the result, or a view of it, lives."""
        grain = 1 << max(size.bit_length() - 3, 0)  # so that a tensor that grows leaves few behind
        own = self._slabs[size := max(-(-size // grain) * grain, SLAB_BYTES)]
        if (slab := next((slab for slab in own if private.storage_users(slab) == 1), None)) is None:
            own.append(slab := self._device.host_buffer(size))
        return slab.detach()


class Packer:
    """Its copies are complete once the device has caught up."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._open: Tensor | None = None
        self.slabs: dict[Tensor, int] = {}  # with the bytes of each that are in use

    def copy(self, value: object, name: str) -> Copy:
        outline, tensors = layouts.take_apart(value, name)
        return Copy(outline, [self._place(layouts.as_bytes(tensor)) for tensor in tensors])

    def _place(self, data: Tensor) -> tuple[Tensor, int]:
        slab, size = self._open, len(data)
        if size > SLAB_BYTES:
            slab = self._pool.take(size)
        elif slab is None or self.slabs[slab] + size > SLAB_BYTES:
            slab = self._open = self._pool.take(size)
        start = self.slabs.get(slab, 0)
        slab[start : start + size].copy_(data, non_blocking=True)
        self.slabs[slab] = min(start + -(-size // ALIGNMENT) * ALIGNMENT, len(slab))
        return slab, start
