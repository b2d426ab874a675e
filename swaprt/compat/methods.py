"""Methods of the model: converting it, generating with it, and a library's ways of merging and saving it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

from swaprt.comm.transactions import Changes, surviving
from swaprt.compat.plain_trainers import refuse_plain_trainers
from swaprt.compat.splits import Split, each_alone, shares_in, spilling_to
from swaprt.compat.state_dicts import with_weights_on_main
from swaprt.errors import UsageError
from swaprt.hooks.handle import Handle
from swaprt.loading.conventions import Saver
from swaprt.model import absent
from swaprt.state.snapshot import ABSENT
from swaprt.support.signatures import Function


def convert(
    original: Function, module: nn.Module, change: Callable[[Tensor], Tensor], *args: object, **kwargs: object
) -> object:
    """`module.to(...)` and the like, which may not do anything."""
    if not (shares := shares_in(module)):
        return original(module, change, *args, **kwargs)
    refuse_plain_trainers()
    for split, states in shares:
        device = split.weights.world.device.torch
        for dtype, axes in {(state.tensor.dtype, state.tensor.dim()) for state in states}:
            probe = torch.empty((1,) * axes, dtype=dtype, device=device)
            if ((changed := change(probe)).dtype, changed.device) != (dtype, probe.device):
                raise UsageError(
                    f"This would turn a split model's {dtype} on {device} into {changed.dtype} on {changed.device}. "
                    "Convert it before you build the Pipeline, and leave the devices to swaprt."
                )
    placed = {id(inner) for share in shares for inner in share.split.weights.anatomy.modules}
    if id(module) not in placed:  # it holds a split model, and more
        return original(module, change, *args, **kwargs)
    return module


def wrap(owner: object, name: str, around: Function) -> Handle:
    """Send one object's method to `around(method, *args, **kwargs)`."""
    slots, method = vars(owner), getattr(owner, name)
    previous = slots.get(name, ABSENT)
    slots[name] = functools.update_wrapper(functools.partial(around, method), method)
    return Handle(lambda: slots.pop(name, None) if previous is ABSENT else slots.update({name: previous}))


def generate(split: Split, method: Function, *args: object, **kwargs: object) -> object:
    """Every rank runs the model's own loop."""
    world = split.weights.world
    if world.in_call:
        return method(*args, **kwargs)

    def loop() -> object:
        with world.call("model.generate()", None, lambda: None, split.number):
            pass  # the loop's own calls follow
        with world.leaving_together("model.generate()"):
            return method(*args, **kwargs)

    return surviving("model.generate()", Changes.LAYERS, loop)


def merge(module: nn.Module, method: Function, *args: object, **kwargs: object) -> object:
    """It would stop at the first layer that is on another rank, and leave the model half merged."""
    if shares_in(module):
        raise UsageError(
            "A split model's adapters cannot be merged in place. Call pipe.export(folder, merge=True) on every rank, "
            "where a trainer's pipe is trainer.pipeline. from_pretrained opens that folder."
        )
    return method(*args, **kwargs)


def save(module: nn.Module, saver: Saver, method: Function, *args: object, **kwargs: object) -> object:
    """If the script brings its own weights, this is no matter for the other ranks."""
    if kwargs.get("state_dict") is not None or not shares_in(module):
        with each_alone(), absent.in_state_dicts():  # a library may still list the keys of some modules
            return method(*args, **kwargs)
    folder = args[0] if args else kwargs.get(saver.folder)
    note = f"{os.fspath(folder)!r} for " if isinstance(folder, str | os.PathLike) else ""

    write = functools.partial(method, *args, **kwargs)
    with spilling_to(folder):
        return with_weights_on_main(module, f"model.{saver.method}()", note, saver.needed(), write)
