"""Changes how an optimizer steps, inside its hooks, so that those and its schedulers still see one step."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable

import torch
from torch.optim import Optimizer

from swaprt.hooks.handle import Handle
from swaprt.support import patches, private
from swaprt.support.signatures import Function

Step = Callable[[], object]
_LINKS = "_swaprt_steps"


class Depth(enum.IntEnum):
    """Each goes around those before it, whichever came first."""

    MASTERS = enum.auto()  # it steps float32 copies
    STREAMING = enum.auto()  # of one parameter at a time
    SHARDING = enum.auto()  # among those whose state this replica keeps
    JOURNAL = enum.auto()  # and the step is noted, to be repeated for a lost worker
    RELAY = enum.auto()  # on all ranks, if only one runs the script


def _step(hooked: Function, bare: Function, optimizer: Optimizer, *args: Step | None, **options: Step | None) -> object:
    links = vars(optimizer).get(_LINKS)
    if not links or hooked is not private.hooked_step(optimizer):  # or a subclass is calling its base's step
        return bare(optimizer, *args, **options)
    is_first = bool(args) and (args[0] is None or callable(args[0]))
    closure = args[0] if is_first else options.pop("closure", None)
    with torch.enable_grad():
        loss = None if closure is None else closure()
    step: Step = functools.partial(
        bare, optimizer, *((None, *args[1:]) if is_first and args[1:] else args[is_first:]), **options
    )
    for _, around in sorted(links, key=lambda link: link[0]):
        step = functools.partial(around, step)
    step()
    return loss


def around_step(optimizer: Optimizer, depth: Depth, around: Callable[[Step], object]) -> Handle:
    links, hooked = vars(optimizer).setdefault(_LINKS, []), private.hooked_step(optimizer)
    links.append((depth, around))

    def remove() -> None:
        links.remove((depth, around))
        if not links:
            del vars(optimizer)[_LINKS]

    step = patches.witnessed("Optimizer.step", functools.partial(_step, hooked))
    install = functools.partial(private.intercept_decorated, hooked, step)
    return Handle(patches.hold("Optimizer.step", install, hooked), remove)
