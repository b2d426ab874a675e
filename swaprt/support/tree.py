"""Nested Python values as leaves and a structure that can travel without pickle.

A structure is None for a leaf, or `(kind, class name, keys, attribute names, children)`. Classes
travel by name and are looked up among those that the receiving process has already defined: a
name never causes an import, and no constructor runs.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
import types
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import msgpack
import numpy as np
import torch
from torch import Tensor

from swaprt.errors import SplitError
from swaprt.support.signatures import Function

Structure = Any

_LEAF, _TUPLE, _LIST, _DICT, _NAMED, _OBJECT = range(6)
_SCALARS = (type(None), bool, int, float, str, bytes)
_PLAIN = (*_SCALARS, complex, slice, type(...), enum.Enum, torch.Size, torch.dtype, torch.device, np.generic)
_classes: dict[str, type] = {}


def class_name(cls: type) -> str:
    name = f"{cls.__module__}:{cls.__qualname__}"
    _classes[name] = cls
    return name


def find_class(name: str) -> Any:
    """It imports nothing by name. But a package that is loaded here may define an export only when asked for it."""
    if name not in _classes:
        module, _, qualified = name.partition(":")
        getattr(sys.modules.get(module.partition(".")[0]), qualified, None)
        pending: list[type] = [object]
        while pending:
            cls = pending.pop(0)
            if cls.__qualname__ == qualified and cls.__module__ == module:
                _classes[name] = cls
            pending += type.__subclasses__(cls)
    if name not in _classes:
        raise SplitError(f"Another rank sent a {name}, which is not defined here. Import it on every rank.")
    return _classes[name]


@functools.lru_cache(maxsize=1024)
def _kind(cls: type) -> int:
    if cls in (tuple, list, dict):
        return {tuple: _TUPLE, list: _LIST, dict: _DICT}[cls]
    if issubclass(cls, tuple) and (hasattr(cls, "_fields") or hasattr(cls, "n_fields")):
        return _NAMED
    if issubclass(cls, torch.nn.Module):
        return _LEAF
    if issubclass(cls, dict | UserDict | types.SimpleNamespace) or dataclasses.is_dataclass(cls):
        return _OBJECT
    return _LEAF


_NONE, _ITSELF, _ITEMS, _MEMBERS, _BOUNDS = range(5)  # where a value has tensors


def _holds(cls: type) -> int:
    if issubclass(cls, Tensor):
        return _ITSELF
    if cls in (tuple, list, dict, slice):
        return _BOUNDS if cls is slice else _ITEMS
    return _NONE if _kind(cls) == _LEAF else _MEMBERS  # type: ignore[arg-type]


_holding: Callable[[type], int] = functools.lru_cache(maxsize=1024)(_holds)


def _attributes(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    if isinstance(value, defaultdict):
        found["default_factory"] = value.default_factory
    if dataclasses.is_dataclass(value) and hasattr(value, "__slots__"):
        found |= {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    return found


def _flatten(value: Any, leaves: list[Any], stop: Callable[[Any], bool] | None) -> Structure:
    kind = _kind(type(value))  # type: ignore[arg-type]
    if kind == _LEAF or (stop is not None and stop(value)):
        leaves.append(value)
        return None
    name, keys, names, children = "", (), (), value
    if kind == _DICT:
        keys, children = tuple(value), value.values()
    elif kind == _NAMED:
        name = class_name(type(value))
    elif kind == _OBJECT:
        items, attributes = dict(value.items()) if isinstance(value, dict) else {}, _attributes(value)
        name, keys, names = class_name(type(value)), tuple(items), tuple(attributes)  # type: ignore[assignment]
        children = [*items.values(), *attributes.values()]
    return kind, name, keys, names, tuple([_flatten(child, leaves, stop) for child in children])


def flatten(value: object, stop: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Take apart tuples, lists, mappings and dataclasses, except those for which `stop` is true."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, stop)


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, name, keys, _, parts = structure
    children = [_build(part, leaves) for part in parts]
    if kind == _TUPLE:
        return tuple(children)
    if kind == _LIST:
        return children
    if kind == _DICT:
        return dict(zip(keys, children, strict=True))
    cls = find_class(name)
    if kind == _NAMED:
        return cls._make(children) if hasattr(cls, "_make") else cls(children)
    return fill(cls.__new__(cls), structure, children)


def fill(value: object, structure: Structure, children: list[Any]) -> Any:
    """Set the items and attributes of a mapping or object, past any methods of its own."""
    _, _, keys, names, _ = structure
    put: Any = OrderedDict.__setitem__ if isinstance(value, OrderedDict) else dict.__setitem__
    for key, child in zip(keys, children, strict=False):
        put(value, key, child)
    for attribute, child in zip(names, children[len(keys) :], strict=True):
        object.__setattr__(value, attribute, child)
    return value


def unflatten(leaves: Any, structure: Structure) -> Any:
    return _build(structure, iter(leaves))


def paths(structure: Structure, prefix: str) -> list[str]:
    """How Python code would spell each leaf, for messages."""
    if structure is None:
        return [prefix]
    _, _, keys, names, parts = structure
    steps = [f"[{key!r}]" for key in keys] + [f".{name}" for name in names]
    steps = steps or [f"[{index}]" for index in range(len(parts))]
    return [path for step, part in zip(steps, parts, strict=True) for path in paths(part, prefix + step)]


def tensors(value: Any, found: list[Tensor] | None = None) -> list[Tensor]:
    """The tensors in `value`, in the order of `flatten`. This is the hot path, so it builds no structure."""
    found = [] if found is None else found
    cls = type(value)
    for item in value.values() if cls is dict else value if cls is tuple or cls is list else (value,):
        if (kind := _holding(type(item))) == _ITSELF:
            found += (item,)
        elif kind == _ITEMS:
            tensors(item, found)
        elif kind == _MEMBERS:
            found += [leaf for leaf in flatten(item)[0] if isinstance(leaf, Tensor)]
        elif kind == _BOUNDS:
            tensors((item.start, item.stop, item.step), found)
    return found


def map_tensors(change: Callable[[Tensor], object], value: object) -> Any:
    """`value` with `change` applied once to each distinct tensor. Containers with no change are kept."""
    return _map(change, value, {})


def _map(change: Callable[[Tensor], object], value: object, done: dict[int, Any]) -> Any:
    if isinstance(value, Tensor):
        if id(value) not in done:
            done[id(value)] = change(value)
        return done[id(value)]
    children, structure = flatten(value, stop=lambda inner: inner is not value)
    if structure is None:
        return value
    changed = [_map(change, child, done) for child in children]
    return (
        value if all(new is old for new, old in zip(changed, children, strict=True)) else unflatten(changed, structure)
    )


def is_plain_class(cls: type) -> bool:
    return issubclass(cls, _PLAIN)


def is_plain(value: object) -> bool:
    """Whether `pack` can carry this leaf."""
    return isinstance(value, _PLAIN) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)


DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in DTYPES.values()}
dtype_name = DTYPE_NAMES.__getitem__


def _encode(value: object) -> Any:
    fields: tuple[Any, ...]
    if isinstance(value, tuple | frozenset) and not isinstance(value, torch.Size):
        return list(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, enum.Enum):
        fields = ("enum", class_name(type(value)), value.name)
    elif isinstance(value, np.ndarray | np.generic):
        fields = ("numpy", value.dtype.str, value.shape, value.tobytes(), isinstance(value, np.generic))
    elif isinstance(value, torch.Size):
        fields = ("size", *value)
    elif isinstance(value, torch.dtype):
        fields = ("dtype", dtype_name(value))
    elif isinstance(value, torch.device):
        fields = ("device", value.type)  # without its index: each rank means its own GPU
    elif isinstance(value, slice):
        fields = ("slice", value.start, value.stop, value.step)
    elif isinstance(value, complex):
        fields = ("complex", value.real, value.imag)
    elif isinstance(value, int):
        fields = ("int", hex(value))
    elif isinstance(value, str | float):
        return str(value) if isinstance(value, str) else float(value)
    elif value is ...:
        fields = ("ellipsis",)
    else:
        raise SplitError(f"A {type(value).__name__} cannot travel between ranks. Use tensors or plain values.")
    return msgpack.ExtType(1, pack(fields))


def _decode_numpy(dtype: str, shape: tuple[int, ...], data: bytes, scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array[()] if scalar else array


_DECODERS: dict[str, Function] = {
    "enum": lambda name, member: find_class(name)[member],
    "numpy": _decode_numpy,
    "size": lambda *sizes: torch.Size(sizes),
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "slice": slice,
    "complex": complex,
    "int": lambda text: int(text, 16),
    "ellipsis": lambda: ...,
}


def _decode(code: int, data: bytes) -> Any:
    kind, *fields = unpack(data)
    return _DECODERS[kind](*fields)


def pack(value: object) -> bytes:
    """Plain leaves in tuples, lists and dicts, as msgpack. Lists come back as tuples, and dataclasses as dicts."""
    return msgpack.packb(value, default=_encode, strict_types=True)


def pack_quickly(value: object) -> bytes:
    """The same where no leaf is a subclass of a built-in type, or none needs to stay one."""
    return msgpack.packb(value, default=_encode)


def unpack(data: Any) -> Any:
    return msgpack.unpackb(data, ext_hook=_decode, use_list=False, strict_map_key=False)
