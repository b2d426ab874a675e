"""All that a layer's call can depend on, as plain values, so that two layers can be shown to do the same.

Whatever cannot be seen into is taken to differ.
"""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Collection, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.hooks.calls import has_user_hooks
from swaprt.model import companions
from swaprt.state.contents import CONTAINERS, LONG, SCALARS, slot_names
from swaprt.state.snapshot import Key
from swaprt.state.variables import UsersCode, names_in
from swaprt.support import private, tree
from swaprt.support.opaque import is_opaque

Traits = dict[Key, object]  # by an attribute, with its module's name from the layer on

DEPTH = 6  # containers and objects within each other
_INTROSPECTION = frozenset(["vars", "__dict__", "globals", "id", "hash"])
_DESCRIPTORS = staticmethod, classmethod, property


class Likeness:
    """Use it with torch's modes off."""

    def __init__(self, modules: Collection[int], states: Collection[int]) -> None:
        """The ids of the model's modules, and of its parameters and buffers."""
        self._modules, self._states = modules, states
        self._paths: dict[int, str] = {}
        self._constants: set[int] = set()

    def traits(self, layer: nn.Module) -> Traits:
        modules = dict(layer.named_modules())
        self._paths = {id(module): path for path, module in modules.items()}
        found: Traits = {}
        for path, module in modules.items():
            self._constants = set(map(id, companions.of_module(module)))
            found[path, "__class__"] = _unlike_any() if has_user_hooks(module) else type(module)
            for name, value in vars(module).items():
                if type(value) in SCALARS:
                    found[path, name] = value
                elif name in private.MODULE_TABLES:
                    found[path, name] = [(key, self._state(tensor)) for key, tensor in value.items()]
                elif (name not in private.MODULE_BOOKKEEPING or value) and not _is_ours(name):
                    found[path, name] = self._describe(value, DEPTH)
        return found

    def _state(self, tensor: Tensor | None) -> Hashable:
        if tensor is None:
            return None
        notes = [own for own in vars(tensor).items() if not private.is_fake_attribute(own[0]) and not _is_ours(own[0])]
        return tensor.shape, tensor.dtype, tensor.requires_grad, _digest(tensor), self._describe(notes, DEPTH)

    def _describe(self, value: Any, depth: int) -> Hashable:
        if type(value) in SCALARS:
            return value
        if id(value) in self._modules:  # one outside the layer could show it anything
            return self._paths[id(value)] if id(value) in self._paths else _unlike_any()
        if isinstance(value, Tensor):
            if id(value) in self._constants:
                return value.shape, value.dtype
            is_weight = id(value) in self._states or isinstance(value, nn.Parameter)
            return _unlike_any() if is_weight else (id(value), private.version(value))
        if (parts := _parts(value)) is not None and depth and len(parts) <= 2 * LONG:
            return type(value), *(self._describe(part, depth - 1) for part in parts)
        if parts is None and tree.is_plain(value):
            return repr(value)
        return id(value) if parts is None and is_opaque(value) else _unlike_any()


def _unlike_any() -> Hashable:
    return object()


def _is_ours(name: str) -> bool:
    return name.startswith("_swaprt") or name == private.CALL_SLOT


def _digest(tensor: Tensor) -> Hashable:
    """A small buffer is real in a dry run, and the code may branch on it."""
    if private.is_fake(tensor):
        return None
    if tensor.layout is not torch.strided or tensor.is_quantized:
        return _unlike_any()
    flat = tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _parts(value: Any) -> list[object] | None:
    """None for a value that cannot be taken apart."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if (is_opaque(value) and not isinstance(value, nn.Module)) or hasattr(value, "__next__"):
        return None
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, (tuple, frozenset, *CONTAINERS)):
        return [*value, *(value.values() if isinstance(value, dict) else ()), *attributes, *attributes.values()]
    if hasattr(value, "__dict__") and not slot_names(value) and not tree.is_plain(value):
        return [*attributes, *attributes.values()]
    return None


def differences(one: Traits, other: Traits) -> set[Key]:
    return {key for key in one.keys() | other.keys() if one.get(key, one) != other.get(key, other)}


def shows_its_reads(layer: nn.Module, key: Key) -> bool:
    """Whether `accesses.reporting` would see each read of this attribute."""
    module = dict(layer.named_modules()).get(key[0])
    if module is None or key[1] in private.MODULE_BOOKKEEPING or key[1] not in vars(module):
        return False
    return not any(key[1] in vars(base) for base in type(module).__mro__)


def keeps_to_itself(code: UsersCode) -> bool:
    """Whether the user's code in a layer has no place outside the model to leave anything in, even on another path.

    The checks on every run would see a change in the model, but none out there.
    """
    codes = [function.__code__ for function in code.functions]
    if any(names_in(own, "STORE_GLOBAL") or names_in(own, "STORE_DEREF") & set(own.co_freevars) for own in codes):
        return False
    if any(names_in(own, "_GLOBAL", "_ATTR", "_METHOD") & _INTROSPECTION for own in codes):
        return False
    return all(_is_constant(value) for *_, value in (*code.globals(), *code.cells(), *code.members().items()))


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_constant, value))  # type: ignore[call-overload]
    is_bound = isinstance(value, nn.Module | types.MethodType | functools.partial)
    return tree.is_plain(value) or isinstance(value, _DESCRIPTORS) or (is_opaque(value) and not is_bound)
