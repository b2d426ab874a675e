"""The unsplit model's step on one rank, with borrowed weights. Each gradient goes to the rank that holds its weight."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from swaprt.autograd.logits import Lazy
from swaprt.hooks.calls import intercept
from swaprt.model import randomness
from swaprt.model.anatomy import Anatomy
from swaprt.profiler.streaming import Streamed
from swaprt.runtime.call import Call
from swaprt.runtime.external_parameters import ExternalParameters
from swaprt.runtime.losses import Losses, loss_of
from swaprt.state.snapshot import BUFFER, Snapshot, untouched
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.weights.lending import Loans
from swaprt.weights.store import Weights

SAMPLED = 256  # elements of each of a layer's results
Samples = dict[tuple[int, str], list[list[float]]]  # by microbatch and layer: of each result, its norm and a sample


@contextlib.contextmanager
def sampling(anatomy: Anatomy, layers: Collection[str], microbatch: Callable[[], int]) -> Iterator[Samples]:
    """In the order in which the layers return."""
    samples: Samples = defaultdict(list)

    def observe(name: str, module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        result = call(*args, **kwargs)
        if not private.in_backward() and not private.transforming():
            with private.no_torch_function(), private.no_dispatch_modes():
                samples[microbatch(), name] += map(_sample, tree.tensors(result))
        return result

    with contextlib.ExitStack() as stack:
        for name in layers:
            stack.enter_context(intercept(anatomy.named[name], functools.partial(observe, name), runtime=True))
        yield samples


def _sample(tensor: Tensor) -> list[float]:
    if type(tensor) is Lazy:  # they stay so, as in a step, and show in the loss and the gradients
        return []
    flat = tensor.detach().to_dense().reshape(-1)
    flat = flat.abs() if flat.is_complex() else flat if flat.is_floating_point() and flat.itemsize > 1 else flat.float()
    norm = torch.linalg.vector_norm(flat, dtype=torch.promote_types(flat.dtype, torch.float32))
    return [float(norm) / max(len(flat), 1) ** 0.5, *flat[:: len(flat) // SAMPLED | 1].tolist()]


class Reference(NamedTuple):
    loss: float
    samples: Samples
    epsilon: float  # of the least precise dtype that it computed in


def run_unsplit(
    weights: Weights,
    external: ExternalParameters,
    call: Call,
    shares: Sequence[float],
    rank: int,
    take: Callable[[int, Tensor], None],
) -> tuple[Reference, list[int]]:
    """Every rank calls this. It also returns by state the rank on which `take` got each microbatch's gradient."""
    world, anatomy = weights.world, weights.anatomy
    loans, keys = Loans(weights, rank, take), weights.attributes.lasting()
    layers = {name: anatomy.states_in(anatomy.named[name]) for p in call.programs for name in p.record.layers}
    room = max((sum(anatomy.states[i].tensor.nbytes for i in own) for own in layers.values()), default=0)

    def fetch(tensor: Tensor) -> Tensor:
        return loans.fetch(tensor) if loans.has(tensor) else tensor

    streamed = Streamed(world.device.torch, fetch, room)

    def borrowing(work: Callable[[], Reference | None]) -> Callable[[], Reference | None]:
        def borrow() -> Reference | None:
            try:
                return work()
            finally:
                loans.end()

        return borrow if world.rank == rank else loans.serve

    def give(index: int, twin: Tensor) -> None:
        with private.no_torch_function(), private.no_dispatch_modes():
            gradient, twin.grad = twin.grad, None
            if gradient is not None:
                loans.give(index, gradient.detach())

    def install() -> None:
        for state in anatomy.parameters:
            twin = streamed.twin(state.tensor)
            if twin.requires_grad:
                for hook in private.hooks_on_the_gradient(state.tensor):
                    twin.register_hook(hook)
                twin.register_post_accumulate_grad_hook(functools.partial(give, state.index))
        streamed.install(anatomy.modules)

    plain = Snapshot(anatomy.distinct, math.inf, [key for key in keys if not key[1].startswith(BUFFER)])
    with contextlib.ExitStack() as stack:
        stack.callback(plain.restore)
        stack.enter_context(untouched(anatomy, world.device.torch, backward_hooks=True))
        world.gather("borrowing buffers", None, borrowing(install))
        weights.attributes.copy_to([rank], keys)  # only now, since they may refer to the weights
        with external.untouched(), call.side.untouched():
            step = functools.partial(_step, weights, external, call, shares, streamed, layers)
            found = world.gather("running the unsplit model", Reference | None, borrowing(step))[rank]
    assert found is not None
    return found, loans.lenders


def _step(
    weights: Weights,
    external: ExternalParameters,
    call: Call,
    shares: Sequence[float],
    streamed: Streamed,
    layers: Mapping[str, object],
) -> Reference:
    world, anatomy, number = weights.world, weights.anatomy, 0
    losses = Losses(world.device, shares, call.rules, training=True)

    def with_weights(module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> object:
        streamed.bring(list(module.parameters()))  # for a kernel that is no operator
        torch.clear_autocast_cache()  # it would keep a cast of every weight
        world.state.progress += 1
        return call(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in layers:
            stack.enter_context(intercept(anatomy.named[name], with_weights, runtime=True))
        samples = stack.enter_context(sampling(anatomy, layers, lambda: number))
        for number, microbatch in enumerate(call.microbatches):
            batch = microbatch.build(lambda tensor: tensor.to(world.device.torch, copy=True))
            randomness.start_stream(world.device, (*call.stream, number), python=True)
            with streamed.running():
                with streamed:
                    result = call.function(anatomy.model, batch)
                torch.clear_autocast_cache()
                if (roots := losses.finish(number, result)) is not None:
                    external.look(roots.tensors)
                    with private.no_autocast():
                        private.run_backward(tuple(roots.tensors), tuple(roots.gradients))
    summary, sums = losses.summary()
    assert sums is not None
    return Reference(loss_of(losses.combine([summary], [sums])), dict(samples), streamed.coarsest)
