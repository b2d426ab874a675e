"""Counters, flags and caches that a layer keeps outside its buffers."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor, nn

from swaprt import private, tree

Attributes = dict[tuple[str, str], object]  # by the submodule's path and the attribute's name


def read(layer: nn.Module, only: Collection[str] | None = None) -> Attributes:
    found: Attributes = {}
    for path, module in layer.named_modules():
        for name, value in vars(module).items():
            wanted = only is None or name in only
            if wanted and name not in private.MODULE_BOOKKEEPING and _is_layer_state(name, value):
                found[path, name] = value
    return found


def write(layer: nn.Module, attributes: Attributes) -> None:
    for (path, name), value in attributes.items():
        slots = vars(layer.get_submodule(path))
        if tree.tensors(value) or repr(slots.get(name)) != repr(value):
            slots[name] = value


def _is_layer_state(attribute: str, value: object) -> bool:
    if attribute == "training" or (attribute.startswith("_") and isinstance(value, bool)):
        return False  # the mode is set on every rank, and a private flag tends to describe this process
    if not isinstance(value, Tensor | bool | int | float | list | dict | None):
        return False
    leaves, _ = tree.flatten(value, stop=lambda item: type(item) not in (list, tuple, dict))
    keys = list(value) if isinstance(value, dict) else []
    return all(
        (type(leaf) is Tensor and not leaf.requires_grad and not leaf.is_meta)
        or type(leaf) in (bool, int, float, str, type(None))
        for leaf in [*leaves, *keys]
    )
