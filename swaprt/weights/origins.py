"""Which weights are still those that the model came with, so that a checkpoint may leave them out."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.comm.world import World
from swaprt.model import absent
from swaprt.model.anatomy import Anatomy, State
from swaprt.profiler.recipes import checksum

_trained = WeakIdKeyDictionary()  # parameters, under any pipeline


def fingerprint(tensor: Tensor) -> str | None:
    """Of a sample of its elements."""
    if absent.is_away(tensor) or tensor.is_meta:
        return None
    flat = tensor.detach().to_dense().reshape(-1)
    return str(checksum(flat[:: len(flat) // 1024 | 1].cpu()))


class Origins:
    def __init__(self, world: World, anatomy: Anatomy) -> None:
        self._world, self._anatomy = world, anatomy
        self.first: dict[int, str | None] = {}  # by state. Any one rank may know it.
        self.trained = {state.name for state, tensor in anatomy.weights if tensor in _trained}  # the same on all ranks

    def forget(self, names: Iterable[str]) -> None:
        self.trained.update(names)
        _trained.update((tensor, True) for state, tensor in self._anatomy.weights if state.name in self.trained)

    def unchanged(self, states: Iterable[State], contents: Callable[[Tensor], Tensor]) -> set[State]:
        """Of those that this rank holds. Every rank calls this. The script may have written to a frozen one."""
        shares = self._world.exchange("listing the first weights", dict[int, str | None], self.first)
        first = {index: own for share in shares for index, own in share.items()}
        frozen = (s for s in states if s.is_parameter and not s.tensor.requires_grad and s.name not in self.trained)
        return {state for state in frozen if fingerprint(contents(state.tensor)) == first.get(state.index)}
