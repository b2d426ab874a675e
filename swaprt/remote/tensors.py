"""How tensors travel in a pickle: with their values, or for a model's weights, without."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.comm import layouts
from swaprt.comm.layouts import Layout
from swaprt.loading import deferral
from swaprt.loading.deferral import Pending, Result
from swaprt.loading.files import TensorFiles
from swaprt.model import absent
from swaprt.support import private

Reduction = tuple[Any, ...]


def lies_in_files(pending: Pending) -> bool:
    """Whether a worker can compute it by itself."""
    readers = [source.func if isinstance(source, functools.partial) else None for source in pending.result.sources()]
    return all(own is torch.zeros or isinstance(getattr(own, "__self__", None), TensorFiles) for own in readers)


def _own_class(tensor: Tensor) -> type:
    """Without those that swaprt mixes in."""
    return next(cls for cls in type(tensor).__mro__ if not any(map(_is_ours, cls.__mro__)))


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "swaprt"


def _attributes(tensor: Tensor) -> tuple[tuple[str, Any], ...]:
    return tuple((name, value) for name, value in vars(tensor).items() if not name.startswith("_swaprt"))


def set_attributes(thing: object, attributes: Sequence[tuple[str, Any]]) -> None:
    vars(thing).update(attributes)


def with_values(tensor: Tensor) -> Reduction:
    if tensor.is_meta:
        return on_memory(tensor, Memory(tensor), away=False)
    values, layout = layouts.dense(tensor.detach() if _own_class(tensor) is type(tensor) else tensor.detach().clone())
    data = pickle.PickleBuffer(layouts.as_bytes(values.as_subclass(Tensor)).cpu().numpy())  # type: ignore[arg-type]
    arguments = _own_class(tensor), data, layout, tensor.device, tensor.requires_grad
    return _from_values, arguments, _attributes(tensor), None, None, set_attributes


def _from_values(cls: type, data: bytearray, layout: Layout, device: torch.device, requires_grad: bool) -> Tensor:
    flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, device="cpu")
    values = layouts.as_it_was(layouts.from_bytes(flat, layout).to(device, copy=True), layout)
    return values.requires_grad_(requires_grad) if cls is Tensor else private.make_subclass(cls, values, requires_grad)


class Memory:
    """Stands for the data of a weight, and of all its aliases. On a worker it is a tensor with no values."""

    def __init__(self, tensor: Tensor) -> None:
        pending = deferral.pending_of(tensor)
        self._arguments = tuple(tensor.shape), tensor.dtype, tensor.device, pending and pending.result

    def __reduce__(self) -> Reduction:
        return _hollow, self._arguments


def _hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device, result: Result | None) -> Tensor:
    like = torch.empty(shape, dtype=dtype, device="meta")
    if result is not None:
        return deferral.made_by(result, like, device)
    return like if device.type == "meta" else absent.filler(like, device)


def on_memory(tensor: Tensor, memory: Memory, away: bool) -> Reduction:
    """A weight that is `away` has its values in the script's process, until the plan moves them."""
    return (
        _weight,
        (_own_class(tensor), memory, tensor.requires_grad, away),
        _attributes(tensor),
        None,
        None,
        set_attributes,
    )


def _weight(cls: type, memory: Tensor, requires_grad: bool, away: bool) -> Tensor:
    with private.no_python_dispatch():
        made = deferral.mark(private.make_subclass(cls, memory, requires_grad))
    if away and issubclass(cls, nn.Parameter):
        absent.send_away(made, "A weight", "of the script", made.device)
    return made
