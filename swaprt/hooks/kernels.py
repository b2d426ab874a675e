"""Interception of Triton's launches, which go past torch and take the addresses of their tensors."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from swaprt.hooks.handle import Handle
from swaprt.support import patches
from swaprt.support.signatures import Args, Function, Kwargs

Around = Callable[[str, Function, Args, Kwargs], object]  # the kernel's name, its launch, and the arguments


class _Interceptors(threading.local):
    outermost_first: tuple[Around, ...] = ()


_interceptors = _Interceptors()


def _proceed(rest: tuple[Around, ...], name: str, launch: Function, /, *args: object, **kwargs: object) -> object:
    if not rest:
        return launch(*args, **kwargs)
    return rest[0](name, functools.partial(_proceed, rest[1:], name, launch), args, kwargs)


def _with_grid(original: Function, kernel: object, grid: object) -> Function:
    launch = original(kernel, grid)
    if not _interceptors.outermost_first:
        return launch
    while hasattr(kernel, "fn"):  # an autotuner holds the kernel, and that holds the function
        kernel = kernel.fn
    return functools.partial(_proceed, _interceptors.outermost_first, getattr(kernel, "__name__", "a kernel"), launch)


def in_use() -> bool:
    return "triton.runtime.jit" in sys.modules


def watching() -> Handle:
    """Launches can be intercepted while such a handle is held, if Triton has been imported by now."""
    if not in_use():
        return Handle()
    interface = sys.modules["triton.runtime.jit"].KernelInterface
    return Handle(patches.method("triton.KernelInterface.__getitem__", interface, _with_grid, takes="self grid"))


@contextmanager
def intercepted(around: Around) -> Iterator[None]:
    """Send this thread's launches to `around`, before any interceptor that came earlier gets them."""
    earlier = _interceptors.outermost_first
    _interceptors.outermost_first = around, *earlier
    try:
        yield
    finally:
        _interceptors.outermost_first = earlier
