"""State that replicas may change on their own: a table that is built once, alike in all, or that only grows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swaprt.errors import SplitError
from swaprt.profiler.recipes import checksum
from swaprt.state.layer_state import Freezer
from swaprt.state.snapshot import Key, Snapshot, spell, value_of
from swaprt.support import private


class Print(NamedTuple):
    whole: int
    shape: Sequence[int] | None  # if it is a tensor
    corner: str  # a checksum of its first elements


def unreplicable(why: str) -> str:
    return (
        f"{why[0].upper()}{why[1:]}, and replicas would each see different microbatches. Use replicas=1, or put that "
        "layer in eval mode."
    )


def _extends(new: object, old: object) -> bool:
    if not isinstance(new, Tensor) or not isinstance(old, Tensor) or new.dim() != old.dim() or new.shape == old.shape:
        return False
    common = tuple(slice(min(sizes)) for sizes in zip(new.shape, old.shape, strict=True))
    return new.dtype is old.dtype and torch.allclose(new[common], old[common])


class Growth:
    """Around one stage's forward."""

    def __init__(self, modules: Mapping[str, nn.Module], keys: Collection[Key]) -> None:
        self._modules, self._snapshot = modules, Snapshot(modules, only=keys)
        self._old = {key: value_of(modules, key) for key in keys}

    def other_changes(self) -> set[Key]:
        """A number beside a table that has grown is taken to be its length."""
        keys = self._snapshot.changes()
        with private.no_torch_function():
            grown = {key for key in keys if _extends(value_of(self._modules, key), self._old[key])}
        owners = {module for module, _ in grown}
        return {key for key in keys - grown if key[0] not in owners or type(self._old[key]) is not int}


def prints_of(freezer: Freezer, modules: Mapping[str, nn.Module], keys: Collection[Key]) -> dict[Key, Print]:
    found = {}
    for key, whole in freezer.fingerprints(keys, checksum).items():
        found[key] = Print(whole, None, "")
        if isinstance(value := value_of(modules, key), Tensor) and value.layout is torch.strided:
            found[key] = Print(whole, tuple(value.shape), str(checksum(value.detach()[(slice(2),) * value.dim()])))
    return found


def compare(one: Mapping[Key, Print], other: Mapping[Key, Print]) -> None:
    """What two replicas have built in a call. Tables may differ in length."""
    differing = {
        key for key in {*one, *other} if key not in one or key not in other or one[key].whole != other[key].whole
    }
    pairs = {key: (one[key], other[key]) for key in differing if key in one and key in other}
    tables = {key for key, (a, b) in pairs.items() if a.shape != b.shape and a.corner == b.corner}
    lengths = {key for key, (a, _) in pairs.items() if a.shape is None and key[0] in {module for module, _ in tables}}
    if keys := differing - tables - lengths:
        raise SplitError(unreplicable(f"the model sets {spell(min(keys))} from what it sees"))
