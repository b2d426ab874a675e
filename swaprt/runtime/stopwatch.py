"""Times the layers of one microbatch from inside a step, without stalling the device."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from swaprt.autograd import weight_grads
from swaprt.devices.device import Device
from swaprt.hooks.spans import Span
from swaprt.plan.problem import Seconds
from swaprt.split.replay import Run
from swaprt.support import private


class Lap:
    """One stage's share. A unit's time includes the glue that follows it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._units: list[str] = []
        self._forward: list[Any] = []  # where each unit starts, then the end
        self._nodes: list[int] = []  # the same in autograd node numbers
        self._backward: list[tuple[int, Any]] = []  # backward has left this unit and all later ones
        self._products: list[tuple[int, bool, Any, Any]] = []
        self._repeats: list[tuple[str, Any, Any]] = []  # recomputations during backward
        self._span: Span | None = None  # of the unit that is running
        self.last_mark: Any = None

    def _mark(self) -> Any:
        self.last_mark = self._device.mark()
        return self.last_mark

    def begin_unit(self, unit: str, operands: list[Tensor], run: Run) -> None:
        index = len(self._units)
        if self._span is not None:
            newest = run.newest.reference() if run.newest is not None else None
            self._span.watch(operands if newest is None else [newest, *operands], lambda: self.left(index))
        self._units.append(unit)
        self.end_forward()
        self._span = Span(())

    def end_forward(self) -> None:
        self._span = None
        self._forward.append(self._mark())
        self._nodes.append(private.next_node_number())

    def begin_backward(self) -> None:
        self._backward = [(len(self._units), self._mark())]

    def left(self, index: int) -> None:
        if self._backward and index < self._backward[-1][0]:
            self._backward.append((index, self._mark()))

    def product(self, product: weight_grads.Product, postponed: bool) -> Callable[[], None]:
        index = max(self._backward[-1][0] - 1, 0)

        def timed() -> None:
            start = self._device.mark()
            weight_grads.apply(product)
            self._products.append((index, postponed, start, self._mark()))

        return timed

    @contextlib.contextmanager
    def recomputing(self, unit: str) -> Iterator[None]:
        """That is no part of a layer's time, since the next plan may decide otherwise."""
        start = self._device.mark()
        try:
            yield
        finally:
            if private.in_backward():
                self._repeats.append((unit, start, self._mark()))

    def add_to(self, totals: dict[str, list[float]]) -> None:
        seconds = self._device.seconds
        forward = [seconds(*pair) for pair in itertools.pairwise(self._forward)]
        for unit, elapsed in zip(self._units, forward, strict=False):
            totals[unit][0] += elapsed
        for (high, start), (low, end) in itertools.pairwise(self._backward):
            active = [i for i in range(low, high) if self._nodes[i + 1] > self._nodes[i]]  # frozen ones made no nodes
            for index in active:
                totals[self._units[index]][1] += (
                    seconds(start, end) * forward[index] / (sum(forward[i] for i in active) or 1)
                )
        for unit, start, end in self._repeats:
            totals[unit][1] = max(0.0, totals[unit][1] - seconds(start, end))
        for index, postponed, start, end in self._products if self._units else ():
            totals[self._units[index]][1] += seconds(start, end) * postponed
            totals[self._units[index]][2] += seconds(start, end)


def total(laps: list[Lap]) -> dict[str, Seconds]:
    """One microbatch's seconds by unit. The device must have reached the laps' last marks."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])
    for lap in laps:
        lap.add_to(totals)
    return {unit: (forward, backward, postponable) for unit, (forward, backward, postponable) in totals.items()}
