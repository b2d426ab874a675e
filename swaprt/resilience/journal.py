"""What the script has done to the weights since the mirrors were last confirmed.

Every rank sees the same optimizer steps, clippings and clearings. So a buddy can repeat them on a lost rank's weights,
and get what that rank would have had. Any other change is noticed, since it cannot be repeated.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.hooks.steps import Step
from swaprt.model.anatomy import State
from swaprt.support import private, tree
from swaprt.swap.slots import Proxy, cell_of
from swaprt.weights.optimizers import parameters_of
from swaprt.weights.store import Weights

WEIGHT, GRADIENT = range(2)  # the value with its optimizer state, and the gradient
Part = tuple[int, int]  # a state's index, and one of those
SAMPLED = 32  # elements, by which a write through `.data` is noticed


class Entry(NamedTuple):
    kind: str
    weights: Collection[int]  # their ids
    repeat: Callable[[Tensor], object]  # for one of them


def _sample(tensor: Tensor | None) -> Tensor | None:
    """Bytes, where the tensor is."""
    if tensor is None or type(tensor) is Proxy or tensor.layout is not torch.strided:
        return None
    if not tensor.is_contiguous() or not tensor.numel():
        return None
    step = tensor.numel() // SAMPLED | 1
    return (
        tensor.detach()
        .as_strided(((tensor.numel() - 1) // step + 1, 1), (step, 1))
        .contiguous()
        .view(torch.uint8)
        .view(-1)
    )


def samples(tensors: Sequence[Tensor | None]) -> list[bytes]:
    """Of each. The host waits for the device once."""
    parts = list(map(_sample, tensors))
    remote = [part for part in parts if part is not None and not part.is_cpu]
    fetched = iter(torch.cat(remote).cpu().split(list(map(len, remote))) if remote else ())
    return [b"" if part is None else (part if part.is_cpu else next(fetched)).numpy().tobytes() for part in parts]


def _mark(state: State, kind: int, optimizers: Sequence[Optimizer]) -> tuple[object, Tensor | None]:
    """What differs once this part has changed, and the tensor of which a sample belongs to that."""
    tensor, cell = state.tensor if kind == WEIGHT else state.tensor.grad, cell_of(state.tensor)
    if cell is not None and kind == WEIGHT:
        return [slot.writes for slot in cell.slots() if slot is not cell.gradient], None
    own = None if tensor is None else (id(tensor), private.version(tensor))
    if kind == GRADIENT:
        return (own, cell and (cell.gradient.writes, cell.gradient.out)), tensor
    entries = tree.tensors([optimizer.state.get(tensor) for optimizer in optimizers])  # type: ignore[arg-type]
    return (own, [(id(entry), private.version(entry)) for entry in entries]), tensor


class Journal:
    def __init__(self, weights: Weights, in_call: Callable[[], bool]) -> None:
        self._weights, self._in_call = weights, in_call
        self._states = {id(state.tensor): state for state in weights.anatomy.parameters}
        self.entries: list[Entry] = []
        self.changed: set[Part] = set()  # on this rank, in any way
        self.meddled: Part | None = None  # one of those that no entry explains
        self._marks: dict[Part, object] = {}

    def _read(self, parts: Sequence[Part]) -> dict[Part, object]:
        states, optimizers = self._weights.anatomy.states, self._weights.optimizers.all
        with private.no_torch_function():
            marks = [_mark(states[index], kind, optimizers) for index, kind in parts]
            sampled = samples([tensor for _, tensor in marks])
        return {part: (mark, own) for part, (mark, _), own in zip(parts, marks, sampled, strict=True)}

    def mark(self, parts: Iterable[Part]) -> None:
        self._marks |= self._read([part for part in parts if part[0] >= 0])

    def look(self, parts: Iterable[Part]) -> None:
        """For changes since they were marked."""
        for part, mark in self._read([part for part in parts if part in self._marks]).items():
            if mark != self._marks[part]:
                self._marks[part] = mark
                self.changed.add(part)
                if len(self._weights.holders[part[0]]) < self._weights.world.size:  # or any survivor has it
                    self.meddled = part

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
        own = [state for state in states if self._weights.holds(state.index) and state.tensor.grad is not None]
        parts = [(state.index, part) for state in own for part in (GRADIENT, WEIGHT)[: 1 + stepping]]
        self.look(parts)
        self.changed.update(parts)
        yield
        self.mark(parts)
        self.entries.append(Entry(kind, {id(state.tensor) for state in states}, repeat))

    def step(self, optimizer: Optimizer, step: Step) -> None:
        def settings() -> list[dict[str, object]]:
            return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]

        def counters() -> dict[str, object]:
            """Such as another library's count of steps, and what a GradScaler sets on a fused optimizer."""
            return {name: value for name, value in vars(optimizer).items() if type(value) in (int, float, Tensor)}

        groups, before = copy.deepcopy(settings()), tree.map_tensors(Tensor.clone, counters())
        places = {id(p): number for number, group in enumerate(optimizer.param_groups) for p in group["params"]}

        def repeat(weight: Tensor) -> None:
            slots, now = vars(optimizer), dict(vars(optimizer))
            slots.update(tree.map_tensors(Tensor.clone, before))
            optimizer.param_groups = [copy.deepcopy(groups[places[id(weight)]]) | {"params": [weight]}]
            try:
                step()
            finally:
                slots.clear()
                slots.update(now)

        with self.noting("optimizer.step()", parameters_of(optimizer), repeat, stepping=True):
            step()

    def repeat(self, weight: Tensor) -> None:
        """On a weight as its mirror has it."""
        for entry in self.entries:
            if id(weight) in entry.weights and weight.grad is not None:
                with torch.no_grad():
                    entry.repeat(weight)
