"""A pipeline's arguments, checked before any rank does anything with them."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from torch import nn
from torch.optim import Optimizer

from swaprt.errors import PlacementError, UsageError
from swaprt.model.anatomy import Anatomy
from swaprt.plan.groups import check_rank, expand, without_aliases
from swaprt.plan.problem import SCHEDULES
from swaprt.profiler.optimizers import needs_closure
from swaprt.runtime.losses import Rules, check_rules
from swaprt.state.side_state import DeclaresSideState
from swaprt.support import arguments, private
from swaprt.support.signatures import BatchFunction
from swaprt.weights.optimizers import inseparable

MOST_MICROBATCHES = 4096  # planning takes time for each


@dataclass(frozen=True)
class Settings:
    loss_fn: BatchFunction | None
    optimizers: Sequence[Optimizer]  # as they were given. `Weights.optimizers` has all.
    microbatches: int | str
    loss_weight: Callable[[Any], SupportsFloat] | None
    scaler: torch.amp.GradScaler | None
    schedule: str
    placement: Mapping[Any, int]
    memory_budget: int | None
    rebalance: bool
    replicas: int
    swap_dir: object
    weights: str | os.PathLike[str] | None
    reduce: Rules
    adopt: Callable[[object], None]  # gets each metric that calls keep the same on all ranks
    master_weights: bool = False
    redundancy: int = 0
    recompute: str = "auto"
    padding: str | None = None
    compile: bool | Mapping[str, Any] = False
    picks_replicas: bool = False  # then `replicas` is 1, and the blueprint's mesh has their number
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)

    @property
    def training(self) -> bool:
        """Whether plans allow for gradients."""
        only_shows_layers = isinstance(self.loss_fn, DeclaresSideState) and not self.loss_fn.trains
        return (self.loss_fn is not None and not only_shows_layers) or bool(self.optimizers)

    @property
    def planned_schedule(self) -> str:
        """Without a loss function, the script's own backward() comes after all of forward."""
        return "gpipe" if self.loss_fn is None and self.training and self.schedule == "auto" else self.schedule

    @property
    def averages_rows(self) -> bool:
        return self.loss_weight is None and self.reduce.get("loss") != "sum"

    def may_split(self, world_size: int) -> bool:
        """Replicas of one rank each become a pipeline when a worker is lost."""
        return world_size > (1 if self.redundancy else self.replicas)

    def check(self, model: nn.Module, world_size: int) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"Pipeline needs a torch.nn.Module as its model, and got a {type(model).__name__}.")
        arguments.functions(loss_fn=self.loss_fn, loss_weight=self.loss_weight)
        check_rules(self.reduce)
        if self.weights is not None:
            arguments.path("weights", self.weights)
        if self.swap_dir is not None and self.swap_dir is not False:
            arguments.path("swap_dir", self.swap_dir)
        if getattr(self.loss_fn, "__module__", "") in (nn.MSELoss.__module__, nn.functional.__name__):
            raise UsageError(
                "loss_fn is called with the model and a microbatch, so it cannot be a bare criterion. "
                "Pass lambda model, batch: criterion(model(batch[0]), batch[1])."
            )
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(f"Pass Pipeline the model without {type(model).__name__}. For copies, use replicas.")
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule) and [*module.parameters(), *module.buffers()]:
                raise UsageError(
                    f"{name or 'The model'} is TorchScript, whose weights swaprt cannot place. Use the plain module, "
                    "or torch.compile it."
                )
        if not isinstance(self.microbatches, str) or self.microbatches != "auto":
            arguments.count("microbatches", self.microbatches, MOST_MICROBATCHES, ', or "auto"')
        if not isinstance(self.schedule, str) or self.schedule not in SCHEDULES:
            raise arguments.wrong("schedule", self.schedule, f"Choose from {', '.join(SCHEDULES)}.")
        if type(self.replicas) is not int or self.replicas < 1 or world_size % self.replicas:
            raise arguments.wrong(
                "replicas", self.replicas, f'It must divide the number of ranks, {world_size}, or be "auto".'
            )
        if self.picks_replicas and self.placement:
            raise UsageError(
                'A placement counts ranks within one replica, so it cannot go with replicas="auto". Give a number.'
            )
        if type(self.redundancy) is not int or self.redundancy not in (0, 1):
            raise arguments.wrong("redundancy", self.redundancy, "Give 1 to outlive a worker, or 0.")
        self._check_savings()
        if self.master_weights and not self.optimizers:
            raise UsageError("master_weights are updated by the optimizer, so pass Pipeline optimizer= too.")
        if self.scaler is not None and not isinstance(self.scaler, torch.amp.GradScaler):
            raise UsageError(f"scaler must be a torch.amp.GradScaler, and is a {type(self.scaler).__name__}.")
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            raise UsageError(
                "The model has lazy modules with no shapes yet. Call it once before building the Pipeline."
            )
        if private.backward_hook_tables(model) and self.may_split(world_size):
            raise UsageError("A backward hook on the whole model would span ranks. Put it on a layer.")
        for optimizer in self.optimizers:
            name = type(optimizer).__name__
            if not isinstance(optimizer, Optimizer):
                raise UsageError(f"optimizer must be a torch optimizer or a list of them, and is a {name}.")
            if needs_closure(optimizer):
                raise inseparable(optimizer)

    def _check_savings(self) -> None:
        if not isinstance(self.recompute, str) or self.recompute not in ("auto", "script"):
            raise arguments.wrong("recompute", self.recompute, 'Choose from "auto" and "script".')
        if self.padding is not None and not (isinstance(self.padding, str) and self.padding):
            raise arguments.wrong(
                "padding", self.padding, 'Give the key of the batch\'s mask, such as "attention_mask".'
            )
        if self.padding is not None and self.loss_fn is None:
            raise UsageError("padding needs a loss function, since outputs would change their shapes. Pass loss_fn.")
        if not isinstance(self.compile, bool | Mapping):
            raise arguments.wrong("compile", self.compile, "Give True, False or a dict of torch.compile's arguments.")
        if isinstance(self.compile, Mapping):
            try:
                torch.compile(print, **self.compile)
            except Exception as error:
                raise arguments.wrong("compile", self.compile, f"torch.compile refuses it: {error}") from None


def all_names(anatomy: Anatomy) -> list[str]:
    return [*anatomy.named, *(name for state in anatomy.states for name in state.names)]


def resolve(placement: Mapping[Any, int], anatomy: Anatomy, ranks: int) -> dict[str, int]:
    """A user's placement as ranks by exact name. A name beats a glob, and a glob beats a class."""
    if not isinstance(placement, Mapping):
        raise PlacementError(
            f"A placement is a dict from layer names to ranks, and this is a {type(placement).__name__}."
        )
    pins: dict[str, int] = {}
    for key, rank in placement.items():
        if isinstance(key, str):
            continue
        is_class = isinstance(key, type) and issubclass(key, nn.Module)
        found = [
            name for name, module in anatomy.named.items() if (isinstance(module, key) if is_class else module is key)
        ]
        if not found:
            raise PlacementError(
                f"The placement has {reprlib.repr(key)}, and the model has no module that matches. "
                "Give a name, a glob or a module class."
            )
        pins |= dict.fromkeys(found, check_rank(key, rank, ranks))
    names, classes = all_names(anatomy), {type(module).__name__ for module in anatomy.modules}
    if mistaken := classes.intersection(placement).difference(names):
        raise PlacementError(f"{min(mistaken)!r} is the name of a class. Give the class itself, without quotes.")
    pins |= expand({key: rank for key, rank in placement.items() if isinstance(key, str)}, names, ranks)
    return without_aliases(pins, aliases(anatomy))


def aliases(anatomy: Anatomy) -> dict[str, str]:
    """A tied weight is placed under its first name. Another name means the module that has it under that one."""
    found = {}
    for state in anatomy.states:
        for name in state.names[1:]:
            owner = name.rpartition(".")[0]
            found[name] = state.name if any(True for _ in anatomy.named[owner].children()) else owner
    return found
