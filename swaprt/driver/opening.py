"""How a call on a batch opens: the ranks compare batches and modes, and hear of any order from the coordinator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from swaprt.control.messages import Order
from swaprt.errors import OutOfStepError


class Opening(NamedTuple):
    batch: int | None  # a digest, unless the batch has tensors that only some ranks hold
    modes: int  # a digest of which modules are in train mode, and which weights train
    scale: float
    recordings: list[int | None]  # the number of the one that serves each kind of microbatch, if there is one
    order: Order | None  # only rank 0 gets any
    meters: int  # tables in the function's `SideState`
    seed: int  # from the script's random state, for a call without gradients
    notes: list[Any]  # by feature


def compare(openings: Sequence[Opening], name: str, step: int) -> None:
    comparable = all(opening.batch is not None for opening in openings)
    for rank, opening in enumerate(openings):
        if comparable and opening.batch != openings[0].batch:
            raise OutOfStepError(
                f"Ranks 0 and {rank} got different batches in {name}, at step {step}. Every rank must "
                "iterate over the same, whole batches. Loop over job.share(loader), so that rank 0 loads them for all. "
                "Or remove any DistributedSampler, and call swaprt.init() before anything that draws random numbers. "
                "What only some ranks draw, such as noise for their gradients, needs a torch.Generator of its own."
            )
        if opening.scale != openings[0].scale:
            raise OutOfStepError(
                f"Rank 0 gave {name} scale={openings[0].scale!r}, and rank {rank} scale={opening.scale!r}. "
                "They must all give the same."
            )
        if opening.modes != openings[0].modes:
            raise OutOfStepError(
                f"Ranks 0 and {rank} differ in train and eval modes, or in requires_grad, in {name}. "
                "Set them on every rank."
            )


def common_recordings(openings: Sequence[Opening]) -> list[int | None]:
    """None wherever some rank has no recording, or another one."""
    columns = zip(*(opening.recordings for opening in openings), strict=True)
    return [numbers[0] if len(set(numbers)) == 1 else None for numbers in columns]
