"""`optimizer.state` in the script's process, which also shows the entries that the optimizer's twins have."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.remote import crew, places, weights
from swaprt.remote.places import Place
from swaprt.support import tree
from swaprt.support.signatures import Function
from swaprt.weights.optimizers import parameters_of

Outline = dict[str, tuple[str, list[int], bool] | bytes]  # a tensor's dtype, shape and place, or a packed value


class _Entry(dict[str, Any]):
    """Of a weight that is away. What is put into it goes to the holders."""

    def __init__(self, optimizer: Optimizer, place: Place, outline: Outline) -> None:
        super().__init__()
        self._optimizer, self._place = optimizer, place
        for key, own in outline.items():
            if isinstance(own, bytes):
                dict.__setitem__(self, key, tree.unpack(own))
            else:
                like = torch.empty(own[1], dtype=tree.DTYPES[own[0]], device="meta")
                view = weights.view_of(place.tensor, (optimizer, key), like, torch.device("cpu") if own[2] else None)
                dict.__setitem__(self, key, view)

    def __setitem__(self, key: str, value: Any) -> None:
        if value is not self.get(key) or not isinstance(value, Tensor):
            weights.fetched.put(
                self._place._replace(part=(self._optimizer, key)), tree.map_tensors(weights.real, value)
            )
            super().__setitem__(key, value)

    def _after(self, change: Function, *args: Any, **kwargs: Any) -> Any:
        own = tree.map_tensors(weights.real, dict(self))
        result = change(own, *args, **kwargs)
        self.replace(own)
        return result

    def replace(self, entry: dict[str, Any] | None) -> None:
        own = tree.map_tensors(weights.real, entry and dict(entry))
        weights.fetched.put(self._place._replace(part=(self._optimizer, None)), own)
        crew.get().epoch += 1
        super().clear()
        super().update(own or {})

    update = functools.partialmethod(_after, dict.update)
    pop = functools.partialmethod(_after, dict.pop)
    clear = functools.partialmethod(_after, dict.clear)
    setdefault = functools.partialmethod(_after, dict.setdefault)
    __delitem__ = functools.partialmethod(_after, dict.__delitem__)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class States(defaultdict[Any, Any]):
    was_cleared = False
    _optimizer: weakref.ref[Optimizer]
    _seen: tuple[int, dict[Tensor, _Entry]] = -1, {}

    @classmethod
    def put_in(cls, optimizer: Optimizer) -> None:
        optimizer.state = made = cls(dict, dict.items(optimizer.state))
        made._optimizer = weakref.ref(optimizer)

    def _elsewhere(self) -> dict[Tensor, _Entry]:
        if crew.thread.in_request or self.was_cleared or (optimizer := self._optimizer()) is None:
            return {}
        if self._seen[0] != crew.get().epoch:
            crew.get().world.settle()
            found = crew.get().everywhere(_outlines, optimizer, reads=True)
            self._seen = crew.get().epoch, {place.tensor: _Entry(optimizer, place, own) for place, own in found}
        return self._seen[1]

    def _whole(self) -> dict[Any, Any]:
        elsewhere = {weight: entry for weight, entry in self._elsewhere().items() if entry}
        return dict(dict.items(self)) | elsewhere

    def __missing__(self, key: Any) -> Any:
        return elsewhere[key] if key in (elsewhere := self._elsewhere()) else super().__missing__(key)

    def __setitem__(self, key: Any, entry: Any) -> None:
        if key not in (elsewhere := self._elsewhere()):
            super().__setitem__(key, entry)
        elif entry is not elsewhere[key]:
            elsewhere[key].replace(entry)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def pop(self, key: Any, *default: Any) -> Any:
        if not (entry := self._elsewhere().get(key)):
            return super().pop(key, *default)
        old = tree.map_tensors(weights.real, dict(entry))
        entry.replace(None)
        return old

    def get(self, key: Any, default: Any = None) -> Any:
        return dict.get(self, key) if dict.__contains__(self, key) else self._elsewhere().get(key) or default

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._whole())

    def __len__(self) -> int:
        return len(self._whole())

    def keys(self) -> Any:
        return self._whole().keys()

    def values(self) -> Any:
        return self._whole().values()

    def items(self) -> Any:
        return self._whole().items()

    def clear(self) -> None:
        self.was_cleared |= not crew.thread.in_request
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict, self._whole())


def _outlines(optimizer: Optimizer) -> list[tuple[Place, Outline]]:
    world, identities = crew.get().world, set(map(id, parameters_of(optimizer)))

    def describe(value: object) -> Any:
        return (
            (tree.dtype_name(value.dtype), list(value.shape), value.is_cpu)
            if isinstance(value, Tensor)
            else tree.pack(value)
        )

    def own() -> list[tuple[int, int, Outline]]:
        return [
            (
                split.number,
                state.index,
                {key: describe(value) for key, value in optimizer.state.get(state.tensor, {}).items()},
            )
            for split in places.splits_with(parameters_of(optimizer))
            for state in split.weights.anatomy.states_among(identities)
            if split.weights.speaks_for(state) and world.main not in split.weights.keepers(state)
        ]

    shares = crew.together("optimizer.state", lambda: world.gather("listing it", list[tuple[int, int, Any]], own))
    return [(Place(pipeline, state), outline) for share in shares for pipeline, state, outline in share]
