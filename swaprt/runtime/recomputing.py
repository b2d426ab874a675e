"""Runs a layer so that it keeps only its inputs, and again when backward needs what it would have saved.

Unlike torch's checkpoint, the second run can be started early, while the rank waits for a gradient.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from swaprt.autograd import weight_grads
from swaprt.devices.device import Device
from swaprt.errors import SplitError
from swaprt.split.interception import current
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

Timer = Callable[[str], contextlib.AbstractContextManager[object]]


class _Inputs(torch.autograd.Function):
    """Has autograd save them, so that they can be swapped out, and a write to one is noticed."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.new_empty(0)


_keep_inputs = private.bare_apply(_Inputs)


class _Complete(Exception):
    """The second run has saved all that the first one did."""


class _Saved:
    """The graph holds one in place of each tensor that the layer saved."""

    __slots__ = ("__weakref__", "owner", "shape", "tensor")

    def __init__(self, owner: Recomputation, shape: torch.Size) -> None:
        self.owner, self.shape = owner, shape
        self.tensor: Tensor | None = None


def _unpack(saved: _Saved) -> Tensor:
    if saved.tensor is None:
        saved.owner.run_again()
    tensor, saved.tensor = saved.tensor, None
    assert tensor is not None
    return tensor


class Recomputation:
    """Of one call of a layer. The autograd graph keeps it alive."""

    def __init__(self, name: str, call: Function, device: Device, timer: Timer | None) -> None:
        self._name, self._call, self._device, self._timer = name, call, device, timer
        self._saved: list[weakref.ref[_Saved]] = []

    def run(self, args: Args, kwargs: Kwargs, anchor: Tensor) -> object:
        self._leaves, self._structure = tree.flatten((args, kwargs))
        self._places = [i for i, leaf in enumerate(self._leaves) if type(leaf) is Tensor and not leaf.is_inference()]
        inputs = [self._leaves[place] for place in self._places]
        self._flags = [tensor.requires_grad for tensor in inputs]
        self._inputs = _keep_inputs(anchor, [tensor.detach() for tensor in inputs])
        for place in self._places:
            self._leaves[place] = None
        self._random = [generator.get_state() for generator in self._device.generators]
        self._autocast, self._keeping = private.autocast_state(self._device.torch.type), current.keeping
        with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
            return self._call(*args, **kwargs)

    def _pack(self, tensor: Tensor) -> _Saved:
        with private.no_torch_function():
            saved = _Saved(self, tensor.shape)
        self._saved.append(weakref.ref(saved))
        return saved

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        generators, outer = self._device.generators, (current.run, current.keeping)
        states = [generator.get_state() for generator in generators]
        try:
            for generator, state in zip(generators, self._random, strict=True):
                generator.set_state(state)
            current.run, current.keeping = None, self._keeping
            with torch.enable_grad(), private.autocast_as(self._device.torch.type, self._autocast):
                yield
        finally:
            current.run, current.keeping = outer
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def run_again(self) -> None:
        leaves, waiting = list(self._leaves), self._saved[::-1]
        for place, tensor, flag in zip(self._places, self._inputs.grad_fn.saved_tensors, self._flags, strict=True):
            leaves[place] = tensor.detach().requires_grad_(flag)
        args, kwargs = tree.unflatten(leaves, self._structure)

        def fill(tensor: Tensor) -> Tensor:
            if (saved := waiting.pop()()) is not None:
                saved.tensor = tensor.detach()
                if saved.tensor.shape != saved.shape:
                    raise self._differs()
            if not waiting:
                raise _Complete
            return tensor.detach()  # the layer may take a gradient itself

        with self._as_it_was(), self._timer(self._name) if self._timer else contextlib.nullcontext():
            with (
                torch.autograd.graph.saved_tensors_hooks(fill, lambda tensor: tensor),
                weight_grads.only_saving(waiting),
            ):
                try:
                    self._call(*args, **kwargs)
                except _Complete:
                    return
        raise self._differs()

    def _differs(self) -> SplitError:
        return SplitError(
            f"The plan recomputes {self._name}, and it took another path the second time. Keep what it depends on in "
            "its arguments or attributes, or raise memory_budget so that nothing is recomputed."
        )
