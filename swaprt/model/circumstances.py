"""All that a backward pass could read and that a script could change before it runs, apart from tensors' contents.

A recomputed layer reads its attributes, and the variables that its code names. Autograd reads `requires_grad`.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.model.anatomy import Anatomy
from swaprt.model.contents import Contents, same
from swaprt.model.snapshot import Snapshot, Tripwire
from swaprt.support import private
from swaprt.support.objects import named_by
from swaprt.support.tracebacks import is_users

HELPERS = 3  # calls from a `forward` to a function whose variables count


def _is_users(function: object) -> bool:
    return isinstance(function, types.FunctionType) and is_users(function.__code__.co_filename)


@functools.cache
def _names(code: types.CodeType) -> frozenset[str]:
    """With those of the lambdas and comprehensions in it."""
    return frozenset(code.co_names).union(*(_names(own) for own in code.co_consts if isinstance(own, types.CodeType)))


def users_code(modules: Sequence[nn.Module]) -> list[types.FunctionType]:
    """What the user has written of the modules' `forward`, with the methods, helpers and Functions that it names."""
    classes = dict.fromkeys(base for cls in dict.fromkeys(map(type, modules)) for base in cls.__mro__)
    tables = [*map(vars, classes), *map(vars, modules)]
    members = [(name, own) for table in tables for name, own in table.items() if _is_users(own)]
    found, names = list[Any](), {"forward"}
    for _ in range(1 + HELPERS):
        named = [own.__globals__.get(name) for own in found for name in sorted(_names(own.__code__))]
        named += [thing for function in found for thing in named_by(function)]
        functions = [own for own in named if isinstance(own, type) and issubclass(own, torch.autograd.Function)]
        named += [getattr(cls, name) for cls in functions for name in ("forward", "backward")]
        named += [own for name, own in members if name in names]
        found = list(dict.fromkeys([*found, *filter(_is_users, named)]))
        names = names.union(*(_names(own.__code__) for own in found))
    return found


class Variables:
    """The globals and closures that some functions name, with their contents."""

    def __init__(self, functions: Sequence[types.FunctionType]) -> None:
        self._globals = [
            (own.__globals__, name, own.__globals__[name])
            for own in functions
            for name in _names(own.__code__)
            if name in own.__globals__
        ]
        cells = [cell for own in functions for cell in own.__closure__ or () if cell != types.CellType()]
        self._cells = [(cell, cell.cell_contents) for cell in cells]
        self._contents = Contents()
        with private.no_torch_function():
            for *_, value in (*self._globals, *self._cells):
                self._contents.keep(value, depth=2)
        self.tensors = [kept.tensor for kept in self._contents.tensors]

    def changed(self) -> bool:
        with private.no_torch_function():
            return (
                any(not same(table.get(name), value) for table, name, value in self._globals)
                or any(not same(cell.cell_contents, value) for cell, value in self._cells)
                or self._contents.changed()
            )

    def restore(self) -> None:
        for table, name, value in self._globals:
            table[name] = value
        for cell, value in self._cells:
            cell.cell_contents = value
        with private.no_torch_function():
            self._contents.restore()


class Circumstances:
    def __init__(self, anatomy: Anatomy, attributes: Tripwire, code: Sequence[types.FunctionType]) -> None:
        """The `attributes` are as they are now."""
        self._anatomy, self._attributes, self._code = anatomy, attributes, code
        self._variables, self._trainable = Variables(code), anatomy.trainable()

    def tensors(self) -> list[Tensor]:
        return [*self._attributes.tensors, *self._variables.tensors]

    def hold(self) -> bool:
        if self._anatomy.trainable() != self._trainable or self._variables.changed():
            return False
        return self._attributes.same_objects()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Meanwhile they are as they were."""
        with contextlib.ExitStack() as stack:
            if not self.hold():
                stack.callback(Snapshot(self._anatomy.distinct).restore)
                stack.callback(Variables(self._code).restore)
                stack.callback(functools.partial(self._set_trainable, self._anatomy.trainable()))
                self._attributes.restore()
                self._variables.restore()
                self._set_trainable(self._trainable)
            yield

    def _set_trainable(self, flags: Sequence[bool]) -> None:
        with private.no_torch_function():
            for (_, weight), flag in zip(self._anatomy.weights, flags, strict=True):
                if weight.requires_grad != flag:
                    weight.requires_grad_(flag)
