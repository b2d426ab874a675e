"""What a script's functions reach without being given it: the lists that its hooks fill, and its generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from swaprt.model import ledger
from swaprt.model.contents import GENERATORS, Contents
from swaprt.support import private
from swaprt.support.objects import named_by
from swaprt.support.tracebacks import is_users


def captures_of(hooks: Sequence[object]) -> list[object]:
    """The lists and dicts that forward hooks name, and the attributes of simple objects that hooks belong to."""
    found = [thing for hook in hooks for thing in named_by(hook) if isinstance(thing, list | dict)]
    for owner in (getattr(hook, "__self__", hook) for hook in hooks):
        if not ledger.are_leaves([owner]) and (attributes := getattr(owner, "__dict__", None)) is not None:
            if ledger.are_leaves(v for v in attributes.values() if not isinstance(v, list | dict | RemovableHandle)):
                found.append(attributes)
    return list({id(thing): thing for thing in found}.values())


@contextlib.contextmanager
def put_back(modules: Sequence[nn.Module], function: object) -> Iterator[None]:
    """Around a run that is swaprt's own, of which the script must find no trace."""
    forwards = {type(module).forward for module in modules if hasattr(type(module), "forward")}
    own = [forward for forward in forwards if hasattr(forward, "__code__") and is_users(forward.__code__.co_filename)]
    generators = [thing for code in (function, *own) for thing in named_by(code) if isinstance(thing, GENERATORS)]
    kept = Contents(tensors=False)
    with private.no_torch_function():
        kept.keep((*captures_of(private.forward_hooks(modules)), *generators), depth=1)
    try:
        yield
    finally:
        kept.restore()


@contextlib.contextmanager
def evened_out(captures: Sequence[object], lengths: Sequence[Sequence[int]]) -> Iterator[None]:
    """Ranks tell each other of an item by its place, so meanwhile each list is as long as any rank's.

    `lengths` has each rank's. They differ once a hook has run in a step, on its layer's rank alone.
    """
    longest = map(max, zip(*lengths, strict=True))
    gaps = [(own, len(own), most) for own, most in zip(captures, longest, strict=True) if isinstance(own, list)]
    for own, length, most in gaps:
        own.extend([None] * (most - length))
    try:
        yield
    finally:
        for own, length, most in gaps:
            if all(item is None for item in own[length:most]):
                del own[length:most]
