"""What the trainers share: a `Pipeline` that is built when the first batch shows what it is for.

A trainer's own loop runs on every rank, as in one process. Only the batches that it accumulates for one update go to
the pipeline together, as the microbatches of one step. All else, such as evaluation, calls the split model itself.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.serialization import config

from swaprt.checkpoint.format import Position
from swaprt.comm import survival
from swaprt.compat.collectives import barrier
from swaprt.compat.methods import wrap
from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.job import init
from swaprt.model.side_state import DeclaresSideState
from swaprt.pipeline import Pipeline
from swaprt.runtime.microbatches import Microbatches
from swaprt.support.signatures import BatchFunction, Function
from swaprt.weights.masters import keep_masters

_TRAINERS_OWN = "model", "loss_fn", "example", "optimizer", "loss_weight", "scaler", "reduce"


def check_options(options: Mapping[str, object]) -> None:
    allowed = [name for name in inspect.signature(Pipeline).parameters if name not in _TRAINERS_OWN]
    if unknown := sorted(options.keys() - set(allowed)):
        raise UsageError(f"{unknown[0]} is no option of a pipelined trainer. Choose from {', '.join(allowed)}.")


def mapped_files() -> contextlib.AbstractContextManager[object]:
    """`torch.load` then reads only the tensors that this rank keeps."""
    return config.patch({"load.mmap": True})  # type: ignore[attr-defined]


class Host:
    def __init__(self, options: Mapping[str, Any], advice: str, renumbered: Callable[[], object]) -> None:
        """`advice` names the trainer's setting for accumulation. `renumbered` is called when a worker has been lost."""
        self.job, self._advice, self._renumbered = init(), advice, renumbered
        self._options = {key: value for key, value in options.items() if key != "microbatches"}  # batches stay whole
        self.pipeline: Pipeline | None = None
        self._built_for: list[object] = []  # the model, the function, and any optimizers
        self._example = Microbatches([None])
        self._waiting: list[Callable[[], object]] = []

    def serves(self, model: nn.Module) -> bool:
        return self.pipeline is not None and self._built_for[0] is model

    def barrier(self) -> None:
        barrier(self.job._world, "the trainer's barrier")

    def once_filled(self, model: nn.Module, load: Callable[[], object]) -> None:
        """Loading into weights on the meta device would do nothing, and before there are masters it would round."""
        rounds = self._options.get("master_weights") and len(self._built_for) < 3
        if rounds or any(parameter.is_meta for parameter in model.parameters()):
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
        elif not options.get("placement"):
            options.setdefault("replicas", "auto")
        keeps = options.get("master_weights") and self.serves(model) and self._built_for[2:] == list(optimizers)
        with keep_masters(model.parameters(), optimizers) if keeps else Handle(), torch.inference_mode(False):
            if self.pipeline is not None:
                self.pipeline.close()
                self.pipeline = None
            self.pipeline = Pipeline(model, function, example=example, optimizer=optimizers, **options, **more)
            self._built_for, self._example = [model, function, *optimizers], example
            if (transactions := survival.active()) is not None:
                transactions.on_recovery.append(self._renumbered)
            while self._waiting:
                self._waiting.pop(0)()
        return self.pipeline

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
        if pipeline is None or list(map(id, self._built_for)) != list(map(id, wanted)):
            pipeline = self._build(
                model,
                function,
                Microbatches(example() if example else batches),
                optimizers,
                scaler=scaler,
                reduce={"loss": "sum"},
            )
            if len(batches) < 2 * len(pipeline.plan.ranks) - 1 and self.job.is_main:
                advice = f"swaprt: the ranks overlap only across accumulated batches. For speed, raise {self._advice}."
                print(advice, file=sys.stderr, flush=True)
        pipeline._driver.position = position
        return pipeline.step(Microbatches(batches))


class _Enough(Exception):
    pass


class Probe(DeclaresSideState):
    """Shows a recording which layers some work calls. A generation ends after its first token."""

    def __init__(self, work: Callable[[Any], object], declared: DeclaresSideState) -> None:
        self._work, self.owners, self.skipped = work, declared.owners, declared.skipped  # type: ignore[method-assign]

    def __call__(self, model: nn.Module, inputs: object) -> Tensor:
        with torch.no_grad(), _one_token(model), contextlib.suppress(_Enough):
            self._work(inputs)
        return torch.zeros((), device="cpu")


@contextlib.contextmanager
def _one_token(model: nn.Module) -> Iterator[None]:
    def forward(module: nn.Module, _: Function, *args: object, **kwargs: object) -> None:
        named = dict(zip([getattr(module, "main_input_name", "input_ids")], args, strict=False)) | kwargs
        inputs = {key: value for key, value in named.items() if isinstance(value, Tensor) and key != "labels"}
        if "inputs" in inputs:
            inputs[getattr(module, "main_input_name", "input_ids")] = inputs.pop("inputs")
        if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
            first = next(iter(inputs.values()))
            inputs.setdefault("decoder_input_ids", first.new_zeros((len(first), 1), dtype=torch.int64))
        module(**inputs, use_cache=False)
        raise _Enough

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if hasattr(type(module), "generate"):
                stack.enter_context(wrap(module, "generate", functools.partial(forward, module)))
        yield
