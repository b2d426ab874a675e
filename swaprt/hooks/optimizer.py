"""Hooks around optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.optim import Optimizer

from swaprt.hooks.handle import Handle
from swaprt.support import arguments

StepHook = Callable[[Optimizer], object]


def on_optimizer_step(
    optimizers: Optimizer | Iterable[Optimizer], before: StepHook | None = None, *, after: StepHook | None = None
) -> Handle:
    """Call `before(optimizer)` and `after(optimizer)` around each step of one or several optimizers."""

    def adapt(hook: StepHook) -> Callable[..., None]:
        def call(optimizer: Optimizer, *_: object) -> None:
            hook(optimizer)  # torch would take a result for the step's new arguments

        return call

    arguments.functions(before=before, after=after)
    handle, listed = Handle(), list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in listed:
        arguments.instance("optimizers", optimizer, Optimizer)
    for optimizer in listed:
        if before is not None:
            handle.add(optimizer.register_step_pre_hook(adapt(before)).remove)
        if after is not None:
            handle.add(optimizer.register_step_post_hook(adapt(after)).remove)
    return handle
