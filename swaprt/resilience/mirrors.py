"""Each rank's state in its own host memory, to go back to, and in a buddy's, to outlive it.

A weight's `TrainState` is kept in two parts, since they change at different times. What has been copied or received in
a call is only staged until the ranks have voted for that call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from swaprt.comm.groups import Work
from swaprt.comm.headers import FRAME, Headers
from swaprt.comm.layouts import Outline, size_of
from swaprt.resilience.copies import Copy, Packer, Pool
from swaprt.resilience.journal import GRADIENT, WEIGHT, Part
from swaprt.support import tree
from swaprt.swap.slots import cell_of, on_the_host
from swaprt.weights import train_state
from swaprt.weights.store import Weights
from swaprt.weights.train_state import TrainState

ATTRIBUTES: Part = -1, WEIGHT  # all that the rank's layers carry from call to call
Copies = dict[Part, Copy]
_SLABS = 2  # a gloo tag


class Manifest(NamedTuple):
    sizes: Sequence[int]  # of the slabs that follow
    parts: Sequence[tuple[Part, Outline, Sequence[tuple[int, int]]]]  # with each tensor's slab and start


def buddies(hosts: Sequence[str]) -> list[int]:
    """By rank. On another host if there is one, and in pairs, which leaves fewest fatal combinations of two deaths."""
    chosen: list[int] = []
    for rank, host in enumerate(hosts):
        wards = Counter(chosen)

        def cost(other: int, rank: int = rank, host: str = host, wards: Counter[int] = wards) -> tuple[int, ...]:
            mutual = chosen[other : other + 1] == [rank]
            return hosts[other] == host, wards[other], not mutual or len(hosts) - rank == 2, (other - rank) % len(hosts)

        chosen.append(min((other for other in range(len(hosts)) if other != rank), key=cost, default=rank))
    return chosen


def assemble(copies: Mapping[Part, Copy], index: int) -> TrainState:
    value, entries, scales = copies[index, WEIGHT].value()
    return TrainState(value, copies[index, GRADIENT].value() if (index, GRADIENT) in copies else None, entries, scales)


class Mirrors:
    def __init__(self, weights: Weights, pipeline: int) -> None:
        self._weights, self._world, self._pipeline = weights, weights.world, pipeline
        self.own: Copies = {}  # as the call found them
        self.wards: dict[int, Copies] = {}  # by worker: as of the last vote
        self._unsent: Copies = {}  # of `own`: the buddy has yet to confirm them
        self._staged: Copies = {}
        self._arrived: dict[int, Copies] = {}
        self._pending: list[tuple[Work, Tensor, int]] = []
        self._pool, self._given_up = Pool(weights.world.device), self._pending.copy()

    def connect(self) -> None:
        """Every rank calls this, also after a loss."""
        world, transport = self._world, self._world.transport
        self._given_up += self._pending  # an old link may still use those slabs
        self._pending = []
        self._staged, self._arrived, self._unsent = {}, {}, {}
        self._hosts, self._host_count = world.hosts, len(set(world.hosts))
        self._buddies = buddies(self._hosts)
        self._wards = [rank for rank, buddy in enumerate(self._buddies) if buddy == world.rank != rank]
        self._buddy = self._buddies[world.rank]
        if world.size > 1:
            with transport.blaming(None), world.device.starting_polite_threads():
                self._group = transport.groups.make(f"mirrors {self._pipeline}", world.rank, range(world.size))
            peers = {self._buddy, *self._wards}
            self._headers = {peer: Headers(self._group, transport.wait_on_host, peer, 0, FRAME) for peer in peers}

    def held(self) -> set[Part]:
        states = self._weights.local()
        return {
            ATTRIBUTES,
            *((s.index, WEIGHT) for s in states),
            *((s.index, GRADIENT) for s in states if s.is_parameter),
        }

    def _mirrored(self, part: Part, rank: int) -> bool:
        """A weight that several ranks hold is safe already, unless one host could take them all with it."""
        if part == ATTRIBUTES:
            return True
        holders, hosts = self._weights.holders[part[0]], self._hosts
        alone = len(holders) == 1 or (len({hosts[holder] for holder in holders}) == 1 < self._host_count)
        return alone and rank == min(holders)

    def _read(self, part: Part) -> object:
        weights, attributes = self._weights, self._weights.attributes
        if part == ATTRIBUTES:
            keys = [key for key in attributes.carried if self._world.rank in attributes.holders[key]]
            return list(attributes.freezer().read(keys).items()) if keys else []
        state = weights.anatomy.states[part[0]]
        own = train_state.read(state, weights.optimizers.all)
        readable = on_the_host if cell_of(state.tensor) else lambda value: value
        if part[1] == GRADIENT:
            return readable(own.gradient)
        entries = readable(own.optimizers)  # first, since fetching those may evict the weight
        return weights.contents(state.tensor), entries, own.scales

    def _copy(self, parts: Collection[Part]) -> Copies:
        """Those for the buddy get slabs of their own."""
        packers, states = (Packer(self._pool), Packer(self._pool)), self._weights.anatomy.states
        copies, device = {}, self._world.device
        for part in sorted(parts):
            name = "The layers' state" if part == ATTRIBUTES else states[part[0]].name
            copies[part] = packers[self._mirrored(part, self._world.rank)].copy(self._read(part), name)
            self._world.state.progress += 1
        if parts:
            device.wait_for(device.mark())  # once for all the copies
        return copies

    def keep(self, changed: Collection[Part]) -> None:
        """As a call begins."""
        held = self.held()
        stale = held.intersection(changed) | (held - self.own.keys())
        self.own, self._unsent = (
            {part: copy for part, copy in copies.items() if part in held and part not in stale}
            for copies in (self.own, self._unsent)
        )
        self._unsent |= (fresh := self._copy(stale))
        self.own |= fresh

    def send_kept(self) -> None:
        """It travels while the call runs. Every rank calls this."""
        self._swap(self._unsent)

    def send_changed(self, changed: Collection[Part]) -> None:
        """As a call ends. Every rank calls this."""
        held = self.held()
        self._staged = self._copy(held.intersection(changed) | (held - self.own.keys()))
        self._swap(self._staged)

    def _swap(self, copies: Copies) -> None:
        world, transport = self._world, self._world.transport
        if world.size == 1:
            return
        sizes: dict[Tensor, int] = {}
        copies = {part: copy for part, copy in copies.items() if self._mirrored(part, world.rank)}
        for copy in copies.values():
            for layout, (slab, start) in zip(copy.outline.layouts, copy.places, strict=True):
                sizes[slab] = max(sizes.get(slab, 1), start + size_of(layout))
        numbers = {slab: number for number, slab in enumerate(sizes)}
        parts = [(part, c.outline, [(numbers[slab], at) for slab, at in c.places]) for part, c in copies.items()]
        with transport.blaming(None):
            for ward in self._wards:
                self._headers[ward].expect(1)
            sends = self._headers[self._buddy].send(tree.pack_quickly(Manifest(list(sizes.values()), parts)))
            sends += [(self._group.send([slab[:size]], self._buddy, _SLABS), slab) for slab, size in sizes.items()]
            self._pending += [(*send, self._buddy) for send in sends]
            for ward in self._wards:
                self._receive(ward, Manifest(*tree.unpack(self._headers[ward].read())))

    def _receive(self, ward: int, manifest: Manifest) -> None:
        slabs = [self._pool.take(size)[:size] for size in manifest.sizes]
        self._pending += [(self._group.recv([slab], ward, _SLABS), slab, ward) for slab in slabs]
        arrived = self._arrived.setdefault(ward, {})
        for (index, kind), outline, places in manifest.parts:
            arrived[index, kind] = Copy(Outline(*outline), [(slabs[number], start) for number, start in places])

    def flush(self) -> None:
        while self._pending:
            work, _, peer = self._pending[-1]
            self._world.transport.wait_on_host(work, peer)
            self._pending.pop()

    def commit(self) -> None:
        workers, wards = self._world.workers, {}
        for ward in self._wards:
            copies = self.wards.get(workers[ward], {}) | self._arrived.get(ward, {})
            wards[workers[ward]] = {part: copy for part, copy in copies.items() if self._mirrored(part, ward)}
        self.own |= self._staged
        self.wards, self._unsent, self._staged, self._arrived = wards, {}, {}, {}

    def drop_staged(self) -> None:
        self._staged, self._arrived = {}, {}
