"""Which ranks hold each parameter and buffer, and the transaction that changes that.

A move carries a weight with its gradient and optimizer state. Receivers allocate first, and all ranks
agree that this worked before a byte travels. Nothing is freed or replaced until all has arrived.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt import private, tree
from swaprt.checkpoint.source import Source
from swaprt.errors import PlacementError
from swaprt.profiler.recipes import checksum
from swaprt.runtime import layouts
from swaprt.runtime.memory import Memory
from swaprt.runtime.world import World
from swaprt.split import absent
from swaprt.split.anatomy import Anatomy, State
from swaprt.swap.pager import cell_of

Homes = list[frozenset[int]]  # by state: ranks of the job
Parcel = tuple[int, int, str, Any]  # from, to, "state" or "layer", and its index or name


def _fingerprint(tensor: Tensor) -> Any:
    if absent.is_away(tensor) or tensor.is_meta:
        return None
    flat = tensor.detach().reshape(-1) if tensor.layout is torch.strided else tensor.detach().to_dense().reshape(-1)
    return checksum(flat[:: len(flat) // 1024 | 1])


class Residence:
    def __init__(
        self, world: World, anatomy: Anatomy, optimizers: Sequence[Optimizer], source: Source, memory: Memory
    ) -> None:
        self.world, self.anatomy, self.optimizers = world, anatomy, optimizers
        self.source, self.memory = source, memory
        # A copy counts only if it equals the first rank's: the model may have been built before `init`.
        prints = world.transport.exchange([None if source.has(s) else _fingerprint(s.tensor) for s in anatomy.states])
        self.homes: Homes = []
        for copies in zip(*prints, strict=True):
            first = next((copy for copy in copies if copy is not None), None)
            self.homes.append(frozenset(r for r, copy in enumerate(copies) if copy == first and copy is not None))

    def local_parameters(self) -> Iterator[State]:
        return (state for state in self.anatomy.parameters if self.world.rank in self.homes[state.index])

    def contents(self, state: State, tensor: Tensor | None = None) -> Tensor:
        """The values of a state that this rank holds. During a recording, pass its own `tensor`."""
        tensor = state.tensor if tensor is None else tensor
        if (cell := cell_of(tensor)) is not None:
            cell.data.pager.fetch(cell.data, changing=False)
        with private.no_torch_function():
            return tensor.detach()

    def move(self, homes: Homes, layers: Sequence[tuple[int, int, str]] = ()) -> int:
        """Every rank calls this. Returns the bytes moved. `layers` (from, to, name) take their attributes along."""
        parcels: list[Parcel] = [(source, target, "layer", name) for source, target, name in layers]
        for index, (old, new) in enumerate(zip(self.homes, homes, strict=True)):
            parcels += [
                (min(old, key=lambda r: abs(r - rank)), rank, "state", index) for rank in sorted(new - old) if old
            ]
        arrived, size = self._carry(parcels) if parcels else ({}, 0)
        rank, device = self.world.rank, self.world.device.torch
        old_homes, self.homes = self.homes, homes
        for state, ranks in zip(self.anatomy.states, homes, strict=True):
            if rank not in ranks:
                self.memory.release(state.tensor)
                absent.send_away(state.tensor, state.name, " and ".join(map(str, sorted(ranks))), device)
                for optimizer in self.optimizers:
                    optimizer.state.pop(state.tensor, None)

        def take_in() -> None:
            for state in self.memory.admitting([s for s in self.anatomy.states if rank in homes[s.index]]):
                if ("state", state.index) in arrived:
                    self.install(state, *arrived.pop(("state", state.index)))
                elif not old_homes[state.index] or state.tensor.device != device:
                    data, gradient, entries = self._pack_state(state)
                    data = data if old_homes[state.index] else self.source.make(state)
                    entries = [None if any(t.is_meta for t in tree.tensors(entry)) else entry for entry in entries]
                    self.install(state, data, gradient, entries)
                self.world.state.progress += 1
            for (_, name), attributes in arrived.items():
                self.set_attributes(name, attributes)

        self.world.together(take_in)
        return size

    def set_attributes(self, layer: str, attributes: Mapping[tuple[str, str], Any]) -> None:
        for (path, attribute), value in attributes.items():
            slots = vars(self.anatomy.named[layer].get_submodule(path))
            if tree.tensors(value) or repr(slots.get(attribute)) != repr(value):
                slots[attribute] = value

    def _pack_state(self, state: State) -> Any:
        tensor = state.tensor
        return (
            self.contents(state),
            tensor.grad if state.is_parameter else None,
            [o.state.get(tensor) for o in self.optimizers],
        )

    def install(self, state: State, data: Tensor, gradient: Tensor | None, optimizer_states: Sequence[Any]) -> None:
        tensor, device = state.tensor, self.world.device.torch
        self.memory.release(tensor)
        if state.is_parameter and not absent.is_away(tensor):
            tensor.grad = None
        absent.bring_back(tensor, data.to(device))
        if gradient is not None:
            tensor.grad = gradient.to(device)
        for optimizer, entry in zip(self.optimizers, optimizer_states, strict=False):
            optimizer.state.pop(tensor, None)
            if entry is not None:
                # Like torch, leave the step count on the host unless the optimizer's kernels need it.
                counts_on_host = not (optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))
                optimizer.state[tensor] = {
                    key: value if key == "step" and counts_on_host else tree.map_tensors(lambda t: t.to(device), value)
                    for key, value in entry.items()
                }

    def attributes(self, name: str, only: Collection[str] | None = None) -> dict[tuple[str, str], Any]:
        """Counters, flags and caches that a layer keeps outside its buffers."""
        return {
            (path, attribute): value
            for path, module in self.anatomy.named[name].named_modules()
            for attribute, value in vars(module).items()
            if attribute not in private.MODULE_BOOKKEEPING and _is_layer_state(attribute, value)
            if only is None or attribute in only
        }

    def _carry(self, parcels: list[Parcel]) -> tuple[dict[tuple[str, Any], Any], int]:
        world, transport = self.world, self.world.transport
        transport.warm((source, target) for source, target, _, _ in parcels)
        buffers: dict[int, list[Tensor]] = {}

        def describe() -> dict[int, Any]:
            described = {}
            for number, (source, _, kind, key) in enumerate(parcels):
                if source == world.rank:
                    value = self._pack_state(self.anatomy.states[key]) if kind == "state" else self.attributes(key)
                    described[number], buffers[number] = layouts.take_apart(
                        value, str(key if kind == "layer" else self.anatomy.states[key].name)
                    )
            return described

        described = {number: entry for share in world.together(describe) for number, entry in share.items()}

        def allocate() -> None:
            try:
                for number, (_, target, _, _) in enumerate(parcels):
                    if target == world.rank:
                        buffers[number] = [layouts.empty(layout, world.device.torch) for layout in described[number][2]]
            except RuntimeError as error:
                buffers.clear()
                raise PlacementError(
                    f"Rank {world.rank} has no room for the layers, so nothing was moved: {error}"
                ) from None

        world.together(allocate)
        pending: list[tuple[Any, int, Tensor]] = []
        for number, (source, target, _, _) in enumerate(parcels):
            if world.rank in (source, target):
                peer, post = (target, transport.wire.send) if world.rank == source else (source, transport.wire.receive)
                for tensor in buffers[number]:
                    if tensor.numel():
                        flat = layouts.as_bytes(tensor).to(world.device.torch)
                        with transport.blaming(peer):
                            pending.append((post(flat, peer), peer, flat))
        for work, peer, _ in pending:
            transport.wait(work, peer)
            world.state.progress += 1
        arrived = {
            (kind, key): layouts.put_together(
                described[number],
                [
                    layouts.finish(t, layout, world.device)
                    for t, layout in zip(buffers[number], described[number][2], strict=True)
                ],
            )
            for number, (_, target, kind, key) in enumerate(parcels)
            if target == world.rank
        }
        return arrived, sum(layouts.size_of(layout) for entry in described.values() for layout in entry[2])

    def gather(self) -> Mapping[int, Tensor]:
        """Every state on rank 0's CPU, by index. Only one is on a device at a time."""
        world, gathered = self.world, {}
        world.transport.warm((0, min(ranks)) for ranks in self.homes if 0 not in ranks)
        for state, ranks in zip(self.anatomy.states, self.homes, strict=True):
            if world.rank == 0:
                tensor = self.contents(state) if 0 in ranks else world.transport.take(min(ranks))[1][0]
                gathered[state.index] = tensor.to("cpu", copy=0 in ranks)
            elif world.rank == min(ranks):
                world.transport.send(0, None, [self.contents(state)])
            world.state.progress += 1
        world.transport.flush()
        return gathered


def _is_layer_state(attribute: str, value: Any) -> bool:
    if attribute == "training" or (attribute.startswith("_") and isinstance(value, bool)):
        return False  # the mode is set on every rank, and a private flag tends to describe this process
    if not isinstance(value, Tensor | bool | int | float | list | dict | None):
        return False
    leaves, _ = tree.flatten(value, stop=lambda item: type(item) not in (list, tuple, dict))
    keys = list(value) if isinstance(value, dict) else []
    return all(
        (type(leaf) is Tensor and not leaf.requires_grad and not leaf.is_meta)
        or type(leaf) in (bool, int, float, str, type(None))
        for leaf in [*leaves, *keys]
    )
