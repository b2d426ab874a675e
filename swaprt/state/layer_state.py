"""Attributes that calls change, as plain data and tensors, which can go to another rank or into a checkpoint."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.errors import PlacementError
from swaprt.model.absent import Cached, Ghost, is_away
from swaprt.model.anatomy import Anatomy
from swaprt.state.freezing import KIND, Codec, Foreign, Frozen, opaque
from swaprt.state.snapshot import ABSENT, BUFFER, Key, locate, spell, value_of
from swaprt.support import private, tree
from swaprt.support.objects import all_tensors


class Freezer(Codec):
    def __init__(self, anatomy: Anatomy, device: torch.device) -> None:
        super().__init__(anatomy, device)
        self._states = {state.name: state for state in anatomy.states}
        self._names = {id(state.tensor): state.name for state in anatomy.states}
        with private.no_torch_function():
            strided = [s for s in anatomy.states if s.tensor.layout is torch.strided and s.tensor.numel()]
            self._owners = {private.storage_id(state.tensor): state for state in strided}  # by storage
        self._bases: dict[int, tuple[str, Tensor]] = {}  # by storage: those that several of the tensors lie in
        self._thawed: dict[str, Tensor] = {}

    def read(self, keys: Iterable[Key]) -> dict[Key, Frozen]:
        frozen, keys = {}, sorted(keys)
        with private.no_torch_function():
            self._find_bases(keys)
            for key in keys:
                table, name = locate(self._anatomy.named[key[0]], key[1])
                value = table.get(name, ABSENT)
                is_buffer = key[1].startswith(BUFFER) and type(value) is Tensor  # it must not refer to itself
                if any(isinstance(tensor, Cached) for tensor in all_tensors(value)):
                    frozen[key] = opaque(value)  # a cache, of which each rank has its own part
                else:
                    frozen[key] = self._copy_of(value) if is_buffer else self.freeze(value)
        return frozen

    def _find_bases(self, keys: list[Key]) -> None:
        found = defaultdict(list)
        for key in keys:
            for tensor in all_tensors(value_of(self._anatomy.named, key)):
                if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.numel():
                    found[private.storage_id(tensor)].append((key, tensor))
        for storage, sharing in found.items():
            key, base = max(sharing, key=lambda entry: entry[1].numel())
            if len(sharing) > 1 and base.is_contiguous() and all(_window(t, base) for _, t in sharing):
                self._bases[storage] = f"{spell(key)} {len(self._bases)}", base.detach()

    def fingerprints(self, keys: Iterable[Key], of_tensor: Callable[[Tensor], object]) -> dict[Key, int]:
        with private.no_torch_function(), private.no_dispatch_modes():
            described = tree.map_tensors(of_tensor, self.read(keys))
        return {key: zlib.crc32(tree.pack(tree.flatten(value))) for key, value in described.items()}

    def write(self, frozen: Mapping[Key, Frozen], essential: Collection[Key] = ()) -> list[Key]:
        """What cannot be rebuilt here stays as it is and is returned, unless it is `essential`."""
        skipped = []
        for key, value in frozen.items():
            table, name = locate(self._anatomy.named[key[0]], key[1])
            try:
                table[name] = self.thaw(value, table.get(name, ABSENT))
            except Foreign as error:
                if key in essential:
                    raise PlacementError(
                        f"{spell(key)} has changed since the Pipeline was built, and holds {error}, which cannot "
                        "travel. Leave that layer where it is, or set the attribute before you build the Pipeline."
                    ) from None
                skipped.append(key)
            if table.get(name) is ABSENT:
                del table[name]
        return skipped

    def freeze_tensor(self, tensor: Tensor) -> Frozen:
        if type(tensor) is Ghost:
            return opaque(tensor)
        if id(tensor) in self._names:
            return {KIND: "state", "name": self._names[id(tensor)]}
        owner = self._owners.get(private.storage_id(tensor))
        if owner is not None and (window := _window(tensor, owner.tensor)) is not None:
            whole = owner.is_parameter and tensor.numel() == owner.tensor.numel()
            if whole and not any(window[1]):  # it is swapped out
                window = window[0], torch.empty(window[0], device="meta").stride(), 0
            return {KIND: "data", "name": owner.name, "window": window, "tensor": None if whole else tensor.detach()}
        if tensor.is_meta or is_away(tensor):
            return opaque(tensor)
        return self._copy_of(tensor)

    def _copy_of(self, tensor: Tensor) -> Frozen:
        frozen = {KIND: "tensor", "tensor": tensor.detach(), "on_host": tensor.device != self._device}
        if (shared := self._bases.get(private.storage_id(tensor))) is not None:
            frozen |= {"name": shared[0], "tensor": shared[1], "window": _window(tensor, shared[1])}
        return frozen

    def thaw_tensor(self, frozen: Frozen) -> Tensor:
        kind, name = frozen[KIND], frozen.get("name")
        if kind == "tensor":
            made = frozen["tensor"].to("cpu" if frozen["on_host"] else self._device, copy=True)
            return made if name is None else _view(self._thawed.setdefault(name, made), frozen["window"])
        tensor = self._states[name].tensor
        if kind == "data" and not is_away(tensor):
            return _view(tensor.data if isinstance(tensor, nn.Parameter) else tensor, frozen["window"])
        return tensor if frozen.get("tensor") is None else frozen["tensor"].to(self._device)


def _window(view: Tensor, base: Tensor) -> tuple[Any, ...] | None:
    """Where in `base` a tensor of the same storage lies, if it lies within it."""
    if view.layout is not torch.strided or view.dtype is not base.dtype:
        return None
    start = view.storage_offset() - base.storage_offset()
    end = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return (tuple(view.shape), view.stride(), start) if 0 <= start <= end < base.numel() else None


def _view(base: Tensor, window: tuple[Any, ...]) -> Tensor:
    if tuple(map(tuple, window[:2])) == (base.shape, base.stride()):
        return base.detach()
    return base.as_strided(window[0], window[1], base.storage_offset() + window[2])
