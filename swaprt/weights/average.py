"""A moving average of the trainable weights.

Its tensors are kept as an optimizer's state. So they move, swap and are saved by the code that does so for Adam's.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.comm.transactions import Changes, survives, surviving
from swaprt.errors import UsageError
from swaprt.model.anatomy import State
from swaprt.weights.store import Weights


class MovingAverage(Optimizer):
    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__([{"params": parameters}], {})
        self.claimed = False  # by the script. Otherwise it has come with a checkpoint.
        self.applied = False

    def local(self, weights: Weights) -> list[State]:
        own = set(map(id, self.param_groups[0]["params"]))
        return [state for state in weights.local_parameters() if id(state.tensor) in own]

    def start(self, weights: Weights) -> None:
        """From the weights, where it has no values yet. In 16 bits, small changes would round away."""
        for state in self.local(weights):
            if not self.state.get(state.tensor):
                wide = torch.promote_types(state.tensor.dtype, torch.float32)
                self.state[state.tensor] = {"average": weights.contents(state.tensor).to(wide, copy=True)}
                weights.memory.admit(state)


class Average:
    """Every rank makes the same calls on it."""

    def __init__(self, weights: Weights, holder: MovingAverage, decay: float, pipeline: int) -> None:
        self._weights, self._holder, self._decay, self._pipeline = weights, holder, decay, pipeline

    @contextlib.contextmanager
    def _call(self, name: str) -> Iterator[list[Tensor]]:
        def note() -> None:
            if self._holder.applied:
                raise UsageError(f"The average is applied, so {name} cannot be called. Leave the `with` first.")

        with self._weights.world.call(name, None, note, self._pipeline), torch.inference_mode(False), torch.no_grad():
            yield [state.tensor for state in self._holder.local(self._weights)]

    @survives("average.update()", Changes.ANYTHING)
    def update(self) -> None:
        """average = decay * average + (1 - decay) * weights"""
        with self._call("average.update()") as parameters:
            for parameter in parameters:
                values, average = self._weights.contents(parameter), self._holder.state[parameter]["average"]
                average.lerp_(values.to(average.dtype), 1 - self._decay)

    @survives("average.applied()", Changes.ANYTHING)
    def _apply(self) -> None:
        with self._call("average.applied()") as parameters:
            for parameter in parameters:
                entry = self._holder.state[parameter]
                entry["own"] = [self._weights.contents(parameter).to("cpu", copy=True)]  # a list is never swapped
                parameter.data.copy_(entry["average"])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Meanwhile the model has the averages for its weights. Its own wait on the host."""
        self._apply()
        self._holder.applied = True
        try:
            yield
            surviving("the end of average.applied()", Changes.ANYTHING, self._put_back)
        finally:
            self._holder.applied = False
            self._put_back()  # after an error, the other ranks may not be coming

    def _put_back(self) -> None:
        for state in self._holder.local(self._weights):  # layers may have moved
            for own in self._holder.state[state.tensor].pop("own", ()):
                state.tensor.data.copy_(own)
