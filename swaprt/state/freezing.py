"""Python values as plain data, which another rank can turn into values again. Subclasses say how tensors travel.

Lists, tuples and plain values stay what they are. Anything else becomes a dict with a `KIND`. The receiver has the same
model, so it updates its own containers and objects in place. What has no contents that swaprt can read, such as a
function, must be there already.
"""

from __future__ import annotations

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swaprt.errors import SplitError
from swaprt.model.anatomy import Anatomy
from swaprt.state import contents
from swaprt.state.snapshot import ABSENT
from swaprt.support import tree

KIND = "swaprt kind"
Frozen = Any


class Foreign(Exception):
    """The receiver neither has such a value nor can make one."""


def _describe(value: object) -> str:
    return getattr(value, "__qualname__", type(value).__name__)


def opaque(value: object) -> Frozen:
    return {KIND: "opaque", "name": _describe(value)}


class Codec:
    def __init__(self, anatomy: Anatomy, device: torch.device) -> None:
        self._anatomy, self._device = anatomy, device

    def freeze_tensor(self, tensor: Tensor) -> Frozen:
        raise NotImplementedError

    def thaw_tensor(self, frozen: Frozen) -> Tensor:
        raise NotImplementedError

    def freeze(self, value: Any, around: tuple[int, ...] = ()) -> Frozen:
        if type(value) in contents.SCALARS or (type(value) is np.ndarray and tree.is_plain(value)):
            return value
        if value is ABSENT:
            return {KIND: "absent"}
        if isinstance(value, Tensor):
            return self.freeze_tensor(value)
        if tree.is_plain(value):
            return {KIND: "plain", "packed": tree.pack(value)}
        if isinstance(value, nn.Module) and id(value) in self._anatomy.names:
            return {KIND: "module", "name": self._anatomy.names[id(value)]}
        is_container = isinstance(value, (tuple, *contents.CONTAINERS, *contents.GENERATORS))
        has_contents = is_container or hasattr(value, "__dict__") or contents.slot_names(value)
        too_far = id(value) in around or len(around) > 2 * contents.DEPTH
        if not has_contents or too_far or contents.is_opaque(value):
            return opaque(value)
        around = *around, id(value)
        if type(value) in (list, tuple):
            return type(value)(self.freeze(item, around) for item in value)
        items: list[Frozen] = []
        if isinstance(value, contents.GENERATORS):
            items = [self.freeze(contents.get_random_state(value))]
        elif isinstance(value, dict):
            items = [(self.freeze(key, around), self.freeze(item, around)) for key, item in dict.items(value)]
        elif is_container:
            items = [self.freeze(item, around) for item in value]
        names = [*getattr(value, "__dict__", ()), *(n for n in contents.slot_names(value) if hasattr(value, n))]
        names += ["default_factory"] * isinstance(value, defaultdict)
        return {
            KIND: "object",
            "name": tree.class_name(type(value)),
            "items": items,
            "attributes": [(name, self.freeze(object.__getattribute__(value, name), around)) for name in names],
            "limit": value.maxlen if isinstance(value, deque) else None,
        }

    def thaw(self, frozen: Frozen, own: Any = ABSENT) -> Any:
        """`own` is what the receiver has in that place."""
        if isinstance(frozen, Tensor):
            return frozen.to(self._device)  # format 1
        if type(frozen) in (list, tuple):
            alike = type(own) is type(frozen) and len(own) == len(frozen)
            items = [self.thaw(item, own[i] if alike else ABSENT) for i, item in enumerate(frozen)]
            if type(own) is type(frozen) is list:
                own[:] = items
                return own
            return type(frozen)(items)
        if type(frozen) is not dict:
            return frozen
        kind, name = frozen.get(KIND), frozen.get("name")
        if kind is None:  # format 1
            return {key: self.thaw(item, ABSENT) for key, item in frozen.items()}
        if kind == "absent":
            return ABSENT
        if kind == "plain":
            return tree.unpack(frozen["packed"])
        if kind == "module":
            return self._anatomy.named[frozen["name"]]
        if kind == "opaque":
            if own is ABSENT or _describe(own) != name:
                raise Foreign(f"a {name}")
            return own
        return self._thaw_object(frozen, own) if kind == "object" else self.thaw_tensor(frozen)

    def _thaw_object(self, frozen: Frozen, own: Any) -> Any:
        try:
            # A script's classes are in another module once it is imported.
            cls = (
                type(own)
                if type(own).__qualname__ == frozen["name"].partition(":")[2]
                else tree.find_class(frozen["name"])
            )
        except SplitError:
            raise Foreign(f"a {frozen['name']}") from None
        if issubclass(cls, tuple):
            items = self.thaw(tuple(frozen["items"]), tuple(own) if type(own) is cls else ABSENT)
            return tuple.__new__(cls, items) if hasattr(cls, "_fields") else cls(items)
        if type(own) is not cls:
            own = _blank(cls, frozen["limit"])
        if isinstance(own, contents.GENERATORS):
            contents.set_random_state(own, self.thaw(frozen["items"], ABSENT)[0])
        elif isinstance(own, dict):
            pairs = [(self.thaw(key, ABSENT), item) for key, item in frozen["items"]]
            contents.refill(own, {key: self.thaw(item, held_or_default(own, key)) for key, item in pairs})
        elif isinstance(own, contents.CONTAINERS):
            contents.refill(own, self.thaw(frozen["items"], list(own)))
        for name in getattr(own, "__dict__", {}).keys() - {name for name, _ in frozen["attributes"]}:
            del vars(own)[name]
        for name, item in frozen["attributes"]:
            object.__setattr__(own, name, self.thaw(item, getattr(own, name, ABSENT)))
        return own


def held_or_default(table: dict[Any, Any], key: object) -> object:
    """What a `defaultdict` would make has the functions that cannot travel, such as its own factory."""
    if key not in table and isinstance(table, defaultdict) and table.default_factory is not None:
        return table.default_factory()
    return dict.get(table, key, ABSENT)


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
    raise Foreign(f"a {cls.__name__}")
