"""The function of a pipeline whose model the script calls itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.state.side_state import DeclaresSideState
from swaprt.support import tree
from swaprt.support.signatures import Kwargs

Work = Callable[[Any], object]  # of a call's arguments and keywords, as a pair


def without_caches(kwargs: Kwargs) -> Kwargs:
    """A recording would fill them."""
    return {name: value for name, value in kwargs.items() if not hasattr(value, "get_seq_length")}


class Probe(DeclaresSideState):
    """Shows a recording which layers some work calls, and what it keeps for backward if it `trains`."""

    calls_the_model = True  # in the script, which then calls backward

    def __init__(self, work: Work, declared: DeclaresSideState | None = None, trains: bool = False) -> None:
        self._work, self._declared, self.trains = work, declared, trains

    def owners(self) -> list[object]:
        return self._declared.owners() if self._declared else []

    def skipped(self) -> list[object]:
        return self._declared.skipped() if self._declared else []

    def __call__(self, model: nn.Module, inputs: object) -> Tensor:
        with torch.set_grad_enabled(self.trains and torch.is_grad_enabled()):
            outputs = [tensor for tensor in tree.tensors(self._work(inputs)) if tensor.requires_grad]
        losses = [tensor for tensor in outputs if not tensor.dim()] or outputs
        return sum((tensor.mean().float() for tensor in losses), torch.zeros((), device="cpu"))
