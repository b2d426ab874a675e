"""What `swaprt run` knows of the script's models: which of them train, and what the others take."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from swaprt import build
from swaprt.compat import splits
from swaprt.job import init
from swaprt.model import deferral
from swaprt.support.sizes import format_bytes, parse_bytes

WORTH_SPLITTING = 0.1  # of a rank's budget: a smaller model that does not train stays whole on each rank


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


class Script:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options, world = dict(options), init()._world
        self.loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # by `from_pretrained`
        self.trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        given = options.get("memory_budget")
        self._given = parse_bytes(given) if given else build.preview.memory if build.preview else None
        self._budget = self._given or min(world.exchange("sharing budgets", int, world.free_bytes()))

    def is_large(self, model: nn.Module) -> bool:
        return size_of(model.parameters()) > WORTH_SPLITTING * self._budget

    def trains_a_part_of(self, model: nn.Module) -> bool:
        own = set(map(id, model.parameters()))
        return any(not own.isdisjoint(map(id, other.parameters())) for other in self.trained)

    def budget_for(self, model: nn.Module) -> int | None:
        """What the other models leave, unless that is simply what is free."""
        world, own, taken = init()._world, set(map(id, model.parameters())), 0
        for split in splits.living.values():
            own.update(id(state.tensor) for state in split.weights.anatomy.states)
            taken += size_of(state.tensor for state in split.weights.local()) * bool(self._given)
        for other in self.loaded:
            coming = [p for p in other.parameters() if id(p) not in own and (self._given or deferral.pending_of(p))]
            own.update(map(id, coming))
            later = self.is_large(other) and all(map(deferral.pending_of, coming))  # it will be split too
            taken += size_of(coming) // (init().world_size if later else 1)
        budget = self._given or world.free_bytes()
        return max(budget - taken, budget // 4) if taken else self._given


current: Script | None = None


def index() -> int:
    """The number that a trainer is told its process has. In an unchanged script, each is the main one."""
    return init().rank if current is None else 0


@contextlib.contextmanager
def splitting(model: nn.Module, options: dict[str, Any]) -> Iterator[None]:
    """Around a `Pipeline(model, **options)` that the script has not asked for. Its own output stays its own."""
    if current is None:
        yield
        return
    options["memory_budget"] = current.budget_for(model)
    if (job := init()).is_main:
        names = " and ".join(
            type(own).__name__ for own in (model.values() if type(model) is nn.ModuleDict else [model])
        )
        size, trained = size_of(model.parameters()), size_of(p for p in model.parameters() if p.requires_grad)
        print(
            f"swaprt: splitting {names} ({format_bytes(size)}, of which {format_bytes(trained)} can train) over "
            f"{job.world_size} rank{'s' * (job.world_size > 1)}.",
            file=sys.stderr,
            flush=True,
        )
    with contextlib.redirect_stdout(sys.stderr):
        yield
