"""Hands layer calls, custom autograd Functions and transforms to the stage that this thread is running, if any."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from swaprt.hooks.handle import Handle
from swaprt.split.route import Route
from swaprt.state.snapshot import Key
from swaprt.support import patches, private
from swaprt.support.signatures import Args, Function, Kwargs


class Stage(Protocol):
    """See `replay.Run`."""

    inside: bool
    route: Route
    count: int
    on_function: Callable[[object], None] | None

    def tie(self, first: int, why: str) -> None: ...

    def access(self, key: Key, use: int) -> None: ...

    def region(self) -> contextlib.AbstractContextManager[object]: ...

    def layer(self, name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object: ...

    def function(self, key: str, apply: Function, args: Args, kwargs: Kwargs) -> object: ...


class _Current(threading.local):
    run: Stage | None = None
    keeping = False  # the script's checkpointed regions run as plain code, since the plan decides what is recomputed


current = _Current()


def call_module(module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
    """The interceptor of every module that is a layer."""
    run = current.run
    if run is None or run.inside or (identity := id(module)) not in run.route.layers:
        return call(*args, **kwargs)
    return run.layer(run.route.layers[identity], module, call, args, kwargs)


def _kept_region() -> contextlib.AbstractContextManager[object] | None:
    """A context for a checkpointed region that is to run as plain code. One inside a true checkpoint is not."""
    if not current.keeping or not torch.is_grad_enabled() or private.checkpoint_region() is not None:
        return None
    return contextlib.nullcontext() if current.run is None else current.run.region()


def call_function(cls: type, apply: Function, args: Args, kwargs: Kwargs) -> Any:
    """The interceptor of custom autograd Functions."""
    run = current.run
    if cls is CheckpointFunction and args[1] and any(isinstance(a, Tensor) and a.requires_grad for a in args[2:]):
        if (region := _kept_region()) is not None:  # without such an input, its weights would get no gradients
            with region:
                return args[0](*args[2:])
    if run is None or private.is_checkpoint_internal(cls):
        return apply(*args, **kwargs)
    result = run.function(cls.__name__, apply, args, kwargs)
    if run.on_function is not None:
        run.on_function(result)
    return result


def call_transform(name: str, apply: Function, args: Args, kwargs: Kwargs) -> Any:
    """A transform is one site, like a custom Function. The function that `vjp` returns is a second one."""
    if torch.compiler.is_compiling():
        return apply(*args, **kwargs)
    pullbacks, run = [], current.run

    def whole(*args: object, **kwargs: object) -> object:
        # These two refuse to run under the hooks by which swaprt meters and swaps.
        with private.no_saved_tensor_hooks() if name in ("grad", "vjp") else contextlib.nullcontext():
            result = apply(*args, **kwargs)
        if name != "vjp" or run is None:
            return result
        pullbacks.append(result[1])
        return result[:1] + result[2:]

    if run is None:
        return whole(*args, **kwargs)
    result: Any = run.function(name, whole, args, kwargs)
    if name != "vjp":
        return result
    first = run.count

    def pull_back(*args: object, **kwargs: object) -> object:
        run.tie(first, "the function that torch.func.vjp returns differentiates through it")
        return run.function("pullback", lambda *a, **k: pullbacks[0](*a, **k), args, kwargs)

    return result[0], pull_back, *result[1:]


def report_access(key: Key, use: int) -> None:
    if (run := current.run) is not None:
        run.access(key, use)


def _set_unless_idle(original: Function, target: Tensor, source: Tensor) -> None:
    """To register a parametrization, as some layers do in every call, sets the weight to itself. That is no update."""
    if target is not source:
        original(target, source)


def intercepting_functions() -> Handle:
    """Intercept custom Functions, transforms and checkpoints for as long as any such handle is held."""
    parametrize = "torch.nn.utils.parametrize", nn.utils.parametrize
    return Handle(
        patches.detour("torch.autograd.Function.apply", private.intercept_function_apply, call_function),
        patches.detour("torch.func transforms", private.intercept_transforms, call_transform),
        patches.detour("torch.utils.checkpoint", private.intercept_checkpoints, _kept_region),
        patches.method(*parametrize, _set_unless_idle, private.SET_PARAMETRIZED, takes="dest src"),
    )
