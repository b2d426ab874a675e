"""Tells the objects that add up what they are shown, such as a metric, from any others."""

from __future__ import annotations

from torch import Tensor, nn


def is_metric(value: object) -> bool:
    """Such as those of torchmetrics, torcheval and ignite."""
    kind = type(value)
    if not (hasattr(kind, "update") and hasattr(kind, "compute") and hasattr(value, "__dict__")):
        return False
    return not isinstance(value, nn.Module) or next(value.parameters(), None) is None


def is_average(value: object) -> bool:
    """The few numbers with `update` and `reset` that many scripts define for themselves."""
    kind = type(value)
    if not (hasattr(kind, "update") and hasattr(kind, "reset") and hasattr(value, "__dict__")):
        return False
    return all(isinstance(own, int | float | str | Tensor | None) for own in vars(value).values())


def metrics_of(model: nn.Module) -> list[nn.Module]:
    """Those that the model itself has, perhaps in a container. One inside a layer is that layer's state."""
    found = []
    for child in model.children():
        if is_metric(child):
            found.append(child)
        elif type(child) in (nn.ModuleList, nn.ModuleDict):
            found += metrics_of(child)
    return found
