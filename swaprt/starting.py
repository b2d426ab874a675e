"""The two ways into `swaprt.remote`: a process that `swaprt run` has led to, and `swaprt.start()`."""

from __future__ import annotations

import gc
import importlib
import json
import os
import subprocess
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from swaprt.errors import SwaprtError, UsageError
from swaprt.support import arguments
from swaprt.support.environment import QUIET_VARIABLE, RUN_VARIABLE, Ticket
from swaprt.support.imports import is_being_imported, when_imported
from swaprt.support.sizes import parse_bytes

if TYPE_CHECKING:
    from swaprt.remote.choosing import Chooser

# In place of a command. It hands its environment over, and keeps the job alive until its input ends.
_USHER = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
_NEEDED = "safetensors.torch", "swaprt."
_FROM_THE_LAUNCHER = "CUDA_VISIBLE_DEVICES", "CUDA_MODULE_LOADING", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"

_chooser: Chooser | None = None
_launcher: subprocess.Popen[str] | None = None
_size = 0


def follow() -> None:
    """Python calls this as it starts any process of the command. One that never imports torch pays nothing."""

    def install(finished: ModuleType) -> None:
        """What has imported torch may be a module that swaprt needs whole."""
        needed = [name for name in list(sys.modules) if name.startswith(_NEEDED) and name != finished.__name__]
        if unfinished := [name for name in needed if is_being_imported(sys.modules[name])]:
            when_imported(unfinished[0], install)
        elif RUN_VARIABLE in os.environ and _chooser is None:
            _install(os.environ[RUN_VARIABLE])

    if RUN_VARIABLE in os.environ and os.environ.get("WORLD_SIZE", "1") == "1":
        when_imported("torch", install)


def _install(text: str) -> Chooser:
    global _chooser, _size
    joining, running = map(importlib.import_module, ("swaprt.remote.joining", "swaprt.integrations.running"))
    ticket = Ticket(**json.loads(text))
    _chooser, _size = running.install(ticket.options, lambda: joining.lead(ticket)), ticket.size
    return _chooser


def start(nproc: int | None = None, **options: Any) -> None:
    """Split the models that this process goes on to train, as `swaprt run` would. `options` are `Pipeline`'s.

    `nproc` counts this process too, and is by default one for each GPU. A later call only changes the options.
    """
    importlib.import_module("swaprt.integrations.hosting").check_options(options)
    if options.get("memory_budget") is not None:
        options["memory_budget"] = parse_bytes(options["memory_budget"])
    if nproc is not None:
        arguments.count("nproc", nproc, 4096)
    if importlib.import_module("swaprt.build").preview is not None:  # swaprt plan has done it
        return
    if _chooser is None:
        _watch_optimizers(_install(_launch(nproc)))
    if _launcher is not None and _launcher.poll() is not None:
        raise SwaprtError("This process has lost its workers. Start it again: in a notebook, restart the kernel.")
    if nproc not in (None, _size) and _launcher is not None:
        raise UsageError(f"swaprt has been started with nproc={_size}. To change that, restart the kernel.")
    assert _chooser is not None
    _chooser.configure(options if _launcher is not None else options | _chooser.options)


def _launch(nproc: int | None) -> str:
    """The workers get a session of their own, which a notebook's interrupt does not reach."""
    global _launcher
    if importlib.import_module("swaprt.job").joined() is not None or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError("swaprt.start() is for a script that runs once. Start it with python, and use no Pipeline.")
    flags = ["--nproc", str(nproc or "auto"), "--name", f"started-{os.getpid()}"]
    command = [sys.executable, "-m", "swaprt_launcher", "run", *flags, sys.executable, "-S", "-c", _USHER]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    launcher = subprocess.Popen(
        command, text=True, start_new_session=True, env=os.environ | {QUIET_VARIABLE: "1"}, **pipes
    )
    if not (line := launcher.stdout and launcher.stdout.readline()):
        raise SwaprtError(f"The workers did not start. See what swaprt run {' '.join(flags[:2])} says above.")
    _launcher, environment = launcher, json.loads(line)
    os.environ.update({name: environment[name] for name in _FROM_THE_LAUNCHER if name in environment})
    sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    return environment[RUN_VARIABLE]


def _watch_optimizers(chooser: Chooser) -> None:
    """Those of earlier cells."""
    optimizer, updates = sys.modules["torch"].optim.Optimizer, importlib.import_module("swaprt.remote.updates")
    for thing in gc.get_objects():
        if issubclass(type(thing), optimizer) and "param_groups" in vars(thing):
            updates.watch(chooser, thing)
