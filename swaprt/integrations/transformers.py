"""`pipelined(Trainer)`: transformers' Trainer, and any subclass such as TRL's, on a pipeline. See docs/trainers.md."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import DynamoBackend
from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME

from swaprt.checkpoint.format import Position
from swaprt.comm.transactions import Changes, surviving
from swaprt.compat import collectives, state_dicts
from swaprt.compat.methods import wrap
from swaprt.compat.splits import shares_in, spilling_to
from swaprt.errors import UsageError
from swaprt.integrations import first_use, references, updates
from swaprt.integrations.first_use import Probe
from swaprt.integrations.hosting import Host, check_options, mapped_files
from swaprt.integrations.one_process import OnlyProcess, as_one_process, count_one_process
from swaprt.job import init, share_random_state
from swaprt.loading.libraries import saver_of
from swaprt.loading.loaders import deferred
from swaprt.pipeline import Pipeline
from swaprt.support.signatures import Kwargs

__all__ = ["pipelined"]

T = TypeVar("T", bound=type)
_FULL_EVALUATION = {"bf16_full_eval": torch.bfloat16, "fp16_full_eval": torch.float16}
OVERRIDDEN = updates.OVERRIDDEN | {
    "_get_dataloader": "",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_move_model_to_device": "model device",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_save_rng_state": "output_dir",
    "_wrap_model": "",
    "create_accelerator_and_postprocess": "",
    "evaluation_loop": "",
    "save_model": "output_dir _internal_call",
}

# A script may make its arguments before it calls anything of swaprt's, and what they work out cannot be undone.
if int(os.environ.get("WORLD_SIZE", "1")) > 1:
    count_one_process()


def pipelined(trainer: T, /, **options: Any) -> T:
    """A subclass of `trainer` that trains through a `Pipeline(**options)`, found at its `pipeline`."""
    if not isinstance(trainer, type) or not issubclass(trainer, transformers.Trainer):
        raise UsageError("pipelined takes a Trainer class, as in pipelined(SFTTrainer)(model=model, args=args).")
    check_options(options)
    updates.check_libraries(OVERRIDDEN)
    if (job := init()).world_size > 1:
        collectives.watch(job._world)  # a trainer has barriers before its pipeline exists
    count_one_process()
    subclass = () if trainer is transformers.Trainer else (trainer,)
    bases = subclass if issubclass(trainer, _Pipelined) else (_Pipelined, *subclass, _Beneath)
    return type(trainer.__name__, bases, {"_pipeline_options": options, "__module__": __name__})  # type: ignore[return-value]


@contextlib.contextmanager
def _setting(table: dict[str, Any], values: Mapping[str, object]) -> Iterator[None]:
    before = {name: table[name] for name in values}
    table.update(values)
    try:
        yield
    finally:
        table.update(before)


class _Beneath(updates.Counting):
    """It stands below the user's subclass. Some versions of transformers call `_save` only on the rank that writes."""

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with contextlib.ExitStack() as stack:
            if not self.args.should_save:
                type(self)._save(self, output_dir)
                stack.enter_context(wrap(self, "_save", lambda *_, **__: None))
            super().save_model(output_dir, _internal_call)


class _Pipelined(updates.WholeUpdates):
    _pipeline_options: Mapping[str, Any]

    def __init__(self, *args: object, **kwargs: object) -> None:
        with deferred():
            super().__init__(*args, **kwargs)
        share_random_state(self._pipeline_host.job._world)  # some trainers give each process a seed of its own
        for callback in self.callback_handler.callbacks:
            references.adapt(callback)

    @property
    def pipeline(self) -> Pipeline | None:
        """None until the model is first used."""
        return self._pipeline_host.pipeline

    @property
    def _plain(self) -> Any:
        return super()

    def create_accelerator_and_postprocess(self) -> None:
        options = {**updates.compile_option(self.args), **self._pipeline_options}
        self._pipeline_host = Host(options, "gradient_accumulation_steps", self._take_new_rank)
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
        is_main = (rank := self._pipeline_host.job.rank) == 0
        for state in (self.args.distributed_state, self.accelerator.state):
            vars(state).update(process_index=rank, local_process_index=rank)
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

        def split(model: nn.Module, work: first_use.Work, inputs: object) -> None:
            probe = Probe(work, self._stage_function, trains=self.is_in_train and torch.is_grad_enabled())
            host.split(model, probe, inputs, self._optimizers_in_training(), self.accelerator.scaler)

        if isinstance(self.model, nn.Module) and not host.serves(self.model):
            first_use.wait_for(self.model, split)

    def _wrap_model(self, *args: object, **kwargs: object) -> nn.Module:
        if self.accelerator.num_processes != 1:  # its gathers would wait for ever
            raise UsageError(
                "A plain trainer was built after this pipelined one, and has changed accelerate's global state. Use "
                "pipelined(...) for both, or finish with one before you build the other."
            )
        self._split_on_first_use()  # `model_init` makes a new model for each run
        return self._plain._wrap_model(*args, **kwargs)

    # Training

    def _calls_the_model_itself(self) -> bool:
        """A step of the user's own may look at the loss or the gradients."""
        owners = [base for base in type(self).__mro__ if "training_step" in vars(base)]
        return any(not updates.is_a_librarys(base) for base in owners if base is not updates.WholeUpdates)

    def _expect(self, batches: Sequence[object]) -> None:
        self._pipeline_host.train_directly(self._optimizers_in_training(), self.accelerator.scaler)
        if self.pipeline is not None:
            self.pipeline.expect(batches)

    def _run_update(self, batches: list[dict[str, Any]], position: Position) -> Tensor:
        host, example = self._pipeline_host, functools.partial(self._with_the_longest, batches)
        optimizers, scaler = [self._own_optimizer()], self.accelerator.scaler
        return host.step(self.model, self._stage_function, batches, optimizers, scaler, position, example)

    def _own_optimizer(self) -> torch.optim.Optimizer:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _optimizers_in_training(self) -> list[torch.optim.Optimizer]:
        return [self._own_optimizer()] if self.is_in_train and self.optimizer is not None else []

    def train(self, *args: object, **kwargs: object) -> Any:
        result = super().train(*args, **kwargs)
        self._pipeline_host.barrier()  # rank 0 may still be removing checkpoints
        return result

    # Evaluation

    def evaluation_loop(self, *args: object, **kwargs: object) -> Any:
        """For these flags the trainer would convert the whole model, and move it. A split one keeps its dtypes."""
        self._pipeline_host.train_directly(self._optimizers_in_training(), self.accelerator.scaler)  # it may resume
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
