"""Hooks around every operation that uses a parameter, wherever in the program it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from swaprt.hooks.handle import Handle
from swaprt.hooks.spans import Span
from swaprt.support import arguments, private, tree
from swaprt.support.metadata import METADATA
from swaprt.support.signatures import Args, Function, Kwargs

_VIEWS = frozenset(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real", "imag"))


class ParamOpHook:
    """Override any of these. Each gets the parameters of one operation, and is not itself observed."""

    def pre_forward(self, params: list[nn.Parameter]) -> None:
        """The operation is about to run."""

    def post_forward(self, params: list[nn.Parameter]) -> None:
        """The operation has run."""

    def pre_backward(self, params: list[nn.Parameter]) -> None:
        """Its backward is about to run."""

    def post_backward(self, params: list[nn.Parameter]) -> None:
        """Its backward has run."""


def observe(hooks: Sequence[ParamOpHook], func: Function, operands: list[Tensor], run: Callable[[], object]) -> Any:
    """Fire `hooks` around `run`, which carries out the operation `func`, if that has any parameters."""
    params = list({id(t): t for t in operands if isinstance(t, nn.Parameter)}.values())
    if not params:
        return run()

    def fire(phase: str) -> None:
        with private.no_torch_function():
            for hook in hooks if phase.startswith("pre") else reversed(hooks):
                getattr(hook, phase)(params)

    fire("pre_forward")
    with private.no_torch_function():
        span = Span(operands) if any(map(_follows_backward, hooks)) else None
    try:
        result = run()
        if span is not None:
            with private.no_torch_function():
                outputs = operands[:1] if getattr(func, "__name__", "") == "__setitem__" else tree.tensors(result)
                span.watch(outputs, lambda: fire("pre_backward"), lambda: fire("post_backward"))
    finally:
        fire("post_forward")
    return result


def _follows_backward(hook: ParamOpHook) -> bool:
    phases = "pre_backward", "post_backward"
    return any(getattr(getattr(hook, phase), "__func__", None) is not getattr(ParamOpHook, phase) for phase in phases)


class _Watcher(TorchFunctionMode):
    def __init__(self, hooks: Sequence[ParamOpHook]) -> None:
        self.hooks = hooks
        self.replaced = False

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.replaced or not self.hooks or func in METADATA:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in ("__get__", "__set__") and func not in _VIEWS:
            return func(*args, **kwargs)
        return observe(self.hooks, func, tree.tensors((args, kwargs)), lambda: func(*args, **kwargs))


def use_param_hooks(*hooks: ParamOpHook) -> Handle:
    """Switch `hooks` on in this thread until the `with` ends, in place of any outer ones.

    The backward hooks of an operation that ran meanwhile fire even if backward comes later.
    """
    for hook in hooks:
        arguments.instance("One of the hooks", hook, ParamOpHook)
    outer = [mode for mode in private.function_modes() if isinstance(mode, _Watcher) and not mode.replaced]
    watcher = _Watcher(hooks)

    def leave() -> None:
        private.remove_function_mode(watcher)
        for mode in outer:
            mode.replaced = False

    for mode in outer:
        mode.replaced = True
    private.push_function_mode(watcher)
    return Handle(leave)
