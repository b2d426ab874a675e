"""What a script's functions reach without being given it: the lists that its hooks fill, and its generators."""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from swaprt.state import ledger
from swaprt.state.contents import GENERATORS, Contents
from swaprt.support import private
from swaprt.support.objects import named_by
from swaprt.support.tracebacks import is_users

_ADDING = frozenset(["append", "extend", "insert", "setdefault", "update"])


def captures_of(hooks: Sequence[object]) -> list[object]:
    """The lists and dicts that forward hooks name, and the attributes of simple objects that hooks belong to."""
    found = [thing for hook in hooks for thing in named_by(hook) if isinstance(thing, list | dict)]
    for owner in (getattr(hook, "__self__", hook) for hook in hooks):
        if not ledger.are_leaves([owner]) and (attributes := getattr(owner, "__dict__", None)) is not None:
            if ledger.are_leaves(v for v in attributes.values() if not isinstance(v, list | dict | RemovableHandle)):
                found.append(attributes)
    return list({id(thing): thing for thing in found}.values())


def _users_forwards(modules: Iterable[nn.Module]) -> list[Any]:
    forwards = dict.fromkeys(getattr(cls, "forward", None) for cls in dict.fromkeys(map(type, modules)))
    return [own for own in forwards if hasattr(own, "__code__") and is_users(own.__code__.co_filename)]  # type: ignore[union-attr]


def filling_layers(modules: Iterable[nn.Module]) -> list[Any]:
    """The user's own `forward` methods that may add to a variable of the script's, as a hook would."""
    return [own for own in _users_forwards(modules) if _may_fill(own.__code__) and captures_of([own])]


@functools.cache
def _may_fill(code: types.CodeType) -> bool:
    sets_an_item = any(step.opname == "STORE_SUBSCR" for step in dis.get_instructions(code))
    return sets_an_item or not _ADDING.isdisjoint(code.co_names)


@contextlib.contextmanager
def put_back(modules: Sequence[nn.Module], function: object) -> Iterator[None]:
    """Around a run that is swaprt's own, of which the script must find no trace."""
    own = _users_forwards(modules)
    generators = [thing for code in (function, *own) for thing in named_by(code) if isinstance(thing, GENERATORS)]
    kept = Contents(tensors=False)
    with private.no_torch_function():
        kept.keep((*captures_of([*private.forward_hooks(modules), *filling_layers(modules)]), *generators), depth=1)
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
