"""How functions travel, and which of the script's variables must go with them.

Code that a worker can import goes by name. The script's own goes by value, into a stand-in for its module that has only
the variables which such code names. So no worker runs a line of the script outside a model's methods and hooks.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import sys
import types
from collections.abc import Iterator
from typing import Any

from swaprt.state.variables import names_in
from swaprt.support.imports import is_being_imported
from swaprt.support.tracebacks import is_users

_DESCRIPTION = "__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__", "__doc__"
_stand_ins: dict[object, types.ModuleType] = {}


def is_users_module(module: object) -> bool:
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return file is not None and is_users(file)


def is_importable(name: str | None) -> bool:
    """Whether a worker could import this module, and would not run the script by that."""
    module = sys.modules.get(name or "")
    if module is None or module is sys.modules.get("__main__"):
        return False
    if not is_users_module(module):
        return True
    return not is_being_imported(module) and _is_on_the_path(module.__name__.partition(".")[0], tuple(sys.path))


@functools.cache
def _is_on_the_path(package: str, path: tuple[str, ...]) -> bool:
    return any(finder.find_spec(package, None) is not None for finder in sys.meta_path)


def has_its_name(thing: Any) -> bool:
    """Whether a worker would find this function or class by its name."""
    if not is_importable(home := getattr(thing, "__module__", None)):
        return False
    steps = getattr(thing, "__qualname__", "").split(".")
    found: object = sys.modules[home or ""]
    for name in steps:
        found = getattr(found, name, None)
    return found is thing


class Scope:
    """The global variables of some code. On a worker it is a module."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.table, self.name = table, table.get("__name__") or ""
        self.importable = is_importable(self.name) and vars(sys.modules[self.name]) is table
        self.names: set[str] = set()  # that the workers have been given

    def __reduce__(self) -> tuple[Any, ...]:
        if self.importable:
            return importlib.import_module, (self.name,)
        return _stand_in, (id(self.table), self.name, self.table.get("__package__"), self.table.get("__file__"))


def _stand_in(key: int, name: str, package: str | None, file: str | None) -> types.ModuleType:
    module = _stand_ins.setdefault((key, name), types.ModuleType(name))
    vars(module).update(__package__=package, __file__=file, __builtins__=builtins)
    return module


def variables_of(function: types.FunctionType) -> frozenset[str]:
    return names_in(function.__code__, "_GLOBAL", "LOAD_NAME")


def functions_in(member: object) -> Iterator[types.FunctionType]:
    """Those behind a member of a class."""
    if isinstance(member, property):
        yield from (own for own in (member.fget, member.fset) if isinstance(own, types.FunctionType))
    elif isinstance(member, staticmethod | classmethod):
        yield from functions_in(member.__func__)
    elif isinstance(member, types.FunctionType):
        yield member
        yield from functions_in(vars(member).get("__wrapped__"))


def by_value(function: types.FunctionType, scope: Scope) -> tuple[Any, ...]:
    """A reduction for pickle."""
    described = tuple(getattr(function, name) for name in _DESCRIPTION)
    return (
        _function,
        (function.__code__, scope, function.__name__, function.__closure__),
        described,
        None,
        None,
        _describe,
    )


def _function(code: types.CodeType, home: types.ModuleType, name: str, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(home), name, None, closure)


def _describe(function: types.FunctionType, described: tuple[Any, ...]) -> None:
    for name, value in zip(_DESCRIPTION, described, strict=True):
        setattr(function, name, value)


def contents_of(cell: types.CellType) -> tuple[object, ...]:
    return () if cell == types.CellType() else (cell.cell_contents,)


def new_cell() -> types.CellType:
    return types.CellType()


def fill_cell(cell: types.CellType, contents: tuple[object, ...]) -> None:
    for value in contents:
        cell.cell_contents = value
