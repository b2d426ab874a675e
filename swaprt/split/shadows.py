"""What a rank has in place of a tensor that another rank's layer keeps in a cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from swaprt.errors import SplitError
from swaprt.model.absent import Cached
from swaprt.profiler.standins import written_by
from swaprt.split.interception import current
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs

_META = torch.device("meta")
# Hears of each operation on shadows with its result, where the ranks that have the real tensors do not run it anyway.
on_operation: Callable[[private.Operator, Args, Kwargs, object], None] = lambda *_: None  # noqa: E731


class Shadow(Cached):
    """It has only a shape. So has what is computed from it alone, as when a beam search reorders its cache."""

    layer: str
    traced: bool  # the real one was computed with gradients
    __torch_function__ = private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        shadows = [tensor for tensor in tree.tensors((args, kwargs)) if type(tensor) is Shadow]
        first, written = shadows[0], written_by(func, args, kwargs)
        in_a_site = current.run is not None and current.run.inside
        if in_a_site or any(type(tensor) is not Shadow for tensor in written):
            raise first.not_here()
        if written:
            on_operation(func, args, kwargs, None)
            return written[0]
        device = kwargs.get("device") or first.device
        hollow, named = tree.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device=_META), (args, kwargs))
        try:
            result = func(*hollow, **(named | {"device": _META} if "device" in named else named))
        except (RuntimeError, NotImplementedError) as error:
            raise first.not_here() from error
        traced = any(shadow.traced for shadow in shadows)
        result = tree.map_tensors(lambda t: make_shadow(first.layer, t.shape, t.dtype, device, traced), result)
        on_operation(func, args, kwargs, result)
        return result

    def not_here(self) -> SplitError:
        return SplitError(
            f"This needs what {self.layer} has stored in a cache, and that is on another rank. Place the layers that "
            "share a cache on one rank, do not read it in the script, and start a new one after layers have moved."
        )

    def tolist(self) -> Any:
        raise self.not_here()

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: object) -> Any:
        raise self.not_here()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<cached by {self.layer} on another rank, shape {tuple(self.shape)}>"


def make_shadow(layer: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, traced: bool) -> Shadow:
    shadow = private.make_storageless(Shadow, shape, dtype=dtype, device=device)
    shadow.layer, shadow.traced = layer, traced
    return shadow
