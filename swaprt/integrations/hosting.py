"""What the trainers share: a `Pipeline` that is built when the first batch shows what it is for.

A trainer's own loop runs on every rank, as in one process. Only the batches that it accumulates for one update go to
the pipeline together, as the microbatches of one step. All else, such as evaluation, calls the split model itself.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.batching.padding.masks import Tentative
from swaprt.checkpoint.format import Position
from swaprt.comm import transactions
from swaprt.compat import splits
from swaprt.compat.collectives import barrier
from swaprt.compat.lent_gradients import LentGradients
from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.integrations import first_use
from swaprt.integrations.first_use import Probe
from swaprt.job import init
from swaprt.loading import deferral
from swaprt.pipeline import Pipeline
from swaprt.runtime.microbatches import Microbatches
from swaprt.support import patches, whole_files
from swaprt.support.signatures import BatchFunction, Function
from swaprt.weights.masters import keep_masters

_TRAINERS_OWN = "model", "loss_fn", "example", "optimizer", "loss_weight", "scaler", "reduce"


def check_options(options: Mapping[str, object]) -> None:
    allowed = [name for name in inspect.signature(Pipeline).parameters if name not in _TRAINERS_OWN]
    if unknown := sorted(options.keys() - set(allowed)):
        raise UsageError(f"{unknown[0]} is no option of a pipelined trainer. Choose from {', '.join(allowed)}.")


@contextlib.contextmanager
def mapped_files() -> Iterator[None]:
    """`torch.load` then reads only the tensors that this rank keeps. An optimizer takes copies of those."""

    def load(original: Function, f: Any, *args: object, **options: Any) -> object:
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            whole_files.spare(f)
            options["mmap"] = True
        return original(f, *args, **options)

    with Handle(patches.method("torch.load", torch, load, takes="f")):
        yield


_hosts: weakref.WeakSet[Host] = weakref.WeakSet()


class Host:
    def __init__(self, options: Mapping[str, Any], advice: str, renumbered: Callable[[], object]) -> None:
        """`advice` names the trainer's setting for accumulation. `renumbered` is called when a worker has been lost."""
        self.job, self._advice, self._renumbered = init(), advice, renumbered
        self._options = {key: value for key, value in options.items() if key != "microbatches"}  # batches stay whole
        self.pipeline: Pipeline | None = None
        self._built_for: list[object] = []  # the model, the function, and any optimizers
        self._example = Microbatches([None])
        self._waiting: list[Callable[[], object]] = []
        _hosts.add(self)

    def serves(self, model: nn.Module) -> bool:
        return self.pipeline is not None and self._built_for[0] is model

    def barrier(self) -> None:
        barrier(self.job._world, "the trainer's barrier")

    def once_filled(self, model: nn.Module, load: Callable[[], object]) -> None:
        """Before the weights are placed, loading would fill them on each rank, or do nothing, or round masters."""
        rounds = self._options.get("master_weights") and len(self._built_for) < 3
        if rounds or any(p.is_meta or deferral.pending_of(p) is not None for p in model.parameters()):
            self._waiting.append(load)
        else:
            load()

    def _build(
        self,
        model: nn.Module,
        function: BatchFunction,
        example: Microbatches,
        optimizers: Sequence[Optimizer],
        **more: Any,
    ) -> Pipeline:
        options: dict[str, Any] = self._options | ({"weights": None} if self.serves(model) else {})
        if not optimizers:
            options.pop("master_weights", None)
        if isinstance(function, Probe):
            options.pop("padding", None)
        else:
            options.setdefault("padding", Tentative("attention_mask"))
            options.setdefault("replicas", 1 if options.get("placement") else "auto")
        first_use.forget(model)
        keeps = options.get("master_weights") and self.serves(model) and self._built_for[2:] == list(optimizers)
        with keep_masters(model.parameters(), optimizers) if keeps else Handle(), torch.inference_mode(False):
            for host in self._in_the_way(model):
                host.close()
            self.pipeline = Pipeline(model, function, example=example, optimizer=optimizers, **options, **more)
            self.pipeline._cleanup.enter_context(LentGradients(splits.living[self.pipeline._driver.number]))
            self._built_for, self._example = [model, function, *optimizers], example
            if transactions.current is not None:
                transactions.current.on_recovery.append(self._renumbered)
            while self._waiting:
                self._waiting.pop(0)()
        return self.pipeline

    def _in_the_way(self, model: nn.Module) -> list[Host]:
        """This one, and any other that has split a part of the model, in the order of their pipelines."""
        modules = set(model.modules())
        found = {
            host.pipeline._driver.number: host
            for host in _hosts
            if host.pipeline is not None and host.pipeline._open is not None
            if host is self or not modules.isdisjoint(host.pipeline._weights.anatomy.modules)
        }
        return [host for _, host in sorted(found.items())]

    def close(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline is not None:
            pipeline.close()

    def split(
        self,
        model: nn.Module,
        probe: Probe,
        inputs: object,
        optimizers: Sequence[Optimizer] = (),
        scaler: object = None,
    ) -> Pipeline:
        """For calls that come before the first pipelined step. A trainer that is training gives its `optimizers`."""
        if self.pipeline is None or not self.serves(model):
            return self._build(model, probe, Microbatches([inputs]), optimizers, scaler=scaler)
        self.train_directly(optimizers, scaler)
        return self.pipeline

    def train_directly(self, optimizers: Sequence[Optimizer], scaler: object) -> None:
        """Calls of the model itself are about to train it. An earlier evaluation may have built the pipeline."""
        if self.pipeline is not None and optimizers and len(self._built_for) < 3:
            model, probe = cast(tuple[nn.Module, Probe], self._built_for)
            self._build(model, probe, self._example, optimizers, scaler=scaler)

    def step(
        self,
        model: nn.Module,
        function: BatchFunction,
        batches: Sequence[object],
        optimizers: list[Optimizer],
        scaler: object,
        position: Position,
        example: Callable[[], Sequence[object]] | None = None,
    ) -> Tensor:
        """Returns the sum of the losses. The `position` seeds dropout, so that a resumed run repeats it."""
        pipeline, wanted = self.pipeline, [model, function, *optimizers]
        if first := pipeline is None or list(map(id, self._built_for)) != list(map(id, wanted)):
            planned = Microbatches(example() if example else batches)
            pipeline = self._build(model, function, planned, optimizers, scaler=scaler, reduce={"loss": "sum"})
        assert pipeline is not None
        pipeline._driver.position = position
        loss = pipeline.step(Microbatches(batches))
        if first:
            advise_on_overlap(pipeline, len(batches), self._advice)
        return loss


def advise_on_overlap(pipeline: Pipeline, batches: int, setting: str) -> None:
    """After a trainer's first step."""
    overlaps = batches >= 2 * len(pipeline.plan.ranks) - 1 or pipeline._assembly.parts.used
    if not overlaps and pipeline._world.is_main:
        advice = f"swaprt: these ranks overlap only across accumulated batches. For speed, raise {setting}."
        print(advice, file=sys.stderr, flush=True)
