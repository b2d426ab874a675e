"""What passes from one stage to the next: the tape of the sites so far, and the values that are still needed."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

END = "the end"  # the key of the function's return
COMPARISON = "a comparison"  # Python turns one around if its right side is of a subclass, as a ghost is
KEYS = {spelling: COMPARISON for name in ("eq", "ne", "lt", "gt", "le", "ge") for spelling in (name, f"__{name}__")}

# How the tape describes one leaf of a site's result.
NEW, OPERAND, REPEAT, PLAIN, ARGUMENT, HANDLE, OPAQUE = range(7)


# These are plain tuples, since each microbatch makes them anew and they arrive as such.
Write = tuple[int, bool, bool]  # an operand's position, whether its base is meant, and whether that needs a gradient
TapeEntry = tuple[str, Any, Sequence[Any], Sequence[Write]]  # key, structure, leaves, operands written
Read = tuple[int, bytes]  # where the host read a tensor that is no value, and what it got


def value_number(site: int, leaf: int) -> int:
    return site << 20 | leaf


class Value:
    """A tensor that a site made or wrote. A site that returns it again gives it a further number."""

    __slots__ = ("missing", "numbers", "reference")

    def __init__(self, tensor: Tensor, numbers: Sequence[int], missing: bool = False) -> None:
        self.reference, self.numbers, self.missing = weakref.ref(tensor), list(numbers), missing


@dataclass
class Handover:
    """What passes from one stage to the next."""

    tape: list[TapeEntry] = field(default_factory=list)  # by site
    reads: list[Read] = field(default_factory=list)
    numbers: Sequence[Sequence[int]] = ()
    tensors: list[Tensor] = field(default_factory=list)
    random: Sequence[Tensor] = ()  # the generators' states
    shared: Sequence[Sequence[int]] = ()  # groups of the tensors that are views of one memory
    told: dict[int, bytes] = field(default_factory=dict)  # by site. See `effects`.
    terms: Tensor | None = None  # of a part of a batch: how many its loss has added up, if the whole's is their mean
