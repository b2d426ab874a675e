"""Hooks on the four edges of a module's forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from swaprt.hooks.calls import intercept
from swaprt.hooks.handle import Handle
from swaprt.hooks.spans import Span
from swaprt.support import arguments, private, tree
from swaprt.support.objects import all_tensors
from swaprt.support.signatures import Args, Function, Kwargs

PhaseHook = Callable[[nn.Module, int], object]


class PhaseHandle(Handle):
    index = 0

    def reset(self) -> None:
        """Number the next pass 0. Passes under way keep their numbers."""
        self.index = 0


def on_phases(
    module: nn.Module,
    *,
    forward_begin: PhaseHook | None = None,
    forward_end: PhaseHook | None = None,
    backward_begin: PhaseHook | None = None,
    backward_end: PhaseHook | None = None,
) -> PhaseHandle:
    """Call each hook as `hook(module, index)`. A backward pass has the index of its own forward pass."""
    arguments.instance("module", module, nn.Module)
    arguments.functions(forward_begin=forward_begin, forward_end=forward_end)
    arguments.functions(backward_begin=backward_begin, backward_end=backward_end)
    handle = PhaseHandle()

    def around(module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        index = handle.index
        handle.index += 1

        def fire(hook: PhaseHook | None) -> None:
            if hook is not None and handle.active:
                hook(module, index)

        fire(forward_begin)
        with private.no_torch_function():
            span = Span(tree.tensors((args, kwargs)))
        try:
            output = call(*args, **kwargs)
            if backward_begin or backward_end:
                with private.no_torch_function():
                    span.watch(all_tensors(output), lambda: fire(backward_begin), lambda: fire(backward_end))
        finally:  # a checkpoint ends its recomputation by raising
            fire(forward_end)
        return output

    handle.add(intercept(module, around).remove)
    return handle
