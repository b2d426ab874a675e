"""Starts, changes and ends this rank's swapping as plans come and go."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.errors import UsageError
from swaprt.plan.relief import Relief
from swaprt.plan.schedule import Action
from swaprt.runtime.world import World
from swaprt.split.absent import is_away
from swaprt.split.anatomy import Anatomy, State
from swaprt.swap.swapper import Swapper
from swaprt.swap.tiers import choose_folder


class Memory:
    def __init__(self, world: World, anatomy: Anatomy, swap_dir: Any) -> None:
        if swap_dir and not (isinstance(swap_dir, str) or hasattr(swap_dir, "__fspath__")):
            raise UsageError(f"swap_dir is {swap_dir!r}. Give a folder, None for a private one, or False not to swap.")
        self._world, self._anatomy = world, anatomy
        self._folder = choose_folder(swap_dir) if swap_dir else None
        self.streamable: Sequence[Optimizer] = ()
        self.swapper: Swapper | None = None
        self._relief: Relief | None = None
        self._pageable: Sequence[bool] = ()

    def prepare(self, relief: Relief | None, pageable: Sequence[bool]) -> None:
        """Before weights move for a new plan. `pageable` is by state."""
        world, self._relief, self._pageable = self._world, relief, pageable
        if relief is not None and self.swapper is None:
            self._folder = self._folder or choose_folder(None)
            self.swapper = Swapper(world.device, self._folder, relief, world.hosts.count(world.hosts[world.rank]))

    def release(self, tensor: Tensor) -> None:
        """A weight is about to leave, or to be replaced."""
        if self.swapper is not None:
            self.swapper.pager.release(tensor, keep=False)

    def admitting(self, states: Sequence[State]) -> Iterator[State]:
        """Yields each state for the caller to fill, and pages it before the next, so that they never pile up."""
        swapper, relief = self.swapper, self._relief
        if swapper is not None and relief is not None:
            swapper.configure(relief, self.streamable)
        paging = swapper is not None and relief is not None and relief.paged
        shared = {state.index for pair in self._anatomy.overlapping() for state in pair} if paging else ()
        for state in states:
            yield state
            tensor = state.tensor
            if swapper is not None and not (paging and self._pageable[state.index]):
                swapper.pager.capacity += 1 << 62  # what comes back must not push out what is still to come back
                swapper.pager.release(tensor, keep=True)
                swapper.pager.capacity -= 1 << 62
            elif (
                swapper is not None
                and type(tensor) is nn.Parameter
                and tensor.is_contiguous()
                and state.index not in shared
            ):
                if tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.untyped_storage().resizable():
                    tensor.data = tensor.data.clone()  # it lies in a mapped file, or in a larger block
                swapper.page(tensor)
        if relief is None:
            self.close()

    def during_call(
        self, actions: Sequence[Action], units: Sequence[Sequence[str]], uses: dict[str, list[int]], events: Any
    ) -> contextlib.AbstractContextManager[Any]:
        return (
            contextlib.nullcontext()
            if self.swapper is None
            else self._swapping(self.swapper, actions, units, uses, events)
        )

    @contextlib.contextmanager
    def _swapping(self, swapper: Swapper, actions: Any, units: Any, uses: Any, events: Any) -> Iterator[None]:
        tensors = [state.tensor for state in self._anatomy.states]
        by_unit = {unit: [tensors[index] for index in indices] for unit, indices in uses.items()}
        swapper.store.events, swapper.store.most_held = events, 0
        with swapper.during_call(actions, units, by_unit, [tensor for tensor in tensors if not is_away(tensor)]):
            yield
        self._world.state.swapped = max(swapper.store.most_held, swapper.store.collect())

    def bandwidth(self) -> float | None:
        return None if self.swapper is None else self.swapper.store.bandwidth()

    def close(self) -> None:
        if self.swapper is not None:
            self.swapper.close(to_host=self._world.device.asynchronous and self._relief is not None)
            self.swapper, self._world.state.swapped = None, 0
