"""A weight that the script's process shares with other ranks, as it does a tied one, is an ordinary tensor there.

Before each request, what the script has done to such a weight or to its gradient goes to the other holders. A write
shows in a tensor's version, unless it went through `.data`. So a tensor whose `.data` or `.grad` has been asked for
is compared by a checksum.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.compat import splits
from swaprt.compat.splits import Split
from swaprt.remote import crew, places
from swaprt.remote.places import GRADIENT, Place
from swaprt.support import patches, private

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_COLUMNS = 1021
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _checksum(tensor: Tensor | None) -> bytes:
    """The sums of the rows and of the columns of its bits, so that it also changes when values only move."""
    if tensor is None:
        return b""
    flat = tensor.detach().to_dense().reshape(-1)
    bits = flat.view(_BITS.get(flat.itemsize, torch.int64))
    table, rest = bits[: (end := len(bits) - len(bits) % _COLUMNS)].view(-1, _COLUMNS), bits[end:]
    sums = [table.sum(axis, dtype=bits.dtype) for axis in (0, 1)]
    return torch.cat([*sums, rest]).cpu().numpy().tobytes()


class _Shared:
    """Of one pipeline, as it was after the latest request."""

    def __init__(self, split: Split) -> None:
        weights = split.weights
        self.holders = weights.holders
        self.states = [s for s in weights.local() if len(weights.holders[s.index]) > 1]
        self.places = [Place(split.number, state.index) for state in self.states]
        self.exposed: dict[Place, bytes] = {}
        self.renew()

    def _now(self) -> tuple[list[Any], list[int]]:
        tensors = [place.tensor for place in self.places]
        with private.no_torch_function():
            tensors += map(_GRAD.__get__, list(tensors))
            return tensors, [0 if own is None else private.version(own) for own in tensors]

    def renew(self) -> None:
        tensors, self._versions = self._now()
        self._identities = list(map(id, tensors))
        self.by_id = dict(zip(self._identities, self.places, strict=False))
        self.exposed = {place: _checksum(place.read()) for place in self.exposed}

    def changed(self) -> list[Place]:
        tensors, versions = self._now()
        found = [place for place, checksum in self.exposed.items() if _checksum(place.read()) != checksum]
        self.exposed = {place: own for place, own in self.exposed.items() if _has_aliases(place)}
        if versions != self._versions or list(map(id, tensors)) != self._identities:
            every = [*self.places, *(place._replace(part=GRADIENT) for place in self.places)]
            same = map(operator.eq, zip(map(id, tensors), versions), zip(self._identities, self._versions))  # noqa: B905
            found += [place for place, unchanged in zip(every, same, strict=True) if not unchanged]
        return list(dict.fromkeys(found))


def _has_aliases(place: Place) -> bool:
    with private.no_torch_function():
        return place.part == 0 and private.storage_users(place.tensor) > 1


_shared: weakref.WeakKeyDictionary[Split, _Shared] = weakref.WeakKeyDictionary()


def renew() -> None:
    for split in list(splits.living.values()):
        if (own := _shared.get(split)) is None or own.holders is not split.weights.holders:
            _shared[split] = _Shared(split)
        else:
            with crew.passing_through():
                own.renew()


def send_changes() -> None:
    for own in list(_shared.values()):
        if own.states and own.places[0].pipeline in splits.living:
            with crew.passing_through():
                values = [(place, place.read()) for place in own.changed()]
            for place, value in values:
                places.store(place, value, has_it=True)


def _expose(weight: Tensor, part: int | str) -> None:
    for own in list(_shared.values()):
        if (place := own.by_id.get(id(weight))) is not None and place.pipeline in splits.living:
            if (place := place._replace(part=part)) not in own.exposed:
                crew.get().world.settle()
                with crew.passing_through():
                    own.exposed[place] = _checksum(place.read())


def watch(make_whole: Callable[[Tensor], None]) -> None:
    """For the rest of the process. A weight that the script gives another shape or dtype cannot stay split."""

    def reader(plain: Any, part: int | str) -> Callable[[Tensor], Any]:
        def read(weight: Tensor) -> Any:
            if not crew.thread.in_request:
                _expose(weight, part)
            return plain.__get__(weight)

        return read

    def set_data(weight: Tensor, data: Tensor) -> None:
        if not crew.thread.in_request and splits.living and isinstance(data, Tensor):
            if (data.shape, data.dtype, data.device) != (weight.shape, weight.dtype, weight.device):
                make_whole(weight)
            _expose(weight, 0)
        _DATA.__set__(weight, data)

    data, grad = (
        property(reader(_DATA, 0), set_data),
        property(reader(_GRAD, GRADIENT), _GRAD.__set__, _GRAD.__delete__),
    )
    for key, value in (("data", data), ("grad", grad)):
        patches.for_good.enter_context(patches.attribute("Parameter.data and grad", nn.Parameter, key, value))
