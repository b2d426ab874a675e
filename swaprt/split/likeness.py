"""All that a layer's call can depend on, as plain values, so that two layers can be shown to do the same."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict
from collections.abc import Collection, Hashable
from typing import Any

from torch import Tensor, nn

from swaprt.hooks.calls import has_user_hooks
from swaprt.model import companions
from swaprt.profiler.recipes import checksum
from swaprt.state.contents import CONTAINERS, DEPTH, LONG, SCALARS, slot_names
from swaprt.state.snapshot import Key
from swaprt.state.variables import UsersCode
from swaprt.support import private, tree
from swaprt.support.opaque import is_opaque

Traits = dict[Key, object]  # by an attribute, with its module's name from the layer on
_OF_THE_CLASS = "__class__"
_HOLDERS = frozenset([dict, OrderedDict, set, list, tuple])


class Likeness:
    """Use it with torch's modes off."""

    def __init__(self, modules: Collection[int], states: Collection[int]) -> None:
        """The ids of the model's modules, and of its parameters and buffers."""
        self._modules, self._states = modules, states
        self._code: dict[type, UsersCode] = {}
        self._paths: dict[int, str] = {}
        self._constants: set[int] = set()

    def traits(self, layer: nn.Module) -> Traits:
        """Its modules' attributes, and the variables outside that the user's own code in it names."""
        modules = dict(layer.named_modules())
        self._paths = {id(module): path for path, module in modules.items()}
        found: Traits = {}
        for path, module in modules.items():
            self._constants = set(map(id, companions.of_module(module)))
            found[path, _OF_THE_CLASS] = type(module), has_user_hooks(module) and id(module)
            for name, value in vars(module).items():
                if type(value) in SCALARS:
                    found[path, name] = value
                elif (type(value) not in _HOLDERS or value) and not _is_ours(name):
                    found[path, name] = self._describe(value, DEPTH)
        if type(layer) not in self._code:
            self._code[type(layer)] = UsersCode(list(modules.values()))
        code = self._code[type(layer)]
        named = [value for *_, value in (*code.globals(), *code.cells(), *code.members().items())]
        found["", _OF_THE_CLASS] = found["", _OF_THE_CLASS], self._describe(named, DEPTH)
        return found

    def _describe(self, value: Any, depth: int) -> Hashable:
        if type(value) in SCALARS:
            return value
        if id(value) in self._modules:
            return self._paths.get(id(value), id(value))
        if isinstance(value, Tensor):
            return self._tensor(value, depth)
        parts = _parts(value) if depth else None
        if parts is None:
            return repr(value) if tree.is_plain(value) else id(value)
        return type(value), *(self._describe(part, depth - 1) for part in parts)

    def _tensor(self, tensor: Tensor, depth: int) -> Hashable:
        outline = tensor.shape, tensor.dtype, tensor.requires_grad
        if id(tensor) in self._constants:
            return outline
        if id(tensor) not in self._states:
            return id(tensor), private.version(tensor)
        notes = [entry for entry in vars(tensor).items() if not private.is_fake_attribute(entry[0])]
        return outline, checksum(tensor), self._describe([own for own in notes if not _is_ours(own[0])], depth + 1)


def _is_ours(name: str) -> bool:
    return name.startswith("_swaprt") or name == private.CALL_SLOT


def _parts(value: Any) -> Collection[object] | None:
    """None for a value that is known only by its identity."""
    if isinstance(value, (tuple, *CONTAINERS)):
        if len(value) > LONG:
            return id(value), len(value)
        return [*value, *value.values()] if isinstance(value, dict) else value
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    has_code = is_opaque(value) and not isinstance(value, nn.Module)
    if hasattr(value, "__dict__") and not (has_code or slot_names(value) or tree.is_plain(value)):
        return [*vars(value), *vars(value).values()]
    return None


def differences(one: Traits, other: Traits) -> set[Key]:
    return {key for key in one.keys() | other.keys() if one.get(key, one) != other.get(key, other)}


def shows_its_reads(layer: nn.Module, key: Key) -> bool:
    """Whether `accesses.reporting` would see each read of this attribute."""
    module = dict(layer.named_modules()).get(key[0])
    if module is None or key[1] in private.MODULE_BOOKKEEPING or key[1] not in vars(module):
        return False
    return not any(key[1] in vars(base) for base in type(module).__mro__)
