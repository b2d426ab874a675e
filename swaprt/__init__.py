"""Pipeline-parallel training for unmodified PyTorch models.

The names in `__all__` are the public API. They load on first use, so that the commands that only
talk to a running job never import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from swaprt.errors import SwaprtError

if TYPE_CHECKING:
    from swaprt import hooks
    from swaprt.control.client import connect
    from swaprt.job import Job, init
    from swaprt.loading.loaders import deferred
    from swaprt.pipeline import Pipeline
    from swaprt.profiler.profile import Profile, profile
    from swaprt.runtime.microbatches import Microbatches
    from swaprt.starting import start

__all__ = [
    "Job",
    "Microbatches",
    "Pipeline",
    "Profile",
    "SwaprtError",
    "connect",
    "deferred",
    "hooks",
    "init",
    "profile",
    "start",
]

_HOMES = {
    "Job": "job",
    "Microbatches": "runtime.microbatches",
    "Pipeline": "pipeline",
    "Profile": "profiler.profile",
    "connect": "control.client",
    "deferred": "loading.loaders",
    "init": "job",
    "profile": "profiler.profile",
    "start": "starting",
}


def __getattr__(name: str) -> Any:
    if name == "hooks":
        return importlib.import_module("swaprt.hooks")
    if name in _HOMES:
        return getattr(importlib.import_module(f"swaprt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'swaprt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
