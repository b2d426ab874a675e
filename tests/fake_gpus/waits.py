"""Notes each time that the host would have waited for a real device."""

import contextlib
import ctypes
import linecache
import sys
from typing import NamedTuple
from unittest import mock

import torch

STUB = ctypes.CDLL(None)
_MACHINERY = "torch", "fake_gpus", "contextlib"
_listeners = []


class Wait(NamedTuple):
    what: str
    package: str  # of the code that asked for it
    place: str


def _package(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _asker():
    """The innermost frame outside torch. swaprt does not count where it only passes another's call on.

    The derivative of an operator is autograd's, whoever has started backward.
    """
    frame, skipped = sys._getframe(), set(_MACHINERY)
    while frame.f_back is not None and frame.f_code.co_name != "_engine_run_backward":
        if _package(frame) == "swaprt" and "(*args" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            skipped.add("swaprt")
        if _package(frame) not in skipped:
            break
        frame = frame.f_back
    return frame


def note(what):
    for found in _listeners:
        frame = _asker()
        found.append(Wait(what, _package(frame), f"{frame.f_code.co_filename}:{frame.f_lineno}"))


def in_a_kernel(what):
    """torch checks its debug mode in the kernels that this package replaces."""
    if torch._C._cuda_get_sync_debug_mode() == 2:
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")
    note(what)


@contextlib.contextmanager
def listening():
    """Yields the list of the waits meanwhile."""
    _listeners.append(found := [])
    STUB.fake_on_wait(_from_the_stub)
    try:
        with mock.patch.object(torch._C, "_cuda_emptyCache", _empty_cache):
            yield found
    finally:
        STUB.fake_on_wait(None)
        _listeners.pop()


def _empty_cache(empty=torch._C._cuda_emptyCache):
    """The allocator waits with its lock held. Python code there deadlocks with a thread that asks for its figures."""
    note("emptying the cache")
    STUB.fake_on_wait(None)
    try:
        empty()
    finally:
        STUB.fake_on_wait(_from_the_stub)


_from_the_stub = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda what: note(what.decode()))
