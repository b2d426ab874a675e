"""Python runs this as it starts. Each library is changed as it is imported, so other programs start as fast as ever."""

import gc
import importlib

from fake_gpus import ACTIVE
from swaprt.support.imports import when_imported

CHANGES = {
    "torch": "kernels.install",
    "bitsandbytes": "libraries.in_bitsandbytes",
    "trl.kernels.chunked_logprob": "libraries.in_trl",
    "swaprt.driver.hardware": "libraries.in_swaprt",
}


def change(name):
    module, function = name.split(".")
    return lambda library: getattr(importlib.import_module(f"fake_gpus.{module}"), function)(library)


if ACTIVE:
    gc.set_threshold(200_000)  # importing torch makes many objects, and no garbage
    for library, name in CHANGES.items():
        when_imported(library, change(name))
