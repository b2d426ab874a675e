"""Runs a model on stand-ins for its weights, which have shapes and no storage.

Whatever is computed from a stand-in is fake too. What is computed from the inputs alone, such as a
mask, stays real, so the model's own checks of it still work.

Code that branches on a computed value, or asks for its address, cannot run on fakes. With `real=True`
the stand-ins remain, but each operator gets their true contents for as long as it runs, and autograd
keeps only fakes. So even then the whole model is never resident.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from swaprt import private, tree

SMALL = 1 << 26  # bytes: a larger tensor is fake even if it comes from real inputs
_SHAPED_BY_LATER_ARGUMENTS = ("index", "masked_select")
_UNTRUE_WHEN_FAKE = ("mkldnn_rnn_layer",)  # it leaves out the workspace, which is most of what an LSTM saves


def contents(tensor: Tensor) -> Tensor:
    """The values of a weight, or plausible ones if it has none."""
    if not tensor.is_meta:
        return tensor.detach()
    made = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return made.normal_(0, 0.02, generator=torch.Generator()) if made.is_floating_point() else made


class StandIns(TorchFunctionMode):
    """As a mode, it also substitutes weights that the code reaches other than through their module."""

    def __init__(self, device: torch.device, real: bool, fetch: Callable[[Tensor], Tensor] = contents) -> None:
        self.device, self.real, self._fetch = device, real, fetch
        self._mode = private.fake_mode()
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}
        self._originals: dict[int, Tensor] = {}  # by the twin's storage
        self._fetched: dict[int, Tensor] = {}

    def fake(self, like: Tensor) -> Tensor:
        with private.no_torch_function(), private.no_dispatch_modes(), self._mode:
            device = self.device if like.is_meta or not private.is_fake(like) else like.device
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

    def twin(self, tensor: Tensor, absent: bool = False) -> Tensor:
        """The stand-in for a parameter or buffer. A small buffer that is here is simply copied."""
        if id(tensor) not in self._twins:
            with private.no_torch_function(), private.no_dispatch_modes():
                parameter = isinstance(tensor, nn.Parameter)
                if parameter or absent or tensor.is_meta or tensor.numel() * tensor.itemsize > SMALL:
                    with self._mode:
                        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
                    self._originals[private.storage_id(twin)] = tensor
                    if parameter:
                        twin = nn.Parameter(twin, tensor.requires_grad)
                        vars(twin).update({k: v for k, v in vars(tensor).items() if k not in vars(twin)})
                    elif tensor.requires_grad:
                        twin.requires_grad_()
                else:
                    twin = tensor.detach().to(self.device, copy=True)
            self._twins[id(tensor)] = tensor, twin
        return self._twins[id(tensor)][1]

    def parameters(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._twins.values() if isinstance(tensor, nn.Parameter)]

    def is_weight(self, tensor: Tensor) -> bool:
        return private.storage_id(tensor) in self._originals

    def install(self, modules: list[nn.Module], absent: Callable[[Tensor], bool] = lambda _: False) -> None:
        """Put stand-ins into the modules. The caller's snapshot of them takes the stand-ins out again."""
        for module in modules:
            for slots in (private.parameter_slots(module), private.buffer_slots(module)):
                for name, tensor in slots.items():
                    if tensor is not None:
                        slots[name] = self.twin(tensor, absent(tensor))

    def _needs_twin(self, tensor: Tensor) -> bool:
        if private.is_fake(tensor):
            return False
        return id(tensor) in self._twins or type(tensor) is nn.Parameter

    def substitute(self, value: Any) -> Any:
        if not any(self._needs_twin(t) for t in tree.tensors(value)):
            return value
        return tree.map_tensors(lambda t: self.twin(t) if self._needs_twin(t) else t, value)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.substitute((args, kwargs or {}))
        if func is Tensor.data_ptr and self.real and self.is_weight(args[0]):  # for a hand-written kernel
            with private.no_torch_function(), private.no_dispatch_modes():
                return self._true_contents(args[0]).data_ptr()
        return func(*args, **kwargs)

    def release(self) -> None:
        """Forget the contents fetched so far."""
        self._fetched.clear()

    def run(self, operator: Any, args: Any, kwargs: Any, forward: bool) -> Any:
        """Run one operator, below autograd."""
        operands = tree.tensors((args, kwargs))
        fakes = [t for t in operands if private.is_fake(t)]
        if not fakes:
            return self._run_on_real(operator, args, kwargs, forward)
        if self.real and forward and not operator.is_view and all(map(self.is_weight, fakes)):
            if operator.namespace == "prim":  # a question about the fake itself, such as its device
                return operator(*args, **kwargs)
            return self._run_on(self._true_contents, operator, args, kwargs)
        try:
            with _quiet():
                if private.operator_name(operator) not in _UNTRUE_WHEN_FAKE:
                    return operator(*args, **kwargs)
        except Exception as error:
            shape_is_known = private.operator_name(operator) in _SHAPED_BY_LATER_ARGUMENTS and not any(
                map(private.is_fake, operands[1:])
            )
            if private.is_data_dependent(error) and not shape_is_known:
                raise
        result = self._run_on(_zeros, operator, args, kwargs)  # the operator has no fake form that will do
        return tree.map_tensors(lambda t: t if private.is_fake(t) else self.fake(t), result)

    def _run_on_real(self, operator: Any, args: Any, kwargs: Any, forward: bool) -> Any:
        allocates = not operator.is_view and not private.operator_name(operator).endswith("_")
        if allocates and not (self.real and forward) and _bound(args) * 8 > SMALL:
            with contextlib.suppress(Exception), _quiet(), self._mode:
                result = operator(*args, **kwargs)
                if sum(t.numel() * t.itemsize for t in tree.tensors(result)) > SMALL:
                    return result
        return operator(*args, **kwargs)

    def _run_on(self, fill: Callable[[Tensor], Tensor], operator: Any, args: Any, kwargs: Any) -> Any:
        filled: dict[int, tuple[Tensor, Tensor]] = {}

        def real(tensor: Tensor) -> Tensor:
            if not private.is_fake(tensor):
                return tensor
            made = fill(tensor)
            filled[id(made)] = made, tensor
            return made

        args, kwargs = tree.map_tensors(real, (args, kwargs))
        return tree.map_tensors(lambda t: filled[id(t)][1] if id(t) in filled else t, operator(*args, **kwargs))

    def _true_contents(self, tensor: Tensor) -> Tensor:
        key = private.storage_id(tensor)
        if key not in self._fetched:
            whole = self._fetch(self._originals[key])
            self._fetched[key] = whole.to(self.device, copy=True, memory_format=torch.contiguous_format)
        flat = self._fetched[key].view(-1).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bound(args: Any) -> int:
    """Roughly the most elements that an operator could make from these tensors and sizes."""
    sizes = (leaf.numel() if isinstance(leaf, Tensor) else leaf for leaf in tree.flatten(args)[0])
    return math.prod(size for size in sizes if type(size) is int and size > 0)


def _zeros(like: Tensor) -> Tensor:
    made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
    private.clear_storage(made)
    return made


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log each failure that they also raise."""
    logger = logging.getLogger(private.FAKE_LOGGER)
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was
