"""The models that are split now, for the functions of torch that must know which of them a tensor belongs to."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.model.anatomy import State
from swaprt.own_calls.calls import OwnCalls
from swaprt.support import private
from swaprt.support.signatures import Function
from swaprt.weights.store import Weights


class Split:
    """The model keeps it alive, so that a script need not keep its `Pipeline`."""

    def __init__(self, number: int, weights: Weights, calls: OwnCalls) -> None:
        self.number, self.weights, self.calls = number, weights, calls
        self.adopt: Function = lambda *_: None  # an optimizer, whose state must then move with the layers
        self.on_new_gradients: Callable[[], None] = lambda: None
        self.relay: Function | None = None  # has the other ranks join in a call of the model

    def spread(self, states: Iterable[State]) -> list[State]:
        """Those that some rank lacks."""
        spread = self.weights.census.spread
        return [state for state in states if state.index in spread]

    def runs_anywhere(self, module: nn.Module) -> bool:
        """Whether each rank has all that a call of this module needs."""
        anatomy, attributes = self.weights.anatomy, self.weights.attributes
        holders, size = self.weights.holders, self.weights.world.size
        if any(len(holders[index]) < size for inner in module.modules() for index in anatomy.own_states(inner)):
            return False
        owners = {
            anatomy.distinct[path] for (path, _), ranks in attributes.holders.items() if ranks != attributes.everyone
        }
        return owners.isdisjoint(module.modules())


class Share(NamedTuple):
    split: Split
    states: list[State]


living: weakref.WeakValueDictionary[int, Split] = weakref.WeakValueDictionary()  # by the pipeline's number


def between_calls() -> list[Split]:
    """None during a pipeline call, in which swaprt itself, or a stage, is at work."""
    return [split for _, split in sorted(living.items()) if not split.weights.world.in_call]


def together(own: Function) -> Function:
    """For a patch that counts on all ranks calling it. In code that only one rank runs, it stands aside."""

    def around(original: Function, *args: object, **kwargs: object) -> object:
        alone = any(split.weights.world.runs_alone for split in living.values())
        return original(*args, **kwargs) if alone else own(original, *args, **kwargs)

    return around


@contextlib.contextmanager
def each_alone() -> Iterator[None]:
    """Meanwhile torch's functions act on what this rank has, and wait for no other."""
    with contextlib.ExitStack() as stack:
        for split in between_calls()[:1]:
            stack.enter_context(split.weights.world.alone())
        yield


@contextlib.contextmanager
def spilling_to(folder: object) -> Iterator[None]:
    """For a save by one rank, which then need not have the memory for what it collects."""
    with contextlib.ExitStack() as stack:
        for split in between_calls() if isinstance(folder, str | os.PathLike) else ():
            stack.enter_context(split.weights.spilling_to(Path(cast(str, folder))))
        yield


def shares_of(tensors: Callable[[], Iterable[Tensor]], optimizer: Optimizer | None = None) -> list[Share]:
    """The split models' states among these tensors, where some rank lacks any of a model's, or of the optimizer's."""
    if not (splits := between_calls()):
        return []
    given = set(map(id, tensors()))
    shares = [Share(split, split.weights.anatomy.states_among(given)) for split in splits]
    return [
        Share(split, states)
        for split, states in shares
        if (split.spread(states) or (states and optimizer in split.weights.shares.optimizers))
        and not private.is_fake(states[0].tensor)
    ]


def shares_in(module: nn.Module) -> list[Share]:
    return shares_of(lambda: [*module.parameters(), *module.buffers()])


@contextlib.contextmanager
def call_on(shares: list[Share], name: str, note: Callable[[], str] = str) -> Iterator[None]:
    """Every rank must get here, with the same weights and the same `note`."""
    weights = shares[0].split.weights

    def described() -> str:
        for share in shares:
            share.split.weights.anatomy.check_unchanged()
        states = [state for share in shares for state in share.states]
        return f"{note()}{len(states)} tensors from {states[0].name} on"

    with weights.world.call_alike(name, described, shares[0].split.number):
        yield
