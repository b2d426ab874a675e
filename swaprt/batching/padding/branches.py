"""Notes the way that a function takes, so that a wide batch can be compared with the narrow probe that stands for it.

A model may change its ways above some width, as long rotary positions do, or pick columns that the probe lacks.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.support import private
from swaprt.support.signatures import Args, Kwargs

_PASSING_ON = "torch", "swaprt", "contextlib"
_COPIES = "clone", "_unsafe_view"
_TO_THE_END = 1 << 62
_PAST_THE_END = "past the end"


class Step(NamedTuple):
    file: str
    line: int
    outcome: str  # of a truth value that comes from the batch, or of a slice of columns


def unproved(wide: set[Step], probe: set[Step]) -> set[Step]:
    """What only the wide batch does, and the columns that only the probe lacks."""
    return (wide - probe) | {step for step in probe - wide if step.outcome == _PAST_THE_END}


def _outcome(operator: private.Operator, args: Args, result: object) -> str:
    if private.operator_name(operator) == "slice" and len(args) > 2 and args[1]:
        ends = [end for end in args[2:4] if end is not None and end < _TO_THE_END]
        return _PAST_THE_END if any(abs(end) > args[0].shape[args[1]] for end in ends) else ""
    if type(result) is Tensor and result.dtype is torch.bool and not result.dim():
        return str(bool(result))
    return str(result) if isinstance(result, bool) else ""


class Branches(private.TorchDispatchMode):
    """It is made in the frame that calls the function."""

    def __init__(self, steps: set[Step]) -> None:
        super().__init__()
        self.steps, self._start = steps, sys._getframe(1)

    def __torch_dispatch__(
        self, operator: private.Operator, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if operator.namespace != "prim":
            with private.no_torch_function(), private.no_dispatch_modes():
                outcome = _outcome(operator, args, result)
            if not outcome and (operator.is_view or private.operator_name(operator) in _COPIES):
                return result  # torch leaves these out where they would change nothing
            for frame, line in traceback.walk_stack(sys._getframe()):
                if frame is self._start:  # swaprt has asked for it
                    break
                if frame.f_globals.get("__name__", "").partition(".")[0] not in _PASSING_ON:
                    self.steps.add(Step(frame.f_code.co_filename, line, outcome))
                    break
        return result
