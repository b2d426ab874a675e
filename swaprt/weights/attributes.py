"""Which ranks have the true value of each attribute that calls change. Any other attribute is the same everywhere."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from swaprt import tree
from swaprt.comm.world import World
from swaprt.model.anatomy import Anatomy
from swaprt.model.contents import SCALARS
from swaprt.model.layer_state import Freezer, Frozen
from swaprt.model.snapshot import BUFFER, Key, spell, value_of
from swaprt.weights.migration import Parcel, carry

Wanted = Mapping[Key, frozenset[int]]

# What closed pipelines have left on the ranks, by module and attribute
_left: weakref.WeakKeyDictionary[nn.Module, dict[str, frozenset[int]]] = weakref.WeakKeyDictionary()


class Attributes:
    def __init__(self, world: World, anatomy: Anatomy) -> None:
        self._world, self._anatomy = world, anatomy
        self.everyone = frozenset(range(world.size))
        self.holders: dict[Key, frozenset[int]] = {}
        self.carried: set[Key] = set()  # later calls read them
        self._initial: dict[Key, Frozen] = {}

    def freezer(self) -> Freezer:
        return Freezer(self._anatomy, self._world.device.torch)

    def note(self, keys: Iterable[Key], carried: Iterable[Key], unchanged: bool) -> None:
        """If they are yet `unchanged`, their values are kept for loading a checkpoint from before that."""
        new = {key for key in keys if key not in self.holders}
        if unchanged and new:
            self._initial |= tree.map_tensors(Tensor.clone, self.freezer().read(new.intersection(carried)))
        self.holders |= dict.fromkeys(new, self.everyone)
        self.carried.update(self.holders.keys() & carried)

    def lasting(self) -> list[Key]:
        """What belongs in a checkpoint. An intermediate result that a layer only leaves lying around does not."""
        if self.holders.keys() <= self.carried:
            return sorted(self.carried)
        modules = self._anatomy.distinct
        plain = {key for key in self.holders if key[1].startswith(BUFFER) or type(value_of(modules, key)) in SCALARS}
        own = {key for key in plain if self._world.rank == min(self.holders[key])}
        shares = self._world.exchange("listing attributes", list[Key], sorted(own - self.carried))
        return sorted(self.carried.union(*shares))

    def parcels(self, wanted: Wanted) -> dict[Parcel, list[Key]]:
        found = defaultdict(list)
        for key, ranks in sorted(wanted.items()):
            holders = self.holders.get(key, self.everyone)
            for target in sorted(ranks - holders):
                nearest = min(sorted(holders), key=lambda rank: abs(rank - target))
                found[Parcel(nearest, target, "the attributes")].append(key)
        return found

    def install(self, frozen: Mapping[Key, Frozen]) -> None:
        self.freezer().write(frozen, self.carried)

    def copy_to(self, ranks: Iterable[int], keys: Collection[Key]) -> None:
        """Every rank calls this. The copies last until the next call changes the attributes."""
        if parcels := self.parcels(dict.fromkeys(keys, frozenset(ranks))):
            arrived, _ = carry(self._world, list(parcels), lambda parcel: self.freezer().read(parcels[parcel]))
            for frozen in arrived.values():
                self.freezer().write(frozen)

    def load(self, frozen: Mapping[Key, Frozen]) -> None:
        if skipped := self.freezer().write(self._initial | dict(frozen)):
            names = ", ".join(map(spell, skipped[:3]))
            warnings.warn(f"The checkpoint's {names} cannot be rebuilt here, and stays as it is.", stacklevel=2)
        self.note(frozen, frozen, unchanged=False)

    def close(self) -> None:
        for (module, name), ranks in self.holders.items():
            if (module, name) in self.carried or name.startswith(BUFFER):
                _left.setdefault(self._anatomy.distinct[module], {})[name] = ranks


def pick_up(world: World, model: object) -> list[Key]:
    """Give all ranks what an earlier pipeline's calls have changed in this model. Every rank calls this."""
    if not isinstance(model, nn.Module) or not any(module in _left for module in model.modules()):
        return []
    anatomy = Anatomy(model)
    earlier = Attributes(world, anatomy)
    for path, module in anatomy.distinct.items():
        earlier.holders |= {(path, name): ranks for name, ranks in _left.pop(module, {}).items()}
    earlier.copy_to(earlier.everyone, earlier.holders)
    return list(earlier.holders)
