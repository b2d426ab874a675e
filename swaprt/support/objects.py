"""Looks into, and writes to, the user's own containers and objects, where `tree` would take them apart and copy."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from swaprt.support import tree


def reachable(value: object, path: str = "", depth: int = 5) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values in containers and in objects' attributes, each with its path."""
    if isinstance(value, Tensor | bool | int | float | str | None):
        yield path, value
    elif depth and not isinstance(value, nn.Module | type | types.ModuleType) and not callable(value):
        if isinstance(value, dict):
            items: Any = [(f"[{key!r}]", item) for key, item in value.items()]
        elif isinstance(value, list | tuple | deque):
            items = [(f"[{index}]", item) for index, item in enumerate(value)]
        else:
            items = [(f".{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
        for step, item in items:
            yield from reachable(item, path + step, depth - 1)


def all_tensors(value: object) -> list[Tensor]:
    """Also those in objects that `tree` leaves whole, such as a distribution or a cache."""
    return [found for leaf in tree.flatten(value)[0] for _, found in reachable(leaf) if isinstance(found, Tensor)]


def update_tensors(change: Callable[[Tensor], Tensor], value: object) -> Any:
    """Like `tree.map_tensors`, but what can be changed in place is, so that whoever shares it still does."""
    if isinstance(value, Tensor):
        return change(value)
    children, structure = tree.flatten(value, stop=lambda inner: inner is not value)
    changed = [] if structure is None else [update_tensors(change, child) for child in children]
    if all(new is old for new, old in zip(changed, children, strict=False)):
        return value
    if isinstance(value, tuple):
        return tree.unflatten(changed, structure)
    if isinstance(value, list):
        value[:] = changed
    else:
        tree.fill(value, structure, changed)
    return value


def named_by(target: object) -> list[Any]:
    """What a function reaches without being given it."""
    if isinstance(target, functools.partial):
        return [*target.args, *target.keywords.values(), *named_by(target.func)]
    if isinstance(target, types.MethodType):
        return [target.__self__, *named_by(target.__func__)]
    if not isinstance(target, types.FunctionType):
        return []
    cells = [cell.cell_contents for cell in target.__closure__ or () if cell != types.CellType()]
    return cells + [target.__globals__[name] for name in target.__code__.co_names if name in target.__globals__]
