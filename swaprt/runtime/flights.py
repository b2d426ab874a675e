"""What a microbatch has between a stage's forward and its backward, and how it enters and leaves the stage."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.comm import layouts
from swaprt.model import randomness
from swaprt.runtime.recomputing import Recomputation
from swaprt.runtime.stopwatch import Lap
from swaprt.split.tape import Handover, Read, TapeEntry
from swaprt.support import private
from swaprt.swap.activations import Stash


class Values(NamedTuple):
    """The header of a message to the next stage. See `Handover`."""

    tape: Sequence[TapeEntry]
    reads: Sequence[Read]
    numbers: Sequence[Sequence[int]]
    needy: Sequence[int]  # the tensors that need gradients
    random: Sequence[bytes]  # empty if the stage drew nothing
    shared: Sequence[Sequence[int]]
    strides: Sequence[tuple[int, Sequence[int]]]  # of the tensors that are not contiguous
    told: dict[int, bytes]


@dataclass
class Flight:
    """A microbatch in a stage, between its forward and its backward."""

    outputs: list[Tensor] = field(default_factory=list)  # those that need gradients
    output_sizes: list[int] = field(default_factory=list)
    seeds: Sequence[Tensor | None] = ()  # their gradients, on the last stage
    input_sizes: list[int] = field(default_factory=list)
    input_gradients: list[Tensor | None] = field(default_factory=list)
    lap: Lap | None = None
    recomputations: list[weakref.ref[Recomputation]] = field(default_factory=list)
    nodes: list[object] = field(default_factory=list)  # of its graph, if that outlives the call

    def arrive(self, values: Values, tensors: list[Tensor]) -> Handover:
        self.input_sizes = [_size(tensors[index]) for index in values.needy]
        self.input_gradients = [None] * len(values.needy)
        states = [randomness.from_bytes(state) for state in values.random]
        return Handover(
            list(values.tape), list(values.reads), values.numbers, tensors, states, values.shared, values.told
        )

    def enter(self, values: Values, tensors: list[Tensor], anchor: Tensor) -> None:
        """Replace the tensors that have arrived by those that the stage computes on."""
        for index, strides in values.strides:
            tensors[index] = layouts.spread(tensors[index], strides)
        if (needy := values.needy) and torch.is_grad_enabled():
            entered = _enter(anchor, lambda: [tensors[index] for index in needy], self.input_gradients)
            for index, tensor in zip(needy, entered, strict=True):
                tensors[index] = tensor

    def hand_on(self, tensors: list[Tensor], anchor: Tensor) -> list[Tensor]:
        """For a graph of its own on this rank, whose backward pass fills in this one's `seeds`."""
        self.outputs = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        self.seeds = seeds = [None] * len(self.outputs)
        entered = _enter(anchor, lambda: [tensor.detach() for tensor in self.outputs], seeds) if seeds else ()
        others = dict(zip(map(id, self.outputs), entered, strict=True))
        return [others.get(id(tensor), tensor) for tensor in tensors]

    def leave(self, out: Handover, fresh: list[Tensor]) -> Values:
        """`fresh` has the generators' states at the start of the microbatch, if the next stage can make those too."""
        needy = [index for index, tensor in enumerate(out.tensors) if tensor.requires_grad]
        self.outputs = [out.tensors[index] for index in needy]
        self.output_sizes = [_size(tensor) for tensor in self.outputs]
        unused = fresh and all(map(torch.equal, out.random, fresh))
        states = [] if unused else [randomness.to_bytes(state) for state in out.random]
        gapped = [i for i, t in enumerate(out.tensors) if t.layout is torch.strided and not t.is_contiguous()]
        strides = [(index, out.tensors[index].stride()) for index in gapped]
        return Values(out.tape, out.reads, out.numbers, needy, states, out.shared, strides, out.told)


class Graphs:
    """What a call leaves on this rank if its backward pass comes later."""

    def __init__(self, device: torch.device, inputs: Sequence[Tensor], outlive_inputs: bool = False) -> None:
        """The stages compute on leaves in place of the `inputs`, which are those that need gradients.

        If the graphs may `outlive_inputs` and outputs, they share no memory with those.
        """
        self.outlive_inputs = outlive_inputs
        self.frugal = False  # they recompute all that the script has checkpointed
        self.hooked = False  # a stage has registered a hook, which may be waiting for its backward pass
        self.flights: dict[tuple[int, int], Flight] = {}  # by stage and microbatch
        self.stashes: dict[tuple[int, int], Stash] = {}
        self.anchor = torch.empty(0, device=device, requires_grad=True)
        self.leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in inputs}
        self.retained = False  # by the backward pass that is running
        self.trains = True  # that pass adds to the weights' gradients

    def for_backward(self) -> dict[tuple[int, int], Flight]:
        flights, self.flights = self.flights, self.flights if self.retained else {}
        for flight in flights.values():
            flight.input_gradients[:] = [None] * len(flight.input_gradients)
        return {key: replace(flight) for key, flight in flights.items()}


class _Entry(torch.autograd.Function):
    """Hands a stage its inputs as non-leaves, which may be written in place, and collects their gradients."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, holder: Callable[[], list[Tensor]], gradients: list[Tensor | None]
    ) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return tuple(holder())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        for index, (old, new) in enumerate(zip(ctx.gradients, gradients, strict=True)):
            if new is not None:
                ctx.gradients[index] = new if old is None else old + new
        return None, None, None


_enter = private.bare_apply(_Entry)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize
