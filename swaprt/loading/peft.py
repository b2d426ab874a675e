"""How PEFT wraps a model, and stores its adapters."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.errors import CheckpointError, UsageError
from swaprt.loading.conventions import Conventions, Portion, Values, as_it_is
from swaprt.loading.files import Stored, TensorFiles, list_tensors, locate
from swaprt.loading.transformers import Pretrained
from swaprt.model import absent
from swaprt.support import private

CONFIG = "adapter_config.json"
_WRAPPERS = re.compile(
    r"^base_model\.(model\.)?|(?<=\.)(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\."
)


def _unwrapped(name: str) -> str:
    """The name that a weight has without PEFT."""
    return _WRAPPERS.sub("", private.without_wrappers(name))


class Adapted(Conventions):
    model: Any
    file = "adapter_model.safetensors"

    def _base(self) -> Conventions:
        base = self.model.get_base_model()
        return Pretrained(base) if hasattr(base, "base_model_prefix") else Conventions(base)

    def _learns_prompts(self) -> bool:
        return any(config.is_prompt_learning for config in self.model.peft_config.values())

    def _is_adapters(self, name: str) -> bool:
        return bool(self.model.peft_config.keys() & _unwrapped(name).split("."))

    def start(self) -> None:
        empty = {name: p for name, p in self.model.named_parameters() if p.is_meta and self._is_adapters(name)}
        for parameter in empty.values():
            private.set_data(parameter, torch.full(parameter.shape, torch.nan, dtype=parameter.dtype, device="cpu"))
        fresh = set(map(id, empty.values()))
        for adapter, config in self.model.peft_config.items() if empty else ():
            how = getattr(config, "init_lora_weights", None)
            for layer in self.model.modules() if how in (True, "gaussian") else ():
                if hasattr(type(layer), "reset_lora_parameters") and not fresh.isdisjoint(map(id, layer.parameters())):
                    layer.reset_lora_parameters(adapter, how)
        if unset := [name for name, parameter in empty.items() if parameter.isnan().any()]:
            raise CheckpointError(
                f"{unset[0]} is on the meta device, and swaprt can start only plain LoRA there. Load the base with "
                "from_pretrained, or set the adapter's weights before you build the Pipeline."
            )

    def converted(self, found: Mapping[str, Stored], folder: Path) -> Mapping[str, Stored]:
        """The file has the base, or an adapter that names it."""
        tensors, adapter = super().entries(), {}
        plain = {name: _unwrapped(name) for name in tensors if not self._is_adapters(name)}
        if (folder / CONFIG).is_file():
            saved = {id(tensor): found[key] for key, tensor in self.entries().items() if key in found}
            adapter = {name: saved[id(tensor)] for name, tensor in tensors.items() if id(tensor) in saved}
            if not any(tensor.is_meta for tensor in tensors.values()):
                return adapter
            base = json.loads((folder / CONFIG).read_bytes()).get("base_model_name_or_path")
            found = list_tensors(locate(base), TensorFiles()) if base else {}
        if isinstance(conventions := self._base(), Pretrained):
            found = conventions.under(set(plain.values()), found)
        return {name: found[key] for name, key in plain.items() if key in found} | adapter

    def ties(self) -> list[tuple[Tensor, Tensor]]:
        named = self.model.named_parameters(remove_duplicate=False)
        originals = {_unwrapped(name): tensor for name, tensor in named if ".modules_to_save." not in name}
        return base.ties_among(originals) if isinstance(base := self._base(), Pretrained) else []

    def is_computed(self, name: str) -> bool:
        return self._base().is_computed(_unwrapped(name))

    def may_be_new(self, name: str) -> bool:
        return self._base().may_be_new(_unwrapped(name))

    def adopt(self, folder: Path) -> None:
        self._base().adopt(folder)

    def entries(self) -> dict[str, Tensor]:
        from peft import get_peft_model_state_dict

        if self._learns_prompts():
            raise CheckpointError("A learnt prompt's file holds what its encoder computes. Load it with PEFT.")
        tied = any(name.endswith("base_layer.weight") and "embed" in name for name, _ in self.model.named_parameters())
        with absent.in_state_dicts():  # PEFT lists some modules' keys itself
            found = get_peft_model_state_dict(self.model, super().entries(), self.model.active_adapter, False, tied)
        return {private.without_wrappers(key): tensor for key, tensor in found.items()}

    def portions(self) -> list[Portion]:
        return []  # PEFT writes them, in `describe`

    def merged(self) -> Conventions:
        if self._learns_prompts():
            raise UsageError("A learnt prompt cannot be merged into the weights. Leave out merge=True.")
        if any(not parameter.is_floating_point() for parameter in self.model.parameters()):
            raise UsageError(
                "Merging into a quantised base would round the adapter away. Export the adapter, and merge it into the "
                "unquantised model with PEFT."
            )
        return Merged(self.model, self._base())

    def needed_to_describe(self) -> Collection[str]:
        ends = [getattr(self.model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
        embeddings = {id(parameter) for end in ends if end is not None for parameter in end.parameters()}
        named = [*self.model.named_parameters(remove_duplicate=False), *self.model.named_buffers()]
        return [
            name
            for name, tensor in named
            if tensor.requires_grad or id(tensor) in embeddings or self.model.peft_config.keys() & name.split(".")
        ]

    def describe(self, folder: Path, tensors: dict[str, Tensor]) -> list[str]:
        if tensors:
            self.model.save_pretrained(folder, state_dict=tensors)
            (folder / "README.md").unlink(missing_ok=True)  # it must not replace the user's
        else:
            config, base = copy.deepcopy(self.model.active_peft_config), self.model.get_base_model()
            config.inference_mode = True
            config.base_model_name_or_path = config.base_model_name_or_path or vars(base).get("name_or_path")
            config.save_pretrained(folder)
        return []


class Merged(Conventions):
    """The base with its active adapters added in. Each layer is merged in a copy of its own, on the host."""

    model: Any

    def __init__(self, model: nn.Module, base: Conventions) -> None:
        super().__init__(model)
        self._base = base

    def portions(self) -> list[Portion]:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        layers: dict[str, Any] = {}
        for name, module in self._base.model.named_modules():
            if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
                layers |= {} if name.startswith(tuple(layers)) else {f"{name}.": module}
        plain = {key: t for key, t in Conventions.entries(self._base).items() if not key.startswith(tuple(layers))}
        portions = {
            private.without_wrappers(key): as_it_is(private.without_wrappers(key), t) for key, t in plain.items()
        }
        for prefix, layer in layers.items():
            portions[f"{private.without_wrappers(prefix)}weight"] = _merging(private.without_wrappers(prefix), layer)
        return self._base.as_on_disk(portions) if isinstance(self._base, Pretrained) else list(portions.values())

    def describe(self, folder: Path, tensors: dict[str, Tensor]) -> list[str]:
        return self._base.describe(folder, tensors)


def _merging(prefix: str, layer: nn.Module) -> Portion:
    def make(values: Values) -> Mapping[str, Tensor]:
        copies: dict[int, object] = {id(p): nn.Parameter(values(p), False) for p in layer.parameters()}
        own: Any = copy.deepcopy(layer, copies | {id(buffer): values(buffer) for buffer in layer.buffers()})
        if hasattr(own, "unload_and_optionally_merge_module"):
            own = own.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            own.merge()
            own = own.get_base_layer()
        return {key: tensor.contiguous() for key, tensor in own.state_dict(prefix=prefix).items()}

    return Portion([*layer.parameters(), *layer.buffers()], make)
