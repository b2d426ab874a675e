"""Tells a listener of what every rank does alike to its own weights between calls, such as clipping."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

from torch import Tensor

Listener = Callable[[str, Iterable[Tensor], Callable[[Tensor], object]], contextlib.AbstractContextManager[None]]

listener: Listener | None = None


def noting(
    kind: str, weights: Iterable[Tensor], repeat: Callable[[Tensor], object]
) -> contextlib.AbstractContextManager[None]:
    """Around the edit. `repeat` would make it to one of the `weights`."""
    return contextlib.nullcontext() if listener is None else listener(kind, weights, repeat)
