"""Calls whose backward pass comes later, when the script's own reaches their outputs.

    the script's graph    inputs ──> Resume ──> outputs ──> loss        the same on every rank
                                       │
    this rank's stages            leaves ──> ... ──> roots              one graph for each microbatch

`Resume.backward` runs the backward actions. It alone holds the stages' graphs, so dropping the outputs frees them.
If it can, it leaves those actions to the open step.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swaprt.autograd import weight_grads
from swaprt.comm import transactions
from swaprt.errors import OutOfStepError, SplitError, UsageError
from swaprt.own_calls.guard import Guarded
from swaprt.own_calls.open_step import OpenStep, Patience
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.flights import Graphs
from swaprt.runtime.results import Delivery
from swaprt.runtime.timetable import Passes
from swaprt.state.side_state import SideState
from swaprt.support import private, tracebacks
from swaprt.weights.store import Holders, Weights
from swaprt.weights.sums import sum_over_ranks

ALIKE = 0.02  # ranks whose gradients' norms differ by more have not computed the same loss


@dataclass(eq=False)
class OpenCall:
    number: int
    name: str
    call: Call  # without its batch, which may refer to the outputs
    graphs: Graphs
    deployment: Deployment
    holders: Holders
    counts: list[int]  # by microbatch: its outputs that need gradients
    elements: int  # in its batch
    size: float  # of its activations on this rank
    refusal: str  # why it can have no backward pass
    outputs: Sequence[weakref.ref[Tensor]] = ()


class Seeds(NamedTuple):
    """What the script's backward pass brings to a call."""

    gradients: Sequence[Tensor | None]  # of its outputs
    shared: Sequence[bool]  # which of those have other holders
    retained: bool
    trains: bool


class Resuming(NamedTuple):
    """What a rank says as backward reaches a call."""

    number: int
    given: list[bool]  # the outputs that have gradients
    retained: bool
    trains: bool
    norm: float
    patience: Patience


class Resume(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Sequence[Tensor | None]], outputs: list[Tensor], *_: Tensor) -> Any:
        ctx.resume = backward
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, None, None, *ctx.resume(gradients)


class Ends(NamedTuple):
    """Of a call's backward pass."""

    run: Callable[[Deployment, Call], None]
    postpone: Callable[[Call], None]  # counts one that is left for later


class OpenCalls:
    def __init__(self, number: int, step: OpenStep, ends: Ends, weights: Weights, may_swap: bool) -> None:
        self._pipeline, self._step, self._ends, self._weights, self._may_swap = number, step, ends, weights, may_swap
        self._world, self._numbers = weights.world, itertools.count()
        self.open: weakref.WeakSet[OpenCall] = weakref.WeakSet()  # ranks may collect a dropped one at different times
        self.on_open: Callable[[OpenCall], object] = id
        self.relay: Callable[[OpenCall, Seeds], list[Tensor | None]] | None = None  # has the other ranks `resume` too

    def _size(self, call: Call, deployment: Deployment) -> tuple[float, float]:
        """Of what it saves, and of its temporaries. Attention grows with the square of a length."""
        saved = temporary = 0.0
        for number in deployment.share(len(call.microbatches)):
            footprint = call.programs[number].footprint
            growth = call.microbatches[number].elements() / footprint.elements
            saved += (footprint.least_saved if call.frugal else footprint.saved) * max(growth, growth**2)
            temporary = max(temporary, footprint.temporary * growth)
        return saved, temporary

    def make_room(self, call: Call, deployment: Deployment) -> float:
        """If the open calls could outgrow the budget with this one, recompute as the script would, then swap.

        Returns the bytes that the others take.
        """
        footprint, held = call.programs[0].footprint, sum(other.size for other in self.open)
        assert call.graphs is not None
        call.graphs.frugal = False
        call.graphs.frugal = held + sum(self._size(call, deployment)) > footprint.room
        saved, temporary = self._size(call, deployment)
        saved += held
        if self._may_swap and saved + temporary > footprint.room:
            limit = max(0, int(footprint.room - temporary - 2 * footprint.largest))
            self._weights.memory.limit_activations(limit, footprint.largest // 2, int(saved) - limit)
        return held

    def attach(
        self,
        name: str,
        call: Call,
        deployment: Deployment,
        inputs: Sequence[Tensor],
        outputs: Sequence[Delivery],
        refusal: str,
    ) -> None:
        """Have the script's backward pass go on from the `outputs`, through the stages, to the `inputs`."""
        assert call.graphs is not None
        places = [(output.tensors, index) for output in outputs for index in output.needy]
        resumed = replace(
            call.hollowed(),
            function=_never,
            resumed=True,
            side=SideState(),
            repeatable=False,
            origin=tracebacks.users_line(),
        )
        elements = sum(microbatch.elements() for microbatch in call.microbatches)
        counts, size = [len(output.needy) for output in outputs], self._size(call, deployment)[0]
        own = OpenCall(
            next(self._numbers),
            name,
            resumed,
            call.graphs,
            deployment,
            self._weights.holders,
            counts,
            elements,
            size,
            refusal,
        )
        if places:
            self.open.add(own)
            self.on_open(own)
            plain = [tensors[index] for tensors, index in places]
            attached = Resume.apply(lambda gradients: self._backward(own, gradients), plain, _anchor(), *inputs)
            own.outputs = list(map(weakref.ref, attached))
            for (tensors, index), tensor in zip(places, attached, strict=True):
                tensors[index] = tensor

    def close(self) -> None:
        for own in self.open:
            own.refusal = "its Pipeline has been closed since"
            own.graphs.flights.clear()
        self.open.clear()

    def _backward(self, own: OpenCall, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        shared = [gradient is not None and weight_grads.is_shared(gradient) for gradient in gradients]
        seeds = Seeds(gradients, shared, private.retaining_graph(), private.accumulating())
        return (self.relay or self.resume)(own, seeds)

    def resume(self, own: OpenCall, seeds: Seeds) -> list[Tensor | None]:
        """Run the call's backward pass, or leave it for later. Returns the gradients of its inputs."""
        step, graphs, name = self._step, own.graphs, f"backward() through {own.name}"
        gradients, shared, graphs.retained, graphs.trains = seeds

        def note() -> Resuming:
            self._check(own)
            _refuse_watched_outputs(own, gradients)
            norms = [_norm(gradient) for gradient in gradients if gradient is not None and self._world.relay is None]
            given, norm = [gradient is not None for gradient in gradients], math.hypot(*map(float, norms))
            return Resuming(own.number, given, graphs.retained, graphs.trains, norm, step.patience(own.call))

        with (
            transactions.uncovered(name),
            step.during_call(),
            self._world.call(name, Resuming, note, self._pipeline, patient=True) as notes,
        ):
            _compare(notes, own.name)
            own.refusal = "backward has been through it before. Pass retain_graph=True to the first backward()"
            self.open.discard(own)
            self._world.postponed = all(note.patience.may_wait for note in notes)
            if self._world.postponed:
                self._seed(own, gradients, shared)
                step.owe(own.call, own.elements, all(note.patience.fitting for note in notes))
                self._ends.postpone(own.call)
                return []
            step.advise(own.call, [note.patience for note in notes])
            step.finish()
            self._seed(own, gradients)
            with private.no_saved_tensor_hooks():
                self._ends.run(own.deployment, replace(own.call, origin=""))
            step.note_backward(own.call.programs[0])
            if graphs.retained:
                own.refusal = ""
                self.open.add(own)
            return sum_over_ranks(self._world, list(graphs.leaves.values()))

    def _check(self, own: OpenCall) -> None:
        if torch.is_grad_enabled():
            raise SplitError(
                f"create_graph=True asks for a second derivative through {own.name}, and that cannot cross a cut. "
                "Take the first one inside the loss function of pipe.step, which keeps those layers on one rank."
            )
        if own.holders is not self._weights.holders and not all(
            map(frozenset.__le__, own.holders, self._weights.holders)
        ):
            own.refusal = "layers have moved since. Call backward() before pipe.reassign"
        if own.refusal:
            raise UsageError(f"There can be no backward pass through this call of {own.name}: {own.refusal}.")
        nodes = (node for flight in own.graphs.flights.values() for node in flight.nodes)
        if private.in_backward() and any(map(private.will_run_node, nodes)):
            raise SplitError(
                f"The loss uses a tensor that a hook or an attribute has taken from inside {own.name}, and only rank "
                f"{self._world.rank} has it. Return it from the model, or from fn in pipe.forward(batch, fn)."
            )

    def last_stage(self, own: OpenCall) -> int:
        deployment, programs = own.deployment, list(dict.fromkeys(own.call.programs))
        return len(deployment.timetable(programs, len(deployment.share(len(own.counts))), Passes.BACKWARD).ranks) - 1

    def _seed(self, own: OpenCall, gradients: Sequence[Tensor | None], shared: Sequence[bool] = ()) -> None:
        """For a pass that runs later, those that are `shared` are copied, and outputs without a seed are let go of."""
        last, starts = self.last_stage(own), list(itertools.accumulate(own.counts, initial=0))
        for microbatch, number in enumerate(own.deployment.share(len(own.counts))):
            if (flight := own.graphs.flights.get((last, own.call.root_of(microbatch)))) is not None:
                flight.seeds = gradients[starts[number] : starts[number + 1]]
                if shared:
                    rows = zip(flight.outputs, flight.seeds, shared, strict=True)
                    pairs = [(out, seed.clone() if copy else seed) for out, seed, copy in rows if seed is not None]
                    flight.outputs, flight.seeds = [out for out, _ in pairs], [seed for _, seed in pairs]


class Reach(NamedTuple):
    call: bool
    guarded: bool  # a weight whose gradient an open step is adding to


def reach_of(roots: Sequence[Any]) -> Reach:
    """Of a backward pass from these tensors or edges."""
    pending = [node for root in roots if (node := root.grad_fn if isinstance(root, Tensor) else root.node) is not None]
    seen = set(pending)
    while pending:
        earlier = {other for other, _ in pending.pop().next_functions if other is not None} - seen
        seen |= earlier
        pending += earlier
    leaves = (node.variable for node in seen if not node.next_functions and hasattr(node, "variable"))
    return Reach(any(hasattr(node, "resume") for node in seen), any(isinstance(leaf, Guarded) for leaf in leaves))


def _anchor() -> Tensor:
    return torch.empty(0, device="cpu", requires_grad=True)


def _never(*_: object) -> None:
    """Backward calls no function."""


def _norm(gradient: Tensor) -> Tensor:
    dense = gradient.to_dense()
    return torch.linalg.vector_norm(dense, dtype=torch.promote_types(dense.dtype, torch.float32))


def _compare(notes: Sequence[Resuming], name: str) -> None:
    for rank, note in enumerate(notes):
        norms = note.norm, notes[0].norm
        if note[:-2] != notes[0][:-2] or (all(map(math.isfinite, norms)) and not math.isclose(*norms, rel_tol=ALIKE)):
            raise OutOfStepError(
                f"Ranks 0 and {rank} differ in their backward passes through {name}. Every rank must compute the same "
                "loss from the same outputs, with the same labels."
            )


def _refuse_watched_outputs(own: OpenCall, gradients: Sequence[Tensor | None]) -> None:
    """What flows from one output to another, as from a loss to its logits, stays inside the call."""
    for reference, gradient in zip(own.outputs, gradients, strict=True):
        if gradient is None and (output := reference()) is not None:
            if output.retains_grad or private.has_gradient_hooks(output):
                raise SplitError(
                    f"A result of {own.name} has retain_grad() or a hook, and would get no gradient from a loss that "
                    "the model has computed itself. Compute the loss from that result, outside the model."
                )
