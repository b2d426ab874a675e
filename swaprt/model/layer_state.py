"""Attributes that calls change, as plain data and tensors, so that they can move to another rank or into a checkpoint.

Lists, tuples and plain values stay what they are. Anything else becomes a dict with a `KIND`. The receiver has the same
model, so it updates its own containers and objects in place. What has no contents that swaprt can read, such as a
function, must be there already.
"""

from __future__ import annotations

import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swaprt import private, tree
from swaprt.errors import PlacementError, SplitError
from swaprt.model import contents
from swaprt.model.absent import Ghost, is_away
from swaprt.model.anatomy import Anatomy
from swaprt.model.snapshot import ABSENT, BUFFER, Key, locate, spell, value_of
from swaprt.objects import all_tensors

KIND = "swaprt kind"
Frozen = Any


class _Foreign(Exception):
    """The receiver neither has such a value nor can make one."""


def _describe(value: object) -> str:
    return getattr(value, "__qualname__", type(value).__name__)


class Freezer:
    def __init__(self, anatomy: Anatomy, device: torch.device) -> None:
        self._anatomy, self._device = anatomy, device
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
                frozen[key] = self._copy_of(value) if is_buffer else self._freeze(value, ())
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
                table[name] = self._thaw(value, table.get(name, ABSENT))
            except _Foreign as error:
                if key in essential:
                    raise PlacementError(
                        f"{spell(key)} has changed since the Pipeline was built, and holds {error}, which cannot "
                        "travel. Leave that layer where it is, or set the attribute before you build the Pipeline."
                    ) from None
                skipped.append(key)
            if table.get(name) is ABSENT:
                del table[name]
        return skipped

    def _freeze(self, value: Any, around: tuple[int, ...]) -> Frozen:
        if type(value) in contents.SCALARS or (type(value) is np.ndarray and tree.is_plain(value)):
            return value
        if value is ABSENT:
            return {KIND: "absent"}
        if isinstance(value, Tensor) and type(value) is not Ghost:
            return self._freeze_tensor(value)
        if tree.is_plain(value):
            return {KIND: "plain", "packed": tree.pack(value)}
        if isinstance(value, nn.Module) and id(value) in self._anatomy.names:
            return {KIND: "module", "name": self._anatomy.names[id(value)]}
        is_container = isinstance(value, (tuple, *contents.CONTAINERS, *contents.GENERATORS))
        has_contents = is_container or hasattr(value, "__dict__") or contents.slot_names(value)
        too_far = id(value) in around or len(around) > 2 * contents.DEPTH
        if not has_contents or too_far or contents.is_opaque(value) or type(value) is Ghost:
            return {KIND: "opaque", "name": _describe(value)}
        around = *around, id(value)
        if type(value) in (list, tuple):
            return type(value)(self._freeze(item, around) for item in value)
        items: Any = []
        if isinstance(value, contents.GENERATORS):
            items = [contents.get_random_state(value)]
        elif isinstance(value, dict):
            items = list(dict.items(value))
        elif is_container:
            items = list(value)
        names = [*getattr(value, "__dict__", ()), *(n for n in contents.slot_names(value) if hasattr(value, n))]
        names += ["default_factory"] * isinstance(value, defaultdict)
        return {
            KIND: "object",
            "name": tree.class_name(type(value)),
            "items": self._freeze(items, around),
            "attributes": [(name, self._freeze(object.__getattribute__(value, name), around)) for name in names],
            "limit": value.maxlen if isinstance(value, deque) else None,
        }

    def _freeze_tensor(self, tensor: Tensor) -> Frozen:
        if id(tensor) in self._names:
            return {KIND: "state", "name": self._names[id(tensor)]}
        owner = self._owners.get(private.storage_id(tensor))
        if owner is not None and (window := _window(tensor, owner.tensor)) is not None:
            whole = owner.is_parameter and tensor.numel() == owner.tensor.numel()
            return {KIND: "data", "name": owner.name, "window": window, "tensor": None if whole else tensor.detach()}
        if tensor.is_meta or is_away(tensor):
            return {KIND: "opaque", "name": _describe(tensor)}
        return self._copy_of(tensor)

    def _copy_of(self, tensor: Tensor) -> Frozen:
        frozen = {KIND: "tensor", "tensor": tensor.detach(), "on_host": tensor.device != self._device}
        if (shared := self._bases.get(private.storage_id(tensor))) is not None:
            frozen |= {"name": shared[0], "tensor": shared[1], "window": _window(tensor, shared[1])}
        return frozen

    def _thaw(self, frozen: Frozen, own: Any) -> Any:
        """`own` is what the receiver has in that place."""
        if isinstance(frozen, Tensor):
            return frozen.to(self._device)  # format 1
        if type(frozen) in (list, tuple):
            alike = type(own) is type(frozen) and len(own) == len(frozen)
            items = [self._thaw(item, own[i] if alike else ABSENT) for i, item in enumerate(frozen)]
            if type(own) is type(frozen) is list:
                own[:] = items
                return own
            return type(frozen)(items)
        if type(frozen) is not dict:
            return frozen
        kind, name = frozen.get(KIND), frozen.get("name")
        if kind is None:  # format 1
            return {key: self._thaw(item, ABSENT) for key, item in frozen.items()}
        if kind == "absent":
            return ABSENT
        if kind == "plain":
            return tree.unpack(frozen["packed"])
        if kind == "tensor":
            made = frozen["tensor"].to("cpu" if frozen["on_host"] else self._device, copy=True)
            return made if name is None else _view(self._thawed.setdefault(name, made), frozen["window"])
        if kind == "module":
            return self._anatomy.named[frozen["name"]]
        if kind in ("state", "data"):
            tensor = self._states[frozen["name"]].tensor
            if kind == "data" and not is_away(tensor):
                return _view(tensor.data if isinstance(tensor, nn.Parameter) else tensor, frozen["window"])
            return tensor if frozen.get("tensor") is None else frozen["tensor"].to(self._device)
        if kind == "opaque":
            if own is ABSENT or _describe(own) != name:
                raise _Foreign(f"a {name}")
            return own
        return self._thaw_object(frozen, own)

    def _thaw_object(self, frozen: Frozen, own: Any) -> Any:
        try:
            # A script's classes are in another module once it is imported.
            cls = (
                type(own)
                if type(own).__qualname__ == frozen["name"].partition(":")[2]
                else tree.find_class(frozen["name"])
            )
        except SplitError:
            raise _Foreign(f"a {frozen['name']}") from None
        if issubclass(cls, tuple):
            items = self._thaw(tuple(frozen["items"]), tuple(own) if type(own) is cls else ABSENT)
            return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
        if type(own) is not cls:
            own = _blank(cls, frozen["limit"])
        if isinstance(own, contents.GENERATORS):
            contents.set_random_state(own, self._thaw(frozen["items"], ABSENT)[0])
        elif isinstance(own, dict):
            pairs = [(self._thaw(key, ABSENT), item) for key, item in frozen["items"]]
            contents.refill(own, {key: self._thaw(item, dict.get(own, key, ABSENT)) for key, item in pairs})
        elif isinstance(own, contents.CONTAINERS):
            contents.refill(own, self._thaw(frozen["items"], list(own)))
        for name in getattr(own, "__dict__", {}).keys() - {name for name, _ in frozen["attributes"]}:
            del vars(own)[name]
        for name, item in frozen["attributes"]:
            object.__setattr__(own, name, self._thaw(item, getattr(own, name, ABSENT)))
        return own


def _blank(cls: Any, limit: int | None) -> Any:
    """No constructor of the user's runs, and nothing is made that would act when it is freed."""
    if cls is deque:
        return deque(maxlen=limit)
    if cls in (torch.Generator, np.random.RandomState):
        return cls()
    try:
        if not hasattr(cls, "__del__") and cls is not np.random.Generator:
            return cls.__new__(cls)
    except TypeError:
        pass
    raise _Foreign(f"a {cls.__name__}")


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
