"""Puts a model's Python state back after a run that was only an experiment."""

from __future__ import annotations

import contextlib
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from swaprt import private
from swaprt.model.anatomy import Anatomy


class Snapshot:
    """The attributes of each module, and the contents of the containers and objects among them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._kept: dict[int, tuple[Any, Any]] = {}
        for module in modules:
            self.keep(vars(module), depth=2)

    def keep(self, value: object, depth: int) -> None:
        """What has been kept before stays as it was then."""
        if isinstance(value, nn.Module | torch.Tensor | type | types.ModuleType) or callable(value):
            return
        for item in value if isinstance(value, tuple) else ():
            self.keep(item, depth)
        if not isinstance(value, dict | list | set | deque):
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list | set | deque) and id(value) not in self._kept:
            copy = dict(value) if isinstance(value, dict) else list(value)
            self._kept[id(value)] = value, copy
            for item in (copy.values() if isinstance(copy, dict) else copy) if depth else ():
                self.keep(item, depth - 1)

    def changes(self) -> list[tuple[Any, Any]]:
        """The containers that have changed, each with its earlier contents."""
        return [(now, then) for now, then in self._kept.values() if _identities(now) != _identities(then)]

    def restore(self) -> None:
        for container, copy in self.changes():
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(copy)


def _identities(container: Any) -> list[int]:
    return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))


@contextlib.contextmanager
def untouched(anatomy: Anatomy, device: torch.device) -> Iterator[None]:
    """On leaving, attributes, hooks, slots and random state are as they were. Backward hooks do not fire."""
    snapshot = Snapshot(anatomy.modules)
    tensors = [state.tensor for state in anatomy.states]  # TorchScript keeps them where a snapshot cannot see
    python, numpy = random.getstate(), np.random.get_state()
    hooks = [table for module in anatomy.modules for table in private.backward_hook_tables(module)]
    with private.no_torch_function():
        hooks += [table for state in anatomy.parameters for table in private.gradient_hook_tables(state.tensor)]
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), private.emptied(hooks):
            yield
    finally:
        snapshot.restore()
        for state, tensor in zip(anatomy.states, tensors, strict=True):
            state.rebind(tensor)
        random.setstate(python)
        np.random.set_state(numpy)
