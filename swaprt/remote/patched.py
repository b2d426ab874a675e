"""What the script has changed in the libraries that a model is made of, as Liger's kernels do.

A worker has just imported them, so its copies are as they were written. Comparing the two finds each function or class
that has been replaced, each new entry in a registry, and each constant beside the model's classes.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
import zlib
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from swaprt.remote import code
from swaprt.state.contents import SCALARS
from swaprt.support import tracebacks

Path = tuple[str, ...]  # a module, perhaps a class or a table in it, and a name
_OF_TORCH = "torch.nn.functional", "torch.nn.modules.module"
_CACHED = types.ModuleType, nn.Module, Tensor
LONGEST_TABLE = 500


class Survey(NamedTuple):
    near: list[str]  # the modules that define the model's classes
    marks: dict[str, dict[Path, int]]  # by module


def classes_of(model: nn.Module) -> list[type]:
    """Those that a worker imports."""
    every = dict.fromkeys(base for cls in dict.fromkeys(map(type, model.modules())) for base in cls.__mro__)
    return [cls for cls in every if cls not in (object, nn.Module) and code.has_its_name(cls)]


def code_owners(model: nn.Module) -> list[object]:
    """The classes and modules that are watched for later patches."""
    classes = classes_of(model)
    modules = [sys.modules[name] for name in dict.fromkeys([*(cls.__module__ for cls in classes), _OF_TORCH[0]])]
    return [*classes, *(module for module in modules if not code.is_users_module(module))]


def survey(model: nn.Module) -> Survey:
    near = sorted({cls.__module__ for cls in classes_of(model)})
    packages = {name.partition(".")[0] for name in near} - {"torch", *sys.stdlib_module_names}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages and code.is_importable(name)]
    return Survey(near, {name: _marks(name, name in near) for name in dict.fromkeys([*near, *_OF_TORCH, *names])})


def differences(theirs: Survey) -> list[Path]:
    """On a worker. A module that the model's own do not import is left alone, unless the model's code may later."""
    for name in theirs.near:
        importlib.import_module(name)
    own = {name: _marks(name, name in theirs.near) for name in theirs.marks if name in sys.modules}
    return [path for name in own for path, mark in theirs.marks[name].items() if own[name].get(path) != mark]


def _marks(name: str, near: bool) -> dict[Path, int]:
    found = {path: _describe(value, near) for path, value in _members(name)}
    return {path: zlib.crc32(text.encode(errors="replace")) for path, text in found.items() if text}


def _members(name: str) -> Iterator[tuple[Path, object]]:
    module = sys.modules[name]
    for key, value in list(vars(module).items()) if type(module) is types.ModuleType else ():
        if not key.startswith("__"):
            yield (name, key), value
            is_own_class = issubclass(type(value), type) and vars(value).get("__module__") == name
            if is_own_class or (issubclass(type(value), Mapping) and not issubclass(type(value), dict)):
                members = list(getattr(value, "__dict__", {}).items())
                yield from (((name, key, inner), own) for inner, own in members if not _is_data_dunder(inner, own))


def _is_data_dunder(name: str, value: object) -> bool:
    return name.startswith("__") and not isinstance(value, types.FunctionType)


def _describe(value: Any, constants: bool) -> str:
    """The same in two processes, unless it has been replaced. Nothing, if it is not compared."""
    cls = type(value)
    if cls in SCALARS:
        return repr(value) * constants
    if issubclass(cls, type):
        return f"{vars(value).get('__module__')}:{value.__qualname__}"
    if cls is types.BuiltinFunctionType:
        return value.__name__
    if cls is functools.partial:
        return f"{_describe(value.func, False)}, in part"
    if issubclass(cls, dict):
        return _describe_table(value)
    if cls not in (types.FunctionType, property, staticmethod, classmethod):
        return ""
    codes = [function.__code__ for function in code.functions_in(value)]
    if any(tracebacks.is_ours(own.co_filename) for own in codes):
        return ""
    return " ".join(f"{own.co_filename.rpartition('/')[2]}:{own.co_firstlineno}:{own.co_qualname}" for own in codes)


def _is_of_functions(table: dict[Any, object]) -> bool:
    return all(type(own) in (types.FunctionType, functools.partial) for own in dict.values(table))


def _describe_table(table: dict[Any, object]) -> str:
    """Of a registry only the keys count, which a constructor may have added. A cache of modules or tensors is none."""
    entries = list(dict.items(table)) if dict.__len__(table) < LONGEST_TABLE else []
    if _is_of_functions(table):
        return " ".join(f"{key} {_describe(own, False)}" for key, own in entries)
    is_a_registry = all(type(key) is str and not issubclass(type(own), _CACHED) for key, own in entries)
    return " ".join(sorted(key for key, _ in entries)) if is_a_registry else ""


def _owner(path: Path) -> Any:
    return sys.modules[path[0]] if len(path) == 2 else vars(sys.modules[path[0]])[path[1]]


def read(paths: Collection[Path]) -> list[tuple[Path, object]]:
    """The members of a class that has been replaced come with that."""
    values = [(path, vars(_owner(path))[path[-1]]) for path in sorted(paths) if path[:-1] not in paths]
    return [(path, dict(dict.items(value)) if isinstance(value, dict) else value) for path, value in values]


def functions_among(values: Sequence[tuple[Path, object]]) -> list[object]:
    """Those that a worker would mistake for what they have replaced."""
    return [value for path, value in values if getattr(value, "__module__", path[0]) == path[0]]


def write(values: Sequence[tuple[Path, Any]]) -> None:
    for path, value in values:
        if isinstance(value, dict) and isinstance(table := vars(_owner(path)).get(path[-1]), dict):
            replaces = _is_of_functions(value)
            for key in [key for key in value if replaces or not dict.__contains__(table, key)]:
                (OrderedDict if isinstance(table, OrderedDict) else dict).__setitem__(table, key, value[key])
        else:
            setattr(_owner(path), path[-1], value)
