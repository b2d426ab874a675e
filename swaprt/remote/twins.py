"""Each worker steps a twin of the script's optimizer on its own weights, with the script's current hyperparameters.

An optimizer that looks at all weights together, such as L-BFGS, has no twin. It runs in the script's process, which
fetches each weight for it.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.compat import splits, state_dicts
from swaprt.devices.device import open_device
from swaprt.hooks.steps import Depth, Step, around_step
from swaprt.profiler.optimizers import needs_closure, study
from swaprt.remote import code, crew, handles, places
from swaprt.remote.entries import States
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.support.tracebacks import is_users
from swaprt.weights.optimizers import parameters_of, wrapped_by

Groups = Sequence[tuple[Mapping[str, Any], Sequence[Tensor | None] | None]]  # settings, and any new list of weights

_members: weakref.WeakKeyDictionary[Optimizer, list[list[object]]] = (
    weakref.WeakKeyDictionary()
)  # as the twins have them
_separable: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
arguments: tuple[Args, Kwargs] = (), {}  # of the step that is under way, without its closure


def has_twins(optimizer: Optimizer) -> bool:
    return optimizer in _members


def may_have_twins(optimizer: Optimizer) -> bool:
    if optimizer not in _separable:
        device, is_torchs = open_device(torch.device("cpu")), type(optimizer).__module__.startswith("torch.optim.")
        with crew.passing_through():
            alone = not needs_closure(optimizer) and not wrapped_by(optimizer)
            _separable[optimizer] = alone and (is_torchs or study(optimizer, device, False).separable is not False)
    return _separable[optimizer]


def update(optimizer: Optimizer) -> None:
    """Before the next request, the workers make its twins, or bring them up to date."""
    members = [[handles.references.get(id(weight)) for weight in group["params"]] for group in optimizer.param_groups]
    groups = [
        (
            {key: value for key, value in group.items() if key != "params"},
            None
            if members == _members.get(optimizer)
            else [w if id(w) in handles.references else None for w in group["params"]],
        )
        for group in optimizer.param_groups
    ]
    attributes = private.optimizer_attributes(optimizer)
    if optimizer in _members:
        simple = {name: value for name, value in attributes.items() if tree.is_plain(value) or type(value) is Tensor}
        crew.get().note(_set, optimizer, groups, simple, list(attributes))
    else:
        number = handles.give(optimizer, handles.reserve())
        crew.get().note(_make, number, type(optimizer), len(groups), attributes["defaults"])
        crew.get().note(_set, optimizer, groups, attributes, list(attributes))
        around_step(optimizer, Depth.RELAY, functools.partial(_step, weakref.ref(optimizer)))
    _members[optimizer] = list(map(list, members))


def _make(number: int, cls: type[Optimizer], groups: int, defaults: Kwargs) -> None:
    handles.keep(number, twin := object.__new__(cls))
    Optimizer.__init__(twin, [{"params": []} for _ in range(groups)], defaults)


def _set(twin: Optimizer, groups: Groups, attributes: Kwargs, present: Collection[str]) -> None:
    """A weight that is no split model's has an empty one in its place, so that the others keep their numbers."""
    twin.param_groups[len(groups) :] = []
    twin.param_groups += [{"params": []} for _ in groups[len(twin.param_groups) :]]
    for group, (settings, weights) in zip(twin.param_groups, groups, strict=True):
        group.update(settings)
        if weights is not None:
            group["params"] = [nn.Parameter(torch.empty(0)) if own is None else own for own in weights]
    for name in private.optimizer_attributes(twin).keys() - set(present):
        del vars(twin)[name]
    vars(twin).update(attributes)


def adopt(optimizer: Optimizer) -> None:
    """One that was made after its model was split. It may have started its state in the script's process."""
    update(optimizer)
    with crew.passing_through():
        started = _plain_state_dict(optimizer) if any(optimizer.state.values()) else None
        optimizer.state.clear()
    crew.get().everywhere(_adopt, optimizer)
    States.put_in(optimizer)
    if started is not None:
        load(optimizer, started)


def _plain_state_dict(optimizer: Optimizer) -> Kwargs:
    numbers = {id(weight): number for number, weight in enumerate(parameters_of(optimizer))}
    groups = [
        group | {"params": [numbers[id(weight)] for weight in group["params"]]} for group in optimizer.param_groups
    ]
    return {
        "state": {numbers.get(id(key), key): entry for key, entry in dict.items(optimizer.state)},
        "param_groups": groups,
    }


def _adopt(optimizer: Optimizer) -> None:
    crew.agreeing("making an optimizer", lambda: [split.adopt(optimizer) for _, split in sorted(splits.living.items())])


def _step(reference: weakref.ref[Optimizer], step: Step) -> None:
    optimizer = reference()
    assert optimizer is not None
    if crew.thread.in_request or not places.splits_with(parameters_of(optimizer)):
        step()
        return
    if type(optimizer.state) is not States or optimizer.state.was_cleared:  # the script has started it afresh
        load(optimizer, _plain_state_dict(optimizer))
    update(optimizer)
    with crew.get().request(_step_twin, optimizer, *arguments, _users_methods(type(optimizer))):
        crew.get().world.finish_steps()
        crew.agreeing("optimizer.step()", step)


def _users_methods(cls: type) -> list[Function]:
    """To send them is to send the variables that they name."""
    functions = (
        own for base in cls.__mro__[:-2] for member in vars(base).values() for own in code.functions_in(member)
    )
    return [own for own in functions if is_users(own.__code__.co_filename)]


def _step_twin(twin: Optimizer, args: Args, kwargs: Kwargs, _: object) -> None:
    crew.get().world.finish_steps()
    crew.agreeing("optimizer.step()", lambda: twin.step(*args, **kwargs))


def state_dict(optimizer: Optimizer) -> Any:
    """With the state of all weights. Much of it may lie in files."""
    update(optimizer)
    return crew.get().everywhere(_collect, optimizer)


def _collect(optimizer: Optimizer) -> Any:
    weights = places.splits_with(parameters_of(optimizer))[0].weights

    def read() -> object:
        with weights.world.alone():
            return optimizer.state_dict() if weights.world.is_main else None

    with splits.spilling_to(weights.memory.folder()):
        return state_dicts.with_whole_state(optimizer, False, read)


def load(optimizer: Optimizer, saved: Kwargs) -> None:
    update(optimizer)
    with crew.get().request(_load, optimizer, {"state": {}, "param_groups": saved["param_groups"]}):
        _load(optimizer, saved)
    States.put_in(optimizer)


def _load(optimizer: Optimizer, saved: Kwargs) -> None:
    world, entries = crew.get().world, dict(saved["state"])
    listed = [number for group in saved["param_groups"] for number in group["params"]]
    numbers = dict(zip(map(id, parameters_of(optimizer)), listed, strict=False))

    def hand_over() -> None:
        for split in places.splits_with(parameters_of(optimizer)):
            weights = split.weights
            routes = {
                s: (world.main, sorted(weights.keepers(s) - {world.main}))
                for s in weights.anatomy.states_among(numbers)
            }
            with weights.spilling_to(weights.memory.folder()):
                arrived = weights.send(routes, lambda state: entries.get(numbers[id(state.tensor)]))
            entries.update({numbers[id(state.tensor)]: own for state, own in arrived.items() if own is not None})

    crew.together("optimizer.load_state_dict()", hand_over)
    optimizer.state = defaultdict(dict, dict.items(optimizer.state))
    optimizer.load_state_dict({**saved, "state": entries})
