"""`pipelined(Trainer)`: transformers' Trainer, and any subclass such as TRL's, on a pipeline. See docs/trainers.md.

The trainer's loop calls `training_step` for each accumulated batch. There `compute_loss` only notes its arguments and
returns a one, so what comes back is the factor by which the trainer would scale that loss. After the last batch, one
step of the pipeline runs the real `compute_loss` on all of them.
"""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME

from swaprt.checkpoint.format import Position
from swaprt.comm.survival import Changes, surviving
from swaprt.compat import collectives, state_dicts
from swaprt.compat.methods import wrap
from swaprt.compat.splits import shares_in, spilling_to
from swaprt.errors import UsageError
from swaprt.formats.deferring import deferred
from swaprt.formats.libraries import saver_of
from swaprt.integrations import first_use, references, script
from swaprt.integrations.first_use import Probe
from swaprt.integrations.hosting import Host, check_options, mapped_files
from swaprt.integrations.longest import longest_batch
from swaprt.integrations.one_process import OnlyProcess, as_one_process, count_one_process
from swaprt.integrations.stopping import Stopping
from swaprt.job import init, share_random_state
from swaprt.model.contents import LONG
from swaprt.model.meters import is_metric
from swaprt.model.side_state import DeclaresSideState
from swaprt.pipeline import Pipeline
from swaprt.support import patches, tree, versions
from swaprt.support.signatures import Args, Kwargs

__all__ = ["pipelined"]

T = TypeVar("T", bound=type)
_LIBRARIES = "transformers", "trl", "accelerate", "datasets", "peft", "torch"
_REPORTERS = "transformers.integrations."  # callbacks that write for TensorBoard and the like
_FULL_EVALUATION = {"bf16_full_eval": torch.bfloat16, "fp16_full_eval": torch.float16}
OVERRIDDEN = {  # of Trainer's methods, each with the first parameters that the override counts on
    "_get_dataloader": "",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial",
    "_move_model_to_device": "model device",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_wrap_model": "",
    "compute_loss": "model inputs",
    "create_accelerator_and_postprocess": "",
    "evaluation_loop": "",
    "floating_point_ops": "inputs",
    "get_batch_samples": "",
    "save_model": "output_dir _internal_call",
    "training_step": "model",
}

# A script may make its arguments before it calls anything of swaprt's, and what they work out cannot be undone.
if int(os.environ.get("WORLD_SIZE", "1")) > 1:
    count_one_process()


def pipelined(trainer: T, /, **options: Any) -> T:
    """A subclass of `trainer` that trains through a `Pipeline(**options)`, found at its `pipeline`."""
    if not isinstance(trainer, type) or not issubclass(trainer, transformers.Trainer):
        raise UsageError("pipelined takes a Trainer class, as in pipelined(SFTTrainer)(model=model, args=args).")
    check_options(options)
    _check_libraries()
    if (job := init()).world_size > 1:
        collectives.watch(job._world)  # a trainer has barriers before its pipeline exists
    count_one_process()
    subclass = () if trainer is transformers.Trainer else (trainer,)
    bases = subclass if issubclass(trainer, _Pipelined) else (_Pipelined, *subclass, _Beneath)
    return type(trainer.__name__, bases, {"_pipeline_options": options, "__module__": __name__})  # type: ignore[return-value]


def _check_libraries() -> None:
    """A method that overrides nothing would never be called."""
    for library in ("transformers", "accelerate", "trl"):
        versions.require(library)
    for name, takes in OVERRIDDEN.items():
        patches.found(transformers.Trainer, name, f"self {takes}")


@contextlib.contextmanager
def _setting(table: dict[str, Any], values: Mapping[str, object]) -> Iterator[None]:
    before = {name: table[name] for name in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(before)


def _compile_option(args: Any) -> dict[str, object]:
    chosen = {"backend": args.torch_compile_backend, "mode": args.torch_compile_mode}
    return {"compile": {key: value for key, value in chosen.items() if value} or True} if args.torch_compile else {}


class _Loss(DeclaresSideState):
    """The pipeline's function. What `compute_loss` adds to the trainer's attributes is its side state."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def owners(self) -> list[object]:
        return [self._trainer, self._trainer.state]

    def skipped(self) -> list[object]:
        own = [
            value for name, value in vars(self._trainer).items() if name.endswith("_dataset") or _is_machinery(value)
        ]
        return [*own, *self._trainer.state.log_history[:LONG]]

    def __call__(self, _: nn.Module, batch: Mapping[str, Any]) -> Tensor:
        trainer = self._trainer
        trainer.accelerator.sync_gradients = bool(batch["last"])
        with trainer.compute_loss_context_manager():
            return trainer.compute_loss(trainer.model, batch["inputs"], **batch["options"]) * batch["factor"]


@functools.cache
def _is_a_librarys(cls: type) -> bool:
    return not issubclass(cls, Tensor) and any(base.__module__.partition(".")[0] in _LIBRARIES for base in cls.__mro__)


def _is_machinery(value: object) -> bool:
    return _is_a_librarys(type(value)) and not is_metric(value)  # type: ignore[arg-type]


class _Noted:
    """The batches of the update that is under way."""

    def __init__(self) -> None:
        self.batches: list[dict[str, Any]] = []
        self.open = False  # `compute_loss` only notes its arguments


_per_token: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()  # operations


class _Beneath(transformers.Trainer):
    """It stands below the user's subclass. Some versions of transformers call `_save` only on the rank that writes."""

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            if not self.args.should_save:
                type(self)._save(self, output_dir)
                stack.enter_context(wrap(self, "_save", lambda *_, **__: None))
            super().save_model(output_dir, _internal_call)

    def floating_point_ops(self: Any, inputs: Any) -> int:
        """For each batch, the trainer would count all parameters again."""
        name, model = getattr(self.model, "main_input_name", "input_ids"), self.model
        if not isinstance(inputs, Mapping) or not isinstance(inputs.get(name), Tensor):
            return super().floating_point_ops(inputs)
        if model not in _per_token:
            _per_token[model] = super().floating_point_ops({name: torch.empty(1)})
        return _per_token[model] * inputs[name].numel()


class _Pipelined:
    _pipeline_options: Mapping[str, Any]
    accelerator: Any
    args: Any
    callback_handler: Any
    control: Any
    is_in_train: bool
    model: Any
    optimizer: Any
    state: Any

    def __init__(self, *args: object, **kwargs: object) -> None:
        with deferred():
            super().__init__(*args, **kwargs)
        share_random_state(self._pipeline_host.job._world)  # some trainers give each process a seed of its own
        for callback in list(self.callback_handler.callbacks):
            references.adapt(callback)
            if script.index() != self._pipeline_host.job.rank and type(callback).__module__.startswith(_REPORTERS):
                self._plain.remove_callback(callback)

    @property
    def pipeline(self) -> Pipeline | None:
        """None until the model is first used."""
        return self._pipeline_host.pipeline

    @property
    def _plain(self) -> Any:
        return super()

    def create_accelerator_and_postprocess(self) -> None:
        options = {**_compile_option(self.args), **self._pipeline_options}
        self._pipeline_host = Host(options, "gradient_accumulation_steps", self._take_new_rank)
        self._noted_batches = _Noted()
        self._stage_function, self._late_logs = _Loss(self), list[tuple[Args, Kwargs]]()
        self._pipeline_host.on_whole, self._has_evaluated = self._split_on_first_use, False
        self._stopping = Stopping(self._pipeline_host.job)
        as_one_process(self.args, self._pipeline_host.job)
        self._plain.create_accelerator_and_postprocess()
        accelerator = self.accelerator
        accelerator.__class__ = OnlyProcess
        accelerator.state.dynamo_plugin.backend = DynamoBackend.NO  # the pipeline compiles the layers instead
        prepare_model, prepare_optimizer = accelerator.prepare_model, accelerator.prepare_optimizer

        def prepare_in_place(model: nn.Module, device_placement: bool | None = None, **options: object) -> nn.Module:
            return prepare_model(model, False if model is self.model else device_placement, **options)

        accelerator.prepare_model = prepare_in_place
        accelerator.prepare_optimizer = lambda optimizer, device_placement=None: prepare_optimizer(optimizer, False)
        accelerator.wait_for_everyone = self._pipeline_host.barrier
        self._split_on_first_use()

    def _take_new_rank(self) -> None:
        is_main = script.index() == 0
        for state in (self.args.distributed_state, self.accelerator.state):
            vars(state).update(process_index=script.index(), local_process_index=script.index())
        self.state.is_world_process_zero = self.state.is_local_process_zero = is_main
        for callback in self.callback_handler.callbacks if is_main else ():
            if getattr(callback, "training_bar", False) is None:  # only the first rank has opened one
                callback.on_train_begin(self.args, self.state, self.control)
                callback.training_bar.update(self.state.global_step)
                callback.current_step = self.state.global_step

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Each rank moves only its own layers."""

    def _get_dataloader(self, *args: object, **kwargs: object) -> Any:
        loader = self._plain._get_dataloader(*args, **kwargs)
        seeding = getattr(getattr(loader, "base_dataloader", loader), "worker_init_fn", None)
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            seeding.keywords["rank"] = 0  # so that workers augment alike on all ranks
        return loader

    # The first use

    def _split_on_first_use(self) -> None:
        """An evaluation or a generation may come before the first training step."""
        host = self._pipeline_host

        def split(model: nn.Module, work: first_use.Work, inputs: object) -> bool:
            probe = Probe(work, self._stage_function, trains=self.is_in_train and torch.is_grad_enabled())
            host.split(model, probe, inputs, self._optimizers_in_training(), self.accelerator.scaler)
            return True

        if isinstance(self.model, nn.Module) and not host.serves(self.model):
            first_use.wait_for(self.model, split)
            if script.current is not None:
                script.current.trained.add(self.model)

    def _wrap_model(self, *args: object, **kwargs: object) -> nn.Module:
        if self.accelerator.num_processes != 1:  # its gathers would wait for ever
            raise UsageError(
                "A plain trainer was built after this pipelined one, and has changed accelerate's global state. Use "
                "pipelined(...) for both, or finish with one before you build the other."
            )
        self._split_on_first_use()  # `model_init` makes a new model for each run
        return self._plain._wrap_model(*args, **kwargs)

    # Training

    def get_batch_samples(self, *args: object, **kwargs: object) -> Any:
        self._noted_batches.batches.clear()
        samples = self._plain.get_batch_samples(*args, **kwargs)
        if self.pipeline is not None and self._has_own_step():
            self.pipeline.expect(samples[0])
        return samples

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        if not self._noted_batches.open:
            return self._plain.compute_loss(model, inputs, *args, **options)
        self._noted_batches.batches.append({"inputs": inputs, "options": options})
        return torch.ones((), device=self.args.device, requires_grad=True)

    def training_step(self, model: nn.Module, *args: object, **kwargs: object) -> Tensor:
        noted, is_last = self._noted_batches, self.accelerator.sync_gradients
        if self._has_own_step():
            self._pipeline_host.train_directly(self._optimizers_in_training(), self.accelerator.scaler)
            return self._plain.training_step(model, *args, **kwargs)
        noted.open, earlier = True, len(noted.batches)
        try:
            factor = self._plain.training_step(model, *args, **kwargs)
        finally:
            noted.open = False
        if len(noted.batches) == earlier:  # it has called the model itself, and has its gradients
            return factor
        noted.batches[-1] |= {"factor": factor, "last": int(is_last)}
        return self._run_noted() if is_last else torch.zeros_like(factor)

    def _has_own_step(self) -> bool:
        """It may look at the loss or the gradients, so it gets real ones, one batch at a time."""
        owners = [base for base in type(self).__mro__ if "training_step" in vars(base) and base is not _Pipelined]
        return any(base.__module__.partition(".")[0] not in _LIBRARIES for base in owners)

    def _run_noted(self) -> Tensor:
        batches, self._noted_batches.batches = self._noted_batches.batches, []
        position = Position(self.state.global_step, 0, self.args.seed)
        loss = self._pipeline_host.step(
            self.model,
            self._stage_function,
            batches,
            [self._own_optimizer()],
            self.accelerator.scaler,
            position,
            lambda: self._with_the_longest(batches),
            self._models_beside,
        )
        self.accelerator.sync_gradients = True
        while self._late_logs:
            args, kwargs = self._late_logs.pop(0)
            self.log(*args, **kwargs)
        return loss

    def _with_the_longest(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What to plan for, so that a long batch cannot end the job hours later."""
        longest = longest_batch(self, batches[0]["inputs"])
        return batches if longest is None else [batches[0] | {"inputs": longest}, *batches[1:]]

    def _models_beside(self) -> dict[str, nn.Module]:
        """Large ones that the loss may use. One that the step itself has called, outside its loss, is split already."""
        if (known := script.current) is None:
            return {}
        models = {name: own for name, own in vars(self).items() if isinstance(own, nn.Module) and known.is_large(own)}
        others = {name: own for name, own in models.items() if not known.trains_a_part_of(own)}
        return {name: own for name, own in others.items() if self._has_evaluated or not shares_in(own)}

    def _own_optimizer(self) -> torch.optim.Optimizer:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _optimizers_in_training(self) -> list[torch.optim.Optimizer]:
        return [self._own_optimizer()] if self.is_in_train and self.optimizer is not None else []

    def log(self, *args: object, **kwargs: object) -> None:
        if self._pipeline_host.job._world.in_call:
            self._late_logs.append(tree.map_tensors(Tensor.detach, (args, kwargs)))
        else:
            self._plain.log(*args, **kwargs)

    def train(self, *args: object, **kwargs: object) -> Any:
        with self._stopping.listening():
            result = self._plain.train(*args, **kwargs)
        self._pipeline_host.barrier()  # rank 0 may still be removing checkpoints
        return result

    def _maybe_log_save_evaluate(
        self, loss: object, norm: object, model: object, trial: object, *args: object, **kwargs: object
    ) -> None:
        """It follows each update."""

        def save() -> str:
            if not saved:
                self._save_checkpoint(model, trial)
                self.callback_handler.on_save(self.args, self.state, self.control)
            return os.path.join(self._plain._get_output_dir(trial), f"checkpoint-{self.state.global_step}")

        saved = self.control.should_save
        self._plain._maybe_log_save_evaluate(loss, norm, model, trial, *args, **kwargs)
        self._pipeline_host.note_progress(self.state.global_step, self.state.max_steps)
        self._stopping.save_if_asked(save)

    # Evaluation

    def evaluation_loop(self, *args: object, **kwargs: object) -> Any:
        """For these flags the trainer would convert the whole model, and move it. A split one keeps its dtypes."""
        self._pipeline_host.train_directly(self._optimizers_in_training(), self.accelerator.scaler)  # it may resume
        self._has_evaluated = True
        flags = {name: getattr(self.args, name) for name in _FULL_EVALUATION if not self.is_in_train}
        for name in filter(flags.get, flags) if not self._pipeline_host.serves(self.model) else ():
            self.model.to(_FULL_EVALUATION[name])
        with _setting(vars(self.args), dict.fromkeys(flags, False)):
            return self._plain.evaluation_loop(*args, **kwargs)

    def _precompute_ref_logps(self, *args: object, **kwargs: object) -> Any:
        """TRL has the main process write them to a cache, but a dataset in memory has one for each process."""
        with _setting(vars(PartialState()), {"process_index": 0}):
            return self._plain._precompute_ref_logps(*args, **kwargs)

    # Files

    def _save(self, output_dir: str | None = None, state_dict: Kwargs | None = None) -> None:
        saver, save = saver_of(self.model), functools.partial(self._plain._save, output_dir)
        if state_dict is None and shares_in(self.model):
            with spilling_to(output_dir or self.args.output_dir):
                state_dicts.with_weights_on_main(self.model, "trainer.save_model()", "", saver and saver.needed(), save)
        elif self.args.should_save:
            save(state_dict)

    def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
        def save() -> None:
            self._plain._save_checkpoint(*args, **kwargs)
            self._pipeline_host.barrier()

        surviving("the trainer's save", Changes.NOTHING, save)  # as a whole, since the writer may be the one lost

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        world, save = self._pipeline_host.job._world, self._plain._save_optimizer_and_scheduler

        def write() -> None:
            with world.transport.unhurried(), world.call("the trainer's save", None, lambda: None):
                world.from_main("saving the optimizer", None, lambda: save(output_dir))

        with spilling_to(output_dir):
            state_dicts.with_whole_state(self._own_optimizer(), False, write)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            self._plain._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: object, **kwargs: object) -> None:
        """Adapters are loaded at once, since PEFT then replaces those in 16 bits by new ones in float32."""

        def load() -> None:
            with self._keeping_adapters():
                self._plain._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

        adapters = os.path.isfile(os.path.join(resume_from_checkpoint, ADAPTER_CONFIG_NAME))
        if adapters and not any(weight.is_meta for weight in self.model.parameters()):
            load()
        else:
            self._pipeline_host.once_filled(self.model, load)

    def _load_best_model(self) -> None:
        with self._keeping_adapters():
            self._plain._load_best_model()

    def _keeping_adapters(self) -> contextlib.AbstractContextManager[object]:
        """A weight that has been placed cannot be replaced. In 16 bits it has the same values."""
        if self.pipeline is None or not hasattr(self.model, "active_peft_config"):
            return contextlib.nullcontext()
        return wrap(self.model, "load_adapter", lambda own, *a, **k: own(*a, **k | {"autocast_adapter_dtype": False}))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        def load() -> None:
            with mapped_files():
                self._plain._load_optimizer_and_scheduler(checkpoint)

        self._pipeline_host.once_filled(self.model, load)
