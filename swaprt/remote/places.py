"""Where a split model's values are, and the requests that read and write one."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.compat import splits
from swaprt.compat.splits import Split
from swaprt.errors import UsageError
from swaprt.model import companions
from swaprt.model.anatomy import State
from swaprt.remote import crew
from swaprt.support import private
from swaprt.weights import train_state
from swaprt.weights.store import Weights

GRADIENT = "grad"


class Place(NamedTuple):
    pipeline: int
    state: int
    part: int | str | tuple[Optimizer, str | None] = (
        0  # the weight or one of its scales, its gradient, or an optimizer's entry
    )

    @property
    def weights(self) -> Weights:
        return splits.living[self.pipeline].weights

    @property
    def owner(self) -> State:
        return self.weights.anatomy.states[self.state]

    @property
    def tensor(self) -> Tensor:
        """A parameter that the script has replaced is still the one that was split."""
        return self.weights.anatomy.weight_of(self.owner)

    def holders(self) -> frozenset[int]:
        return self.weights.keepers(self.owner) if isinstance(self.part, tuple) else self.weights.holders[self.state]

    def here(self) -> Any:
        """On a rank that holds it."""
        tensor = self.tensor
        if isinstance(self.part, tuple):
            return self.part[0].state.get(tensor, {}).get(self.part[1])
        return tensor.grad if isinstance(self.part, str) else [tensor, *companions.scales(tensor)][self.part]

    def read(self) -> Any:
        own = self.here()
        return self.weights.contents(own) if isinstance(self.part, int) else own


def _index(split: Split) -> dict[int, Place]:
    tensors = enumerate(map(split.weights.anatomy.weight_of, split.weights.anatomy.states))
    pieces = (
        (state, part, own) for state, first in tensors for part, own in enumerate([first, *companions.scales(first)])
    )
    return {id(tensor): Place(split.number, state, part) for state, part, tensor in pieces}


_known: dict[int, Place] = {}


def place_of(tensor: Tensor) -> Place | None:
    """Of a weight, a buffer or a scale."""
    global _known
    place = _known.get(id(tensor))
    if place is None or place.pipeline not in splits.living or place.here() is not tensor:
        _known = {key: own for split in list(splits.living.values()) for key, own in _index(split).items()}
    return _known.get(id(tensor))


def splits_with(tensors: Iterable[Tensor]) -> list[Split]:
    given = set(map(id, tensors)) if splits.living else set()
    return [split for _, split in sorted(splits.living.items()) if split.weights.anatomy.states_among(given)]


def fetch(place: Place) -> Tensor:
    """A contiguous copy on the host."""
    found = crew.get().everywhere(_send_to_the_script, place, reads=True)
    if found is None:
        raise UsageError(f"This was the gradient of {place.owner.name}, which has been cleared since. Keep a clone().")
    return found.to_dense().contiguous()


def _send_to_the_script(place: Place) -> Any:
    def send() -> Any:
        main, holders = crew.get().world.main, place.holders()
        if main in holders:
            return None if (own := place.read()) is None else own.detach().to("cpu", copy=True)
        return place.weights.send({place.owner: (min(holders), [main])}, lambda _: place.read()).get(place.owner)

    return crew.together("reading a weight", send)


def store(place: Place, value: object, add: bool = False, has_it: bool = False) -> None:
    """Give all its holders this value, unless the script's process `has_it` already."""
    with crew.get().request(_take_from_the_script, place, None, add, has_it, reads=True):
        _take_from_the_script(place, value, add, has_it)


def _take_from_the_script(place: Place, value: Any, add: bool, has_it: bool) -> None:
    world = crew.get().world

    def send() -> Any:
        routes = {place.owner: (world.main, sorted(place.holders() - {world.main}))}
        return place.weights.send(routes, lambda _: value).get(place.owner, value)

    arrived = crew.together("writing to a weight", send)
    if world.rank in place.holders() and not (has_it and world.is_main):
        with private.outside_inference_mode(), torch.no_grad():
            _put(place, arrived, add)


def _put(place: Place, value: Any, add: bool) -> None:
    tensor, own = place.tensor, place.here()
    if isinstance(place.part, tuple) and place.part[1] is None:  # the whole entry
        train_state.write_entry(place.part[0], tensor, value, crew.get().world.device.torch)
    elif isinstance(value, Tensor) and isinstance(own, Tensor) and own.shape == value.shape and not own.is_sparse:
        own = own.data if isinstance(place.part, int) else own
        own.add_(value.to(own.device)) if add else own.copy_(value)
    elif isinstance(place.part, tuple):
        on_device = isinstance(value, Tensor) and value.dim()
        place.part[0].state[tensor][place.part[1]] = value.to(tensor.device, copy=True) if on_device else value
    elif place.part == GRADIENT:
        value = None if value is None else value.to(tensor.device, private.gradient_dtype(tensor), copy=True)
        tensor.grad = value + own if add and own is not None else value
    else:
        place.weights.overwrite(place.owner, value)


def with_gradients(pipeline: int) -> set[int]:
    """The states that have one."""
    return crew.get().everywhere(_list_gradients, pipeline, reads=True)


def _list_gradients(pipeline: int) -> set[int]:
    weights = splits.living[pipeline].weights

    def tell() -> list[list[int]]:
        own = [state.index for state in weights.anatomy.states_among(set(map(id, weights.by_gradient()[1])))]
        return weights.world.exchange("listing the gradients", list[int], own)

    return set[int]().union(*crew.together("reading .grad", tell))
