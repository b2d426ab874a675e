"""What autograd saves for backward, kept in memory or swapped out.

A storage is swapped once, however many views of it are saved, and comes back once. A saved weight is
only a note of where to fetch it. Hooks switch off autograd's check for in-place writes, so it is made here.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from swaprt.support import private, tree
from swaprt.swap.pager import Pager
from swaprt.swap.slots import DataSlot, cell_of
from swaprt.swap.store import Ticket, geometry, storage_bytes, view_of

SMALLEST = 1 << 12  # bytes: below this, the bookkeeping outweighs the tensor


class Usage:
    """The bytes of saved activations that are resident, over all microbatches."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self.allowed = 0  # beyond this, even what the plan would keep is swapped


class Saved:
    """One storage. It lives as long as any saved view of it."""

    def __init__(self, usage: Usage, data: Tensor, position: int) -> None:
        self.usage, self.size, self.position = usage, data.numel(), position
        self.storage = weakref.ref(data.untyped_storage())
        self.data: Tensor | None = data
        self.ticket: Ticket | None = None
        self.counted = False
        self.count(True)

    def count(self, resident: bool) -> None:
        self.usage.live += self.size * (resident - self.counted)
        self.counted = resident

    def __del__(self) -> None:
        self.count(False)


class Stash:
    """The saved tensors of one microbatch in one stage."""

    def __init__(self, pager: Pager, usage: Usage, weights: set[int]) -> None:
        self._pager, self._store, self._usage, self._weights = pager, pager.store, usage, weights
        self._by_storage: dict[tuple[int, int], weakref.ref[Saved]] = {}
        self._order: list[weakref.ref[Saved]] = []
        self._settled = 0

    def end_unit(self, swap: bool) -> None:
        """Swap out what the unit that just ran has saved, if the plan says so or memory has run short."""
        usage = self._usage
        usage.peak = max(usage.peak, usage.live + self._pager.used + self._store.leaving_bytes)
        first, self._settled = self._settled, len(self._order)
        for position in range(first if usage.live <= usage.allowed else 0, self._settled):
            saved = self._order[position]()
            if (
                saved is not None
                and saved.data is not None
                and ((swap and position >= first) or usage.live > usage.allowed)
            ):
                saved.ticket, saved.data = self._store.put(saved.data), None
                saved.count(False)

    def pack(self, tensor: Tensor) -> Any:
        with private.no_torch_function():
            witness, source = tensor.detach(), None  # shares the version counter
            if type(witness) is Tensor and tensor.layout is torch.strided and not (tensor.is_conj() or tensor.is_neg()):
                source = self._source(tensor)
            where = (
                None
                if source is None
                else source.where
                if type(source) is DataSlot and source.out
                else geometry(tensor)
            )
            if source is not None:
                witness.data = tensor.new_empty(0)
            return source, where, witness, private.version(tensor)

    def release_weights(self, result: object) -> None:
        """A custom Function may keep a view of a weight as an attribute of its context, where no hook sees it.

        That would keep the weight from being evicted until backward, so the context gets a stand-in.
        """

        def released(tensor: Tensor) -> Tensor:
            slot = self._paged_under(tensor) if type(tensor) is Tensor and not tensor.requires_grad else None
            return tensor if slot is None else slot.proxy(geometry(tensor))

        with private.no_torch_function():
            for context in {tensor.grad_fn for tensor in tree.tensors(result)}:
                for name, kept in list(getattr(context, "__dict__", {}).items()):
                    if type(kept) in (Tensor, tuple, list) and any(map(self._paged_under, tree.tensors(kept))):
                        setattr(context, name, tree.map_tensors(released, kept))

    def _paged_under(self, tensor: Tensor) -> DataSlot | None:
        key = private.storage_id(tensor)
        slot = self._pager.by_storage.get(key)
        return slot if slot is not None and private.storage_id(slot.parameter) == key else None

    def _source(self, tensor: Tensor) -> Saved | DataSlot | None:
        if (cell := cell_of(tensor)) is not None:
            return cell.data
        if (slot := self._paged_under(tensor)) is not None:
            return slot
        storage, key = tensor.untyped_storage(), private.storage_id(tensor)
        if key in self._weights or storage.nbytes() < SMALLEST or tensor.device != self._store.device.torch:
            return None
        known = self._by_storage.get((key, private.version(tensor)))
        if known is None or (saved := known()) is None or saved.storage() is not storage:
            saved = Saved(self._usage, storage_bytes(tensor), len(self._order))
            self._by_storage[key, private.version(tensor)] = weakref.ref(saved)
            self._order.append(weakref.ref(saved))
        return saved

    def unpack(self, packed: Any) -> Tensor:
        source, where, witness, version = packed
        with private.no_torch_function():
            if private.version(witness) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation"
                )
            if source is None:
                return witness
            if type(source) is DataSlot:
                return view_of(self._pager.fetch(source, changing=False), where)
            if source.data is None:
                source.data, source.ticket = self._store.get(source.ticket), None
                source.count(True)
            self.prefetch(source.position)
            return view_of(source.data, where)

    def prefetch(self, before: int | None = None) -> None:
        """Start to fetch what backward will ask for next."""
        ahead = 0
        for position in range((len(self._order) if before is None else before) - 1, -1, -1):
            if (saved := self._order[position]()) is not None:
                if (ahead := ahead + saved.size) > self._store.window:
                    return
                if saved.ticket is not None:
                    self._store.prefetch(saved.ticket)
                    saved.count(True)
