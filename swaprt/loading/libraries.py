"""Which library's conventions a module follows."""

from __future__ import annotations

import torch
from torch import nn

from swaprt.loading.conventions import Conventions, Saver
from swaprt.loading.peft import Adapted
from swaprt.loading.transformers import Pretrained

_KINDS = {("peft", "PeftModel"): Adapted, ("transformers", "PreTrainedModel"): Pretrained}


def _bases(module: nn.Module) -> set[tuple[str, str]]:
    return {(base.__module__.partition(".")[0], base.__name__) for base in type(module).__mro__}


def conventions_of(model: nn.Module) -> Conventions:
    return next((kind for base, kind in _KINDS.items() if base in _bases(model)), Conventions)(model)


def choose_kernels(model: nn.Module, device: torch.device) -> None:
    """For the device that the model will run on, which is not where its weights are now."""
    for module in model.modules() if device.type != "cpu" else ():
        if ("transformers", "PreTrainedModel") in _bases(module):
            Pretrained(module).choose_kernels(device)


def mergers_of(module: nn.Module) -> tuple[str, ...]:
    """The methods that add its adapters into the weights."""
    return ("merge_and_unload", "merge_adapter") if ("peft", "BaseTuner") in _bases(module) else ()


def saver_of(module: nn.Module) -> Saver | None:
    """diffusers and the hub's mixin have such a method too."""
    if not hasattr(type(module), "save_pretrained"):
        return None
    conventions = conventions_of(module)
    return Saver("save_pretrained", "save_directory", lambda: set(conventions.needed_to_describe()) or None)
