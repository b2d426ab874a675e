"""Rank 0 records a function for all. If it needs real weights that it lacks, the ranks that hold them lend them."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from swaprt.errors import UsageError
from swaprt.profiler.standins import contents
from swaprt.runtime.microbatches import Microbatch
from swaprt.signatures import BatchFunction
from swaprt.split.discovery import Discovery
from swaprt.split.record import Record
from swaprt.weights.store import Weights

_REQUEST, _LOAN = "a request for a weight", "a lent weight"


def record(
    weights: Weights,
    function: BatchFunction,
    microbatch: Microbatch,
    training: bool,
    opened: Collection[str],
    written: Collection[int],
    pinned: Collection[str],
) -> Record:
    """Every rank calls this."""
    world, anatomy, holders, transport = weights.world, weights.anatomy, weights.holders, weights.world.transport
    states = {id(state.tensor): state for state in anatomy.states}
    lenders = sorted({min(ranks) for ranks in holders if ranks and 0 not in ranks})
    transport.warm((0, lender) for lender in lenders)

    def advance() -> None:
        world.state.progress += 1

    def fetch(tensor: Tensor) -> Tensor:
        state = states.get(id(tensor))
        if state is None or not holders[state.index]:
            stored = None if state is None else weights.source.read(state, tensor)
            return contents(tensor) if stored is None else stored
        if (lender := min(holders[state.index])) == 0:
            return weights.contents(tensor)
        transport.send(lender, _REQUEST, state.index)
        return transport.take(lender, _LOAN).tensors[0]

    def discover() -> Record:
        buffers = {index for index in written if not anatomy.states[index].is_parameter}
        batch, device = microbatch.build(), world.device.torch
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(training):
                return Discovery(
                    anatomy, device, function, batch, fetch, advance, set(opened), buffers, pinned
                ).record()
        finally:
            for lender in lenders:
                transport.send(lender, _REQUEST, None)
            transport.flush()

    def lend() -> None:
        while world.rank in lenders and (index := transport.take(0, _REQUEST).data) is not None:
            transport.send(0, _LOAN, tensors=[weights.contents(anatomy.states[index].tensor)])
        transport.flush()

    made = world.gather("recording the model", Record | None, lend if world.rank else discover)[0]
    if made is None or not made.visits:
        raise UsageError("The model has no layers or parameters, so there is nothing to place.")
    return made
