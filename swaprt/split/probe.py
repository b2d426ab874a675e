"""Runs that describe each site, so that two of them can be compared."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from swaprt.model.absent import Ghost
from swaprt.profiler.recipes import checksum
from swaprt.split.replay import Run
from swaprt.split.route import Route
from swaprt.split.tape import COMPARISON, END, Handover
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs


class Probe(Run):
    """Notes what each site is given: which values, which constants, and which other tensors."""

    def __init__(self, route: Route, given: Handover) -> None:
        super().__init__(route, given)
        self.prints: list[Any] = []
        self._checksums: dict[int, tuple[weakref.ref[Tensor], object]] = {}  # since anything last ran

    def describe(self, key: str, arguments: object) -> None:
        with private.no_torch_function():
            given = [self._identify(leaf) for leaf in tree.flatten(arguments)[0]]
        while given and given[-1] == "None":  # some methods of a fake tensor spell out their defaults
            given.pop()
        self.prints.append((key, sorted(given, key=repr) if key == COMPARISON else given))

    def _identify(self, leaf: object) -> Any:
        if not isinstance(leaf, Tensor):
            return repr(leaf) if isinstance(leaf, bool | int | float | str | None) else type(leaf).__name__
        if type(leaf) is Ghost:
            return leaf.number
        if (value := self.value_of(leaf)) is not None:
            return value.numbers[0]
        return self.route.states.get(id(leaf)) or (tuple(leaf.shape), self._checksum(leaf))

    def _checksum(self, tensor: Tensor) -> object:
        """Each of many blocks may be given the same large mask."""
        if id(tensor) not in self._checksums or self._checksums[id(tensor)][0]() is not tensor:
            self._checksums[id(tensor)] = weakref.ref(tensor), checksum(tensor)
        return self._checksums[id(tensor)][1]

    def execute(self, key: str, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor], module: Any) -> Any:
        self._checksums.clear()
        return super().execute(key, func, args, kwargs, operands, module)

    def function(self, key: str, apply: Function, args: Args, kwargs: Kwargs, writes: bool = False) -> Any:
        try:
            return super().function(key, apply, args, kwargs, writes)
        finally:
            self._checksums.clear()

    def plain(self, func: Function, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        self._checksums.clear()
        result = func(*args, **kwargs)
        if "empty" in getattr(func, "__name__", "") and isinstance(result, Tensor):
            with private.no_dispatch_modes():
                if not private.is_fake(result):
                    private.clear_storage(result)  # or its checksum would be noise
        return result

    def probe(self, function: Callable[[], object]) -> Any:
        result = self(function, last=True)
        self.describe(END, result)
        return result


class Rehearsal(Probe):
    """Replays a whole tape. It differs from the recording if skipping some layer loses a side effect."""

    def _replay(self, key: str, args: Args, kwargs: Kwargs) -> Any:
        self.describe(key, (args, kwargs))
        return super()._replay(key, args, kwargs)

    def _check(self, operands: list[Tensor]) -> None:
        """Nothing is computed, so nothing is missing."""


def first_difference(one: list[Any], other: list[Any]) -> int | None:
    """The first site at which two runs differ."""
    for index, (a, b) in enumerate(zip(one, other, strict=False)):
        if a != b:
            return index
    return None if len(one) == len(other) else min(len(one), len(other))
