"""How transformers and PEFT store a model."""

from __future__ import annotations

import copy
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from swaprt import private
from swaprt.errors import CheckpointError
from swaprt.weights.conventions import Conventions, Saver
from swaprt.weights.files import Stored


def conventions_of(model: nn.Module) -> Conventions:
    for library, name, kind in (("peft", "PeftModel", Adapted), ("transformers", "PreTrainedModel", Pretrained)):
        if library in sys.modules and any(base.__name__ == name for base in type(model).__mro__):
            return kind(model)
    return Conventions(model)


def saver_of(module: nn.Module) -> Saver | None:
    """diffusers and the hub's mixin have such a method too."""
    if not hasattr(type(module), "save_pretrained"):
        return None
    conventions = conventions_of(module)
    return Saver("save_pretrained", "save_directory", lambda: set(conventions.needed_to_describe()) or None)


class Pretrained(Conventions):
    model: Any

    def converted(self, found: Mapping[str, Stored]) -> Mapping[str, Stored]:
        try:
            from transformers import core_model_loading as loading
            from transformers.conversion_mapping import get_model_conversion_mapping
        except ImportError:  # before version 5, keys on disk are those in memory
            return found
        transforms = get_model_conversion_mapping(self.model)
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        own = {private.without_wrappers(key): True for key in self.model.state_dict(keep_vars=True)}
        result, groups = {}, defaultdict(list)
        for key in sorted(found, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, self.model.base_model_prefix, own)
            if name not in own or pattern is None:
                result[name if name in own else key] = found[key]
            else:
                groups[name].append((key, pattern))

        def convert(name: str, read: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
            converter: Any = copy.deepcopy(next(c for c in converters if groups[name][0][1] in c.source_patterns))
            for key, pattern in groups[name]:
                converter.add_tensor(name, key, pattern, read(found[key]))
            try:
                made = converter.convert(name, model=self.model, config=self.model.config)
            except (RuntimeError, ValueError, KeyError) as error:
                raise CheckpointError(f"Cannot put {name} together: {error}. Download the weights again.") from None
            return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

        def read(name: str, target: str) -> Tensor:
            return convert(name, lambda stored: stored.read())[target]

        for name, parts in groups.items():
            for target, like in convert(name, lambda stored: torch.empty(stored.shape, device="meta")).items():
                result[target] = Stored(
                    tuple(like.shape), found[parts[0][0]].dtype, functools.partial(read, name, target)
                )
        return result

    def adopt(self, folder: Path) -> None:
        """`from_config` leaves out the generation settings. Any that the script has changed stay."""
        present = getattr(self.model, "generation_config", None)
        if present is not None and (folder / "generation_config.json").is_file():
            if present.to_dict() == type(present).from_model_config(self.model.config).to_dict():
                try:
                    self.model.generation_config = type(present).from_pretrained(folder)
                except (OSError, ValueError) as error:
                    raise CheckpointError(f"Cannot read generation_config.json: {error} Mend or remove it.") from None

    def exported_key(self, key: str) -> str:
        return private.without_wrappers(key)

    def describe(self, folder: Path, tensors: dict[str, Tensor]) -> list[str]:
        config = copy.deepcopy(self.model.config)
        config.dtype, config.architectures = self.model.dtype, [type(self.model).__name__]
        config.save_pretrained(folder)
        if getattr(self.model, "generation_config", None) is not None:
            self.model.generation_config.save_pretrained(folder)
        return []


class Adapted(Conventions):
    """With a `config.json` beside them, `from_pretrained` would try the prefixed weights, and start at random."""

    model: Any

    def needed_to_describe(self) -> Collection[str]:
        if any(config.is_prompt_learning for config in self.model.peft_config.values()):
            return ()  # saving these runs the prompt's encoder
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
        return ["config.json"]
