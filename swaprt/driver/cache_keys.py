"""What decides whether a call can use an earlier recording.

A function is recorded again for each *cache key* that could change its path: the batch's structure,
train or eval mode, autocast, the hooks on the model and which weights train.
Sizes and contents are no part of that.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from swaprt.hooks import calls, kernels
from swaprt.hooks.handle import Handle
from swaprt.model.anatomy import Anatomy
from swaprt.plan.problem import ancestors
from swaprt.runtime.microbatches import Microbatch
from swaprt.runtime.program import Recording
from swaprt.split import interception
from swaprt.split.record import Record
from swaprt.support import private
from swaprt.support.signatures import Args, BatchFunction, Function, Kwargs

Modes = tuple[bytes, bytes]


def _identify(function: object, depth: int = 3) -> object:
    """Equal for two closures of the same code over the same flags, so that a fresh lambda is no new function."""
    if isinstance(function, bool | str | None):
        return function
    if depth and isinstance(function, functools.partial):
        return tuple(
            _identify(part, depth - 1) for part in (function.func, *function.args, *function.keywords.values())
        )
    if depth and isinstance(function, types.MethodType):
        return _identify(function.__func__, depth - 1)
    if depth and isinstance(function, types.FunctionType):
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return function.__code__, *(_identify(part, depth - 1) for part in (*cells, *(function.__defaults__ or ())))
    return type(function)


class CacheKeys:
    def __init__(self, anatomy: Anatomy, device: torch.device) -> None:
        self._anatomy, self._device_type = anatomy, device.type
        self._modeless = [own for own in anatomy.modules if "training" not in vars(own)]  # as TorchScript's are
        self.count = 0  # of the recordings so far
        self._intercepted: dict[str, Handle] = {}
        self._functions, self._kernels = interception.intercepting_functions(), Handle()
        self.outside: calls.Around | None = None  # gets the calls that are made outside any stage

    def close(self) -> None:
        for handle in [*self._intercepted.values(), self._functions, self._kernels]:
            handle.remove()

    def modes(self) -> Modes:
        """Which modules are in train mode, and which weights train."""
        anatomy = self._anatomy
        training = anatomy.fact("modes", lambda: bytes(bool(module.training) for module in anatomy.modules))
        return training + bytes(bool(module.training) for module in self._modeless), bytes(anatomy.trainable())

    def of(
        self, function: BatchFunction, training: bool, microbatches: list[Microbatch], modes: Modes
    ) -> list[Hashable]:
        anatomy = self._anatomy

        def hooks() -> Hashable:
            layers = {name: anatomy.named[name] for name in self._intercepted}
            return private.hook_counts(anatomy.modules), calls.repair_all(layers)

        shared = (
            _identify(function),
            training,
            modes,
            torch.is_autocast_enabled(self._device_type) and torch.get_autocast_dtype(self._device_type),
            anatomy.fact("hooks", hooks),
        )
        return [(shared, microbatch.signature()) for microbatch in microbatches]

    def file(self, record: Record, function: BatchFunction, training: bool, microbatch: Microbatch) -> Recording:
        """Number a new record, and from now on intercept the modules that a script may call, and all around them."""
        for name in {outer for inner in self._callable(set(record.layers)) for outer in (inner, *ancestors(inner))}:
            if name not in self._intercepted:
                self._intercepted[name] = calls.intercept(self._anatomy.named[name], self._around, runtime=True)
        self._kernels.add(kernels.watching().remove)  # the recording may have been the first to import Triton
        cache_key = self.of(function, training, [microbatch], self.modes())[0]
        self.count += 1
        return Recording(self.count - 1, cache_key, record, training, microbatch.elements())

    def _callable(self, layers: set[str]) -> Iterator[str]:
        """Inside layers, where each interception slows every call, only embeddings and the heads tied to them."""
        anatomy = self._anatomy
        tables = {i for own in anatomy.modules if isinstance(own, nn.Embedding) for i in anatomy.own_states(own)}
        yield from ("", *layers)
        for name, module in anatomy.distinct.items():
            if states := anatomy.own_states(module):
                if layers.isdisjoint(ancestors(name)) or tables.intersection(states):
                    yield name

    def _around(self, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        if interception.current.run is None and self.outside is not None:
            return self.outside(module, call, args, kwargs)
        return interception.call_module(module, call, args, kwargs)
