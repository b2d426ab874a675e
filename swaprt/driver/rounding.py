"""How far rounding may move a result, for every check that compares two real runs."""

from __future__ import annotations

import enum
from typing import Literal

from swaprt.runtime.call import Call
from swaprt.weights.store import Weights


class Precision(enum.IntEnum):
    """That of the coarsest product."""

    DOUBLE, SINGLE, TF32, FLOAT16, BFLOAT16 = range(5)


Subject = Literal["loss", "samples", "gradients"]
_TOLERANCES: dict[Subject, tuple[float, ...]] = {  # relative, by precision
    "loss": (1e-3, 1e-3, 1e-3, 2e-2, 2e-2),  # of the same rows in other microbatches. Only a gross change is news.
    "samples": (1e-4, 1e-4, 5e-3, 5e-2, 5e-2),  # of results and gradient norms, from products of other shapes
    "gradients": (1e-6, 1e-4, 1e-2, 1e-2, 4e-2),  # and each layer's result, from the same products
}


def tolerance(precision: Precision, subject: Subject) -> float:
    return _TOLERANCES[subject][precision]


def precision_at(epsilon: float) -> Precision:
    least = {Precision.BFLOAT16: 1e-3, Precision.FLOAT16: 1e-6, Precision.SINGLE: 1e-10}
    return next((precision for precision, own in least.items() if epsilon > own), Precision.DOUBLE)


def precision_of(call: Call, weights: Weights) -> Precision:
    """The worst that it may be, by its recording."""
    dtypes = [dtype for visit in call.programs[0].record.visits for dtype in visit.work.forward.by_dtype]
    if any("16" in dtype for dtype in dtypes) or any(s.tensor.itemsize == 2 for s in weights.anatomy.parameters):
        return Precision.BFLOAT16
    return Precision.TF32 if weights.world.device.torch.type == "cuda" else Precision.SINGLE
