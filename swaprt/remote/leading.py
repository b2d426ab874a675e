"""Sets up a process that may train, in a command that `swaprt run` has started or in a notebook.

Until it splits a model it is an ordinary process, and has nothing to do with the workers.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

from torch import nn

from swaprt.devices import gpus
from swaprt.model import absent
from swaprt.remote import caches, copies, crew, placing, updates, weights
from swaprt.remote.choosing import Chooser, say
from swaprt.remote.crew import Crew
from swaprt.split import shadows
from swaprt.support import patches
from swaprt.support.signatures import Function, Kwargs


def install(options: Kwargs, find_workers: Callable[[], Crew | None]) -> Chooser:
    """`options` are `Pipeline`'s."""

    @functools.cache
    def join(pid: int) -> bool:
        if crew.current is not None or (found := find_workers()) is None:
            say("another process of this command has the workers, so this one splits no model.")
            return False
        crew.current, shadows.on_operation = found, caches.on_operation
        found.before, found.after = copies.send_changes, _after_a_request
        absent.courier = weights.Courier(chooser.make_whole_with)
        copies.watch(chooser.make_whole_with)
        patches.method("Parameter.__new__", nn.Parameter, weights.new_parameter, takes="cls data")
        return True

    chooser, plain = Chooser(options, lambda: join(os.getpid())), patches.found(nn.Module, "__call__", "self")

    @functools.wraps(plain)
    def call(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if crew.thread.in_request or chooser.thread.in_a_model:
            return plain(module, *args, **kwargs)
        return chooser.call(plain, module, args, kwargs)

    patches.for_good.enter_context(patches.attribute("Module.__call__", nn.Module, "__call__", call))
    sys.excepthook = functools.partial(_explaining, sys.excepthook)
    placing.install(chooser)
    updates.install(chooser)
    return chooser


def _after_a_request() -> None:
    copies.renew()
    weights.fetched.check()


def _explaining(hook: Function, kind: type, error: BaseException, frames: object) -> None:
    gpus.explain_numbers(error)
    hook(kind, error, frames)
