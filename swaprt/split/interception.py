"""Hands layer calls and custom autograd Functions to the stage that this thread is running, if any."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from swaprt import private
from swaprt.hooks.handle import Handle

if TYPE_CHECKING:
    from swaprt.split.replay import Run


class _Current(threading.local):
    run: Run | None = None


current = _Current()


def call_module(module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The interceptor of every module that is a layer."""
    run = current.run
    if run is None or run.inside or id(module) not in run.route.layers:
        return call(*args, **kwargs)
    return run.layer(run.route.layers[id(module)], module, call, args, kwargs)


def call_function(cls: type, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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
