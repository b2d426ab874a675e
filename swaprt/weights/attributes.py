"""Which ranks have the true value of each attribute that calls change. Any other attribute is the same everywhere."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor, nn

from swaprt.comm.world import World
from swaprt.model.anatomy import Anatomy
from swaprt.state.contents import SCALARS
from swaprt.state.freezing import Frozen
from swaprt.state.layer_state import Freezer
from swaprt.state.snapshot import BUFFER, Key, spell, value_of
from swaprt.support import private, tree
from swaprt.support.objects import all_tensors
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
        self.in_glue: frozenset[Key] = frozenset()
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
        """What belongs in a checkpoint. Of what no later call is known to read, two things do not: a part of an
        autograd graph, and an object that glue fills in, such as a log or a configuration."""
        if self.holders.keys() <= self.carried:
            return sorted(self.carried)
        own = [key for key, ranks in self.holders.items() if self._world.rank == min(ranks) and key not in self.carried]
        with private.no_torch_function():
            values = {key: value_of(self._anatomy.distinct, key) for key in own}
            own = [key for key in own if key not in self.in_glue or type(values[key]) in {*SCALARS, tuple, Tensor}]
            plain = [key for key in own if all(tensor.grad_fn is None for tensor in all_tensors(values[key]))]
        return sorted(self.carried.union(*self._world.exchange("listing attributes", list[Key], plain)))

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

            def install() -> None:
                for frozen in arrived.values():
                    self.freezer().write(frozen)

            self._world.together("taking in attributes", install)

    def share_numbers(self) -> None:
        """Give all ranks the single numbers that layers leave for the script to read. Every rank calls this."""
        if keys := [key for key, ranks in self.holders.items() if ranks != self.everyone and key not in self.carried]:
            own = {
                key: value_of(self._anatomy.distinct, key) for key in keys if self._world.rank == min(self.holders[key])
            }
            small = [key for key, v in own.items() if type(v) is Tensor and v.numel() == 1 and not v.requires_grad]
            shares = self._world.exchange("listing numbers", list[Key], small)
            self.copy_to(self.everyone, [key for share in shares for key in share])

    def load(self, frozen: Mapping[Key, Frozen]) -> None:
        if skipped := self.freezer().write(self._initial | dict(frozen)):
            names = ", ".join(map(spell, skipped[:3]))
            warnings.warn(f"The checkpoint's {names} cannot be rebuilt here, and stays as it is.", stacklevel=2)
        self.note(frozen, frozen, unchanged=False)

    def close(self) -> None:
        for (module, name), ranks in self.holders.items():
            _left.setdefault(self._anatomy.distinct[module], {})[name] = ranks


def forget(modules: Iterable[nn.Module]) -> None:
    """This rank has their true attributes, and the others will get new copies."""
    for module in modules:
        _left.pop(module, None)


def pick_up(world: World, model: object) -> dict[Key, frozenset[int]]:
    """The holders of what an earlier pipeline has changed in this model. Every rank calls this.

    Buffers go to all ranks at once, since the ranks must agree on which there are.
    """
    if not isinstance(model, nn.Module) or not any(module in _left for module in model.modules()):
        return {}
    earlier = Attributes(world, anatomy := Anatomy(model))
    for path, module in anatomy.distinct.items():
        earlier.holders |= {(path, name): ranks for name, ranks in _left.pop(module, {}).items()}
    earlier.copy_to(earlier.everyone, buffers := {key for key in earlier.holders if key[1].startswith(BUFFER)})
    return {key: ranks for key, ranks in earlier.holders.items() if key not in buffers}
