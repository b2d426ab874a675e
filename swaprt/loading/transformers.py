"""How transformers stores a model."""

from __future__ import annotations

import copy
import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from swaprt.errors import CheckpointError
from swaprt.loading.conventions import Conventions, Portion, Values, as_it_is
from swaprt.loading.files import Stored, on_host
from swaprt.support import private, versions


def _is_version_4() -> bool:
    return versions.is_before("transformers", "5.0")


def _ties_of_a_twin(model: Any) -> dict[str, str]:
    """Version 4 has no table of ties, so it is left to tie an empty model of the same kind."""
    try:
        with torch.device("meta"):
            twin = type(model)(copy.deepcopy(model.config))
            twin.tie_weights()
    except TypeError:  # it takes more than a configuration
        twin = model
    first = {id(parameter): name for name, parameter in twin.named_parameters()}
    sources = {name: first[id(parameter)] for name, parameter in twin.named_parameters(remove_duplicate=False)}
    return {name: source for name, source in sources.items() if name != source}


class Pretrained(Conventions):
    model: Any

    def converted(self, found: Mapping[str, Stored], folder: Path) -> Mapping[str, Stored]:
        return self.under(self.entries(), found)

    def under(self, keys: Collection[str], found: Mapping[str, Stored]) -> Mapping[str, Stored]:
        """For a model with these `keys`."""
        versions.require("transformers")
        result = self._renamed(keys, found) if _is_version_4() else self._rearranged(keys, found)
        tied = self._tied_keys().items()
        for lacking, other in [*((source, target) for target, source in tied), *tied]:  # a file has one of them
            if other in result:
                result.setdefault(lacking, result[other])
        return result

    def _renamed(self, keys: Collection[str], found: Mapping[str, Stored]) -> dict[str, Stored]:
        """Version 4 changes only names, and adds or removes the base model's prefix."""
        renamed = self.model._get_key_renaming_mapping(list(found), self.model._checkpoint_conversion_mapping)
        prefix, result = f"{self.model.base_model_prefix}.", {}
        for key, name in renamed.items():
            spellings = name, prefix + name, name.removeprefix(prefix), key
            result[next((spelling for spelling in spellings if spelling in keys), key)] = found[key]
        return result

    def _rearranged(self, keys: Collection[str], found: Mapping[str, Stored]) -> dict[str, Stored]:
        """Later versions also fuse and split tensors."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        transforms = get_model_conversion_mapping(self.model)
        renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
        own = dict.fromkeys(keys, True)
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

    def _tied_keys(self) -> Mapping[str, str]:
        """From the name of each weight that is replaced to that of the one that replaces it."""
        return _ties_of_a_twin(self.model) if _is_version_4() else getattr(self.model, "all_tied_weights_keys", {})

    def ties(self) -> list[tuple[Tensor, Tensor]]:
        return self.ties_among(self.entries())

    def ties_among(self, tensors: Mapping[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(tensors[a], tensors[b]) for a, b in self._tied_keys().items() if a in tensors and b in tensors]

    def adopt(self, folder: Path) -> None:
        """`from_config` leaves out the generation settings. Any that the script has changed stay."""
        present = getattr(self.model, "generation_config", None)
        if present is not None and (folder / "generation_config.json").is_file():
            if present.to_dict() == type(present).from_model_config(self.model.config).to_dict():
                try:
                    self.model.generation_config = type(present).from_pretrained(folder)
                except (OSError, ValueError) as error:
                    raise CheckpointError(f"Cannot read generation_config.json: {error} Mend or remove it.") from None

    def choose_kernels(self, device: torch.device) -> None:
        """It picks the hub's kernels by its first weight's device, as it loads and at each `train()` or `eval()`."""
        if _is_version_4() or not getattr(self.model, "use_kernels", False):
            return
        if "device_map" in inspect.signature(self.model.set_use_kernels).parameters:
            self.model.set_use_kernels(True, device_map={"": device})

    def is_computed(self, name: str) -> bool:
        return name in (getattr(self.model, "_keys_to_ignore_on_save", None) or ())

    def may_be_new(self, name: str) -> bool:
        """A head, on a file with only the base model."""
        return self.model.base_model is not self.model and not name.startswith(f"{self.model.base_model_prefix}.")

    def entries(self) -> dict[str, Tensor]:
        return {private.without_wrappers(key): tensor for key, tensor in super().entries().items()}

    def portions(self) -> list[Portion]:
        return self.as_on_disk({key: as_it_is(key, tensor) for key, tensor in self.entries().items()})

    def as_on_disk(self, portions: Mapping[str, Portion]) -> list[Portion]:
        """`portions` are by the name of a weight in them. Those that a file has fused are neighbours in the model."""
        try:
            from transformers.core_model_loading import revert_weight_conversion
        except ImportError:
            return list(portions.values())

        def together(parts: list[Portion]) -> Portion:
            def make(values: Values) -> Mapping[str, Tensor]:
                own = {key: tensor for part in parts for key, tensor in part.make(values).items()}
                on_disk = revert_weight_conversion(self.model, own)
                return own if on_disk is own else {key: on_host(tensor) for key, tensor in on_disk.items()}

            return Portion([tensor for part in parts for tensor in part.tensors], make)

        nothing: dict[str, Tensor] = {}
        if revert_weight_conversion(self.model, nothing) is nothing:
            return list(portions.values())
        groups = defaultdict(list)
        for key, portion in portions.items():
            groups[key.rsplit(".", 2)[0]].append(portion)
        return list(map(together, groups.values()))

    def describe(self, folder: Path, tensors: dict[str, Tensor]) -> list[str]:
        config = copy.deepcopy(self.model.config)
        config.dtype, config.architectures = self.model.dtype, [type(self.model).__name__]
        config.save_pretrained(folder)
        if getattr(self.model, "generation_config", None) is not None:
            self.model.generation_config.save_pretrained(folder)
        return ["adapter_config.json"]  # `from_pretrained` would put that adapter on top
