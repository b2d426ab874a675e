"""Finds what the script has changed in the objects that the workers have copies of, and repeats that there."""

from __future__ import annotations

import gc
import itertools
import operator
import types
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from swaprt.remote import code
from swaprt.state.contents import (
    GENERATORS,
    SCALARS,
    Contents,
    KeptTensor,
    get_random_state,
    refill,
    same,
    set_random_state,
    slot_names,
)
from swaprt.state.snapshot import SMALL
from swaprt.support import private, tracebacks
from swaprt.support.opaque import is_opaque
from swaprt.support.stamps import KEPT, Stamps

_GONE = object()
_BOOKKEEPING = "_swaprt", "_abc_", "__slotnames__", "__warningregistry__", "__annotations__", private.CALL_SLOT


class Change(NamedTuple):
    function: Any
    thing: object
    contents: Any


class Attributes:
    """Those of an object, a class or a module, or `only` some."""

    def __init__(self, thing: object, table: dict[str, Any], only: Collection[str] | None = None) -> None:
        self.thing, self.table, self._only = thing, table, only
        self._seen = self._now()
        self.loose: dict[str, Contents] = {}  # of values that calls have made, of which each rank has its own

    def _now(self) -> dict[str, Any]:
        if self._only is None:
            return dict(self.table)
        return {name: self.table[name] for name in self._only if name in self.table}

    def _differing(self, now: dict[str, Any]) -> list[str]:
        seen = self._seen
        if len(now) == len(seen) and all(map(operator.is_, now.values(), seen.values())):
            return []
        names = [name for name in {**seen, **now} if not same(now.get(name, _GONE), seen.get(name, _GONE))]
        return [name for name in names if not name.startswith(_BOOKKEEPING) and not _is_our_patch(now.get(name))]

    def change(self) -> Change | None:
        now = self._now()
        names = {*self._differing(now), *(name for name, contents in self.loose.items() if contents.changed())}
        if not names:
            return None
        self._seen, self.loose = now, {name: own for name, own in self.loose.items() if name not in names}
        given = tuple((name, now[name]) for name in names if name in now)
        return Change(_set_attributes, self.thing, (given, tuple(names - now.keys())))

    def renew(self) -> None:
        now = self._now()
        for name in self._differing(now):
            self.loose.pop(name, None)
            if name in now and type(now[name]) not in SCALARS:
                self.loose[name] = Contents()
                self.loose[name].keep(now[name])
        for name in self.loose:
            self.loose[name] = Contents()
            self.loose[name].keep(now.get(name))
        self._seen = now


def _is_our_patch(value: object) -> bool:
    return any(tracebacks.is_ours(own.__code__.co_filename) for own in itertools.islice(code.functions_in(value), 1))


def _set_attributes(thing: object, contents: tuple[Sequence[tuple[str, object]], Sequence[str]]) -> None:
    given, removed = contents
    for name, value in given:
        setattr(thing, name, value) if isinstance(thing, type) else vars(thing).update({name: value})
    for name in filter(vars(thing).__contains__, removed):
        delattr(thing, name) if isinstance(thing, type) else vars(thing).pop(name)


class Items:
    """Those of a container, or of a closure's cell."""

    loose: Collection[str] = ()
    _seen: tuple[object, ...]

    def __init__(self, thing: Any) -> None:
        self.thing, self.table = thing, thing if isinstance(thing, dict) else None
        self.renew()

    def _now(self) -> tuple[object, ...]:
        thing = self.thing
        if isinstance(thing, dict):
            return tuple(itertools.chain.from_iterable(thing.items()))
        return code.contents_of(thing) if type(thing) is types.CellType else tuple(thing)

    def change(self) -> Change | None:
        now, seen = self._now(), self._seen
        if len(now) == len(seen) and (all(map(operator.is_, now, seen)) or all(map(same, now, seen))):
            return None
        self._seen = now
        return Change(_set_items, self.thing, now)

    def renew(self) -> None:
        self._seen = self._now()


def _set_items(thing: Any, items: tuple[Any, ...]) -> None:
    if type(thing) is types.CellType:
        code.fill_cell(thing, items)
    else:
        refill(thing, dict(zip(items[::2], items[1::2], strict=True)) if isinstance(thing, dict) else items)


class Values:
    """Those of a tensor that is no weight, of an array, of a generator, or of an object's slots."""

    table, loose = None, ()

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self._keep()

    def _keep(self) -> None:
        self._seen: KeptTensor | Contents
        if isinstance(self.thing, Tensor):
            self._seen = KeptTensor(self.thing, SMALL * self.thing.is_cpu)
        else:
            self._seen = Contents()
            self._seen.keep(self.thing)

    def change(self) -> Change | None:
        if not self._seen.changed():
            return None
        self._keep()
        if not isinstance(self.thing, (Tensor, np.ndarray, *GENERATORS)):
            slots = [(name, getattr(self.thing, name)) for name in slot_names(self.thing) if hasattr(self.thing, name)]
            return Change(_set_slots, self.thing, slots)
        if isinstance(self.thing, GENERATORS):
            return Change(set_random_state, self.thing, get_random_state(self.thing))
        return Change(
            _set_values, self.thing, self.thing.detach() if isinstance(self.thing, Tensor) else self.thing.copy()
        )

    def renew(self) -> None:
        if self._seen.changed():
            self._keep()


def _set_slots(thing: object, slots: Sequence[tuple[str, object]]) -> None:
    for name, value in slots:
        object.__setattr__(thing, name, value)


def _set_values(thing: Any, values: Any) -> None:
    if isinstance(thing, np.ndarray):
        thing[...] = values
    elif (thing.shape, thing.dtype, thing.device) == (values.shape, values.dtype, values.device):
        with torch.no_grad():
            private.outside_inference(thing).copy_(values)
    else:
        thing.data = values


Watched = Attributes | Items | Values


def own_table(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which has a stamp."""
    return gc.get_referents(vars(cls))[0]


def ways_to_watch(thing: Any) -> list[Watched]:
    if isinstance(thing, (Tensor, np.ndarray, *GENERATORS)):
        return [Values(thing)]
    if isinstance(thing, type):
        is_own = not code.has_its_name(thing) and thing.__module__ != "builtins"
        return [Attributes(thing, own_table(thing))] * is_own
    found: list[Watched] = [Items(thing)] if isinstance(thing, dict | list | set | deque | types.CellType) else []
    found += [Values(thing)] if not is_opaque(thing) and slot_names(thing) and not isinstance(thing, PurePath) else []
    has_attributes = type(getattr(thing, "__dict__", None)) is dict and (vars(thing) or not found)
    if has_attributes and (isinstance(thing, nn.Module) or not is_opaque(thing)):
        found.append(Attributes(thing, vars(thing)))
    return found


class Group:
    """A model has thousands of dicts, and nearly always none has changed."""

    def __init__(self, watched: Iterable[Watched]) -> None:
        self._stamped, self._empty, self._others = list[Watched](), list[Watched](), list[Watched]()
        for own in watched:
            is_empty = isinstance(own, Items) and type(own.thing) is not types.CellType and not own.thing
            (self._stamped if KEPT and own.table is not None else self._empty if is_empty else self._others).append(own)
        self._stamps = Stamps(own.table for own in self._stamped if own.table is not None)
        self._containers = [own.thing for own in self._empty]
        self._loose: list[Watched] = []

    def suspects(self) -> list[Watched]:
        """Call `change` or `renew` on each."""
        if any(self._containers):
            self._others += [own for own in self._empty if own.thing]
            self._empty = [own for own in self._empty if not own.thing]
            self._containers = [own.thing for own in self._empty]
        stamped = (
            [] if self._stamps.unchanged() or not KEPT else list(map(self._stamped.__getitem__, self._stamps.changed()))
        )
        if stamped:
            self._stamps.renew()
        self._loose = list(dict.fromkeys([*(own for own in self._loose if own.loose), *stamped]))
        return self._loose + self._others
