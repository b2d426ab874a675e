"""Carries nests of tensors between ranks. Receivers allocate first, and all agree on that before a byte travels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.comm import layouts
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.errors import PlacementError


class Parcel(NamedTuple):
    source: int
    target: int
    name: str  # of a weight or a layer


def carry(world: World, parcels: Sequence[Parcel], pack: Callable[[Parcel], object]) -> tuple[dict[Parcel, Any], int]:
    """Every rank calls this. Returns what arrived here, and the bytes that all ranks moved. It changes nothing."""
    if not parcels:
        return {}, 0
    transport, device = world.transport, world.device
    buffers: dict[Parcel, list[Tensor]] = {}

    def describe() -> dict[int, Outline]:
        own = {}
        for number, parcel in enumerate(parcels):
            if parcel.source == world.rank:
                own[number], buffers[parcel] = layouts.take_apart(pack(parcel), parcel.name)
        return own

    shares = world.gather("describing the layers that move", dict[int, Outline], describe)
    outlines = {parcels[number]: outline for share in shares for number, outline in share.items()}
    sizes = Counter[tuple[int, int]]()
    for parcel, outline in outlines.items():
        sizes[parcel.source, parcel.target] += sum(map(layouts.size_of, outline.layouts))
    transport.warm(pair for pair, size in sizes.items() if size >= device.link_bytes)  # or it is not worth its memory
    arriving = [parcel for parcel in parcels if parcel.target == world.rank]

    flat: dict[Parcel, list[Tensor]] = {}  # as they go over the wire
    arrived = {}
    gate = torch.empty(0)  # for what lies on the host, of which the device may not have room for more at once

    def allocate() -> None:
        nonlocal gate
        try:
            for parcel in arriving:
                buffers[parcel] = [layouts.empty(layout, device.torch) for layout in outlines[parcel].layouts]
            for parcel in filter(buffers.__contains__, parcels):
                flat[parcel] = [layouts.as_bytes(t) for t in buffers[parcel] if t.numel()]
            away = [t.numel() for own in flat.values() for t in own if t.device != device.torch]
            gate = torch.empty(max(away, default=0), dtype=torch.uint8, device=device.torch)
        except RuntimeError as error:
            raise PlacementError(
                f"Rank {world.rank} has no room for the layers, so nothing was moved: {error}"
            ) from None

    def unpack() -> None:
        for parcel in arriving:
            pairs = zip(buffers[parcel], outlines[parcel].layouts, strict=True)
            arrived[parcel] = layouts.put_together(outlines[parcel], [layouts.finish(*pair, device) for pair in pairs])

    try:
        world.together("making room for layers", allocate)
        _transfer(world, flat, gate)
        world.together("unpacking layers", unpack)
    finally:  # a traceback would keep them
        buffers.clear()
        flat.clear()
        gate = torch.empty(0)
    return arrived, sizes.total()


def _transfer(world: World, flat: Mapping[Parcel, list[Tensor]], gate: Tensor) -> None:
    transport, pending = world.transport, []
    for parcel, tensors in flat.items():
        sending = parcel.source == world.rank
        peer, post = (parcel.target, transport.wire.send) if sending else (parcel.source, transport.wire.receive)
        if transport.is_linked(peer):
            for tensor in tensors:
                with transport.blaming(peer):
                    if tensor.device == gate.device:
                        pending.append((post(tensor, peer), peer))
                    else:
                        transport.wait(post(gate[: len(tensor)].copy_(tensor), peer), peer)
                        world.state.progress += 1
        elif sending:
            transport.send(peer, parcel.name, tensors=tensors)
        else:
            for tensor, values in zip(tensors, transport.take(peer, parcel.name).tensors, strict=True):
                tensor.copy_(values)
    for work, peer in pending:
        transport.wait(work, peer)
        world.state.progress += 1
    transport.flush()
