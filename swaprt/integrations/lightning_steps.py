"""What `PipelineStrategy` does, for either of the two packages that Lightning comes in.

At the first of the batches that Lightning accumulates, the strategy looks ahead in the loader, and runs all of them
as one step of the pipeline. It then hands each `training_step` its own result, and repeats its calls of `self.log`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor, nn

from swaprt.checkpoint.format import Position
from swaprt.comm.transactions import Changes, surviving
from swaprt.compat import state_dicts
from swaprt.compat.methods import wrap
from swaprt.compat.splits import shares_in, spilling_to
from swaprt.compat.torchmetrics import keep_local
from swaprt.errors import UsageError
from swaprt.integrations.first_use import Probe
from swaprt.integrations.hosting import Host, check_options
from swaprt.integrations.lightning_stopping import saving_when_stopped
from swaprt.integrations.stopping import Stopping
from swaprt.job import init
from swaprt.model.meters import is_metric
from swaprt.pipeline import Pipeline
from swaprt.runtime.microbatches import Microbatches
from swaprt.state.side_state import DeclaresSideState
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import SingleDeviceStrategy as Strategy
else:
    Strategy = object

_METRIC = "swaprt metric"  # the key of a dict that stands for a logged metric, and holds its path


class _Steps(DeclaresSideState):
    """Calls a step of the module. What that adds to the module's own attributes is its side state."""

    def __init__(self, module: LightningModule) -> None:
        self.module = module
        self.layers = private.sharing_members(module)  # without the attributes, which lead to all of Lightning
        self.done = _Results()

    def owners(self) -> list[object]:
        return [self.module, self.done]

    def skipped(self) -> list[object]:
        own = vars(self.module)
        return [value for name, value in own.items() if name in private.MODULE_BOOKKEEPING or name == "_trainer"]

    def run(self, name: str, args: Args) -> Any:
        module, logs = self.module, list[tuple[Args, Kwargs]]()

        def named(value: object) -> object:
            if not is_metric(value):
                return value
            return {_METRIC: next(path for path, inner in module.named_modules() if inner is value)}

        def log(_: Function, *args: object, **kwargs: object) -> None:
            logs.append((tuple(map(named, args)), {key: named(value) for key, value in kwargs.items()}))

        with wrap(module, "log", log), _precision(module, name):
            output = getattr(module, name)(*args)
        self.done.results.append(tree.map_tensors(Tensor.detach, (output, logs)))
        return output

    def __call__(self, _: nn.Module, batch: tuple[Args, float]) -> Tensor:
        output = self.run("training_step", batch[0])
        loss = output["loss"] if isinstance(output, Mapping) else output
        return torch.zeros((), device="cpu", requires_grad=True) if loss is None else loss * batch[1]

    def hand_over(self) -> Any:
        """The next step's output, once its logs are written."""
        output, logs = self.done.results.pop(0)

        def found(value: object) -> Any:
            return self.module.get_submodule(value[_METRIC]) if type(value) is dict and _METRIC in value else value

        for args, kwargs in logs:
            self.module.log(*map(found, args), **{key: found(value) for key, value in kwargs.items()})
        return output


class _Results:
    def __init__(self) -> None:
        # Each step's output and logs, in plain containers, since swaprt's own classes do not travel as side state.
        self.results: list[tuple[object, list[tuple[Args, Kwargs]]]] = []


class _Inside(DeclaresSideState):
    """An evaluation step as the function of a pipeline call."""

    def __init__(self, steps: _Steps, name: str) -> None:
        self._steps, self._name, self.owners, self.skipped = steps, name, steps.owners, steps.skipped  # type: ignore[method-assign]

    def __call__(self, _: nn.Module, args: Args) -> None:
        self._steps.run(self._name, args)


def _precision(module: LightningModule, step: str) -> contextlib.AbstractContextManager[None]:
    stage = {"training_step": "train_step", "validation_step": "val_step"}.get(step, step)
    return getattr(module.trainer.precision_plugin, f"{stage}_context")()


class _Lookahead:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._ahead = iterator, deque[Any]()

    def __next__(self) -> Any:
        return self._ahead.popleft() if self._ahead else next(self._iterator)

    def peek(self, count: int) -> list[Any]:
        for _ in range(count - len(self._ahead)):
            with contextlib.suppress(StopIteration):
                self._ahead.append(next(self._iterator))
        return list(itertools.islice(self._ahead, count))


class Pipelining(Strategy):
    strategy_name = "swaprt"

    def __init__(self, **options: Any) -> None:
        check_options(options)
        super().__init__(device=init().device)
        self._host = Host(options, "accumulate_grad_batches", self._take_rank)
        self._take_rank()
        self._steps: _Steps | None = None
        self._cleanup, self._listening = contextlib.ExitStack(), contextlib.ExitStack()
        self._stopping = Stopping()

    def _take_rank(self) -> None:
        self.global_rank = self.local_rank = vars(rank_zero_only)["rank"] = self._host.job.rank

    @property
    def pipeline(self) -> Pipeline | None:
        """None until the first batch."""
        return self._host.pipeline

    @property
    def is_global_zero(self) -> bool:
        return self._host.job.rank == 0

    @property
    def _current(self) -> _Steps:
        assert self.lightning_module is not None
        if self._steps is None or self._steps.module is not self.lightning_module:
            self._steps = _Steps(self.lightning_module)
        return self._steps

    def barrier(self, *_: object, **__: object) -> None:
        self._host.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._host.job._world.in_call:
            return obj
        tell = functools.partial(
            self._host.job._world.exchange, "telling the others", bytes, tree.pack(tree.flatten(obj))
        )
        return tree.unflatten(*tree.unpack(surviving("a broadcast", Changes.NOTHING, tell)[src]))

    def setup(self, trainer: Trainer) -> None:
        module, fitting = self._current.module, trainer.state.fn == "fit"
        if fitting and (
            not module.automatic_optimization or "dataloader_iter" in inspect.signature(module.training_step).parameters
        ):
            raise UsageError(
                "PipelineStrategy needs automatic optimization, and a training_step that takes a batch. For another "
                "loop, build a swaprt.Pipeline and call the model yourself."
            )
        super().setup(trainer)

    def model_to_device(self) -> None:
        """Each rank moves only its own layers."""
        for module in self._current.module.modules():
            if is_metric(module):
                keep_local(module.to(self.root_device))
            elif hasattr(module, "training_step"):
                vars(module)["_device"] = self.root_device

    def teardown(self) -> None:
        """The weights stay on their ranks."""
        self._cleanup.close()
        self._listening.close()
        self._current.done.results.clear()
        self.precision_plugin.teardown()
        self.checkpoint_io.teardown()

    # Training

    def on_train_start(self) -> None:
        self._listening.enter_context(saving_when_stopped(self._current.module, self._stopping))
        super().on_train_start()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        """The closure may build the pipeline, which must not happen inside the optimizer's step."""
        loss = closure()
        return super().optimizer_step(optimizer, lambda: loss, model, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        steps = self._current
        progress, count = (
            steps.module.trainer.fit_loop.epoch_loop.batch_progress,
            steps.module.trainer.accumulate_grad_batches,
        )
        index = progress.current.ready - 1
        if index % count == 0 or not steps.done.results:
            self._run_accumulated(args, index, count)
        output = steps.hand_over()
        if isinstance(output, Mapping):
            return {**output, "loss": output["loss"].requires_grad_()}
        return output if output is None else output.requires_grad_()

    def _run_accumulated(self, args: Args, index: int, count: int) -> None:
        steps, module = self._current, self._current.module
        trainer = module.trainer
        steps.done.results.clear()
        self._cleanup.close()
        if index % count == 0:  # Lightning would clear them between forward and backward
            module.optimizer_zero_grad(trainer.current_epoch, index, self.optimizers[0])
        later = self._coming(int(min(count - index % count, trainer.num_training_batches - index)) - 1)
        batches = [args, *((batch, index + 1 + number)[: len(args)] for number, batch in enumerate(later))]
        scaler, position = (
            getattr(self.precision_plugin, "scaler", None),
            Position(trainer.global_step, 0, self._seed()),
        )
        self._host.step(steps.layers, steps, [(own, 1 / count) for own in batches], self.optimizers, scaler, position)
        self._cleanup.enter_context(wrap(module, "optimizer_zero_grad", lambda *_, **__: None))

    def _seed(self) -> int:
        return self.broadcast(torch.initial_seed()) % 2**62

    def backward(self, *args: Any, **kwargs: Any) -> Tensor:
        self._cleanup.close()
        return super().backward(*args, **kwargs)

    def _coming(self, count: int) -> list[object]:
        """The next batches, as `training_step` will get them."""
        module = self._current.module
        fetcher: Any = module.trainer.fit_loop._data_fetcher
        if count and not isinstance(fetcher.iterator, _Lookahead):
            fetcher.iterator = _Lookahead(fetcher.iterator)
        coming = [*fetcher.batches, *fetcher.iterator.peek(count)][:count] if count else []
        batches = (module._on_before_batch_transfer(self.precision_plugin.convert_input(own[0])) for own in coming)
        return list(map(self.batch_to_device, batches))

    # Evaluation

    def _evaluate(self, name: str, args: Args) -> Any:
        steps = self._current
        optimizers = self.optimizers if steps.module.trainer.state.fn == "fit" else []
        scaler = getattr(self.precision_plugin, "scaler", None)
        pipeline = self._host.split(
            steps.layers, Probe(lambda own: steps.run(name, own), steps), args, optimizers, scaler
        )
        if next(steps.module.parameters(recurse=False), None) is None:
            with _precision(steps.module, name):
                return getattr(steps.module, name)(*args)
        waiting, steps.done.results = steps.done.results, []
        pipeline.predict(Microbatches([args]), _Inside(steps, name))  # only a stage can use a weight outside a layer
        output = steps.hand_over()
        steps.done.results = waiting
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("validation_step", args)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("test_step", args)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate("predict_step", args)

    # Checkpoints

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Lightning's own writer would first put the whole file into memory."""
        usual = type(self.checkpoint_io).__name__ == "TorchCheckpointIO" and storage_options is None
        write = functools.partial(super().save_checkpoint, checkpoint, filepath, storage_options)
        if usual and _is_local(filepath) and self.is_global_zero:
            write = functools.partial(_write, checkpoint, Path(filepath).expanduser())
        write()

    def _spilling(self) -> contextlib.AbstractContextManager[None]:
        """Lightning names a checkpoint's file only after it has collected the contents."""
        trainer = self._current.module.trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        near = [Path(folder), *Path(folder).parents] if _is_local(folder) else []
        return spilling_to(next(filter(Path.is_dir, near), None))

    def lightning_module_state_dict(self) -> dict[str, Any]:
        module = self._current.module
        if not shares_in(module):
            return module.state_dict()
        with self._spilling():
            name = "trainer.save_checkpoint()"
            return state_dicts.with_weights_on_main(module, name, "", None, module.state_dict) or {}

    def optimizer_state(self, optimizer: Any) -> dict[str, Tensor]:
        read = functools.partial(super().optimizer_state, optimizer)
        with self._spilling():
            return state_dicts.with_whole_state(getattr(optimizer, "_optimizer", optimizer), False, read)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module, state = self._current.module, checkpoint["state_dict"]
        self._host.once_filled(module, lambda: module.load_state_dict(state, strict=strict))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        pairs = list(zip(self.optimizers, checkpoint["optimizer_states"], strict=False))
        self._host.once_filled(self._current.module, lambda: [own.load_state_dict(state) for own, state in pairs])


def _is_local(path: object) -> bool:
    return "://" not in str(path)


def _write(checkpoint: dict[str, Any], path: Path) -> None:
    """An older file stays whole until the new one is."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with scratch.open("wb") as file:
            torch.save(checkpoint, file)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
