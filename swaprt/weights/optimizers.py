"""The optimizers that hold any of a model's weights, whether or not its Pipeline was given them."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from swaprt.comm.world import World
from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.model.anatomy import Anatomy
from swaprt.profiler.optimizers import Traits
from swaprt.support import tree

# Each that a pipeline of this process has known, with a number that is the same on all ranks
_numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_next_number = itertools.count()
placed = WeakIdKeyDictionary()  # the parameters that any pipeline has had


def general_state(optimizer: Optimizer) -> dict[Any, Any]:
    """The entries of its state that belong to no weight, such as a count of steps."""
    return {key: value for key, value in cast(dict[Any, Any], optimizer.state).items() if not isinstance(key, Tensor)}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """accelerate and Lightning give the script a stand-in that passes everything on."""
    for name in ("optimizer", "_optimizer") if isinstance(optimizer, Optimizer) else ():
        if isinstance(inner := vars(optimizer).get(name), Optimizer) and inner.state is optimizer.state:
            return unwrapped(inner)
    return optimizer


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """Those that it holds, and that have a state of their own."""
    held = tree.flatten({name: own for name, own in vars(optimizer).items() if name not in ("state", "param_groups")})[
        0
    ]
    found = [own for own in held if isinstance(own, Optimizer) and own.state is not optimizer.state]
    return list(dict.fromkeys(found))


def inseparable(optimizer: Optimizer) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__} looks at all parameters together, and each rank has only its own. "
        "Use an optimizer that treats each parameter alone, such as AdamW or SGD."
    )


@dataclass(eq=False)
class Entry:
    optimizer: Optimizer
    traits: Traits = field(default_factory=Traits)
    in_use: bool = True  # otherwise only an earlier pipeline has used it. Its state moves, and is in no checkpoint.


class Optimizers:
    """Iterating gives those in use, in the order in which they came."""

    def __init__(self, anatomy: Anatomy, given: Sequence[Optimizer]) -> None:
        self._own = {id(tensor) for _, tensor in anatomy.weights}
        self.entries: list[Entry] = []
        self._listeners: list[Callable[[Optimizer], object]] = []
        placed.update((tensor, True) for _, tensor in anatomy.weights)
        for optimizer in given:
            self.add(optimizer)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter([entry.optimizer for entry in self.entries if entry.in_use])

    @property
    def all(self) -> list[Optimizer]:
        return [entry.optimizer for entry in self.entries]

    @property
    def streamable(self) -> list[Optimizer]:
        return [entry.optimizer for entry in self.entries if entry.traits.streamable]

    def holds_weights(self, optimizer: Optimizer) -> bool:
        return not self._own.isdisjoint(map(id, parameters_of(optimizer)))

    def is_exclusive(self, optimizer: Optimizer) -> bool:
        """Whether all of its parameters are this model's."""
        return self._own.issuperset(map(id, parameters_of(optimizer)))

    def inherit(self, world: World, in_use: bool) -> None:
        """Those that earlier pipelines knew, unless some rank has collected them. Every rank calls this."""
        earlier = {n: own for own, n in list(_numbers.items()) if own not in self.all and self.holds_weights(own)}
        everywhere = set(earlier).intersection(*world.exchange("listing optimizers", list[int], list(earlier)))
        self.entries += [Entry(earlier[number], in_use=in_use) for number in sorted(everywhere)]

    def unknown(self) -> list[Optimizer]:
        """Those in this process that hold weights, and are not in use. It is slow."""
        gc.collect()
        found = [thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer)]
        whole = {unwrapped(own) for own in found if "param_groups" in vars(own)}
        return [own for own in whole.difference(self) if self.holds_weights(own)]

    def add(self, optimizer: Optimizer, traits: Traits | None = None, lasting: bool = True) -> None:
        """A later pipeline inherits one that is `lasting`."""
        if lasting and optimizer not in _numbers:
            _numbers[optimizer] = next(_next_number)
        entry = next((own for own in self.entries if own.optimizer is optimizer), None)
        if entry is None:
            self.entries.append(Entry(optimizer, traits or Traits()))
        else:  # mirrors know it by its place
            entry.in_use = True
        for listener in self._listeners:
            listener(optimizer)

    def truncate(self, count: int) -> None:
        del self.entries[count:]

    def for_each(self, attach: Callable[[Optimizer], Callable[[], object]]) -> Handle:
        """Call `attach` for those in use now and later. Removing the handle calls what it has returned."""

        def listener(optimizer: Optimizer) -> None:
            handle.add(attach(optimizer))

        handle = Handle(lambda: self._listeners.remove(listener))
        self._listeners.append(listener)
        for optimizer in self:
            listener(optimizer)
        return handle
