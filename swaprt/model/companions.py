"""A parameter of a library's own class, such as a quantised one, has tensors beside its data.

Its scales must be on its device. An alias, which is a second tensor on all of its data, would keep that memory alive.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from swaprt import objects, private
from swaprt.model import absent
from swaprt.model.anatomy import Anatomy, State


def companions(anatomy: Anatomy, state: State) -> list[Tensor]:
    """What such a parameter and its module keep in their attributes."""
    tensor = state.tensor
    if not state.is_parameter or all(_is_ours_or_plain(base) for base in type(tensor).__mro__):
        return []
    module = anatomy.named[state.name.rpartition(".")[0]]
    attributes = [*vars(tensor).items(), *vars(module).items()]
    values = [value for name, value in attributes if not name.startswith("_")]
    found = (inner for _, inner in objects.reachable(values) if isinstance(inner, Tensor))
    return list({id(inner): inner for inner in found if not isinstance(inner, nn.Parameter)}.values())


def _is_ours_or_plain(cls: type) -> bool:
    return cls in nn.Parameter.__mro__ or cls.__module__.partition(".")[0] == "swaprt"


def aliases(anatomy: Anatomy, state: State) -> list[Tensor]:
    own = state.tensor
    with private.no_torch_function():
        alike = [other for other in companions(anatomy, state) if (other.shape, other.dtype) == (own.shape, own.dtype)]
        return [other for other in alike if private.storage_id(other) == private.storage_id(own)]


@contextlib.contextmanager
def following(anatomy: Anatomy, state: State, device: torch.device) -> Iterator[None]:
    """Around a change of the parameter's storage."""
    same_data = aliases(anatomy, state)
    yield
    with private.no_torch_function():
        for alias in same_data:
            private.set_data(alias, state.tensor.detach())
        for other in () if absent.is_away(state.tensor) else companions(anatomy, state):
            if other.device != device and not other.is_meta:
                private.set_data(other, other.to(device))
