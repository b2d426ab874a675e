"""The variables outside the model that the user's own layers name: globals, closures, and attributes of classes."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from swaprt.state.contents import Contents, same
from swaprt.support import private
from swaprt.support.tracebacks import is_users

HELPERS = 3  # calls from a `forward` to a function whose variables count


def _as_function(member: object) -> types.FunctionType | None:
    """If it is one of the user's, perhaps as a property or a static method."""
    function = member.fget if isinstance(member, property) else member
    function = function.__func__ if isinstance(function, staticmethod | classmethod | types.MethodType) else function
    return function if isinstance(function, types.FunctionType) and is_users(function.__code__.co_filename) else None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the lambdas and comprehensions in it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, types.CodeType) else ()


@functools.cache
def names_in(code: types.CodeType, *kinds: str) -> frozenset[str]:
    """Those that instructions of these kinds, such as "_GLOBAL", speak of."""
    return frozenset(step.argval for step in _instructions(code) if step.opname.endswith(kinds))


def _owners(thing: object, model: set[int]) -> list[Any]:
    """What has attributes that `Contents` would not look into."""
    if isinstance(thing, type):
        return [base for base in thing.__mro__ if any(map(_as_function, vars(base).values())) or base is thing]
    if isinstance(thing, types.ModuleType):
        return [thing] * is_users(getattr(thing, "__file__", None) or __file__)
    return [own for own in thing.modules() if id(own) not in model] if isinstance(thing, nn.Module) else []


class UsersCode:
    """What the user has written of the modules' `forward`, with the methods, helpers and Functions that it names."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        model, classes = set(map(id, modules)), dict.fromkeys(map(type, modules))
        held = [own for module in modules for own in vars(module).items() if _as_function(own[1])]
        bases = [base for cls in classes for base in cls.__mro__ if any(map(_as_function, vars(base).values()))]
        self.owners = {id(base): base for base in bases}
        self.functions: list[types.FunctionType] = []
        self.attributes = {"forward", "backward"}  # the names of all that it reads or sets
        for _ in range(1 + HELPERS):
            named = [value for *_, value in (*self.globals(), *self.cells())]
            self.owners |= {id(owner): owner for thing in named for owner in _owners(thing, model)}
            members = [*held, *(member for owner in self.owners.values() for member in vars(owner).items())]
            named += [member for name, member in members if name in self.attributes]
            self.functions = list(dict.fromkeys([*self.functions, *filter(None, map(_as_function, named))]))
            self.attributes.update(*(names_in(own.__code__, "_ATTR", "_METHOD") for own in self.functions))

    def globals(self) -> list[tuple[dict[str, Any], str, object]]:
        named = ((own.__globals__, name) for own in self.functions for name in names_in(own.__code__, "_GLOBAL"))
        return [(table, name, table[name]) for table, name in named if name in table]

    def cells(self) -> list[tuple[types.CellType, object]]:
        cells = (cell for own in self.functions for cell in own.__closure__ or ())
        return [(cell, cell.cell_contents) for cell in cells if cell != types.CellType()]

    def members(self) -> dict[tuple[int, str], object]:
        tables = ((key, vars(owner)) for key, owner in self.owners.items())
        return {(key, name): table[name] for key, table in tables for name in table.keys() & self.attributes}


class Variables:
    """As they are now, with their contents."""

    def __init__(self, code: UsersCode) -> None:
        self._code, self._globals, self._cells, self._members = code, code.globals(), code.cells(), code.members()
        self._contents = Contents()
        with private.no_torch_function():
            for *_, value in (*self._globals, *self._cells, *self._members.items()):
                self._contents.keep(value, depth=2)
        self.tensors = [kept.tensor for kept in self._contents.tensors]

    def changed(self) -> bool:
        members = self._code.members()
        with private.no_torch_function():
            return (
                any(not same(table.get(name), value) for table, name, value in self._globals)
                or any(not same(cell.cell_contents, value) for cell, value in self._cells)
                or members.keys() != self._members.keys()
                or any(not same(members[key], value) for key, value in self._members.items())
                or self._contents.changed()
            )

    def changed_numbers(self) -> list[str]:
        """The names of the globals, and of the attributes of classes and modules, that have been counted up or so."""
        members = self._code.members()
        pairs = [(name, value, table.get(name)) for table, name, value in self._globals]
        pairs += [(key[1], value, members.get(key)) for key, value in self._members.items()]
        return [name for name, old, new in pairs if type(old) in (int, float) and not same(old, new)]

    def restore(self) -> None:
        for table, name, value in self._globals:
            table[name] = value
        for cell, value in self._cells:
            cell.cell_contents = value
        members, owners = self._code.members(), self._code.owners
        for key, name in members.keys() - self._members.keys():
            delattr(owners[key], name)
        for (key, name), value in self._members.items():
            if (key, name) not in members or members[key, name] is not value:
                setattr(owners[key], name, value)
        with private.no_torch_function():
            self._contents.restore()
