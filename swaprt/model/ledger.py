"""The places in a nest of containers and objects, such as a cache, and which of them have changed.

A place is known by its path, so that another rank can make the same change to its own copy of the nest.
"""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from swaprt import private, tree
from swaprt.model.contents import GENERATORS, LONG, SCALARS, Contents, is_opaque, same, slot_names
from swaprt.model.snapshot import ABSENT

DEPTH = 12
ITEM, ATTRIBUTE = 0, 1
Path = tuple[tuple[int, Hashable], ...]
Places = Mapping[Path, object]  # outer ones first


class Change(NamedTuple):
    path: Path
    value: object  # `ABSENT` if the place is gone
    in_place: bool = False  # it is the same object as before


def is_leaf(value: object) -> bool:
    """Whether there are no places in it."""
    if type(value) in SCALARS or isinstance(value, Tensor):
        return True
    return is_opaque(value) or (tree.is_plain(value) and not isinstance(value, np.ndarray))


class Ledger:
    """Use it with torch functions off. A decoder asks it twice for each layer and token, so that must be quick."""

    def __init__(self, root: object) -> None:
        self.root = root
        self._scan()

    def _scan(self) -> None:
        self._paths: list[Path] = []
        self._views: list[Collection[object]] = []  # they follow their containers
        self._key_views: list[Collection[object]] = []
        self._whole: dict[Path, Contents] = {}  # sets, arrays and the like, which have no paths within them
        pending, seen = deque[tuple[Path, Any]]([((), self.root)]), set[int]()
        while pending:
            path, holder = pending.popleft()
            if id(holder) in seen or len(path) > DEPTH:
                continue
            seen.add(id(holder))
            for kind, table in self._tables(path, holder):
                is_dict = isinstance(table, dict)
                self._views.append(dict.values(table) if is_dict else table)
                self._key_views += [dict.keys(table)] if is_dict else []
                for key, value in dict.items(table) if is_dict else enumerate(table):
                    self._paths.append((*path, (kind, key)))
                    if not is_leaf(value):
                        pending.append((self._paths[-1], value))
        self._outline = self._read_outline()
        self._take(list(itertools.chain.from_iterable(self._views)))

    def _tables(self, path: Path, holder: Any) -> list[tuple[int, Any]]:
        has_items = isinstance(holder, dict | list | tuple)
        irregular = isinstance(holder, (set, deque, np.ndarray, *GENERATORS)) or (not has_items and slot_names(holder))
        if irregular or (has_items and len(holder) > 4 * LONG):
            self._whole[path] = Contents(2)
            self._whole[path].keep(holder)
            return []
        return [(ITEM, holder)] * has_items + ([(ATTRIBUTE, vars(holder))] if hasattr(holder, "__dict__") else [])

    def _read_outline(self) -> tuple[list[int], list[object]]:
        return list(map(len, self._views)), list(itertools.chain.from_iterable(self._key_views))

    def _take(self, values: list[Any]) -> None:
        self._values = values
        self._versions = {id(value): private.version(value) for value in values if isinstance(value, Tensor)}

    def places(self) -> dict[Path, object]:
        return dict(zip(self._paths, self._values, strict=True))

    def wholes(self) -> Mapping[Path, Contents]:
        return self._whole

    def update(self) -> list[Change]:
        """What has changed since the ledger was made, or last updated."""
        old, versions = self._values, self._versions
        new = list(itertools.chain.from_iterable(self._views))
        differing = list(itertools.compress(itertools.count(), map(operator.is_not, old, new)))
        touched = [path for path, contents in self._whole.items() if contents.changed()]
        flat = all(is_leaf(old[index]) and is_leaf(new[index]) for index in differing)
        if flat and not touched and self._read_outline() == self._outline:
            self._take(new)
            changes = [Change(self._paths[index], new[index]) for index in differing]
        else:
            before = self.places()
            self._scan()
            changes = differences(before, self.places())
            changes += [Change(path, find(self.root, path), True) for path in touched if path in self._whole]
        if written := {key for key, version in self._versions.items() if versions.get(key, version) != version}:
            changes += [Change(path, value, True) for path, value in self.places().items() if id(value) in written]
        return changes


def differences(old: Places, new: Places) -> list[Change]:
    """The outermost changes that lead from one to the other, in an order in which `put` can make them."""
    replaced: set[Path] = set()
    changes = []
    for path, value in new.items():
        if path[:-1] in replaced:
            replaced.add(path)
        elif (before := old.get(path, ABSENT)) is not value and (type(value) is tuple or not same(before, value)):
            replaced.add(path)
            changes.append(Change(path, value))
    gone = [path for path in reversed(list(old)) if path not in new and path[:-1] not in replaced]
    return changes + [Change(path, ABSENT) for path in gone if len(path) == 1 or path[:-1] in new]


def find(holder: Any, path: Path) -> Any:
    for kind, key in path:
        table = vars(holder) if kind == ATTRIBUTE else holder
        holder = dict.__getitem__(table, key) if isinstance(table, dict) else table[key]
    return holder


def put(root: object, path: Path, value: object) -> None:
    """Past any methods of the holder's own. A tuple is replaced by a new one."""
    holder, (kind, key) = find(root, path[:-1]), path[-1]
    table: Any = vars(holder) if kind == ATTRIBUTE else holder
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
