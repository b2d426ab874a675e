"""Views of one memory arrive as separate copies. Once one of them is written, the others are out of date."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from swaprt.support import private


class Aliases:
    def __init__(self, tensors: Sequence[Tensor], groups: Sequence[Sequence[int]]) -> None:
        self._origins: dict[int, int] = {}  # by storage: that of its group's first
        self._others: dict[int, list[tuple[Tensor, int]]] = {}  # by storage, with their versions
        for group in groups:
            members = {private.storage_id(tensors[index]): tensors[index].detach() for index in group}
            for storage in members:
                self._origins[storage] = next(iter(members))
                self._others[storage] = [(t, private.version(t)) for other, t in members.items() if other != storage]

    def outdated(self, tensor: Tensor) -> bool:
        others = self._others.get(private.storage_id(tensor), ()) if self._others else ()
        return any(private.version(other) != version for other, version in others)

    def groups(self, tensors: Sequence[Tensor]) -> list[list[int]]:
        """For the next stage."""
        by_storage = defaultdict(list)
        for index, storage in enumerate(map(private.storage_id, tensors) if len(tensors) > 1 else ()):
            by_storage[self._origins.get(storage, storage)].append(index)
        return [group for group in by_storage.values() if len(group) > 1]
