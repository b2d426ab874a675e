"""Python imports this as it starts. That is how `swaprt run` follows a command into its child processes."""

import contextlib
import importlib
import importlib.util
import os
import sys


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is not None:  # the one that this has hidden
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, own)
    with contextlib.suppress(ModuleNotFoundError):  # the command has started another Python
        importlib.import_module("swaprt.starting").follow()


_start()
