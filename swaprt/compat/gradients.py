"""The script's own `backward()`, and all that takes norms of gradients, clips or unscales them.

Each function gets the library's own first.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.comm import transactions
from swaprt.comm.transactions import Changes, surviving
from swaprt.compat.splits import Share, between_calls, call_on, each_alone, shares_of
from swaprt.errors import NoGradientError
from swaprt.own_calls.open_calls import reach_of
from swaprt.support import private, tree
from swaprt.support.signatures import Function
from swaprt.swap.slots import GradientSlot, Proxy
from swaprt.weights import clipping, edits
from swaprt.weights.optimizers import parameters_of


def backward(run: Callable[[], object], roots: Sequence[object], wanted: Sequence[object]) -> object:
    splits = [split for split in between_calls() if split.weights.world.relay is None]
    if any(split.calls.core.stepped for split in splits):
        if all(isinstance(root, Tensor) and not root.requires_grad for root in roots):
            raise NoGradientError(
                "pipe.step has already run backward and added the gradients, so its loss has none. Remove the call "
                "of backward(). To scale the loss, pass pipe.step(batch, scale=...)."
            )
    if wanted or not any(split.calls.open_calls.open or split.calls.open_step.pending for split in splits):
        return run()
    world, reach = splits[0].weights.world, reach_of(roots)
    if reach.guarded:
        world.settle()
    if not reach.call:
        return run()
    with transactions.uncovered("backward()"), world.leaving_together("backward()", lambda: world.postponed):
        result = run()
    surviving("backward()", Changes.NOTHING, lambda: None)  # so that any mirrors have the gradients
    return result


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _norms(
    shares: list[Share], name: str, tensors: list[Tensor], order: float, note: str = ""
) -> tuple[Tensor, list[int]]:
    """Of the gradients. Parameters outside the split models are the same on all ranks, and count once."""
    world = shares[0].split.weights.world

    def measure() -> tuple[Tensor, list[int]]:
        speakers = dict.fromkeys(map(id, tensors), world.main)
        for split, _ in shares:
            speakers |= split.weights.census.speakers
        counted = {identity for identity, rank in speakers.items() if rank == world.rank}
        with call_on(shares, name, lambda: f"{note}norm_type={order!r} for "):
            return clipping.norms(world, tensors, counted, order)

    return surviving(name, Changes.NOTHING, measure)


def _total(each: Tensor, order: float, dtypes: Collection[torch.dtype], error_if_nonfinite: bool) -> Tensor:
    total = clipping.total(each, order).to(functools.reduce(torch.promote_types, dtypes or [torch.float32]).to_real())
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm of order {order} is non-finite, and error_if_nonfinite is set.")
    return total


def clip_by_norm(
    original: Function,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed, limit, order = _listed(parameters), float(max_norm), float(norm_type)
    if not (shares := shares_of(lambda: listed)):
        with each_alone():
            return original(listed or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    each, positions = _norms(shares, "clip_grad_norm_()", listed, order, f"max_norm={limit!r} and ")
    total = _total(each, order, private.gradient_dtypes(map(listed.__getitem__, positions)), error_if_nonfinite)
    clipping.scale_down(listed, limit, total)
    return total


def total_norm(
    original: Function,
    tensors: Tensor | Iterable[Tensor | None],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Each rank lists the gradients that it has, and one that has none cannot tell whose were meant."""
    listed, order = [tensor for tensor in _listed(cast(Tensor, tensors)) if tensor is not None], float(norm_type)
    splits = [split for split in between_calls() if split.spread(split.weights.anatomy.parameters)]
    speakers: dict[int, int] = {}
    with private.no_torch_function():
        for split in splits:
            for state, weight in split.weights.anatomy.weights:
                own = [weight] if weight.grad is None else [weight, weight.grad]
                speakers |= dict.fromkeys(map(id, own), min(split.weights.keepers(state)))
    owners = [id(t.slot.parameter) if type(t) is Proxy and isinstance(t.slot, GradientSlot) else id(t) for t in listed]
    if not splits or (listed and speakers.keys().isdisjoint(owners)):
        return original(listed, norm_type, error_if_nonfinite, foreach, *[dtype] * (dtype is not None))
    world = splits[0].weights.world
    counted = {id(tensor) for tensor, owner in zip(listed, owners, strict=True) if speakers.get(owner, 0) == world.rank}

    def measure() -> tuple[Tensor, list[torch.dtype]]:
        with world.call("get_total_norm()", list[str], lambda: [tree.dtype_name(t.dtype) for t in listed]) as names:
            each, _ = clipping.norms(world, listed, counted, order, gradients=False, dtype=dtype)
        return each, [tree.DTYPES[name] for own in names for name in own]

    each, dtypes = surviving("get_total_norm()", Changes.NOTHING, measure)
    return _total(each, order, dtypes if dtype is None else [dtype], error_if_nonfinite)


def clip_for_accelerate(
    original: Function, accelerator: Any, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    """It would ask for the norm only on the ranks that have gradients."""
    listed = _listed(parameters)
    if not (shares := shares_of(lambda: listed)):
        with each_alone():
            return original(accelerator, listed, max_norm, norm_type)
    accelerator.unscale_gradients()
    order = float(norm_type)
    each, positions = _norms(shares, "accelerator.clip_grad_norm_()", listed, order, f"max_norm={max_norm!r} and ")
    total = _total(each, order, private.gradient_dtypes(map(listed.__getitem__, positions)), False)
    if max_norm != math.inf:
        clipping.scale_down(listed, float(max_norm), total)
    return total


def _announce_a_change(settle: bool = False) -> None:
    for split in between_calls():
        if settle:
            split.weights.world.settle()
        split.on_new_gradients()


def clip_with_norm(
    _: Function, parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    _announce_a_change(settle=True)
    clipping.scale_down(_listed(parameters), float(max_norm), total_norm)


def clip_by_value(
    original: Function, parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    _announce_a_change(settle=True)
    clipping.in_turns("clipping", _listed(parameters), lambda share: original(share, clip_value, foreach))


def norms_by_name(original: Function, module: nn.Module, norm_type: float | str, group_separator: str = "/") -> object:
    """Lightning's `grad_norm`."""
    named, order = dict(module.named_parameters()), float(norm_type)
    if order <= 0 or not (shares := shares_of(named.values)):
        return original(module, norm_type, group_separator)
    each, positions = _norms(shares, "grad_norm()", list(named.values()), order)
    names, prefix = list(named), f"grad_{order}_norm"
    found = {
        f"{prefix}{group_separator}{names[place]}": norm for place, norm in zip(positions, each.float(), strict=True)
    }
    return found | ({f"{prefix}_total": clipping.total(each, order).float().cpu()} if found else {})


def unscale(
    original: Function, scaler: object, optimizer: Optimizer, inverse: Tensor, found: Tensor, allow_fp16: bool
) -> object:
    """A GradScaler's search for an overflow."""
    parameters, flags = parameters_of(optimizer), [found]
    if not (splits := [split for split in between_calls() if split.weights.optimizers.holds_weights(optimizer)]):
        return original(scaler, optimizer, inverse, found, allow_fp16)
    world, name = splits[0].weights.world, "the GradScaler's check for overflow"
    world.settle()

    def unscale_share(share: Sequence[Tensor]) -> None:
        own = original(scaler, types.SimpleNamespace(param_groups=[{"params": share}]), inverse, found, allow_fp16)
        flags.extend(flag.to(found.device) for flag in own.values())

    def anywhere() -> Tensor:
        with world.call(name, None, lambda: None):
            here = torch.stack([flag.reshape(()) for flag in flags]).max().double().reshape(1)
            return torch.cat(world.exchange_numbers("checking for overflow", None, None, here)[1]).max()

    clipping.in_turns("unscaling", parameters, unscale_share)
    return {found.device: surviving(name, Changes.NOTHING, anywhere).to(found)}


def clear(original: Function, owner: nn.Module | Optimizer, set_to_none: bool = True) -> object:
    """`zero_grad`, which a buddy may have to repeat."""
    _announce_a_change()
    if edits.listener is None:
        return original(owner, set_to_none)

    def repeat(weight: Tensor) -> None:
        weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()

    weights = owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner)
    with edits.noting("zero_grad()", weights, repeat):
        return original(owner, set_to_none)
