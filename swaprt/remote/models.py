"""One of the script's models, while it is split. Every rank has such an object, and the script's leads the others."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.comm import transactions
from swaprt.compat import splits
from swaprt.errors import SplitError, UsageError
from swaprt.loading import deferral
from swaprt.model import companions
from swaprt.own_calls.open_calls import OpenCall, Seeds
from swaprt.pipeline import Pipeline
from swaprt.remote import caches, cargo, crew, echoes, handles, surroundings, tensors, twins, weights
from swaprt.remote.cargo import Cargo
from swaprt.remote.entries import States
from swaprt.remote.replays import Replay
from swaprt.state.variables import UsersCode, Variables
from swaprt.support import private, progress, tree
from swaprt.support.signatures import Args, BatchFunction, Function, Kwargs
from swaprt.weights import attributes, sharding
from swaprt.weights.optimizers import parameters_of

T = TypeVar("T")
_KEEPER = "_swaprt_model"
Hooks = tuple[list[Function], list[Function]]

living: weakref.WeakSet[SplitModel] = weakref.WeakSet()  # in the script's process. Each is kept by its module.


class _Keeper(list[object]):
    """Keeps something alive for as long as a module is. A copy of the module has none."""

    def __init__(self, thing: object) -> None:
        super().__init__([thing])

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()


class SplitModel:
    def __init__(self, module: nn.Module, own_cargo: Cargo) -> None:
        self.module, self.cargo = module, own_cargo
        self.pipeline: Pipeline | None = None
        self.function: BatchFunction | None = None  # that it is planned for
        self.optimizers: list[Optimizer] = []
        self.modules = set(module.modules())
        self.weights: list[Tensor] = list(module.parameters())
        self.options: Kwargs = {}
        self._example: object = None
        self._trainable = [weight.requires_grad for weight in self.weights]
        self._hooks: dict[int, Hooks] = {}
        self._foreseen: dict[int, tuple[int, Tensor]] = {}  # by id: a place, and a tensor of the coming batches
        self._expected: list[Tensor] = []
        self._tables = private.member_tables(module.modules())
        self._last_structure = self._structure()
        self._has_renewed = False
        self._replays: weakref.WeakKeyDictionary[OpenCall, Replay] = weakref.WeakKeyDictionary()

    @property
    def split(self) -> splits.Split:
        assert self.pipeline is not None
        return splits.living[self.pipeline._driver.number]

    # Requests

    def _send_changes(self) -> None:
        link, weights = crew.get(), self.weights
        if not link.has_workers:
            return
        changes = self.cargo.changes() + surroundings.current.changes()
        with private.no_torch_function():
            trainable = [weight.requires_grad for weight in weights]
        if trainable != self._trainable:
            changes.append(cargo.Change(SplitModel._set_trainable, self, tuple(trainable)))
        if (self._hooks or private.any_gradient_hooks(weights)) and (hooks := self._gradient_hooks()) != self._hooks:
            places = [place for place in {*hooks, *self._hooks} if hooks.get(place) != self._hooks.get(place)]
            changes.append(cargo.Change(SplitModel._set_hooks, self, [(k, hooks.get(k, ([], []))) for k in places]))
        if changes:
            unused = self.cargo.unused()
            data = self.cargo.pack(tuple(map(tuple, changes)), by_value=cargo.patches_in(changes))
            link.note(Cargo.update, self.cargo, data, unused)

    def _gradient_hooks(self) -> dict[int, Hooks]:
        hooks = dict(enumerate(map(private.gradient_hooks, self.weights)))
        return {place: own for place, own in hooks.items() if any(own)}

    def _set_trainable(self, flags: Sequence[bool]) -> None:
        for weight, flag in zip(self.weights, flags, strict=True):
            weight.requires_grad_(flag)

    def _set_hooks(self, changed: Sequence[tuple[int, Hooks]]) -> None:
        for place, (before, after) in changed:
            with private.no_torch_function():
                weight = self.weights[place]
                for table in private.gradient_hook_tables(weight):
                    table.clear()
                for hook in before:
                    weight.register_hook(hook)
                for hook in after:
                    weight.register_post_accumulate_grad_hook(hook)

    @contextlib.contextmanager
    def request(self, function: Function, *args: object) -> Iterator[None]:
        """For one that runs the model's code, which must find all as the script has left it."""
        was_as_split = self._structure() == self._last_structure
        self._send_changes()
        packer = self.cargo.packer()
        packer.special = {key: functools.partial(self._as_foreseen, key) for key in self._foreseen}
        try:
            with crew.get().request(function, self, *args, packer=packer):
                yield
        finally:
            with private.no_torch_function():
                self._trainable = [weight.requires_grad for weight in self.weights]
            self._hooks = self._gradient_hooks() if self._hooks or private.any_gradient_hooks(self.weights) else {}
            self._last_structure = self._structure() if was_as_split else ([], [])
            if not self._has_renewed:
                self.cargo.renew()
            self._has_renewed = False

    def everywhere(self, function: Callable[..., T], *args: object) -> T:
        """Every rank calls `function(self, *args)`."""
        with self.request(function, *args):
            return function(self, *args)

    # The pipeline

    def plan(self, function: BatchFunction, example: object, optimizers: Sequence[Optimizer], options: Kwargs) -> None:
        """For calls like this one. The weights stay where they are until the new plan moves them."""
        link = crew.get()
        for optimizer in optimizers:
            twins.update(optimizer)
        self._send_changes()
        link.note(SplitModel._take_function, self, self.cargo.pack(function) if link.has_workers else b"")
        self.function, self._example, self.optimizers, self.options = function, example, list(optimizers), options
        try:
            self.everywhere(SplitModel._build, next(link.world.pipeline_numbers), example, self.optimizers, options)
        finally:
            if self.pipeline is not None:
                living.add(self)
                self.split.relay, self.split.calls.open_calls.relay = self._call, self._backward
        for optimizer in optimizers:
            States.put_in(optimizer)

    def wait_for_a_plan(self) -> None:
        """Planning has failed, with the weights on their ranks. A script may try again, as with a smaller batch."""
        living.add(self)
        vars(self.module)[_KEEPER] = _Keeper(self)

    def forget(self) -> None:
        living.discard(self)
        vars(self.module).pop(_KEEPER, None)
        attributes.forget(self.modules)
        self.cargo.withdraw()

    def plan_again(self, optimizers: Sequence[Optimizer]) -> None:
        assert self.function is not None
        self.plan(self.function, self._example, optimizers, self.options | {"weights": None})

    def _take_function(self, data: bytes) -> None:
        self.function = self.cargo.unpack(data)

    def _build(self, number: int, example: object, optimizers: list[Optimizer], options: Kwargs) -> None:
        self.close()
        crew.get().world.pipeline_numbers = itertools.count(number)  # a worker may have missed one that failed
        variables = Variables(UsersCode(list(self.module.modules())))
        with torch.inference_mode(False):
            self.pipeline = Pipeline(self.module, self.function, example=example, optimizer=optimizers, **options)
        crew.agreeing("looking for counters", lambda: _refuse_counters(variables.changed_numbers()))

    def close(self) -> None:
        pipeline, self.pipeline = self.pipeline, None
        if pipeline is not None:
            pipeline.close()

    def drop(self) -> None:
        """On a worker, once the script's has been freed."""
        if self.pipeline is not None:
            self.pipeline._release()

    def _structure(self) -> tuple[list[str], list[object]]:
        children = itertools.chain.from_iterable(map(dict.values, self._tables[::3]))
        return list(itertools.chain.from_iterable(self._tables)), list(children)

    def is_as_split(self) -> bool:
        """Whether it still has the same modules and weights, under the same names."""
        if self.pipeline is None:
            return True
        if self._structure() != self._last_structure:
            return False
        try:
            self.split.weights.anatomy.check_unchanged()
        except UsageError:
            return False
        return True

    @progress.doing("collecting the weights")
    def make_whole(self, on_the_host: bool) -> None:
        """In the script's process, until it is next used. The workers forget it."""
        anatomy, device = self.split.weights.anatomy, crew.get().world.device.torch
        slots = [(table, key, table.get(key)) for state in anatomy.parameters for table, key in state.slots]
        slots += [(table, key, None) for state in anatomy.states for table, key in state.slots if key not in table]
        for state, weight in anatomy.weights:
            state.rebind(weight)
        try:
            crew.get().everywhere(SplitModel._gather, self, torch.device("cpu") if on_the_host else device)
        finally:
            for table, key, now in slots:
                table.pop(key, None) if now is None else table.update({key: now})
        self.forget()
        for weight in self.weights if on_the_host and device.type != "cpu" else ():
            if weight.grad is None and not companions.scales(weight):
                deferral.give(weight, deferral.waiting_on_the_host(weight.detach(), device))
            else:
                weight.data = weight.data.to(device)

    def _gather(self, device: torch.device) -> None:
        own, name = self.split.weights, "making the model whole"
        with (
            transactions.uncovered(name),
            own.world.call(name, None, lambda: None),
            own.spilling_to(own.memory.folder()),
        ):
            sharding.make_whole(own, own.shares.optimizers)
            everything = own.everything()
            own.let_go(() if own.world.is_main else own.anatomy.states)
            self.close()
            while everything:
                state, values = everything.popitem()
                own.install(state, values, device if state.is_parameter else own.world.device.torch)

    # Calls

    def _call(self, path: str, args: Args, kwargs: Kwargs) -> object:
        args, kwargs = tree.map_tensors(weights.real, (args, kwargs))
        return self.everywhere(SplitModel._run, path, args, kwargs, handles.reserve(1 + caches.MOST))

    def _run(self, path: str, args: Args, kwargs: Kwargs, handle: int) -> object:
        calls = self.split.calls
        replay = Replay(self.split, path, args, kwargs) if transactions.current and torch.is_grad_enabled() else None

        def on_open(call: OpenCall) -> None:
            caches.number(handle, [call])
            if replay is not None:
                replay.has_run()
                self._replays[call] = replay

        calls.on_cached, calls.open_calls.on_open = functools.partial(caches.number, handle + 1), on_open
        result = calls.module(path, args, kwargs)
        self.bring_attributes()
        return result

    def bring_attributes(self) -> None:
        """In a request, after the model has run."""
        own, name = self.split.weights, "the model's attributes"

        def bring() -> None:
            with self.split.calls.open_step.during_call(), own.world.call(name, None, lambda: None, patient=True):
                echoes.bring_attributes(own)

        if any(own.world.main not in ranks for ranks in own.attributes.holders.values()):
            transactions.surviving(name, transactions.Changes.NOTHING, bring)

    def _backward(self, own: OpenCall, seeds: Seeds) -> list[Tensor | None]:
        """The workers need the gradients only if one of them has the last stage."""
        if self.pipeline is None:
            raise UsageError(f"There can be no backward pass through this call of {own.name}: {own.refusal}.")
        theirs = seeds
        if own not in self._replays and (self.split.calls.open_calls.last_stage(own), 0) in own.graphs.flights:
            theirs = seeds._replace(
                gradients=[None if given is None else given.new_empty(0) for given in seeds.gradients]
            )
        with self.request(SplitModel._resume, own, theirs):
            return self._resume(own, seeds)

    def _resume(self, own: OpenCall, seeds: Seeds) -> list[Tensor | None]:
        def resume() -> list[Tensor | None]:
            replay = self._replays.get(own)
            return self.split.calls.open_calls.resume(replay.run(own) if replay and replay.is_needed else own, seeds)

        with self.echoing():
            return transactions.surviving("backward()", transactions.Changes.GRADIENTS, resume)

    @contextlib.contextmanager
    def echoing(self) -> Iterator[None]:
        """In a request, around a backward pass. What comes back counts as a change of the script's."""
        with echoes.around_backward(self.split.weights, self.cargo):
            yield
        self._has_renewed = not crew.get().world.postponed

    def expect(self, batches: Sequence[object]) -> None:
        """See `Pipeline.expect`, which knows the batches' tensors by their identities."""
        self._foreseen = {}
        crew.get().note(SplitModel._expect, self, batches)
        self._expect(batches)
        self._foreseen = {id(tensor): (place, tensor) for place, tensor in enumerate(self._expected)}

    def _expect(self, batches: Sequence[object]) -> None:
        assert self.pipeline is not None
        self._expected = tree.tensors(list(batches))
        self.pipeline.expect(batches)

    def _as_foreseen(self, identity: int) -> tensors.Reduction:
        place, tensor = self._foreseen[identity]
        return SplitModel._refreshed, (self, place, tensor.detach().requires_grad_(tensor.requires_grad))

    def _refreshed(self, place: int, values: Tensor) -> Tensor:
        self._expected[place].data = values
        return self._expected[place].requires_grad_(values.requires_grad)


def _refuse_counters(names: Sequence[str]) -> None:
    if names:
        raise SplitError(
            f"The model changes the number {names[0]}, of which each worker has its own, since it is no part of the "
            "model. Keep it in an attribute of the module."
        )


def free_the_unused() -> None:
    """A model that the script has dropped lives on in cycles, and in a step that is still open."""
    if crew.current is not None:
        crew.current.world.settle()
        gc.collect()


def having(tensors: Collection[Tensor]) -> list[SplitModel]:
    given = set(map(id, tensors)) if living else set()
    return [model for model in list(living) if model.pipeline and not given.isdisjoint(map(id, model.weights))]


def optimizers_among(candidates: Collection[Optimizer], module: nn.Module) -> list[Optimizer]:
    own = set(map(id, module.parameters()))
    return [optimizer for optimizer in candidates if not own.isdisjoint(map(id, parameters_of(optimizer)))]
