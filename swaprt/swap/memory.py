"""Starts, changes and ends this rank's swapping as plans come and go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.comm.world import World
from swaprt.errors import SwapError
from swaprt.model import companions
from swaprt.model.absent import is_away
from swaprt.model.anatomy import Anatomy, State
from swaprt.plan.schedule import Action
from swaprt.plan.swapping import Swapping
from swaprt.swap.activations import Stash
from swaprt.swap.slots import cell_of
from swaprt.swap.store import Events
from swaprt.swap.swapper import Swapper
from swaprt.swap.tiers import choose_folder


class SwapPlan(NamedTuple):
    swapping: Swapping | None = None
    pageable: frozenset[int] = frozenset()  # states


class Memory:
    def __init__(self, world: World, anatomy: Anatomy, swap_dir: object) -> None:
        self._world, self._anatomy = world, anatomy
        self._folder = choose_folder(swap_dir) if swap_dir and isinstance(swap_dir, str | os.PathLike) else None
        self.streamable: list[Optimizer] = []
        self.pinnable = 0  # by all ranks of this host. A CPU has no such tier.
        self.swapper: Swapper | None = None
        self.plan = SwapPlan()
        self._paged: frozenset[int] = frozenset()
        self._on_demand: Swapping | None = None  # in force while the plan has no swapping

    def limit_activations(self, limit: int, window: int, excess: int) -> None:
        """Swap those beyond `limit` bytes. Calls whose backward comes later may hold more than the plan foresaw."""
        self._on_demand = Swapping(window=window, activation_bytes=limit, swapped_bytes=excess)
        if self.plan.swapping is None:
            self.prepare(self.plan)

    def folder(self) -> Path:
        self._folder = self._folder or choose_folder(None)
        return self._folder

    def lift_limit(self) -> None:
        """With the next plan."""
        self._on_demand = None

    def prepare(self, plan: SwapPlan) -> None:
        """Then `admit` each weight that this rank holds."""
        world, swapping = self._world, plan.swapping or self._on_demand
        self.plan, self._paged = plan, frozenset()
        if swapping is None:
            return
        if self.swapper is None:
            self.swapper = Swapper(world.device, self.folder(), swapping)
        share = swapping.share or 1 / world.hosts.count(world.hosts[world.rank])
        self.swapper.configure(swapping, self.streamable, int(share * self.pinnable))
        if swapping.paged:
            self._paged = plan.pageable - {state.index for pair in self._anatomy.overlapping() for state in pair}

    def admit(self, state: State, reread: Callable[[], Tensor] | None = None) -> None:
        """Page a weight if the plan says so. Call this as each is filled, so that they never pile up.

        While it is unchanged, it need not be written anywhere if it can be `reread`.
        """
        swapper, tensor = self.swapper, state.tensor
        if swapper is not None and state.index in self._paged and not cell_of(tensor) and tensor.is_contiguous():
            if tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.untyped_storage().resizable():
                with companions.following(self._anatomy, state, tensor.device):
                    tensor.data = tensor.data.clone()  # it lies in a mapped file, or in a larger block
            swapper.page(tensor, companions.aliases(self._anatomy, state), reread)

    def release(self, tensor: Tensor) -> None:
        """A weight is about to leave, or to be replaced."""
        if self.swapper is not None:
            self.swapper.pager.release(tensor, keep=False)

    def vacate(self) -> None:
        """Make room for weights that are about to arrive."""
        if self.swapper is not None:
            with contextlib.suppress(SwapError):
                self.swapper.pager.make_room(self.swapper.pager.capacity)

    def flush(self) -> None:
        """Raises if anything that was swapped out did not get there."""
        if self.swapper is not None:
            self.swapper.store.drain()

    def restore(self, plan: SwapPlan, states: Sequence[State]) -> None:
        """Go back to an earlier plan. If the disk is full, go over the budget rather than fail again."""
        self.prepare(plan)
        for state in states:
            with contextlib.suppress(SwapError):
                self.admit(state)
        with contextlib.suppress(SwapError):
            self.flush()
        self.settle()

    def settle(self) -> None:
        """Stop the paging that the plan does not ask for, once departed weights have made room.

        The ranks have agreed on the move by now, so what cannot be brought back stays paged, which is only slower.
        """
        if self.swapper is None:
            return
        with contextlib.suppress(SwapError, torch.OutOfMemoryError):
            for state in self._anatomy.parameters:
                if state.index not in self._paged:
                    self.swapper.pager.release(state.tensor, keep=True)
            if self.plan.swapping is None and self._on_demand is None:
                self.close()

    @contextlib.contextmanager
    def during_call(
        self,
        actions: Sequence[Action],
        units: Sequence[Sequence[str]],
        uses: dict[str, list[int]],
        stashes: dict[tuple[int, int], Stash],
        events: Events | None,
    ) -> Iterator[None]:
        if (swapper := self.swapper) is None:
            yield
            return
        tensors = [state.tensor for state in self._anatomy.states]
        for state in self._anatomy.parameters:  # a move or a checkpoint may have brought new aliases
            if (cell := cell_of(state.tensor)) is not None and cell.original is not nn.Parameter:
                cell.data.adopt(companions.aliases(self._anatomy, state))
        by_unit = {unit: [tensors[index] for index in indices] for unit, indices in uses.items()}
        swapper.store.events, swapper.store.most_held = events, 0
        with swapper.during_call(actions, units, by_unit, [t for t in tensors if not is_away(t)], stashes):
            yield
        self._world.state.swapped = max(swapper.store.most_held, swapper.store.collect())

    def bandwidth(self) -> float | None:
        return None if self.swapper is None else self.swapper.store.bandwidth()

    def close(self) -> None:
        if self.swapper is not None:
            self.swapper.close(to_host=self._world.device.asynchronous and self.plan.swapping is not None)
            self.swapper, self._world.state.swapped = None, 0
