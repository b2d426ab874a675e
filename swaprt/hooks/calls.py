"""Interception of a module's `__call__`: the one mechanism under replay, profiling and the public hooks.

It wraps the call as a whole, torch's own hooks included, and leaves the module's class alone.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from swaprt.hooks.handle import Handle
from swaprt.support import private
from swaprt.support.signatures import Function

Around = Callable[[nn.Module, Function, tuple[Any, ...], dict[str, Any]], Any]

CHAIN = "_swaprt_hooks"


class _Chain:
    """The interceptors of one module. The runtime's stay outside the user's, to skip them with the layer."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.compiled = vars(module).get(private.CALL_SLOT)
        self.runtime: list[Around] = []
        self.user: list[Around] = []

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if not self.user and len(self.runtime) == 1:  # the usual case
            module: Any = self.module()
            return self.runtime[0](module, self.compiled or private.plain_call(module), args, kwargs)
        proceed = self.proceed_eagerly if torch.compiler.is_compiling() else self.proceed
        return proceed((*self.runtime, *self.user), *args, **kwargs)

    def proceed(self, rest: tuple[Around, ...], /, *args: object, **kwargs: object) -> Any:
        module = self.module()
        assert module is not None
        call = self.compiled or private.plain_call(module)
        if not rest:
            return call(*args, **kwargs)
        return rest[0](module, functools.partial(self.proceed, rest[1:]) if rest[1:] else call, args, kwargs)

    proceed_eagerly = private.never_compiled(proceed)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.user:
            warnings.warn(
                f"swaprt hooks on this {type(self.module()).__name__} are not copied or saved with it. "
                "Register them again on the copy.",
                stacklevel=2,
            )
        return type(None), ()


def intercept(module: nn.Module, around: Around, *, runtime: bool = False) -> Handle:
    """Call `around(module, call, args, kwargs)` in place of the module."""
    slots = vars(module)
    if slots.get(CHAIN) is None:
        slots[CHAIN] = _Chain(module)
    chain = slots[CHAIN]
    repair(module)
    group = chain.runtime if runtime else chain.user
    group.append(around)
    private.mark_as_hooked(module, bool(chain.user))
    return Handle(functools.partial(_release, weakref.ref(chain), group, around))


def _release(reference: weakref.ref[_Chain], group: list[Around], around: Around) -> None:
    group.remove(around)
    chain = reference()
    if chain is None or (module := chain.module()) is None:
        return
    private.mark_as_hooked(module, bool(chain.user))
    if chain.runtime or chain.user:
        return
    repair(module)
    slots = vars(module)
    del slots[CHAIN], slots[private.CALL_SLOT]
    if chain.compiled is not None:
        slots[private.CALL_SLOT] = chain.compiled


def repair(module: nn.Module) -> None:
    """Put the chain back on top, since `module.compile()` overwrites it."""
    slots = vars(module)
    chain = slots[CHAIN]
    if slots.get(private.CALL_SLOT) is not chain:
        chain.compiled = slots.get(private.CALL_SLOT)
        slots[private.CALL_SLOT] = chain


def repair_all(modules: Mapping[str, nn.Module]) -> tuple[str, ...]:
    """Of modules that are intercepted. Returns the names of those that are compiled."""
    compiled = []
    for name, module in modules.items():
        slots = vars(module)
        if slots.get(private.CALL_SLOT) is not slots[CHAIN]:
            repair(module)
        if slots[CHAIN].compiled is not None or hasattr(module.forward, private.COMPILED_FROM):
            compiled.append(name)
    return tuple(compiled)


def own_call(module: nn.Module) -> dict[str, Function | None]:
    """The attribute that has a module's compiled call, as it would be with no interception."""
    call = vars(module).get(private.CALL_SLOT)
    return {private.CALL_SLOT: call.compiled if isinstance(call, _Chain) else call} if call is not None else {}


def is_compiled(module: nn.Module) -> bool:
    call = vars(module).get(private.CALL_SLOT)
    call = call.compiled if isinstance(call, _Chain) else call
    return call is not None or hasattr(module.forward, private.COMPILED_FROM)


def has_user_hooks(module: nn.Module) -> bool:
    chain = vars(module).get(CHAIN)
    return chain is not None and bool(chain.user)
