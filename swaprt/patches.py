"""Every change that swaprt makes to another library's classes and functions, with its reason.

A patch is in force for as long as anybody holds it. docs/design.md has the same table for users.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable

from swaprt.signatures import Function

Undo = Callable[[], object]

TABLE = {
    "Optimizer.step": "masters, streaming, sharding and the journal must see each step, by whatever name it is called",
    "Optimizer.load_state_dict": "a rank keeps only its own state, and master copies are not rounded",
    "triton.KernelInterface.__getitem__": "a launch is a site, and is skipped on fake tensors",
    "PreTrainedModel.from_pretrained": "while a pipelined trainer is built, it must not spread a model over all GPUs",
}

_holders = Counter[tuple[str, Hashable]]()
_undo: dict[tuple[str, Hashable], Undo] = {}


def hold(name: str, install: Callable[[], Undo], target: Hashable = None) -> Undo:
    """Have the patch with this `name` in force until the result is called. A name may serve several `target`s."""
    key = name, target
    assert name in TABLE, f"{name} is missing from the table of patches"
    if not _holders[key]:
        _undo[key] = install()
    _holders[key] += 1

    def release() -> None:
        _holders[key] -= 1
        if not _holders[key]:
            del _holders[key]
            _undo.pop(key)()

    return release


def in_force() -> set[str]:
    return {name for name, _ in _undo}


def method(name: str, cls: type, around: Function) -> Undo:
    """Hold the patch that sends the method of `cls` which ends `name` to `around(original, *args, **kwargs)`."""
    attribute = name.rpartition(".")[2]

    def install() -> Undo:
        own = vars(cls)[attribute]
        original = own.__func__ if isinstance(own, classmethod) else own
        patched: Function = functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
        setattr(cls, attribute, patched if original is own else classmethod(patched))
        return lambda: setattr(cls, attribute, own)

    return hold(name, install, cls)
