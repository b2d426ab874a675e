"""Runs a function on stand-ins for the model's weights, on one rank, and leaves no trace of it."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swaprt.hooks.calls import intercept
from swaprt.model.absent import is_away
from swaprt.model.anatomy import Anatomy
from swaprt.profiler.backups import Backups
from swaprt.profiler.guesses import NeedsValues
from swaprt.profiler.standins import StandIns, contents, no_tensor_swaps
from swaprt.split import interception
from swaprt.split.arguments import Arguments
from swaprt.split.route import RANDOM, Route
from swaprt.state import captures
from swaprt.state.findings import Findings
from swaprt.state.side_state import SideState
from swaprt.state.snapshot import Snapshot, untouched
from swaprt.support import private, tree
from swaprt.support.signatures import BatchFunction


@dataclass
class DryRun:
    anatomy: Anatomy
    device: torch.device
    function: BatchFunction
    batch: object
    side: SideState
    opened: set[str] = field(default_factory=set)
    findings: Findings = field(default_factory=Findings)
    fetch: Callable[[Tensor], Tensor] = contents  # a weight's values, wherever they are
    seed: int = 0
    random: frozenset[str] = RANDOM
    real: bool = False

    def fails(self) -> bool:
        """Whether the function raises on fake tensors, other than for want of their values."""
        with contextlib.suppress(Exception), self.whole() as (standins, batch):
            try:
                with standins.unmetered():
                    self.call(standins, batch)
            except Exception as error:
                return not wants_values(error)
        return False

    def call(self, standins: StandIns, batch: object) -> Any:
        with standins:
            return self.function(self.anatomy.model, batch)

    @contextlib.contextmanager
    def whole(self) -> Iterator[tuple[StandIns, object]]:
        """An experiment that tells no layers apart, with a batch for it."""
        with self.experiment({}) as (_, standins), private.eager():
            yield standins, self.fresh_batch(standins)

    @functools.cached_property
    def _pristine(self) -> Snapshot:
        return Snapshot(self.anatomy.distinct)

    @contextlib.contextmanager
    def experiment(self, layers: dict[str, nn.Module]) -> Iterator[tuple[Route, StandIns]]:
        anatomy = self.anatomy
        with contextlib.ExitStack() as stack:
            for module in layers.values():
                stack.enter_context(intercept(module, interception.call_module, runtime=True))
            stack.enter_context(interception.intercepting_functions())
            stack.enter_context(untouched(anatomy, self.device, snapshot=self._pristine))
            stack.enter_context(self.side.untouched())
            stack.enter_context(captures.put_back(anatomy.modules, self.function))
            stack.enter_context(no_tensor_swaps())
            standins = StandIns(self.device, self.real, self.fetch)
            standins.on_write = (backups := Backups()).keep
            stack.callback(backups.restore)
            standins.may_guess &= not self.findings.exact
            standins.install(anatomy.modules, is_away)
            states = {
                id(s.tensor): s.name for s in anatomy.states if s.is_parameter or s.index in self.findings.written
            }
            names = {id(module): name for name, module in layers.items()}
            local = frozenset([*layers, *states.values()])
            yield Route(names, states, local, self.device, [], self.random, not self.findings.scripted), standins

    def fresh_batch(self, standins: StandIns) -> Any:
        """Every run starts alike."""
        torch.default_generator.manual_seed(self.seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(self.seed)
        random.seed(self.seed)
        np.random.seed(self.seed % 2**32)

        def of_input(tensor: Tensor) -> Tensor:
            made = tensor.detach().to(self.device, copy=True).requires_grad_(tensor.requires_grad)
            return made if tensor.is_leaf else made.clone()  # which may then be written in place

        def of_cached(tensor: Tensor) -> Tensor:
            like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            return torch.zeros_like(like, device=self.device) if self.real else standins.fake(like)

        with private.no_dispatch_modes():
            if isinstance(self.batch, Arguments):
                return self.batch.copied(of_input, of_cached)
            batch = tree.map_tensors(of_input, self.batch)
        return tree.unflatten(*tree.flatten(batch))


def wants_values(error: Exception) -> bool:
    return isinstance(error, NeedsValues) or private.is_data_dependent(error)
