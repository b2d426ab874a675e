"""What a script does between its calls of a model: backward, clipping, steps and an optimizer's state.

Fetching each gradient would give the right result too. These have every rank do its own part instead.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from swaprt.compat import gradients, splits
from swaprt.errors import SplitError
from swaprt.loading import deferral
from swaprt.own_calls.open_calls import reach_of
from swaprt.remote import crew, handles, models, places, twins, weights
from swaprt.remote.choosing import Chooser
from swaprt.support import patches, private
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights.optimizers import parameters_of, unwrapped

_CLIPPING = "clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"
_postponed: weakref.WeakKeyDictionary[Optimizer, Kwargs] = weakref.WeakKeyDictionary()  # states that wait for a split


def install(chooser: Chooser) -> None:
    patches.detour("the script's backward", private.intercept_backward, _backward)
    for name in _CLIPPING:
        intercept = functools.partial(private.intercept_decorated, getattr(nn.utils, name))
        patches.detour("the script's clipping", intercept, functools.partial(_clip, name), name)
    patches.method("the script's clipping", torch.amp.GradScaler, _unscale, private.UNSCALE, "self optimizer")
    for cls in (nn.Module, Optimizer):
        patches.method("the script's zero_grad", cls, _zero_grad, "zero_grad", "self set_to_none")
    patches.method("the script's optimizers", Optimizer, functools.partial(_made, chooser), "__init__", "self")
    register_optimizer_step_pre_hook(functools.partial(_before_step, chooser))


def _is_relayed(tensors: Callable[[], Iterable[Tensor]]) -> bool:
    return bool(splits.living) and not crew.thread.in_request and bool(places.splits_with(tensors()))


def _backward(run: Callable[[], object], roots: Sequence[object], wanted: Sequence[object]) -> object:
    if crew.thread.in_request or not splits.living:
        return run()
    if places.splits_with(own for own in wanted if isinstance(own, Tensor)) and reach_of(roots).call:
        raise SplitError(weights.ONLY_BACKWARD)
    if any(split.calls.open_step.pending for split in splits.living.values()) and reach_of(roots).guarded:
        crew.get().world.settle()
    result = run()
    weights.send_gradients()
    return result


def on_weights(function: Function, listed: Sequence[Tensor], *args: object) -> Any:
    """Every rank calls `function(weights, *args)`. A worker has empty ones in place of those that are not split."""
    theirs = [weight if id(weight) in handles.references else None for weight in listed]
    with crew.get().request(_with_stand_ins, function, theirs, args):
        return function(listed, *args)


def _with_stand_ins(function: Function, listed: Sequence[Tensor | None], args: Args) -> None:
    function([torch.empty(0) if weight is None else weight for weight in listed], *args)


def listed(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [parameters] if isinstance(parameters, Tensor) else list(parameters)


def _clip(name: str, original: Function, parameters: Any, *args: object, **options: object) -> object:
    own = listed(parameters)
    if not _is_relayed(lambda: own):
        return original(own, *args, **options)
    return on_weights(_clip_together, own, name, args, options)


def _clip_together(parameters: list[Tensor], name: str, args: Args, options: Kwargs) -> object:
    return getattr(nn.utils, name)(parameters, *args, **options)


def _unscale(original: Function, scaler: object, optimizer: Optimizer, *args: object) -> object:
    if not _is_relayed(lambda: parameters_of(optimizer)):
        return original(scaler, optimizer, *args)
    return on_weights(_unscale_together, parameters_of(optimizer), args)


def _unscale_together(parameters: list[Tensor], args: Args) -> object:
    holder = types.SimpleNamespace(param_groups=[{"params": parameters}])
    return getattr(torch.amp.GradScaler, private.UNSCALE)(None, holder, *args)


def _zero_grad(original: Function, owner: nn.Module | Optimizer, set_to_none: bool = True) -> object:
    if crew.thread.in_request or not splits.living:
        return original(owner, set_to_none)
    own = list(owner.parameters()) if isinstance(owner, nn.Module) else parameters_of(owner)
    if not places.splits_with(own):
        return original(owner, set_to_none)
    if set_to_none:
        weights.set_free(own, places.GRADIENT)
    return on_weights(_clear, own, set_to_none)


def _clear(parameters: list[Tensor], set_to_none: bool) -> None:
    def clear(*_: object) -> None:
        for weight in parameters:
            if (gradient := weight.grad) is not None:
                weight.grad = None if set_to_none else gradient.detach().zero_()

    crew.get().world.finish_steps()
    gradients.clear(clear, types.SimpleNamespace(param_groups=[{"params": parameters}]), set_to_none)  # type: ignore[arg-type]


# Optimizers


def _made(chooser: Chooser, original: Function, optimizer: Optimizer, *args: object, **options: object) -> None:
    original(optimizer, *args, **options)
    if not crew.thread.in_request:
        watch(chooser, optimizer)


def watch(chooser: Chooser, optimizer: Optimizer) -> None:
    """A library's own methods need not call torch's."""
    chooser.optimizers[optimizer] = None
    for cls in type(optimizer).__mro__:
        for name, around in (("state_dict", _state_dict), ("load_state_dict", _load_state_dict)):
            if name in vars(cls):
                patches.method("the script's optimizers", cls, functools.partial(around, chooser), name)


def _has_twins(chooser: Chooser, optimizer: Optimizer) -> bool:
    """It gets them now, if it has the weights of a split model. Any state that has waited for that is loaded."""
    own = models.having(parameters_of(optimizer))
    is_twinned = bool(own) and unwrapped(optimizer) is optimizer and twins.may_have_twins(optimizer)
    lacking = [model for model in own if optimizer not in model.optimizers] if is_twinned else []
    for model in lacking if chooser.options.get("master_weights") else ():
        model.options["master_weights"] = True
        model.plan_again([*model.optimizers, optimizer])
    if lacking and not chooser.options.get("master_weights"):
        twins.adopt(optimizer)
        for model in lacking:
            model.optimizers.append(optimizer)
    if (saved := _postponed.pop(optimizer, None)) is not None:
        pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
        saved = saved | {"param_groups": [now | {"params": then["params"]} for now, then in pairs]}
        with crew.passing_through() if not is_twinned else contextlib.nullcontext():
            twins.load(optimizer, saved) if is_twinned else optimizer.load_state_dict(saved)
    return is_twinned


def _before_step(chooser: Chooser, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """A closure may be the first to call the model."""
    if crew.thread.in_request:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    is_new = callable(closure) and not twins.has_twins(optimizer) and twins.may_have_twins(optimizer)
    if is_new:
        with torch.enable_grad():
            loss = closure()  # type: ignore[misc]
    _has_twins(chooser, optimizer)
    twins.arguments = args[2:] if callable(closure) else args[1:], {k: v for k, v in kwargs.items() if k != "closure"}
    return (args[:1], kwargs | {"closure": lambda: loss}) if is_new else None


def _state_dict(chooser: Chooser, original: Function, optimizer: Optimizer, *args: object, **options: object) -> object:
    if crew.thread.in_request:
        return original(optimizer, *args, **options)
    if optimizer in _postponed and not models.having(parameters_of(optimizer)):
        with crew.passing_through():
            return original(optimizer) | {"state": _postponed[optimizer]["state"]}
    return twins.state_dict(optimizer) if _has_twins(chooser, optimizer) else original(optimizer, *args, **options)


def _load_state_dict(
    chooser: Chooser, original: Function, optimizer: Optimizer, saved: Kwargs, *args: object, **options: object
) -> object:
    """Before the split, torch would put all of it on this card, and round any master copies."""
    if crew.thread.in_request or not {"state", "param_groups"} <= saved.keys():
        return original(optimizer, saved, *args, **options)
    _postponed.pop(optimizer, None)
    if _has_twins(chooser, optimizer):
        twins.load(optimizer, saved)
        return None
    waits = chooser.options.get("master_weights") or any(map(deferral.pending_of, parameters_of(optimizer)))
    if waits and saved["state"]:
        _postponed[optimizer], saved = saved, saved | {"state": {}}
    with crew.passing_through() if waits else contextlib.nullcontext():
        return original(optimizer, saved, *args, **options)
