"""Decides which of a script's models to split, since only a call shows what a model is for.

One is split when it is called with gradients, or when it is too large to keep whole. It is the outermost module of
that call, unless that is a wrapper.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt import build
from swaprt.devices import host
from swaprt.driver.probing import Probe, without_caches
from swaprt.errors import TooFewLayersError
from swaprt.job import init
from swaprt.loading import deferral
from swaprt.model import absent
from swaprt.remote import crew, models, sending, twins
from swaprt.remote.models import SplitModel
from swaprt.runtime.microbatches import Microbatches
from swaprt.support import private, tree
from swaprt.support.signatures import Args, BatchFunction, Function, Kwargs
from swaprt.support.sizes import format_bytes
from swaprt.weights.optimizers import unwrapped

WORTH_SPLITTING = 0.1  # of a rank's budget: a smaller model that does not train stays whole
_FOR_ANY_MODEL = "swap_dir", "rebalance"


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def say(text: str) -> None:
    print(f"swaprt: {text}", file=sys.stderr, flush=True)


class _Thread(threading.local):
    in_a_model = False


class Chooser:
    def __init__(self, options: Kwargs, join: Callable[[], bool]) -> None:
        """`options` are `Pipeline`'s. `join` takes the workers, and says whether it has them."""
        self.options, self._join, self.thread = options, join, _Thread()
        self.wrappers = {"torch.nn.parallel"}  # packages whose modules only pass a call on
        self.trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # as a trainer has said
        self.loaded: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # those that may be split later
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self.has_split = False
        self._whole: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # they have too few layers

    def configure(self, options: Kwargs) -> None:
        """For the models that are yet to be split."""
        self.options = options
        vars(self).pop("budget", None)

    @functools.cached_property
    def budget(self) -> int:
        """Of one rank."""
        if given := self.options.get("memory_budget") or (build.preview and build.preview.memory):
            return given
        return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else host.free_bytes()

    def is_large(self, module: nn.Module) -> bool:
        return size_of(module.parameters()) > WORTH_SPLITTING * self.budget

    # A call

    def call(self, original: Function, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """In place of a `Module.__call__` that no other module has made."""
        outermost = self._outermost_eagerly if torch.compiler.is_compiling() else self._outermost
        return outermost(original, module, args, kwargs)

    def _outermost(self, original: Function, module: nn.Module, args: Args, kwargs: Kwargs) -> object:
        inner = module if (compiled := private.compiled_module(module)) is None else compiled
        if (model := self.model_with(inner)) is not None and not model.is_as_split():
            self.make_whole(model)
            model = None
        if model is None and self._passes_on(inner):
            return original(module, *args, **kwargs)
        begins_to_train = model is not None and not getattr(model.function, "trains", True) and self._trains(inner)
        if begins_to_train or (self._wants(inner) if model is None else model.pipeline is None):
            root, arguments = self._root(inner, args, kwargs)
            if model is None or model.module is root:
                model = self._split_for_call(root, arguments, _compile_option(module)) if _has_layers(root) else None
        self.thread.in_a_model = True
        try:
            return original(module if model is None else inner, *args, **kwargs)
        finally:
            self.thread.in_a_model = False

    _outermost_eagerly = private.never_compiled(_outermost)

    def model_with(self, module: nn.Module) -> SplitModel | None:
        return next((model for model in models.living if module in model.modules), None)

    def _passes_on(self, module: nn.Module) -> bool:
        """Whether its children are to be looked at in its place."""
        if type(module).__module__.startswith(tuple(self.wrappers)):
            return True
        known = {*self.trained, *(model.module for model in models.living)} - {module}
        if not known or module in self.trained or known.isdisjoint(inside := set(module.modules())):
            return False
        for model in [own for own in models.living if own.module in inside and not own.is_as_split()]:
            self.make_whole(model)  # as when adapters have been put around it
        return not {*self.trained, *(model.module for model in models.living)}.isdisjoint(inside - {module})

    def _wants(self, module: nn.Module) -> bool:
        weights = list(module.parameters())
        if not weights or not self.may_split(module) or private.transforming() or torch.jit.is_tracing():
            return False
        if private.in_backward() or not all(isinstance(weight, nn.Parameter) for weight in weights):
            return False
        if private.is_fake(weights[0]) or (
            weights[0].is_meta and not self.options.get("weights") and not build.preview
        ):
            return False
        if size_of(weights) > WORTH_SPLITTING * self.budget:
            return build.preview is None or self._trains(module)
        if not self._trains(module):
            return False
        under_way = [
            size_of(model.weights) for model in models.living if model.pipeline and model.split.calls.open_calls.open
        ]
        is_a_head = size_of(weights) < WORTH_SPLITTING * max(under_way, default=0)
        return module in self.trained or not is_a_head

    def _trains(self, module: nn.Module) -> bool:
        """A trainer's loss may call its model without gradients first, and with them only from a backward pass."""
        has_gradients = torch.is_grad_enabled() or (module in self.trained and module.training)
        return has_gradients and any(weight.requires_grad for weight in module.parameters())

    def _root(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[nn.Module, tuple[Args, Kwargs]]:
        """A script may call `model.forward` itself. Then the first call that shows is that of a layer."""
        frame: Any = sys._getframe(1)
        found: tuple[nn.Module, tuple[Args, Kwargs]] = module, (args, kwargs)
        while frame := frame.f_back:
            code = frame.f_code
            owner = frame.f_locals.get(code.co_varnames[0]) if code.co_name == "forward" and code.co_argcount else None
            if isinstance(owner, nn.Module) and owner is not module and module in set(owner.modules()):
                if not self._passes_on(owner):
                    found = owner, _arguments_in(frame)
        return found

    def _split_for_call(self, module: nn.Module, arguments: tuple[Args, Kwargs], options: Kwargs) -> SplitModel | None:
        args, kwargs = tree.map_tensors(Tensor.detach, arguments)
        example = args, without_caches(kwargs)
        probe = Probe(functools.partial(build.call_model, module), trains=self._trains(module))
        return self.split(module, probe, Microbatches([example]), options)

    # Splitting

    def may_split(self, module: nn.Module) -> bool:
        """One that the script keeps on the CPU, beside a GPU, stays there."""
        is_on_the_host = torch.cuda.is_available() and all(weight.is_cpu for weight in module.parameters())
        return module not in self._whole and not is_on_the_host

    def split(
        self,
        module: nn.Module,
        function: BatchFunction,
        example: object,
        more: Kwargs,
        prepare: Callable[[SplitModel], object] | None = None,
    ) -> SplitModel | None:
        """None if it stays whole. A trainer may `prepare` the sending of its `function`."""
        if not self._join():
            self._whole.add(module)
            return None
        model, trains = self.model_with(module), getattr(function, "trains", True)
        if model is not None and (model.module is not module or not model.is_as_split()):
            self.make_whole(model)
            model = None
        for other in models.having(list(module.parameters())) if model is None else ():
            if not set(other.modules) <= set(module.modules()) and other.is_as_split():
                self._whole.add(module)  # it shares weights with a split one, which its own calls then fetch
                return None
            self.make_whole(other)
        models.free_the_unused()
        every = models.optimizers_among(list(dict.fromkeys(map(unwrapped, self.optimizers))), module)
        optimizers = list(filter(twins.may_have_twins, every)) if trains else []
        options = self._options(module, trains, bool(optimizers), model is None) | more
        if model is None:
            vars(module).pop(private.CALL_SLOT, None)
            _announce(module)
            with crew.passing_through():
                with_state = {id(key) for optimizer in every for key, entry in optimizer.state.items() if entry}
            model = sending.send(module, with_state)
        if prepare is not None:
            prepare(model)
        try:
            model.plan(function, example, optimizers, options)
        except Exception as error:
            if any(map(absent.is_away, model.weights)):
                model.wait_for_a_plan()
                raise
            model.forget()
            if (
                not isinstance(error, TooFewLayersError)
                or prepare is not None
                or build.preview
                or self.is_large(module)
            ):
                raise
            say(f"{type(module).__name__} stays whole. {error}")
            self._whole.add(module)
            return None
        self.has_split = True
        return model

    def _options(self, module: nn.Module, trains: bool, has_optimizer: bool, is_new: bool) -> Kwargs:
        may_train = trains or any(weight.requires_grad for weight in module.parameters())
        options = {name: own for name, own in self.options.items() if may_train or name in _FOR_ANY_MODEL}
        if self.has_split and is_new and any(model.optimizers for model in models.living):
            options = {name: own for name, own in options.items() if name not in ("placement", "weights", "redundancy")}
        if not has_optimizer:
            options.pop("master_weights", None)
        if not is_new:
            options.pop("weights", None)
        options.pop("padding", None)
        return options | {"memory_budget": self._budget_for(module)}

    def _budget_for(self, module: nn.Module) -> int | None:
        """What the other models leave, unless that is simply what is free."""
        given = self.options.get("memory_budget") or (build.preview and build.preview.memory)
        own, taken = set(map(id, module.parameters())), 0
        for model in list(models.living):
            if model.module is not module and model.pipeline is not None:
                own.update(map(id, model.weights))
                taken += size_of(state.tensor for state in model.split.weights.local()) * bool(given)
        for other in self.loaded:
            coming = [p for p in other.parameters() if id(p) not in own and (given or deferral.pending_of(p))]
            own.update(map(id, coming))
            later = self.is_large(other) and all(map(deferral.pending_of, coming))  # it will be split too
            taken += size_of(coming) // (init().world_size if later else 1)
        budget = given or crew.get().world.free_bytes()
        return max(budget - taken, budget // 4) if taken else given or None

    def make_whole(self, model: SplitModel) -> None:
        model.make_whole(on_the_host=size_of(model.weights) > WORTH_SPLITTING * self.budget)

    def make_whole_with(self, weight: Tensor) -> None:
        for model in models.having([weight]):
            self.make_whole(model)


def _arguments_in(frame: Any) -> tuple[Args, Kwargs]:
    """Of a method that is running, as they are now."""
    names, rest, named, values = inspect.getargvalues(frame)
    count = frame.f_code.co_argcount if rest and values[rest] else 1
    args = (*(values[name] for name in names[1:count]), *(values[rest] if rest else ()))
    return args, {name: values[name] for name in names[count:] if name in values} | (values[named] if named else {})


def _has_layers(module: nn.Module) -> bool:
    return sum(next(own.parameters(recurse=False), None) is not None for own in module.modules()) > 1


def _compile_option(module: nn.Module) -> Kwargs:
    """A model that is compiled as a whole has its layers compiled instead."""
    with private.uncompiled(module) as backend:
        return {} if backend is None else {"compile": {"backend": private.backend_name(backend)}}


def _announce(module: nn.Module) -> None:
    size, trained = size_of(module.parameters()), size_of(p for p in module.parameters() if p.requires_grad)
    sizes, count = f"{format_bytes(size)}, of which {format_bytes(trained)} can train", init().world_size
    say(f"splitting {type(module).__name__} ({sizes}) over {count} rank{'s' * (count > 1)}.")
