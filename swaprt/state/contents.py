"""All that can be reached from a Python value, as it is now: so that a change can be seen, and undone."""

from __future__ import annotations

import functools
import itertools
import operator
import random
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swaprt.model.absent import Ghost, is_away
from swaprt.support import private, tree
from swaprt.support.opaque import is_opaque

DEPTH = 4  # containers and objects within each other
LONG = 256  # of a longer container, only the items' identities count
SAMPLED = 1024  # elements of a tensor, in which a write through `.data` is looked for
SCALARS = frozenset([type(None), bool, int, float, str, bytes])
CONTAINERS = dict, list, set, deque
GENERATORS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


def slot_names(value: object) -> list[str]:
    return slots_of(type(value))


def slots_of(kind: type) -> list[str]:
    own = (name for cls in kind.__mro__ if "__slots__" in vars(cls) for name in vars(cls).items())
    return [name for name, member in own if isinstance(member, types.MemberDescriptorType)]


def get_random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)


def same(one: Any, other: Any) -> bool:
    """The same object, or equal plain values."""
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    if type(one) is functools.partial:  # libraries make these anew whenever they switch a feature back on
        parts = ((own.func, own.args, tuple(own.keywords.items())) for own in (one, other))
        return same(*parts)
    if type(one) is types.MethodType:
        return one == other
    return tree.is_plain(one) and not isinstance(one, np.ndarray) and repr(one) == repr(other)


def items_of(container: Any) -> list[Any]:
    return [*dict.keys(container), *dict.values(container)] if isinstance(container, dict) else list(container)


def _has(container: Any, items: list[Any]) -> bool:
    now = items_of(container)
    return len(now) == len(items) and (all(map(operator.is_, now, items)) or all(map(same, now, items)))


def _bytes(tensor: Tensor) -> bytes:
    return (
        tensor.resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy().tobytes()
    )


class KeptTensor:
    """A tensor's version, and a copy of it if it is small enough."""

    def __init__(self, tensor: Tensor, copied: float) -> None:
        self.tensor = tensor
        self.renew(copied)

    def renew(self, copied: float) -> None:
        tensor = self.tensor
        self.version = private.version(tensor)
        has_values = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
        wanted = has_values and not tensor.is_inference() and tensor.nbytes < copied
        self.copy = tensor.detach().clone() if wanted else None
        self._sample: tuple[Tensor, bytes] | None = None  # a view of some elements, and what they were
        if copied and has_values and tensor.is_cpu and tensor.numel() and not tensor.is_quantized:
            steps = [size // max(2, round(SAMPLED ** (1 / tensor.dim()))) | 1 for size in tensor.shape]
            view = tensor.detach()[tuple(slice(None, None, step) for step in steps)]
            self._sample = view, _bytes(view)

    def sample_differs(self) -> bool:
        return self._sample is not None and _bytes(self._sample[0]) != self._sample[1]

    def changed(self) -> bool:
        """A write through `.data` leaves the version alone. On a GPU, looking for one would stall the host."""
        if private.version(self.tensor) != self.version:
            return True
        return self.sample_differs() or (self.copy is not None and self.copy.is_cpu and self._differs())

    def _differs(self) -> bool:
        now, then = self.tensor, self.copy
        if then is None or is_away(now):
            return False
        if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
            return True
        if not now.is_cpu and now.is_contiguous():  # to copy it back costs less than to wait for the answer
            return True
        return not torch.equal(now, then) and not torch.allclose(now, then, 0, 0, equal_nan=True)

    def restore(self) -> None:
        if self.copy is not None and self._differs():
            if (self.tensor.shape, self.tensor.dtype) == (self.copy.shape, self.copy.dtype):
                self.tensor.detach().copy_(self.copy)
            else:
                private.set_data(self.tensor, self.copy.clone())
        if self.copy is not None:
            private.set_version(self.tensor, self.version)  # for the graphs that saved it


class Contents:
    """Use it with torch functions off. Tensors of less than `copied` bytes are copied."""

    def __init__(self, copied: float = 0, tensors: bool = True, skipped: Iterable[int] = ()) -> None:
        self._copied, self._looks_into_tensors = copied, tensors
        self._seen: dict[int, object] = dict.fromkeys(skipped)
        self.containers: list[tuple[Any, list[Any]]] = []
        self.tensors: list[KeptTensor] = []
        self.others: list[tuple[Any, Any]] = []  # arrays, generators and objects with slots, each with its state

    def keep(self, value: Any, depth: int = DEPTH) -> None:
        """What has been kept before stays as it was then."""
        if type(value) in SCALARS or type(value) is Ghost or id(value) in self._seen or is_opaque(value):
            return
        self._seen[id(value)] = value
        children: Any = ()
        if isinstance(value, Tensor):
            self.tensors += [KeptTensor(value, self._copied)] if self._looks_into_tensors else []
        elif isinstance(value, (np.ndarray, *GENERATORS)):
            self.others.append((value, _state(value)))
        elif isinstance(value, tuple):
            children, depth = value, depth + 1
        elif isinstance(value, CONTAINERS):
            self.containers.append((value, items_of(value)))
            children = dict.values(value) if isinstance(value, dict) else value
        elif not tree.is_plain(value):
            self.keep(getattr(value, "__dict__", None), depth)
            if slot_names(value):
                self.others.append((value, _state(value)))
                children = self.others[-1][1].values()
        for child in children if depth and len(children) <= LONG else ():
            if type(child) not in SCALARS:
                self.keep(child, depth - 1)

    def changed(self) -> bool:
        return (
            not all(itertools.starmap(_has, self.containers))
            or any(kept.changed() for kept in self.tensors)
            or self.others_changed()
        )

    def others_changed(self) -> bool:
        return any(not _same_state(_state(value), state) for value, state in self.others)

    def restorable(self) -> bool:
        return not any(kept.copy is None and kept.changed() for kept in self.tensors)

    def restore(self) -> None:
        for container, items in self.containers:
            if not _has(container, items):
                half = len(items) // 2
                refill(
                    container,
                    dict(zip(items[:half], items[half:], strict=True)) if isinstance(container, dict) else items,
                )
        for kept in self.tensors:
            kept.restore()
        for value, state in self.others:
            if not _same_state(_state(value), state):
                _set_state(value, state)


def refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # a library's own kind of dict may forbid `update`
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _state(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy() if value.nbytes <= 1 << 20 else None
    if isinstance(value, GENERATORS):
        return get_random_state(value)
    return {name: getattr(value, name) for name in slot_names(value) if hasattr(value, name)}


def _set_state(value: Any, state: Any) -> None:
    if isinstance(value, np.ndarray):
        value[...] = state
    elif isinstance(value, GENERATORS):
        set_random_state(value, state)
    else:
        for name, item in state.items():
            object.__setattr__(value, name, item)


def _same_state(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray):
        return one.tobytes() == other.tobytes()
    if isinstance(one, Tensor):
        return one is other or (one.dtype is torch.uint8 and torch.equal(one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same_state(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_same_state, one, other))
    return same(one, other)
