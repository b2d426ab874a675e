"""transformers' `Trainer`, and any subclass, in a script that runs once.

Any trainer would do as it is, like any other loop. This adds speed. If its loss is a library's own, the workers get the
few attributes which that reads, and each update is one step. Otherwise they are told of the batches that are coming.
"""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import accelerate
import transformers
from torch import Tensor, nn

from swaprt.batching.padding import masks
from swaprt.checkpoint.format import Position
from swaprt.comm.failures import is_out_of_memory
from swaprt.errors import LinkError, OverBudgetError
from swaprt.integrations import updates
from swaprt.integrations.hosting import advise_on_overlap
from swaprt.integrations.one_process import refuse_conflicts
from swaprt.remote import code, packing
from swaprt.remote.choosing import Chooser, say
from swaprt.remote.models import SplitModel
from swaprt.runtime.microbatches import Microbatches
from swaprt.state import captures
from swaprt.support import private
from swaprt.support.tracebacks import is_users

# What a subclass may define without a change to its loss
_BESIDE_THE_LOSS = re.compile(
    r"__.*|create_.*|_?get_.*_(dataloader|sampler)|log|_?save.*|_?load.*|evaluat.*|predict.*|train"
)


@functools.cache
def subclass(cls: type, chooser: Chooser) -> type:
    updates.check_libraries(updates.OVERRIDDEN)
    if issubclass(cls, updates.WholeUpdates):
        return cls
    bases: Any = (_Unchanged, *[cls] * (cls is not transformers.Trainer), updates.Counting)
    members = {"_chooser": chooser, "_own_class": cls, "__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, bases, members)


def _names_in(function: types.CodeType) -> Iterator[str]:
    yield from function.co_names
    for constant in function.co_consts:
        yield from (
            _names_in(constant) if isinstance(constant, types.CodeType) else [constant] * isinstance(constant, str)
        )


@functools.cache
def _read_by_the_loss(cls: type) -> frozenset[str]:
    """All names in `compute_loss`, and in the methods that it names."""
    names = ["compute_loss", "compute_loss_context_manager", "accelerator", "model", "state", "_noted_logs"]
    for name in names:
        members = [vars(base)[name] for base in cls.__mro__ if name in vars(base) and name != "log"]
        found = (own for member in members for f in code.functions_in(member) for own in _names_in(f.__code__))
        names += set(found).difference(names)
    return frozenset(names) - {"optimizer", "lr_scheduler", "train_dataset", "eval_dataset", "callback_handler", "log"}


def _is_installed(cls: type) -> bool:
    return code.has_its_name(cls) and not code.is_users_module(sys.modules[cls.__module__])


@functools.cache
def _has_a_librarys_loss(cls: type) -> bool:
    """The user's own may write to a log, or keep a count, and so must run once for each batch."""
    steps = [base for base in cls.__mro__ if "training_step" in vars(base)]
    if not all(map(updates.is_a_librarys, steps)):  # it may look at the loss or the gradients
        return False
    own = (name for base in cls.__mro__ if not _is_installed(base) for name in vars(base))
    return all(map(_BESIDE_THE_LOSS.fullmatch, own))


def _is_the_scripts(hook: object) -> bool:
    """Such a one must see each batch once, and in order."""
    function = getattr(hook, "__func__", getattr(hook, "func", hook))
    return not isinstance(function, types.FunctionType) or is_users(function.__code__.co_filename)


class _Unchanged(updates.WholeUpdates):
    _chooser: Chooser
    _own_class: type
    _stays_with_the_script = False  # its loss

    def __init__(self, *args: object, **kwargs: object) -> None:
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                refuse_conflicts(given)
        super().__init__(*args, **kwargs)
        self._chooser.trained.add(self.model)

    def _calls_the_model_itself(self: Any) -> bool:
        if (
            self._stays_with_the_script
            or not _has_a_librarys_loss(self._own_class)
            or self.compute_loss_func is not None
        ):
            return True
        names = _read_by_the_loss(self._own_class)
        read = [(name, value) for name, value in vars(self).items() if name in names and value is not self.model]
        if any(
            hasattr(self._own_class, name) and callable(value) for name, value in read
        ):  # a method has been replaced
            return True
        if any(map(_is_the_scripts, private.forward_hooks(self.model.modules()))) or captures.filling_layers(
            self.model.modules()
        ):
            return True
        beside = any(isinstance(own, nn.Module) and name != "model_wrapped" for name, own in read)
        return beside or not self._chooser.may_split(self.model)

    def _expect(self, batches: Sequence[object]) -> None:
        self._chooser.trained.add(self.model)
        if (model := self._chooser.model_with(self.model)) is not None and model.pipeline is not None:
            model.expect(batches)

    def _run_update(self, batches: list[dict[str, Any]], position: Position) -> Tensor:
        model, scaler = self._chooser.model_with(self.model), self.accelerator.scaler
        if (
            first := model is None
            or model.pipeline is None
            or model.function is not self._stage_function
            or not model.is_as_split()
        ):
            model = self._split(batches)
        if model is None:
            return self._run_one_by_one(batches)
        on_the_host = masks.on_the_host(Microbatches(batches), model.split.weights.world.device)
        ending = self.accelerator.gradient_state.end_of_dataloader, self.accelerator.gradient_state.remainder
        model.cargo.send_only(self.state, type(self.state), vars(self.state).keys() - {"log_history"}, {})
        loss = model.everywhere(_step, on_the_host, position, scaler.get_scale() if scaler else 1.0, ending)
        if first and model.pipeline is not None:
            advise_on_overlap(model.pipeline, len(batches), "gradient_accumulation_steps")
        return loss

    def _run_one_by_one(self, batches: list[dict[str, Any]]) -> Tensor:
        total: Any = 0
        for batch in batches:
            loss, scaler = self._stage_function(self.model, batch), self.accelerator.scaler
            (scaler.scale(loss) if scaler else loss).backward()
            total += loss.detach()
        return total

    def _split(self, batches: list[dict[str, Any]]) -> SplitModel | None:
        chooser, cls = self._chooser, next(filter(_is_installed, self._own_class.__mro__))
        chooser.trained.add(self.model)
        options = {
            "padding": masks.Tentative("attention_mask"),
            "replicas": 1 if chooser.options.get("placement") else "auto",
            "reduce": {"loss": "sum"},
            **updates.compile_option(self.args),
        }
        options |= {name: own for name, own in chooser.options.items() if name in options}

        def prepare(model: SplitModel) -> None:
            model.cargo.send_only(self, cls, _read_by_the_loss(self._own_class), {"log": _nothing})
            model.cargo.send_only(self.state, type(self.state), vars(self.state).keys() - {"log_history"}, {})

        example = Microbatches(self._with_the_longest(batches))
        try:
            return chooser.split(self.model, self._stage_function, example, options, prepare)
        except Exception as error:  # the loss may need what only the script has. A model at fault raises again.
            if isinstance(error, LinkError | OverBudgetError) or is_out_of_memory(error):
                raise
            say(f"this trainer's batches run one by one, which is slower. {type(error).__name__}: {error}")
            self._stays_with_the_script = True
            return None


def _step(model: SplitModel, batches: Microbatches, position: Position, scale: float, ending: tuple[bool, int]) -> Any:
    """`ending` is where the loader stands, by which a trainer leaves repeated rows out of its metrics."""
    assert model.pipeline is not None and isinstance(model.function, updates.Loss)
    if not model.split.weights.world.is_main:
        state = model.function.trainer.accelerator.gradient_state
        state.end_of_dataloader, state.remainder = ending
    model.pipeline._driver.position = position
    with model.echoing():
        loss = model.pipeline.step(batches, scale)
        model.bring_attributes()
    return loss


def _nothing(*_: object, **__: object) -> None:
    pass


def _accelerator(precision: str, cpu: bool, ending: tuple[bool, int]) -> object:
    made = accelerate.Accelerator(mixed_precision=precision, cpu=cpu)
    made.gradient_state = types.SimpleNamespace(end_of_dataloader=ending[0], remainder=ending[1], sync_gradients=True)
    return made


def _reduce_accelerator(own: Any) -> tuple[Any, ...]:
    ending = own.gradient_state.end_of_dataloader, own.gradient_state.remainder
    return _accelerator, (own.mixed_precision, own.device.type == "cpu", ending)


packing.substitutes["accelerate", "Accelerator"] = _reduce_accelerator
