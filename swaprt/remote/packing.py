"""Pickles for the workers. What they have already goes by its number.

Something that cannot be sent, such as a socket, leaves a stand-in that raises with its name. So a model that only
carries it still trains, and one that needs it is refused when it is recorded, before the first step.
"""

from __future__ import annotations

import functools
import io
import marshal
import operator
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import cloudpickle
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from swaprt.errors import SplitError
from swaprt.hooks import calls
from swaprt.loading import deferral
from swaprt.remote import code, handles, tensors
from swaprt.remote.code import Scope
from swaprt.remote.handles import Reference
from swaprt.remote.tensors import Memory, Reduction
from swaprt.state.contents import SCALARS
from swaprt.state.variables import names_in
from swaprt.support import private
from swaprt.support.tracebacks import is_users

# By a class's package and name: how to reduce its instances, or None if they stay with the script.
substitutes: dict[tuple[str, str], Callable[[Any], Reduction] | None] = {}
_UNSHARED = SCALARS | {tuple, frozenset, torch.dtype, torch.device, types.CodeType, pickle.PickleBuffer}
_AFRESH = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


class Missing:
    def __init__(self, kind: str) -> None:
        vars(self).update(_kind=kind, _name="something")

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise SplitError(
            f"The model uses {self._name}, a {self._kind}, which cannot be sent to the workers that hold its layers. "
            "Use that in the script, outside forward and outside hooks."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __iter__ = __next__ = __getitem__ = __setitem__ = __enter__ = __exit__ = __setattr__ = _refuse


class Packer(cloudpickle.Pickler):
    """Each `add` is one record. The variables that its code names follow it."""

    def __init__(self, places: Mapping[int, Reference], scopes: dict[int, Scope]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self._places, self._scopes = places, scopes
        self._variables: list[tuple[Scope, str]] = []
        self.seen: dict[int, object] | None = None  # collects what has an identity
        self.replaced: dict[int, object] = {}  # the workers get something else for these
        self.missing: list[object] = []
        self.hollow: dict[int, Memory] = {}  # by tensor
        self.by_value: set[int] = set()  # functions whose names mean others to a worker
        self.special: Mapping[int, Callable[[], Reduction]] = {}

    def add(self, value: object) -> None:
        self.dump(value)
        while named := self._variables:
            self._variables = []
            self.dump(tuple((scope, name, scope.table[name]) for scope, name in named))
        self.dump(())

    def data(self) -> bytes:
        return self._file.getvalue()

    def persistent_id(self, thing: object) -> Reference | None:
        if type(thing) in _UNSHARED:
            return None
        if (reference := self._places.get(identity := id(thing), handles.references.get(identity))) is None:
            if self.seen is not None:
                self.seen[identity] = thing
        return reference

    def reducer_override(self, thing: Any) -> Any:
        cls = type(thing)
        if id(thing) in self.special:
            return self.special[id(thing)]()
        if issubclass(cls, Tensor):
            return self._tensor(thing)
        if cls is types.FunctionType:
            return self._function(thing)
        if issubclass(cls, type):
            return self._class(thing)
        if cls is types.CodeType:  # with the name of its file, which tells a library's from the user's
            return marshal.loads, (marshal.dumps(thing),)
        if cls is types.CellType:
            return code.new_cell, (), code.contents_of(thing), None, None, code.fill_cell
        if issubclass(cls, types.ModuleType):
            return self._module(thing)
        if (substitute := _substitute(cls)) is not NotImplemented:  # type: ignore[arg-type]
            self.replaced[id(thing)] = thing
            return self._left_behind(thing) if substitute is None else substitute(thing)
        if issubclass(cls, nn.Module) and private.compiled_module(thing) is None:
            return self._layer(thing)
        return self._object(thing)

    def _tensor(self, tensor: Tensor) -> Any:
        if id(tensor) in self.hollow:
            in_files = tensor.is_meta or deferral.pending_of(tensor) is not None
            return tensors.on_memory(tensor, self.hollow[id(tensor)], away=not in_files)
        wraps_others = not private.has_own_memory(tensor) or tensor.is_quantized or tensor.is_nested
        return NotImplemented if wraps_others else tensors.with_values(tensor)

    def scope(self, table: dict[str, Any], names: Collection[str]) -> Scope:
        scope = self._scopes.get(id(table)) or self._scopes.setdefault(id(table), Scope(table))
        for name in sorted(set(names) - scope.names):
            scope.names.add(name)
            if name in table and (not scope.importable or _may_replace(table[name])):
                self._variables.append((scope, name))
        return scope

    def _follow(self, function: types.FunctionType) -> Scope:
        table = function.__globals__
        is_a_librarys = not is_users(function.__code__.co_filename) and code.is_importable(table.get("__name__"))
        for name in () if is_a_librarys else names_in(function.__code__, "IMPORT_NAME"):
            if code.is_users_module(module := sys.modules.get(name)):
                self._module(module)  # type: ignore[arg-type]
        return self.scope(table, () if is_a_librarys else code.variables_of(function))

    def _function(self, function: types.FunctionType) -> Any:
        if id(function) not in self.by_value and code.has_its_name(function):
            for own in code.functions_in(function) if is_users(function.__code__.co_filename) else ():
                self._follow(own)
            return NotImplemented
        if (compiled := vars(function).get(private.COMPILED_FROM)) is not None:
            return (torch.compiler.disable if private.is_kept_eager(function) else torch.compile), (compiled,)
        return code.by_value(function, self._follow(function))

    def _class(self, cls: type) -> Any:
        home = sys.modules.get(cls.__module__)
        if code.is_users_module(home):
            if not code.is_importable(cls.__module__):
                cloudpickle.register_pickle_by_value(home)
            for base in (base for base in cls.__mro__ if code.is_users_module(sys.modules.get(base.__module__))):
                for member in vars(base).values():
                    for function in code.functions_in(member):
                        self._follow(function)
        return super().reducer_override(cls)

    def _module(self, module: types.ModuleType) -> Any:
        if code.is_importable(module.__name__) and not code.is_users_module(module):
            return NotImplemented
        scope = self.scope(vars(module), [name for name in vars(module) if not name.startswith("__")])
        return operator.getitem, ((scope,), 0)

    def _layer(self, module: nn.Module) -> Any:
        """A module that has a parametrization refuses its own way."""
        if isinstance(module, torch.jit.ScriptModule):
            raise SplitError(
                f"{module.original_name} is TorchScript, which cannot be sent to a worker. Leave it eager."
            )
        attributes = {name: value for name, value in vars(module).items() if not name.startswith("_swaprt")}
        attributes |= calls.own_call(module)
        return object.__new__, (type(module),), tuple(attributes.items()), None, None, tensors.set_attributes

    def _object(self, thing: Any) -> Any:
        cls = type(thing)
        if cls in _AFRESH:
            return _AFRESH[cls], ()
        if cls is weakref.ref and thing() is not None:
            return weakref.ref, (thing(),)
        if (path := private.operator_path(thing)) is not None:
            return _operator, (path,)
        try:
            reduction = self.dispatch_table[cls](thing) if cls in self.dispatch_table else thing.__reduce_ex__(5)
        except Exception:
            is_plain = cls.__new__ is object.__new__ and hasattr(thing, "__dict__") and callable(thing)
            if not is_plain:  # a wrapper of a method refuses, so that it does not end up in a checkpoint
                return self._left_behind(thing)
            return object.__new__, (cls,), tuple(vars(thing).items()), None, None, tensors.set_attributes
        if isinstance(reduction, str) and not code.is_importable(getattr(thing, "__module__", None) or "builtins"):
            cached = hasattr(thing, "cache_parameters")
            return (_cached, (thing.__wrapped__, thing.cache_parameters())) if cached else self._left_behind(thing)
        return reduction

    def _left_behind(self, thing: object) -> Reduction:
        self.replaced[id(thing)] = thing
        self.missing.append(thing)
        return Missing, (type(thing).__name__,)


@functools.lru_cache(maxsize=1024)
def _substitute(cls: type) -> Any:
    names = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    found = next((substitutes[name] for name in names if name in substitutes), NotImplemented)
    return None if issubclass(cls, Optimizer | DataLoader) else found


def _may_replace(value: object) -> bool:
    """A variable of a module that a worker imports. What a decorator has made of a function is best made there."""
    return not callable(value) or isinstance(value, types.FunctionType | type | nn.Module | functools.partial)


def _operator(path: str) -> object:
    return operator.attrgetter(path)(torch.ops)


def _cached(function: Callable[..., object], options: Mapping[str, Any]) -> object:
    return functools.lru_cache(**options)(function)


class Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes | memoryview) -> None:
        super().__init__(io.BytesIO(data))

    def persistent_load(self, reference: Reference) -> object:
        return handles.find(reference)

    def take(self) -> Any:
        value = self.load()
        while variables := self.load():
            for module, name, own in variables:
                if type(own) is not Missing or name not in vars(module):
                    vars(module)[name] = own
        return value
