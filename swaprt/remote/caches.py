"""A cache that a call has filled stays on the ranks whose layers have filled it, and the script has shadows of it.

Each such tensor has a handle. The workers repeat what the script does to a shadow, as when it reorders its beams.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from swaprt.remote import crew, handles
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs

MOST = 1 << 16  # tensors that one call caches


def number(first: int, cached: Sequence[object]) -> None:
    """Every rank calls this, with the same `first` of `MOST` numbers."""
    in_the_script = crew.get().world.is_main
    for handle, tensor in enumerate(cached, first):
        if not in_the_script:
            handles.keep(handle, tensor)
        elif id(tensor) in handles.references:
            handles.released.append(handle)
        else:
            handles.give(tensor, handle)


def on_operation(operator: private.Operator, args: Args, kwargs: Kwargs, result: object) -> None:
    if not crew.thread.in_request:
        made = tree.tensors(result)
        first = handles.reserve(len(made))
        crew.get().note(_repeat, torch.is_inference_mode_enabled(), operator, args, kwargs, first, len(made))
        number(first, made)


def _repeat(inference: bool, operator: private.Operator, args: Args, kwargs: Kwargs, first: int, count: int) -> None:
    with torch.inference_mode(inference), torch.no_grad():
        number(first, tree.tensors(operator(*args, **kwargs))[:count])
