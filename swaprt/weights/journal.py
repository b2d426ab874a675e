"""What the script has done to the weights since the mirrors were last confirmed.

Every rank sees the same optimizer steps, clippings and clearings. So a buddy can repeat them on a lost rank's weights,
and get what that rank would have had. Any other change is noticed, since it cannot be repeated.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt import private
from swaprt.hooks.steps import Step
from swaprt.model.anatomy import Anatomy, State
from swaprt.swap.pager import cell_of
from swaprt.weights.shares import parameters_of

WEIGHT, GRADIENT = range(2)  # the value with its optimizer state, and the gradient
Part = tuple[int, int]  # a state's index, and one of those
SAMPLED = 32  # elements, by which a write through `.data` is noticed
_FROM_A_SCALER = "grad_scale", "found_inf"  # what a GradScaler sets on a fused optimizer for one step


class Entry(NamedTuple):
    kind: str
    weights: Collection[int]  # their ids
    repeat: Callable[[Tensor], object]  # for one of them


def _mark(state: State, kind: int) -> object:
    """Differs once this part has changed."""
    paged = cell_of(state.tensor)
    tensor = state.tensor if kind == WEIGHT else state.tensor.grad
    if tensor is None or paged:  # swapping changes all that could be seen of it
        return tensor is None
    if tensor.layout is not torch.strided or not tensor.is_contiguous() or not tensor.numel():
        return id(tensor), private.version(tensor)
    step = tensor.numel() // SAMPLED | 1
    sample = tensor.detach().as_strided(((tensor.numel() - 1) // step + 1, 1), (step, 1)).contiguous()
    return tensor.data_ptr(), private.version(tensor), sample.view(torch.uint8).cpu().numpy().tobytes()


class Journal:
    def __init__(self, anatomy: Anatomy, holds: Callable[[int], bool], in_call: Callable[[], bool]) -> None:
        self._anatomy, self._holds, self._in_call = anatomy, holds, in_call
        self._states = {id(state.tensor): state for state in anatomy.parameters}
        self.entries: list[Entry] = []
        self.changed: set[Part] = set()  # on this rank, in any way
        self.meddled: Part | None = None  # one of those that no entry explains
        self._marks: dict[Part, object] = {}

    def mark(self, parts: Iterable[Part]) -> None:
        with private.no_torch_function():
            self._marks |= {part: _mark(self._anatomy.states[part[0]], part[1]) for part in parts if part[0] >= 0}

    def look(self, parts: Iterable[Part]) -> None:
        """For changes since they were marked."""
        with private.no_torch_function():
            for part in filter(self._marks.__contains__, parts):
                if (mark := _mark(self._anatomy.states[part[0]], part[1])) != self._marks[part]:
                    self.meddled, self._marks[part] = part, mark
                    self.changed.add(part)

    def clear(self) -> None:
        self.entries, self.changed, self.meddled = [], set(), None

    @contextlib.contextmanager
    def noting(
        self, kind: str, weights: Iterable[Tensor], repeat: Callable[[Tensor], object], stepping: bool = False
    ) -> Iterator[None]:
        """Around work on the gradients of `weights`, and if it is `stepping` on the weights too."""
        states = [self._states[id(weight)] for weight in weights if id(weight) in self._states]
        if self._in_call() or not states:
            yield
            return
        with private.no_torch_function():
            own = [state for state in states if self._holds(state.index) and state.tensor.grad is not None]
        parts = [(state.index, part) for state in own for part in (GRADIENT, WEIGHT)[: 1 + stepping]]
        self.look(parts)
        self.changed.update(parts)
        yield
        self.mark(parts)
        self.entries.append(Entry(kind, {id(state.tensor) for state in states}, repeat))

    def step(self, optimizer: Optimizer, step: Step) -> None:
        def settings() -> list[dict[str, object]]:
            return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]

        then, scaling = (
            copy.deepcopy(settings()),
            {name: vars(optimizer)[name] for name in _FROM_A_SCALER if name in vars(optimizer)},
        )
        places = {
            id(weight): number for number, group in enumerate(optimizer.param_groups) for weight in group["params"]
        }

        def repeat(weight: Tensor) -> None:
            groups, optimizer.param_groups = (
                optimizer.param_groups,
                [copy.deepcopy(then[places[id(weight)]]) | {"params": [weight]}],
            )
            vars(optimizer).update(scaling)
            try:
                step()
            finally:
                optimizer.param_groups = groups
                for name in scaling:
                    del vars(optimizer)[name]

        with self.noting("optimizer.step()", parameters_of(optimizer), repeat, stepping=True):
            step()

    def repeat(self, weight: Tensor) -> None:
        """On a weight as its mirror has it."""
        for entry in self.entries:
            if id(weight) in entry.weights and weight.grad is not None:
                with torch.no_grad():
                    entry.repeat(weight)


current: Journal | None = None  # of the pipeline with redundancy


def noting(
    kind: str, weights: Iterable[Tensor], repeat: Callable[[Tensor], object]
) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if current is None else current.noting(kind, weights, repeat)
