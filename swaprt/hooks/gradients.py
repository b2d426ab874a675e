"""Hooks that see and may replace the gradients of a module's inputs and outputs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.errors import UsageError
from swaprt.hooks.calls import intercept
from swaprt.hooks.handle import Handle
from swaprt.hooks.spans import Span
from swaprt.support import private, tree
from swaprt.support.arguments import functions, instance
from swaprt.support.objects import all_tensors, update_tensors
from swaprt.support.signatures import Args, Function, Kwargs

GradientHook = Callable[[nn.Module, Any], object]


class _Tap(torch.autograd.Function):
    """The identity. Its outputs are not views, so in-place operations may follow."""

    @staticmethod
    def forward(ctx: Any, change: Function, copy: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.change = change
        ctx.set_materialize_grads(False)
        return tuple(t.clone() if copy else t.detach() for t in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.change(gradients)


def _tap(value: object, hook: Callable[[Any], object], copy: bool) -> dict[int, tuple[Tensor, Tensor]]:
    """Tap the tensors in `value` that need gradients. Returns (tensor, its stand-in) by the tensor's id."""
    leaves, structure = tree.flatten(value)
    first: dict[int, int] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.requires_grad:
            first.setdefault(id(leaf), position)
    if not first:
        return {}
    slots = [first.get(id(leaf)) for leaf in leaves]
    positions = list(first.values())

    def change(gradients: tuple[Tensor | None, ...]) -> Any:
        given = dict(zip(positions, gradients, strict=True))
        result = hook(tree.unflatten([None if slot is None else given[slot] for slot in slots], structure))
        if result is None:
            return gradients
        replaced = tree.flatten(result)[0]
        if len(replaced) != len(slots):
            raise UsageError("A gradient hook must return None, or gradients in the structure that it got.")
        # A tensor that stands in several places has one gradient: a change in any of them counts.
        pairs = zip(slots, replaced, strict=True)
        return (given | {slot: new for slot, new in pairs if slot is not None and new is not given[slot]}).values()

    tapped = _Tap.apply(change, copy, *(leaves[position] for position in positions))
    return {id(leaves[p]): (leaves[p], new) for p, new in zip(positions, tapped, strict=True)}


def _tap_output(module: nn.Module, output: object, arguments: list[Tensor], hook: Callable[[Any], object]) -> Any:
    with private.no_torch_function():
        given = set(map(private.storage_id, arguments))
        aliased = any(private.storage_id(t) in given for t in tree.tensors(output))
    if taps := _tap(output, hook, copy=aliased):
        return tree.map_tensors(lambda t: taps[id(t)][1] if id(t) in taps else t, output)
    if any(tensor.requires_grad for tensor in all_tensors(output)):
        warnings.warn(
            f"This {type(module).__name__} returns its tensors inside an object, so its `outputs` hook cannot fire. "
            "Return them in a tuple, dict or dataclass, or hook the layer that makes them.",
            stacklevel=2,
        )
    return output


def on_gradients(
    module: nn.Module, *, outputs: GradientHook | None = None, inputs: GradientHook | None = None
) -> Handle:
    """Call `outputs(module, gradients)` and `inputs(module, (args, kwargs))` during backward.

    Gradients come in the structure of the module's output or arguments, with None wherever there is
    no gradient. A hook may return replacements in the same structure.
    """
    instance("module", module, nn.Module)
    functions(outputs=outputs, inputs=inputs)
    handle = Handle()

    def around(module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)

        def guarded(hook: GradientHook) -> Callable[[Any], object]:
            return lambda gradients: hook(module, gradients) if handle.active else None

        taps = _tap((args, kwargs), guarded(inputs), copy=True) if inputs else {}
        versions = [private.version(copy) for _, copy in taps.values()]
        stand_ins = {key: copy for key, (_, copy) in taps.items()}
        originals = {id(copy): original for original, copy in taps.values()}
        # The module gets the caller's own lists and dicts, since it may change them.
        given = update_tensors(lambda t: stand_ins.get(id(t), t), (args, kwargs)) if taps else (args, kwargs)
        leaves, structure = tree.flatten(given)
        span = Span(())
        try:
            output = call(*given[0], **given[1])
        finally:
            if taps:
                update_tensors(lambda t: originals.get(id(t), t), given)
        for (original, copy), before in zip(taps.values(), versions, strict=True):
            if private.version(copy) != before:  # the caller must see what the module wrote in place
                original.copy_(copy)
        if outputs:
            output = _tap_output(module, output, tree.tensors(leaves), guarded(outputs))
        if inputs and not taps:  # no input needs a gradient, so the hook runs when backward leaves the module
            nothing = tree.unflatten([None] * len(leaves), structure)
            span.watch(all_tensors(output), lambda: None, lambda: guarded(inputs)(nothing))
        return output

    handle.add(intercept(module, around).remove)
    return handle
