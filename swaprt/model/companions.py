"""A parameter of a library's own class, such as a quantised one, has tensors beside its data: its companions.

All must be on its device. Its *scales* are the large ones in an object that it carries, which go where it goes and are
freed where it is not. An *alias* is a second tensor on all of its data, and would keep that memory alive.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.model import absent
from swaprt.model.anatomy import Anatomy, State
from swaprt.support import private
from swaprt.support.opaque import is_opaque

TABLE = 256  # elements. A companion of no more is a table of codes or a number, which weights may share.
DEPTH = 3

Place = tuple[dict[str, Any], str]  # an object's attributes, and the name of one


def _places(attributes: dict[str, Any], depth: int) -> Iterator[Place]:
    for name, value in attributes.items():
        if name.startswith("_") or isinstance(value, nn.Parameter):
            continue
        if isinstance(value, Tensor):
            yield attributes, name
        elif depth and hasattr(value, "__dict__") and not is_opaque(value):
            yield from _places(vars(value), depth - 1)


def _is_a_librarys(tensor: Tensor) -> bool:
    foreign = (base for base in type(tensor).__mro__ if base not in nn.Parameter.__mro__)
    return isinstance(tensor, nn.Parameter) and any(base.__module__.partition(".")[0] != "swaprt" for base in foreign)


def places(module: nn.Module, parameter: Tensor) -> list[Place]:
    """Where such a parameter and its module keep its companions."""
    if not _is_a_librarys(parameter):
        return []
    found = [*_places(vars(parameter), DEPTH), *_places(vars(module), DEPTH)]
    return list({(id(table), name): (table, name) for table, name in found}.values())


def of_module(module: nn.Module) -> list[Tensor]:
    """Those of all its own parameters."""
    parameters = filter(lambda own: own is not None, private.parameter_slots(module).values())
    return [table[name] for parameter in parameters for table, name in places(module, parameter)]


def companions(anatomy: Anatomy, state: State) -> list[Tensor]:
    found = (table[name] for table, name in places(anatomy.named[state.name.rpartition(".")[0]], state.tensor))
    return list({id(tensor): tensor for tensor in found}.values())


def scales(parameter: Tensor) -> list[Tensor]:
    """In the same order on every rank."""
    own = vars(parameter)
    if not own or not _is_a_librarys(parameter):
        return []
    with private.no_torch_function():
        return [table[name] for table, name in _places(own, DEPTH) if table is not own and table[name].numel() > TABLE]


def pieces(state: State) -> list[Tensor]:
    """The tensor of a state, and then its scales."""
    return [state.tensor, *scales(state.tensor)]


def is_alias(other: Tensor, parameter: Tensor) -> bool:
    with private.no_torch_function():
        alike = (other.shape, other.dtype) == (parameter.shape, parameter.dtype)
        return alike and private.storage_id(other) == private.storage_id(parameter)


def aliases(anatomy: Anatomy, state: State) -> list[Tensor]:
    return [other for other in companions(anatomy, state) if is_alias(other, state.tensor)]


@contextlib.contextmanager
def following(anatomy: Anatomy, state: State, device: torch.device) -> Iterator[None]:
    """Around a change of the parameter's storage."""
    same_data = aliases(anatomy, state)
    yield
    with private.no_torch_function():
        for alias in same_data:
            private.set_data(alias, state.tensor.detach())
        for other in () if absent.is_away(state.tensor) else companions(anatomy, state):
            if other.device != device and not other.is_meta:
                private.set_data(other, other.to(device))
