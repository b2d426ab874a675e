"""The places in a nest of containers and objects, such as a cache, and which of them have changed.

A place is known by its path, so that another rank can make the same change to its own copy of the nest.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from swaprt.state.contents import GENERATORS, LONG, Contents, same, slots_of
from swaprt.state.snapshot import ABSENT
from swaprt.support import private, tree
from swaprt.support.opaque import is_opaque_class

DEPTH = 12
ITEM, ATTRIBUTE = 0, 1
_BUILT_IN = dict, list, tuple
Path = tuple[tuple[int, Hashable], ...]
Places = Mapping[Path, object]  # outer ones first


class Change(NamedTuple):
    path: Path
    value: object  # `ABSENT` if the place is gone
    in_place: bool = False  # it is the same object as before


def _is_leaf_class(cls: type) -> bool:
    """Whether there are no places in its instances."""
    return issubclass(cls, Tensor) or is_opaque_class(cls) or tree.is_plain_class(cls)


is_leaf_class: Callable[[type], bool] = functools.lru_cache(maxsize=1024)(_is_leaf_class)


def are_leaves(values: Iterable[object]) -> bool:
    return all(map(is_leaf_class, map(type, values)))


class Nest:
    """The places that a nest has now. It can read them again quickly, and holds on to none of their tensors."""

    def __init__(self, root: object, skipped: Collection[int] = ()) -> None:
        """It does not look into the objects whose ids are `skipped`."""
        self.paths: list[Path] = []
        self.wholes: dict[Path, Contents] = {}  # sets, arrays and the like, which have no paths within them
        self._views: list[Collection[object]] = []  # they follow their containers
        self._dicts: list[dict[Any, Any]] = []
        holders: list[tuple[Path, Any]] = [((), root)]
        seen = set(skipped)
        for path, holder in holders:  # which grows, from the outer ones inwards
            if (identity := id(holder)) in seen or path[DEPTH:]:
                continue
            seen.add(identity)
            shape = _shape_of(type(holder))
            if shape.irregular or (shape.items and len(holder) > 4 * LONG):
                self.wholes[path] = Contents(2)
                self.wholes[path].keep(holder)
                continue
            if shape.items:
                holders += self._enter(path, ITEM, holder, shape.keyed)
            if shape.attributes:
                holders += self._enter(path, ATTRIBUTE, holder.__dict__, True)
        self._key_views = list(map(dict.keys, self._dicts))
        self._outline = self._read_outline()

    def _enter(self, path: Path, kind: int, table: Any, keyed: bool) -> Iterable[tuple[Path, Any]]:
        """Returns its places that have further ones."""
        view = dict.values(table) if keyed else table
        paths = [(*path, (kind, key)) for key in (dict.__iter__(table) if keyed else range(len(table)))]
        self.paths += paths
        self._views += [view]
        self._dicts += [table] * keyed
        return itertools.compress(
            zip(paths, view, strict=True), map(operator.not_, map(is_leaf_class, map(type, view)))
        )

    def _read_outline(self) -> tuple[list[int], list[object]]:
        return list(map(len, self._views)), list(itertools.chain(*self._key_views))

    def values(self) -> list[Any]:
        return list(itertools.chain(*self._views))

    def places(self) -> dict[Path, object]:
        return dict(zip(self.paths, self.values(), strict=True))

    def differing(self, one: Sequence[object], other: Sequence[object]) -> list[int] | None:
        """The positions at which two readings differ, or None if places have come or gone."""
        if self._read_outline() != self._outline:
            return None
        return list(itertools.compress(itertools.count(), map(operator.is_not, one, other)))


class _Shape(NamedTuple):
    """Of a class's instances."""

    items: bool
    keyed: bool
    attributes: bool
    irregular: bool  # it has no paths within it


def _shape(cls: type) -> _Shape:
    items = issubclass(cls, _BUILT_IN)
    irregular = not items and (issubclass(cls, (set, deque, np.ndarray, *GENERATORS)) or bool(slots_of(cls)))
    return _Shape(items, issubclass(cls, dict), cls.__dictoffset__ != 0, irregular)


_shape_of: Callable[[type], _Shape] = functools.lru_cache(maxsize=256)(_shape)


class Ledger:
    """Use it with torch functions off. A decoder asks it twice for each layer and token, so that must be quick."""

    def __init__(self, root: object, skipped: Collection[int] = ()) -> None:
        self.root, self._skipped = root, skipped
        self._scan()

    def _scan(self) -> None:
        self._nest = Nest(self.root, self._skipped)
        self._values = self._nest.values()
        with_tensors = list(map(isinstance, self._values, itertools.repeat(Tensor)))
        tensors = dict(itertools.compress(enumerate(self._values), with_tensors))
        counted = map(operator.not_, map(Tensor.is_inference, tensors.values()))
        self._tensors: dict[int, Tensor] = dict(itertools.compress(tensors.items(), counted))  # by position
        self._versions = dict(zip(self._tensors, private.versions(self._tensors.values()), strict=True))

    def _count(self, positions: Iterable[int]) -> None:
        for index in positions:
            if isinstance(value := self._values[index], Tensor) and not value.is_inference():
                self._tensors[index], self._versions[index] = value, private.VERSION_GETTER(value)
            elif index in self._tensors:
                del self._tensors[index], self._versions[index]

    def update(self) -> list[Change]:
        """What has changed since the ledger was made, or last updated."""
        nest, old, new = self._nest, self._values, self._nest.values()
        written, versions = [], private.versions(self._tensors.values())
        if versions != list(self._versions.values()):
            written = [
                index for index, now in zip(self._tensors, versions, strict=True) if now != self._versions[index]
            ]
        differing = nest.differing(old, new)
        touched = [path for path, own in nest.wholes.items() if own.changed()] if nest.wholes else []
        if differing == [] and not touched and not written:  # the usual case
            return []
        swapped = [*map(old.__getitem__, differing or ()), *map(new.__getitem__, differing or ())]
        if differing is not None and not touched and are_leaves(swapped):
            self._values = new
            self._count(differing + written)
            changes = [Change(nest.paths[index], new[index]) for index in differing]
        else:
            self._scan()
            changes = differences(dict(zip(nest.paths, old, strict=True)), self._nest.places())
            changes += [Change(path, find(self.root, path), True) for path in touched if path in self._nest.wholes]
        if ids := set(map(id, map(old.__getitem__, written))):
            changes += [Change(path, value, True) for path, value in self._nest.places().items() if id(value) in ids]
        return changes


def differences(old: Places, new: Places) -> list[Change]:
    """The outermost changes that lead from one to the other, in an order in which `put` can make them."""
    replaced: set[Path] = set()
    changes = []
    for (path, value), before in zip(new.items(), map(old.get, new, itertools.repeat(ABSENT)), strict=True):
        if path[:-1] in replaced:
            replaced.add(path)
        elif before is not value and (type(value) in (tuple, Tensor) or not same(before, value)):
            replaced.add(path)
            changes.append(Change(path, value))
    gone = [path for path in reversed(list(old)) if path not in new and path[:-1] not in replaced]
    return changes + [Change(path, ABSENT) for path in gone if len(path) == 1 or path[:-1] in new]


def find(holder: Any, path: Path) -> Any:
    for kind, key in path:
        table = holder.__dict__ if kind == ATTRIBUTE else holder
        holder = table[key] if type(table) in _BUILT_IN or not isinstance(table, dict) else dict.__getitem__(table, key)
    return holder


def put(root: object, path: Path, value: object) -> None:
    """Past any methods of the holder's own. A tuple is replaced by a new one."""
    holder, (kind, key) = find(root, path[:-1]), path[-1]
    table: Any = holder.__dict__ if kind == ATTRIBUTE else holder
    if type(table) is dict and value is not ABSENT:  # the usual case
        table[key] = value
        return
    if isinstance(table, tuple):
        items, structure = tree.flatten(table, stop=lambda inner: inner is not table)
        items[operator.index(key)] = value  # type: ignore[arg-type]
        put(root, path[:-1], tree.unflatten(items, structure))
        return
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict if isinstance(table, dict) else list
    if value is ABSENT:
        base.__delitem__(table, key)
    elif base is list and key == len(table):
        list.append(table, value)
    else:
        base.__setitem__(table, key, value)
