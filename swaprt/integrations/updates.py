"""Has a transformers `Trainer` run the batches of each update as one step of a pipeline.

Its loop calls `training_step` for each accumulated batch. There `compute_loss` only notes its arguments and returns a
one, so what comes back is the factor by which the trainer would scale that loss. After the last batch, one step runs
the real `compute_loss` on all of them. That is what lets a plan drop padding, copy stages and stream weights in groups.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from swaprt import job
from swaprt.checkpoint.format import Position
from swaprt.integrations.longest import longest_batch
from swaprt.integrations.stopping import Stopping
from swaprt.model.meters import is_metric
from swaprt.state.contents import LONG
from swaprt.state.side_state import DeclaresSideState
from swaprt.support import patches, tree, versions
from swaprt.support.signatures import Args, Kwargs

LIBRARIES = "transformers", "trl", "accelerate", "datasets", "peft", "torch"
OVERRIDDEN = {  # of Trainer's methods, each with the first parameters that the override counts on
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial",
    "compute_loss": "model inputs",
    "floating_point_ops": "inputs",
    "get_batch_samples": "",
    "training_step": "model",
}


def check_libraries(overridden: Mapping[str, str]) -> None:
    """A method that overrides nothing would never be called."""
    for library in ("transformers", "accelerate", "trl"):
        versions.require(library)
    for name, takes in overridden.items():
        patches.found(transformers.Trainer, name, f"self {takes}")


def compile_option(args: Any) -> dict[str, object]:
    chosen = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
    return {"compile": {key: value for key, value in chosen.items() if value} or True} if args.torch_compile else {}


def is_a_librarys(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in LIBRARIES


@functools.cache
def _derives_from_a_librarys(cls: type) -> bool:
    return not issubclass(cls, Tensor) and any(map(is_a_librarys, cls.__mro__))


class Loss(DeclaresSideState):
    """The pipeline's function. What `compute_loss` adds to the trainer's attributes is its side state."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    def owners(self) -> list[object]:
        return [self.trainer, self.trainer.state]

    def skipped(self) -> list[object]:
        def is_machinery(value: object) -> bool:
            return _derives_from_a_librarys(type(value)) and not is_metric(value)  # type: ignore[arg-type]

        own = [value for name, value in vars(self.trainer).items() if name.endswith("_dataset") or is_machinery(value)]
        return [*own, *(self.trainer.state.log_history or [])[:LONG]]

    def __call__(self, _: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        trainer = self.trainer
        trainer.accelerator.sync_gradients = bool(batch["last"])
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, batch["inputs"], **batch["options"]) * batch["factor"]


class _Noted:
    """The batches of the update that is under way."""

    def __init__(self) -> None:
        self.batches: list[dict[str, Any]] = []
        self.open = False  # `compute_loss` only notes its arguments
        self.direct = True  # the trainer calls the model itself


_per_token: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # operations


class Counting(transformers.Trainer):
    """It stands below the user's subclass."""

    def floating_point_ops(self: Any, inputs: Any) -> int:
        """For each batch, the trainer would count all parameters again."""
        name, model = getattr(self.model, "main_input_name", "input_ids"), self.model
        if not isinstance(inputs, Mapping) or not isinstance(inputs.get(name), Tensor):
            return super().floating_point_ops(inputs)
        if model not in _per_token:
            _per_token[model] = super().floating_point_ops({name: torch.empty(1)})
        return _per_token[model] * inputs[name].numel()


class WholeUpdates:
    """It stands above the user's subclass."""

    accelerator: Any
    args: Any
    callback_handler: Any
    control: Any
    is_in_train: bool
    model: Any
    optimizer: Any
    state: Any

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._noted_batches, self._stopping, self._stage_function = _Noted(), Stopping(), Loss(self)
        self._noted_logs: list[tuple[Args, Kwargs]] = []  # of the loss. As side state, it leaves out the dry runs'.
        super().__init__(*args, **kwargs)

    def _calls_the_model_itself(self) -> bool:
        """Then it gets real losses and gradients, one batch at a time."""
        raise NotImplementedError

    def _expect(self, batches: Sequence[object]) -> None:
        """It is about to call the model itself on these."""
        raise NotImplementedError

    def _run_update(self, batches: list[dict[str, Any]], position: Position) -> Tensor:
        raise NotImplementedError

    @property
    def _next(self) -> Any:
        return super()

    def get_batch_samples(self, *args: object, **kwargs: object) -> Any:
        self._noted_batches.batches.clear()
        samples = self._next.get_batch_samples(*args, **kwargs)
        self._noted_batches.direct = self._calls_the_model_itself()
        if self._noted_batches.direct:
            self._expect(samples[0])
        return samples

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        if not self._noted_batches.open:
            return self._next.compute_loss(model, inputs, *args, **options)
        self._noted_batches.batches.append({"inputs": inputs, "options": options})
        return torch.ones((), device=self.args.device, requires_grad=True)

    def training_step(self, model: nn.Module, *args: object, **kwargs: object) -> Tensor:
        noted, is_last = self._noted_batches, self.accelerator.sync_gradients
        if noted.direct:
            return self._next.training_step(model, *args, **kwargs)
        noted.open, earlier = True, len(noted.batches)
        try:
            factor = self._next.training_step(model, *args, **kwargs)
        finally:
            noted.open = False
        if len(noted.batches) == earlier:  # it has called the model itself, and has its gradients
            return factor
        noted.batches[-1] |= {"factor": factor, "last": int(is_last)}
        return self._run_noted() if is_last else torch.zeros_like(factor)

    def _run_noted(self) -> Tensor:
        noted = self._noted_batches
        batches, noted.batches = noted.batches, []
        loss = self._run_update(batches, Position(self.state.global_step, 0, self.args.seed))
        self.accelerator.sync_gradients = True
        while self._noted_logs:
            args, kwargs = self._noted_logs.pop(0)
            self.log(*args, **kwargs)
        return loss

    def _with_the_longest(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What to plan for, so that a long batch cannot end the job hours later."""
        longest = longest_batch(self, batches[0]["inputs"])
        return batches if longest is None else [batches[0] | {"inputs": longest}, *batches[1:]]

    def log(self, *args: object, **kwargs: object) -> None:
        if (joined := job.joined()) is not None and joined._world.in_call:
            self._noted_logs.append(tree.map_tensors(Tensor.detach, (args, kwargs)))
        else:
            self._next.log(*args, **kwargs)

    def train(self, *args: object, **kwargs: object) -> Any:
        with self._stopping.listening():
            return self._next.train(*args, **kwargs)

    def _maybe_log_save_evaluate(
        self, loss: object, norm: object, model: object, trial: object, *args: object, **kwargs: object
    ) -> None:
        """It follows each update."""

        def save() -> str:
            if not saved:
                trainer._save_checkpoint(model, trial)
                self.callback_handler.on_save(self.args, self.state, self.control)
            return os.path.join(trainer._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

        trainer: Any = self
        saved = self.control.should_save
        self._next._maybe_log_save_evaluate(loss, norm, model, trial, *args, **kwargs)
        self._stopping.after_an_update(self.state.global_step, self.state.max_steps, save)
