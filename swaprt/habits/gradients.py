"""The script's own `backward()`, and torch's clipping. Each gets torch's own function first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swaprt.comm.survival import Changes, surviving
from swaprt.driver.open_calls import reaches_a_call
from swaprt.errors import NoGradientError
from swaprt.habits.splits import between_calls, call_on, shares_of
from swaprt.signatures import Function
from swaprt.weights import clipping, journal
from swaprt.weights.shares import parameters_of


def backward(run: Callable[[], object], roots: Sequence[object], wanted: Sequence[object]) -> object:
    splits = between_calls()
    if any(split.calls.stepped for split in splits):
        if all(isinstance(root, Tensor) and not root.requires_grad for root in roots):
            raise NoGradientError(
                "pipe.step has already run backward and added the gradients, so its loss has none. Remove the call "
                "of backward(). To scale the loss, pass pipe.step(batch, scale=...)."
            )
    if wanted or not any(split.calls.open_calls.open for split in splits) or not reaches_a_call(roots):
        return run()
    with splits[0].weights.world.leaving_together("backward()"):
        return run()


def clip_by_norm(
    original: Function,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Parameters outside the split models are the same on all ranks, and count once."""
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not (shares := shares_of(lambda: listed)):
        return original(listed or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    world, limit, order = shares[0].split.weights.world, float(max_norm), float(norm_type)

    def measure() -> tuple[Tensor, list[int]]:
        speakers = {id(s.tensor): min(split.weights.keepers(s)) for split, states in shares for s in states}
        counted = {id(parameter) for parameter in listed if speakers.get(id(parameter), 0) == world.rank}
        with call_on(shares, "clip_grad_norm_()", lambda: f"max_norm={limit!r} and norm_type={order!r} for "):
            return clipping.total_norm(world, listed, counted, order)

    total, positions = surviving("clip_grad_norm_()", Changes.NOTHING, measure)
    dtypes = [listed[position].dtype.to_real() for position in positions]
    total = total.to(functools.reduce(torch.promote_types, dtypes)) if dtypes else total
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm of order {order} is non-finite, and error_if_nonfinite is set.")
    clipping.scale_down(listed, limit, total)
    return total


def clear(original: Function, owner: nn.Module | Optimizer, set_to_none: bool = True) -> object:
    """`zero_grad`, which a buddy may have to repeat."""
    if journal.current is None:
        return original(owner, set_to_none)

    def repeat(weight: Tensor) -> None:
        weight.grad = None if set_to_none or weight.grad is None else weight.grad.zero_()

    weights = owner.parameters() if isinstance(owner, nn.Module) else parameters_of(owner)
    with journal.noting("zero_grad()", weights, repeat):
        return original(owner, set_to_none)
