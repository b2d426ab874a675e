"""Which ranks hold each parameter and buffer, and the transaction that changes that.

carry      copies reach their new ranks; the old ones stay where they are
take in    each rank installs them, and swaps as the new plan says
agree      if any rank failed, all drop the copies and swap as before
let go     only now does a rank free what it no longer holds
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from swaprt.comm import layouts
from swaprt.comm.layouts import Outline
from swaprt.comm.world import World
from swaprt.errors import CheckpointError, PlacementError
from swaprt.loading.source import Source
from swaprt.model import absent, companions
from swaprt.model.anatomy import Anatomy, State
from swaprt.plan.mesh import Mesh
from swaprt.state.snapshot import Key
from swaprt.support import private, tree
from swaprt.swap.memory import Memory, SwapPlan
from swaprt.swap.slots import cell_of, on_the_host
from swaprt.weights import spilling, train_state
from swaprt.weights.attributes import Attributes, Wanted
from swaprt.weights.migration import Parcel, carry
from swaprt.weights.optimizers import Optimizers
from swaprt.weights.origins import Origins, fingerprint
from swaprt.weights.shares import Shares
from swaprt.weights.train_state import TrainState

Holders = list[frozenset[int]]  # by state: ranks of the job


class Census(NamedTuple):
    """What every call asks of the holders."""

    local: list[tuple[State, Tensor]]  # this rank's parameters
    away: list[tuple[State, Tensor]]  # the others
    shared: list[tuple[State, Tensor]]  # parameters that several ranks hold
    spread: set[int]  # states that some rank lacks
    speakers: dict[int, int]  # by a parameter's id: the rank that counts it


class Weights:
    def __init__(self, world: World, anatomy: Anatomy, optimizers: Optimizers, source: Source, memory: Memory) -> None:
        self.world, self.anatomy, self.optimizers = world, anatomy, optimizers
        self.source, self.memory = source, memory
        self.attributes, self.origins = Attributes(world, anatomy), Origins(world, anatomy)
        self.placed, self.shares = False, Shares(Mesh(world.size))  # by a plan
        self.spill: Path | None = None
        self._census: tuple[Holders, Shares, Census] | None = None
        self.hooked: set[int] = set()  # weights on which their layers have set hooks, which only their ranks have
        # A copy counts only if it equals the first rank's: the model may have been built before `init`.
        own = [None if source.has(state) else fingerprint(state.tensor) for state in anatomy.states]
        self.holders: Holders = []
        for copies in zip(*world.exchange("comparing weights", list[str | None], own), strict=True):
            first = next((copy for copy in copies if copy is not None), None)
            self.origins.first |= {} if first is None or world.rank else {len(self.holders): first}
            self.holders.append(frozenset(r for r, copy in enumerate(copies) if copy == first and copy is not None))

    def holds(self, index: int) -> bool:
        return self.world.rank in self.holders[index]

    def keepers(self, state: State) -> frozenset[int]:
        """The holders that have all of its optimizer state."""
        return self.shares.among(state.index, self.holders[state.index])

    def keeps(self, state: State) -> bool:
        return self.shares.keepers.get(state.index) in (None, self.shares.mesh.replica(self.world.rank))

    def speaks_for(self, state: State) -> bool:
        """Of several keepers, the first saves and counts a weight."""
        return self.world.rank == min(self.keepers(state))

    @property
    def census(self) -> Census:
        """It is made again only when weights have moved."""
        if self._census is None or self._census[0] is not self.holders or self._census[1] is not self.shares:
            self._census = self.holders, self.shares, self._count()
        return self._census[2]

    def _count(self) -> Census:
        weights, holders, size = self.anatomy.weights, self.holders, self.world.size
        return Census(
            local=[pair for pair in weights if self.holds(pair[0].index)],
            away=[pair for pair in weights if not self.holds(pair[0].index)],
            shared=[pair for pair in weights if len(holders[pair[0].index]) > 1],
            spread={index for index, ranks in enumerate(holders) if len(ranks) < size},
            speakers={id(weight): min(self.keepers(state), default=0) for state, weight in weights},
        )

    def local(self) -> list[State]:
        return [state for state in self.anatomy.states if self.holds(state.index)]

    def local_parameters(self) -> Iterator[State]:
        return (state for state in self.anatomy.parameters if self.holds(state.index))

    def by_gradient(self, more: Sequence[Tensor] = ()) -> tuple[list[Tensor], list[Tensor]]:
        """This rank's parameters, and `more`: those without a gradient, and those with one."""
        tensors = [tensor for _, tensor in self.census.local]
        with private.no_torch_function():  # so that none is fetched
            tensors = list(dict.fromkeys([*tensors, *more])) if more else tensors
            has = [tensor.grad is not None for tensor in tensors]
        for place, cell in enumerate(map(cell_of, tensors) if self.memory.swapper else ()):
            has[place] |= cell is not None and cell.gradient.out
        return list(compress(tensors, map(operator.not_, has))), list(compress(tensors, has))

    def contents(self, tensor: Tensor) -> Tensor:
        """The values of a weight that this rank holds."""
        if (cell := cell_of(tensor)) is not None:
            cell.data.pager.fetch(cell.data, changing=False)
        with private.no_torch_function():
            return tensor.detach()

    def install(self, state: State, new: TrainState, device: torch.device | None = None) -> None:
        self.memory.release(state.tensor)
        with companions.following(self.anatomy, state, device := device or self.world.device.torch):
            train_state.write(state, new, self.optimizers.all, device)
        self._trim(state)

    def take_over(self, optimizer: Optimizer) -> None:
        """It may have been given the state of all weights before they were placed."""
        for state in (state for state in self.anatomy.parameters if state.tensor in optimizer.state):
            entry = optimizer.state[state.tensor] if self.holds(state.index) else None
            train_state.write_entry(optimizer, state.tensor, entry, self.world.device.torch)

    def park(self, state: State, new: TrainState) -> None:
        """On the host, until the next move takes it in."""
        self.install(state, new, torch.device("cpu"))

    def let_go(self, states: Iterable[State]) -> None:
        self._let_go(states, [frozenset()] * len(self.holders))

    def _trim(self, state: State) -> None:
        for optimizer in () if self.keeps(state) else self.shares.optimizers:
            optimizer.state.pop(state.tensor, None)

    def overwrite(self, state: State, value: Tensor) -> None:
        """Of a weight that this rank holds. A buffer may change its shape."""
        if value.shape == state.tensor.shape:
            state.tensor.data.copy_(value)
        else:
            self.install(state, TrainState(value, None, ()))

    def leave_to_files(self, holders: Holders) -> None:
        """Before the first step, weights that are to move are dropped, and read again by their new holders.

        So no rank holds its old share beside its new one. Every rank calls this.
        """
        moving = (state for state in self.anatomy.parameters if not self.holders[state.index] & holders[state.index])
        if self.placed and (states := [s for s in moving if self.source.rereader(s) and s.index not in self.hooked]):
            used = [s.index for s in states if any(optimizer.state.get(s.tensor) for optimizer in self.optimizers.all)]
            kept = set[int]().union(*self.world.exchange("looking for optimizer state", list[int], used))
            self.let_go(dropped := [state for state in states if state.index not in kept])
            self.holders = self.holders.copy()
            for state in dropped:
                self.holders[state.index] = frozenset()

    def move(self, holders: Holders, swap_plan: SwapPlan, attributes: Wanted) -> int:
        """Every rank calls this. Returns the bytes moved."""
        world, states, layers = self.world, self.anatomy.states, self.attributes.parcels(attributes)
        routes: dict[Parcel, State] = {}
        for state, old, new in zip(states, self.holders, holders, strict=True):
            for target in sorted(new - old) if old else ():
                if state.index in self.hooked:
                    raise PlacementError(
                        f"{state.name} has a gradient hook that its layer has set, and a hook cannot move to rank "
                        f"{target}. Leave that layer where it is, or set the hook outside forward."
                    )
                replica = self.shares.mesh.replica  # only its own has its share of the optimizer's state
                nearest = min(old, key=lambda rank: (replica(rank) != replica(target), abs(rank - target)))
                routes[Parcel(nearest, target, state.name)] = state

        def pack(parcel: Parcel) -> object:
            return self._pack(routes[parcel]) if parcel in routes else self.attributes.freezer().read(layers[parcel])

        if any(parcel.target == world.rank for parcel in routes):
            self.memory.vacate()
        arrived, size = carry(world, [*layers, *routes], pack)
        copies = {state: arrived.pop(parcel) for parcel, state in routes.items() if parcel in arrived}
        newcomers, swapped_before = list(copies), self.memory.plan
        if not self.placed:  # there is no plan to go back to, and every rank may have the whole model
            self._let_go([state for state in states if self.holders[state.index] & holders[state.index]], holders)
        try:
            world.together("taking in layers", lambda: self._take_in(holders, swap_plan, copies, arrived))
        except Exception:
            copies.clear()  # the traceback would keep them
            self._let_go(newcomers, self.holders)
            self.memory.restore(swapped_before, [state for state in self.local() if not absent.is_away(state.tensor)])
            raise
        self._let_go(states, holders)
        self.holders, self.placed = holders, True
        self.source.unread.share_small_ones(world, holders)
        self.attributes.holders |= attributes
        self.memory.settle()
        return size

    def _pack(self, state: State) -> TrainState:
        return train_state.read(state, self.optimizers.all)._replace(value=self.contents(state.tensor))

    def _take_in(
        self,
        holders: Holders,
        swap_plan: SwapPlan,
        copies: dict[State, TrainState],
        layers: Mapping[Parcel, Mapping[Key, object]],
    ) -> None:
        self.memory.streamable = self.optimizers.streamable
        self.memory.prepare(swap_plan)
        for state in self.anatomy.states:
            if self.world.rank not in holders[state.index]:
                continue
            if state in copies:
                self.install(state, copies.pop(state))
            elif not self.holders[state.index] or state.tensor.device != self.world.device.torch:
                self.install(state, self._first_state(state))
            elif not self.placed:
                self._trim(state)
                for optimizer in self.optimizers.all:  # an earlier pipeline may have left some on the host
                    entry = optimizer.state.get(state.tensor)
                    train_state.write_entry(optimizer, state.tensor, entry, self.world.device.torch)
            self.memory.admit(state, None if self.holders[state.index] else self.source.rereader(state))
            self.world.state.progress += 1
        for frozen in layers.values():  # they may refer to the weights
            self.attributes.install(frozen)
        self.memory.flush()

    def _first_state(self, state: State) -> TrainState:
        """Of a weight that is still on the host, or on the meta device."""
        own = self._pack(state)
        entries = [None if any(t.is_meta for t in tree.tensors(entry)) else entry for entry in own.optimizers]
        if self.holders[state.index]:
            return TrainState(own.value, own.gradient, entries)
        made, scales = self.source.first_values(state)
        self.origins.first[state.index] = fingerprint(made)
        return TrainState(made, own.gradient, entries, scales)

    def _let_go(self, states: Iterable[State], holders: Holders) -> None:
        for state in states:
            if self.world.rank not in (ranks := holders[state.index]):
                self.memory.release(state.tensor)
                where = " and ".join(map(str, sorted(ranks)))
                with companions.following(self.anatomy, state, self.world.device.torch):
                    for piece in companions.pieces(state):
                        absent.send_away(piece, state.name, where, self.world.device.torch)
                for optimizer in self.optimizers.all:
                    optimizer.state.pop(state.tensor, None)

    def send_to(
        self, targets: Collection[int], states: Sequence[State], read: Callable[[State], object]
    ) -> dict[State, Any]:
        """What each weight's first holder `read`s of it, on the CPU of those `targets` that do not hold it."""
        holders = {state: self.holders[state.index] for state in states}
        return self.send({state: (min(ranks), sorted(set(targets) - ranks)) for state, ranks in holders.items()}, read)

    def send(self, routes: Mapping[State, tuple[int, list[int]]], read: Callable[[State], object]) -> dict[State, Any]:
        """From each weight's source to the CPU of its targets. Every rank calls this. One is on a device at a time."""
        world, transport, arrived = self.world, self.world.transport, {}
        transport.warm_if_free((source, target) for source, lacking in routes.values() for target in lacking)
        for state, (source, lacking) in routes.items():
            if world.rank == source and lacking:
                outline, tensors = layouts.take_apart(read(state), state.name)
                for target in lacking:
                    transport.send(target, state.name, outline, tensors)
                if self.spill is not None:
                    transport.flush()
            elif world.rank in lacking:
                outline, tensors = transport.take(source, state.name)
                arrived[state] = layouts.put_together(Outline(*outline), list(map(self.collected, tensors)))
            world.state.progress += 1
        transport.flush()
        return arrived

    def collected(self, tensor: Tensor) -> Tensor:
        """On the host. If there is no room to spill it, the save that follows will say so on all ranks."""
        if self.spill is not None:
            with contextlib.suppress(CheckpointError):
                return spilling.on_the_host(self.spill, tensor)
        return tensor.cpu()

    @contextlib.contextmanager
    def spilling_to(self, folder: Path) -> Iterator[None]:
        """Meanwhile, what this rank collects from the others lies in files."""
        outer, self.spill = self.spill, folder
        try:
            yield
        finally:
            self.spill = outer

    def everything(self) -> dict[State, TrainState]:
        """Each weight with all that belongs to it, on the main rank's host. Every rank calls this."""

        def read(state: State) -> TrainState:
            own = self._pack(state)
            entries = [on_the_host(entry) for entry in own.optimizers]
            return own._replace(optimizers=entries, scales=self._pieces(state)[1:])

        self.attributes.copy_to([self.world.main], self.attributes.lasting())
        states = self.anatomy.states
        arrived = self.send_to([self.world.main], states, lambda state: tuple(read(state)))
        own = {
            state: tree.map_tensors(lambda t: t.detach().to("cpu", copy=True), tuple(read(state)))
            for state in self.local()
            if self.world.is_main
        }
        return {state: TrainState(*fields) for state, fields in (arrived | own).items()}

    def _pieces(self, state: State) -> list[Tensor]:
        return list(map(self.contents, companions.pieces(state)))

    def borrow(self, targets: Collection[int], states: Sequence[State]) -> list[tuple[Tensor, Tensor]]:
        """Each weight and scale that a target lacks, with a copy of its values on the CPU."""
        arrived = self.send_to(targets, states, self._pieces)
        return [pair for state, own in arrived.items() for pair in zip(companions.pieces(state), own, strict=True)]

    def gather(self, states: Sequence[State]) -> dict[int, Tensor]:
        """Copies on rank 0's CPU, by the id of each weight and scale."""
        copies = {id(tensor): values for tensor, values in self.borrow([0], states)}
        for state in states if self.world.rank == 0 else ():
            for piece in companions.pieces(state) if self.holds(state.index) else ():
                copies[id(piece)] = self.contents(piece).to("cpu", copy=True)
        return copies

    @contextlib.contextmanager
    def lent_to(self, targets: Collection[int], states: Sequence[State]) -> Iterator[None]:
        """Meanwhile, those ranks have the values of these weights, and the attributes that belong with them."""
        self.attributes.copy_to(targets, self.attributes.lasting())
        with absent.visiting(self.borrow(targets, states)):
            yield
