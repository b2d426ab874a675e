"""Hands layer calls and custom autograd Functions to the stage that this thread is running, if any."""

from __future__ import annotations

import threading
from typing import Any, Protocol

from torch import nn

from swaprt import private
from swaprt.hooks.handle import Handle
from swaprt.signatures import Args, Function, Kwargs
from swaprt.split.route import Route


class Stage(Protocol):
    """See `replay.Run`."""

    inside: bool
    route: Route

    def layer(self, name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object: ...

    def function(self, key: str, apply: Function, args: Args, kwargs: Kwargs) -> object: ...


class _Current(threading.local):
    run: Stage | None = None


current = _Current()


def call_module(module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
    """The interceptor of every module that is a layer."""
    run = current.run
    if run is None or run.inside or id(module) not in run.route.layers:
        return call(*args, **kwargs)
    return run.layer(run.route.layers[id(module)], module, call, args, kwargs)


def call_function(cls: type, apply: Function, args: Args, kwargs: Kwargs) -> Any:
    """The interceptor of custom autograd Functions."""
    run = current.run
    if run is None or private.is_checkpoint_internal(cls):
        return apply(*args, **kwargs)
    return run.function(cls.__name__, apply, args, kwargs)


_function_users: list[Handle] = []


def intercepting_functions() -> Handle:
    """Route custom Functions through `call_function` for as long as any such handle is held."""

    def release() -> None:
        _function_users.remove(handle)
        if not _function_users:
            private.release_function_apply()

    private.intercept_function_apply(call_function)
    handle = Handle(release)
    _function_users.append(handle)
    return handle
