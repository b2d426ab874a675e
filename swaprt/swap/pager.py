"""Keeps weights, gradients and optimizer state within a capacity, by evicting what is needed furthest ahead.

The order of uses, which the schedule gives, only decides what to evict and what to fetch early. See `slots`.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from swaprt.support import private
from swaprt.swap.slots import CELL, Cell, DataSlot, Proxy, Slot, StateSlot, paged_class
from swaprt.swap.store import Store, geometry, storage_bytes, view_of


class Pager:
    def __init__(self, store: Store) -> None:
        self.store, self.capacity = store, 0
        self.cells: dict[int, Cell] = {}  # by the parameter's id
        self.used = 0
        self.computing = False  # inside a pipeline call, where the record says that no weight changes
        self.pinned: Sequence[Slot] = ()
        self.by_storage: dict[int, DataSlot] = {}
        self._resident: dict[Slot, None] = {}  # or on its way in
        self._order: list[Slot] = []
        self._cursor = 0

    # Membership

    def manage(self, parameter: Tensor) -> Cell:
        if id(parameter) not in self.cells:
            cell = self.cells[id(parameter)] = vars(parameter)[CELL] = Cell(self, parameter)
            self._index(cell.data)
            self.admit(cell.data)
            if parameter.grad is not None:
                self.admit(cell.gradient)
            parameter.__class__ = paged_class(cell.original)
        return self.cells[id(parameter)]

    def release(self, parameter: Tensor, keep: bool) -> None:
        """Stop paging a parameter. With `keep`, all of it is brought back first, and if that fails it stays paged."""
        if (cell := self.cells.get(id(parameter))) is None:
            return
        capacity, self.capacity = self.capacity, 1 << 62  # what comes back must not push out what is still to come
        try:
            for slot in cell.slots():
                if keep and slot.out:
                    self.fetch(slot, changing=True)
        finally:
            self.capacity = capacity
        del self.cells[id(parameter)]
        for slot in cell.slots():
            self.discard(slot, resident=False)
        if cell.accumulator is not None:
            cell.accumulator[1].remove()
        self._unindex(cell.data)
        cell.data.adopt([])
        parameter.__class__ = cell.original
        del vars(parameter)[CELL]

    def _index(self, slot: DataSlot) -> None:
        slot.storage = private.storage_id(slot.parameter)
        self.by_storage[slot.storage] = slot

    def _unindex(self, slot: DataSlot) -> None:
        if self.by_storage.get(slot.storage) is slot:
            del self.by_storage[slot.storage]

    def watch_gradients(self) -> None:
        for cell in self.cells.values():
            self.watch_gradient(cell)

    def watch_gradient(self, cell: Cell) -> None:
        """Autograd adds to `.grad` without asking the parameter's class, so fetch it just before."""
        if cell.accumulator is None and cell.data.parameter.requires_grad:
            with private.no_torch_function(), private.no_dispatch_modes(), torch.inference_mode(False):
                with torch.enable_grad():
                    node = torch.autograd.graph.get_gradient_edge(cell.data.parameter).node

            def before(gradients: Any, slot: Slot = cell.gradient) -> None:
                if gradients[0] is not None:
                    self.fetch(slot, changing=True)

            cell.accumulator = node, node.register_prehook(before)

    def admit(self, slot: Slot) -> None:
        if slot not in self._resident:
            self._resident[slot] = None
            self.used += slot.size

    def discard(self, slot: Slot, resident: bool) -> None:
        """Forget the swapped copy, because the owner has replaced or dropped the tensor."""
        slot.out, slot.ticket = False, None
        self.admit(slot) if resident else self._dismiss(slot)

    def _dismiss(self, slot: Slot) -> None:
        if slot in self._resident:
            del self._resident[slot]
            self.used -= slot.size

    # Foresight

    def expect(self, order: Iterable[Slot]) -> None:
        """The uses to come, in order. After the last, the order is taken to start again."""
        for slot in self._order:
            slot.uses = []
        self._order, self._cursor = list(order), 0
        for position, slot in enumerate(self._order):
            slot.uses.append(position)

    def seek(self, position: int, horizon: int = 0) -> None:
        """Start to fetch all that is needed up to `horizon`, as far as there is room."""
        self._cursor = position
        for slot in self._order[position:horizon]:
            if not self._fetch_early(slot):
                break

    def _next_use(self, slot: Slot) -> int:
        index = bisect.bisect_left(slot.uses, self._cursor)
        return slot.uses[index] if index < len(slot.uses) else len(self._order) + (slot.uses or [len(self._order)])[0]

    def _look_ahead(self) -> None:
        ahead = 0
        for slot in self._order[self._cursor + 1 : self._cursor + 16]:
            if (ahead := ahead + slot.size) > 2 * self.store.window:
                return
            self._fetch_early(slot)

    def _fetch_early(self, slot: Slot) -> bool:
        """False if there is no room for it."""
        if slot.out and slot not in self._resident:
            if not self.make_room(slot.size, self._next_use(slot)):
                return False
            assert slot.ticket is not None
            self.store.prefetch(slot.ticket)
            self.admit(slot)
        return True

    # Moving

    def fetch(self, slot: Slot, changing: bool) -> Any:
        with private.no_torch_function(), private.no_dispatch_modes(), torch.inference_mode(False):
            if (position := self._next_use(slot)) < min(self._cursor + 64, len(self._order)):
                self._cursor = position
            pinned, self.pinned = self.pinned, (*self.pinned, slot)
            try:
                if slot not in self._resident:
                    self.make_room(slot.size)
                    self.admit(slot)
                if slot.out:
                    assert slot.ticket is not None
                    slot.write(view_of(self.store.get(slot.ticket), slot.where))
                    slot.out = False
                    if type(slot) is DataSlot:
                        self._index(slot)
                if changing:
                    slot.ticket, slot.writes = None, slot.writes + 1
                self._look_ahead()
            finally:
                self.pinned = pinned
            return slot.read()

    def make_room(self, size: int = 0, later_than: int = -1) -> bool:
        """Evict what is needed later than that, until `size` more bytes fit. False if they do not."""
        if self.used + size > self.capacity:
            with private.no_torch_function():
                for slot in sorted(self._resident, key=self._next_use, reverse=True):
                    if self.used + size <= self.capacity or self._next_use(slot) <= later_than:
                        break
                    if slot not in self.pinned:
                        self._evict(slot)
        return self.used + size <= self.capacity

    def _evict(self, slot: Slot) -> None:
        tensor = None if slot.out else slot.read()
        if slot.out and slot.ticket is not None:
            slot.ticket.abandon()  # it was fetched early, in vain
        elif tensor is not None:
            # While something else refers to the memory, evicting frees nothing and could lose a write.
            if tensor.layout is not torch.strided or type(tensor) is Proxy:
                return
            waiting = slot.ticket is not None and slot.ticket.source is not None
            known = 1 + waiting + (len(slot.aliases) if type(slot) is DataSlot else 0)
            if private.storage_users(tensor) > known or (
                type(slot) is not DataSlot and private.python_references(tensor) > (type(slot) is StateSlot)
            ):
                return
            if slot.origin is not None and slot.origin.version != private.version(tensor):
                slot.origin = None
            slot.ticket = slot.ticket or self.store.put(storage_bytes(tensor), slot.origin)
            slot.where, slot.out = geometry(tensor), True
            if type(slot) is DataSlot:
                self._unindex(slot)
            slot.write(None)
        self._dismiss(slot)
