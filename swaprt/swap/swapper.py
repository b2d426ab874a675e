"""Carries out one rank's share of a plan's swapping. When nothing is to be swapped, there is no `Swapper`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.devices.device import Device
from swaprt.hooks.handle import Handle
from swaprt.plan.schedule import BACKWARD, FORWARD, Action
from swaprt.plan.swapping import Swapping
from swaprt.split.replay import Run
from swaprt.support import private
from swaprt.swap import streaming
from swaprt.swap.activations import SMALLEST, Stash, Usage
from swaprt.swap.pager import Pager
from swaprt.swap.slots import Slot
from swaprt.swap.store import Origin, Store


class Swapper:
    def __init__(self, device: Device, folder: Path, swapping: Swapping) -> None:
        self.store = Store(device, folder, swapping.window)
        self.pager, self.usage, self.swapping = Pager(self.store), Usage(), swapping
        self._optimizers: Sequence[Optimizer] = ()
        self._streams = Handle()
        self._stashes: dict[tuple[int, int], Stash] = {}
        self._resident_weights: set[int] = set()
        self._positions: dict[Action, int] = {}
        self._horizons: dict[Action, int] = {}  # the end of the next stage's pass
        self._next_backward: dict[Action, tuple[int, int]] = {}
        self._uses: dict[str, list[Slot]] = {}
        device.return_freed_memory()

    def configure(self, swapping: Swapping, streamable: Sequence[Optimizer], pinnable: int) -> None:
        self.swapping, self.store.window = swapping, swapping.window
        self.store.reserve(swapping.swapped_bytes * 9 // 8, pinnable)
        self.pager.capacity, self.usage.allowed = swapping.capacity, swapping.activation_bytes
        self._streams.remove()
        self._optimizers = streamable if swapping.paged else ()
        self._streams = Handle(*(streaming.stream(o, self.pager, SMALLEST).remove for o in self._optimizers))

    def page(self, parameter: Tensor, aliases: list[Tensor], reread: Callable[[], Tensor] | None) -> None:
        cell = self.pager.manage(parameter)
        cell.data.origin = reread and Origin(reread, parameter.dtype, private.version(parameter))
        cell.data.adopt(aliases)
        for optimizer in self._optimizers:
            streaming.track_state(self.pager, optimizer, cell, SMALLEST)
        self.pager.make_room()

    def close(self, to_host: bool) -> None:
        """Everything that is swapped out comes back first: to the device, or `to_host` if it would not fit there."""
        self._streams.remove()
        self.pager.expect(())
        for cell in list(self.pager.cells.values()):
            parameter = cell.data.parameter
            self.pager.release(parameter, keep=True)
            if to_host:
                gradient, parameter.grad, parameter.data = parameter.grad, None, parameter.data.cpu()
                parameter.grad = None if gradient is None else gradient.cpu()
                for slot in cell.states.values():
                    slot.state[slot.key] = slot.state[slot.key].cpu()
        self.store.close()

    @contextlib.contextmanager
    def during_call(
        self,
        actions: Sequence[Action],
        units: Sequence[Sequence[str]],
        uses: dict[str, list[Tensor]],
        weights: Collection[Tensor],
        stashes: dict[tuple[int, int], Stash],
    ) -> Iterator[None]:
        """`units` is by stage, `uses` by unit, and `weights` has all of this rank's. Forward fills `stashes`."""
        pager, self._stashes = self.pager, stashes
        cells = {unit: [pager.cells[id(t)] for t in tensors if id(t) in pager.cells] for unit, tensors in uses.items()}
        self._uses = {unit: [cell.data for cell in own] for unit, own in cells.items()}
        order: list[Slot] = []
        compute = [action for action in actions if action[0] in (FORWARD, BACKWARD)]
        self._positions = {}
        runs = [list(run) for _, run in itertools.groupby(compute if pager.cells else (), lambda action: action[:2])]
        starts = []
        for run in runs:  # one stage's pass over several microbatches. All but the last see that another follows.
            kind, stage, _ = run[0]
            own = [cell for unit in (units[stage] if stage < len(units) else ()) for cell in cells[unit]]
            slots = [c.data for c in own] if kind == FORWARD else [s for c in own[::-1] for s in (c.data, c.gradient)]
            starts.append(len(order))
            self._positions |= dict.fromkeys(run[:-1], len(order))
            order += slots * (len(run) > 1)
            self._positions[run[-1]] = len(order)
            order += slots
        ends = [*starts[2:], len(order), len(order)]
        self._horizons = {run[0]: end for run, end in zip(runs, ends, strict=False)}
        pager.expect(order)
        self._next_backward = {a: b[1:] for a, b in itertools.pairwise(compute) if b[0] == BACKWARD}
        with private.no_torch_function():
            self._resident_weights = {private.storage_id(t) for t in weights if id(t) not in pager.cells}
        pager.capacity, pager.computing = self.swapping.capacity, True
        try:
            pager.make_room()  # the optimizer has had the activations' room too
            if torch.is_grad_enabled():
                pager.watch_gradients()
            yield
        finally:
            pager.computing, pager.pinned = False, ()
            pager.capacity = max(pager.capacity, self.swapping.idle_capacity)
            self._stashes = {}

    def begin(self, action: Action) -> None:
        if action in self._positions:
            self.pager.seek(self._positions[action], self._horizons.get(action, 0))
        if action[0] == BACKWARD and (stash := self._stashes.pop(action[1:], None)) is not None:
            stash.prefetch()

    def end(self, action: Action) -> None:
        """The next backward's first tensors can load while this rank waits for its gradients."""
        self.store.drain(self.store.window)
        if (stash := self._stashes.get(self._next_backward.get(action, (-1, -1)))) is not None:
            stash.prefetch()

    @contextlib.contextmanager
    def forward(self, key: tuple[int, int], run: Run) -> Iterator[None]:
        stash = self._stashes[key] = Stash(self.pager, self.usage, self._resident_weights)
        observe, current = run.on_unit, ""

        def on_unit(unit: str, operands: list[Tensor]) -> None:
            nonlocal current
            stash.end_unit(current in self.swapping.swap)
            current, self.pager.pinned = unit, self._uses.get(unit, ())
            for slot in self.pager.pinned:  # now, for code that reaches them without asking their class
                self.pager.fetch(slot, changing=False)
            if observe is not None:
                observe(unit, operands)

        run.on_unit, run.on_function = on_unit, stash.release_weights if self.pager.cells else None
        try:
            with torch.autograd.graph.saved_tensors_hooks(stash.pack, stash.unpack):
                yield
            stash.end_unit(current in self.swapping.swap)
        finally:
            self.pager.pinned = ()

    def with_gradient(self, weight: Tensor, work: Callable[[], None]) -> None:
        if (cell := self.pager.cells.get(id(weight))) is not None:
            self.pager.fetch(cell.gradient, changing=True)
        work()
