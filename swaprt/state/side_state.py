"""State beside the model that a function adds to, such as a metric or a trainer's log.

The function runs once for each stage, and in recordings and trials, but must count once. So those runs are
undone, except the last stage's, which sees the microbatches in order. Its rank then tells the others what has changed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from swaprt.errors import SplitError
from swaprt.model.absent import Ghost
from swaprt.model.anatomy import Anatomy
from swaprt.model.meters import is_average, is_metric
from swaprt.state import ledger
from swaprt.state.contents import SCALARS, Contents
from swaprt.state.freezing import KIND, Codec, Foreign, Frozen, held_or_default, opaque
from swaprt.state.ledger import Change, Ledger
from swaprt.state.snapshot import ABSENT
from swaprt.support import objects, private, tree
from swaprt.support.opaque import is_opaque

SEARCHED, WIDEST = 3, 64  # steps from the function to a metric, and items of a container on the way
COPIED = 64 << 20  # bytes of a tensor
DEPTH = 6


class DeclaresSideState:
    """A function that names its side state itself, as a trainer's does."""

    trains = True

    def owners(self) -> list[object]:
        raise NotImplementedError

    def skipped(self) -> list[object]:
        """Attributes of those that it does not change, and that are too large to watch."""
        return []


class Kept:
    """The state at one moment."""

    def __init__(self, tables: Sequence[dict[str, Any]], skipped: Collection[int]) -> None:
        self._parts = Contents(tensors=False, skipped=skipped), Contents(COPIED)
        with private.no_torch_function(), private.no_dispatch_modes():
            for table in tables:
                self._parts[0].keep(table, DEPTH)
                tensors = itertools.compress(table.values(), map(isinstance, table.values(), itertools.repeat(Tensor)))
                self._parts[1].keep(tuple(tensors))

    def changed(self) -> bool:
        with private.no_torch_function(), private.no_dispatch_modes():
            return any(part.changed() for part in self._parts)

    def restore(self) -> None:
        with private.no_torch_function(), private.no_dispatch_modes():
            for part in self._parts:
                part.restore()


class SideState:
    def __init__(self, owners: Sequence[object] = (), skipped: Sequence[object] = ()) -> None:
        self.owners, self._skipped = owners, set(map(id, skipped))
        self.tables = [vars(owner) for owner in owners]

    def keep(self) -> Kept:
        return Kept(self.tables, self._skipped)

    def untouched(self) -> contextlib.AbstractContextManager[object]:
        stack = contextlib.ExitStack()
        if self.tables:
            stack.callback(self.keep().restore)
        return stack

    def spell(self, path: ledger.Path) -> str:
        (_, number), (_, name), *steps = path
        rest = (f"[{key!r}]" if kind == ledger.ITEM else f".{key}" for kind, key in steps)
        return f"{type(self.owners[cast(int, number)]).__name__}.{name}{''.join(rest)}"

    def tensors(self) -> list[Tensor]:
        return [value for table in self.tables for value in table.values() if isinstance(value, Tensor)]

    def ledger(self) -> Ledger:
        with private.no_torch_function():
            return Ledger(self.tables, self._skipped)


def numbers_in(side: Ledger) -> list[float]:
    """Those that have been added to a side state since its ledger was taken, with the sum of each tensor."""
    with private.no_torch_function():
        leaves = [leaf for change in side.update() for _, leaf in objects.reachable(change.value)]
        real = [leaf for leaf in leaves if isinstance(leaf, int | float) or type(leaf) is Tensor]
        return [float(leaf.detach().sum() if isinstance(leaf, Tensor) else leaf) for leaf in real]


class Copier(Codec):
    """Takes changes to side state from one rank to the others."""

    def freeze_tensor(self, tensor: Tensor) -> Frozen:
        return opaque(tensor) if type(tensor) is Ghost else {KIND: "tensor", "tensor": tensor.detach()}

    def thaw_tensor(self, frozen: Frozen) -> Tensor:
        return frozen["tensor"].clone()  # it may arrive under several names

    def freeze(self, value: Any, around: tuple[int, ...] = ()) -> Frozen:
        is_builtin = isinstance(value, type) and value.__module__ in ("builtins", "collections")  # as a factory
        return {KIND: "class", "name": tree.class_name(value)} if is_builtin else super().freeze(value, around)

    def thaw(self, frozen: Frozen, own: Any = ABSENT) -> Any:
        is_class = type(frozen) is dict and frozen.get(KIND) == "class"
        return tree.find_class(frozen["name"]) if is_class else super().thaw(frozen, own)

    def read(self, changes: Sequence[Change]) -> Frozen:
        return [self.freeze((change.path, change.value)) for change in changes]

    def write(self, side: SideState, frozen: Frozen) -> None:
        for frozen_path, value in frozen:
            path = self.thaw(frozen_path)
            try:
                holder, (kind, key) = ledger.find(side.tables, path[:-1]), path[-1]
                is_entry = kind == ledger.ITEM and isinstance(holder, dict)
                ledger.put(side.tables, path, self.thaw(value, held_or_default(holder, key) if is_entry else ABSENT))
            except (Foreign, LookupError) as error:
                what = f"holds {error}" if isinstance(error, Foreign) else "only some ranks have"
                raise SplitError(
                    f"The loss function has changed {side.spell(path)}, which {what}, so the other ranks cannot be "
                    "given it. Keep tensors, numbers and containers of them there, or make it before the first step."
                ) from None


def side_state_of(function: object, anatomy: Anatomy, averages: bool) -> SideState:
    """The metrics that the model has or the function names, and perhaps its `averages` too."""
    declared = function if isinstance(function, DeclaresSideState) else None
    own = declared.owners() if declared else []
    skipped = declared.skipped() if declared else []
    ignored = set(map(id, skipped))
    named = [v for owner in own for v in vars(owner).values() if id(v) not in ignored] if declared else _named(function)
    found = [*anatomy.metrics, *(v for v in _search(named) if is_metric(v) or (averages and is_average(v)))]
    inner = (owner.modules() if isinstance(owner, nn.Module) else [owner] for owner in found)
    distinct = {id(owner): owner for owners in (own, *inner) for owner in owners}
    owners = [owner for key, owner in distinct.items() if key not in anatomy.names]
    return SideState(owners, skipped)


def _named(function: object, depth: int = SEARCHED) -> list[object]:
    """With what the script's other functions that it names name in turn."""
    found, home = objects.named_by(function), getattr(function, "__module__", None)
    helpers = [f for f in found if isinstance(f, types.FunctionType) and f.__module__ == home and depth]
    return [*found, function, *(value for helper in helpers for value in _named(helper, depth - 1))]


def _search(values: Collection[object], depth: int = SEARCHED - 1) -> Iterator[object]:
    for value in values if len(values) <= WIDEST or depth == SEARCHED - 1 else ():
        if type(value) in SCALARS or isinstance(value, Tensor | functools.partial | torch.optim.Optimizer):
            continue
        yield value
        if depth and isinstance(value, dict):
            yield from _search(dict.values(value), depth - 1)
        elif depth and type(value) in (list, tuple):
            yield from _search(value, depth - 1)  # type: ignore[arg-type]
        elif depth and not is_opaque(value) and not is_metric(value):
            yield from _search(getattr(value, "__dict__", {}).values(), depth - 1)
