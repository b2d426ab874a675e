"""Undoes what a run on stand-ins writes to real tensors, since operators on known values really run."""

from __future__ import annotations

import weakref

from torch import Tensor, UntypedStorage, strided

from swaprt.support import private


class Backups:
    def __init__(self) -> None:
        self._copies = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()

    def keep(self, tensor: Tensor) -> None:
        """It is about to be written to."""
        if tensor.layout is strided and not private.is_fake(tensor):
            if (storage := private.unwrapped(tensor).untyped_storage()) not in self._copies:
                self._copies[storage] = storage.clone()

    def restore(self) -> None:
        for storage, copy in self._copies.items():
            storage[: copy.nbytes()].copy_(copy)  # it may have grown
        self._copies.clear()
