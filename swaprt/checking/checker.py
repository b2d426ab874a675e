"""`pipe.check`: a step of the split model, compared with the unsplit model's on the first rank and on the last.

With two of them, a layer that computes differently on one rank is found wherever it is placed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from swaprt.checking.reference import Reference, Samples, run_unsplit, sampling
from swaprt.comm.transactions import Changes, survives
from swaprt.driver import rounding
from swaprt.driver.calls import Calls
from swaprt.driver.trial import without_trace
from swaprt.errors import MismatchError
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.losses import Losses, loss_of
from swaprt.runtime.runner import Runner
from swaprt.runtime.watch import WatchedRun
from swaprt.split import interception
from swaprt.support import private
from swaprt.support.tracebacks import UsersFramesOnly
from swaprt.weights.store import Weights

FLOOR = 0.05  # of the model's typical gradient. A smaller one, such as a key's bias, may be nothing but rounding.


class Gap(NamedTuple):
    """Between one weight's two gradients, as norms."""

    state: int
    error: float
    size: float


def _distance(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape:
        return math.inf
    agree = (got == want) | (got.isnan() & want.isnan())
    return float(torch.linalg.vector_norm((got - want).masked_fill(agree, 0)).nan_to_num(math.inf, math.inf))


def _size(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0)))


def _relative(got: Sequence[float], want: Sequence[float]) -> float:
    one, other = (torch.tensor(values, dtype=torch.float64, device="cpu") for values in (got, want))
    error = _distance(one, other)
    return error and error / (_size(other) or 1e-30)


def _on_host(gradient: Tensor) -> Tensor:
    return gradient.detach().to_dense().to("cpu", torch.promote_types(gradient.dtype, torch.float32), copy=True)


class Checker:
    def __init__(self, runner: Runner, weights: Weights, shares: Sequence[float]) -> None:
        self._runner, self._weights, self._shares = runner, weights, shares
        self._world, self._anatomy = weights.world, weights.anatomy

    def run(self, deployment: Deployment, call: Call) -> float:
        """Every rank calls this. Returns the largest relative error."""
        self._call, self._placement = replace(call, counted=frozenset()), call.programs[0].ranks
        with private.no_torch_function():
            updating = [private.hooks_after_accumulation(state.tensor) for state in self._anatomy.parameters]
        with private.emptied(updating):
            loss, samples, gradients = self._run_split(deployment)
            return max(self._compare(rank, loss, samples, gradients) for rank in sorted({0, self._world.size - 1}))

    def _run_split(self, deployment: Deployment) -> tuple[float, Samples, dict[int, Tensor]]:
        world, weights, call = self._world, self._weights, self._call
        losses = Losses(world.device, self._shares, call.rules, training=True)
        layers = {name for program in call.programs for name in program.record.layers}
        with sampling(self._anatomy, layers, lambda: cast(WatchedRun, interception.current.run).microbatch) as own:
            with without_trace(self._runner, weights, deployment, call, hooks=True):
                outcome = self._runner.run(deployment, call, losses)
                held = [state for state in weights.local_parameters() if state.tensor.grad is not None]
                gradients = {state.index: _on_host(cast(Tensor, state.tensor.grad)) for state in held}
        shares = world.exchange("comparing the layers' results", Samples, dict(own))
        samples = {key: found for share in shares for key, found in share.items()}
        return loss_of(losses.combine(outcome.summaries, outcome.loss_sums)), samples, gradients

    def _compare(self, rank: int, loss: float, samples: Samples, gradients: dict[int, Tensor]) -> float:
        sums: dict[int, Tensor] = {}
        squares: dict[int, float] = {}  # of the microbatches' gradients, which may cancel out

        def take(index: int, gradient: Tensor) -> None:
            part = _on_host(gradient)
            squares[index] = squares.get(index, 0.0) + _size(part) ** 2
            sums[index] = sums[index].add_(part) if index in sums else part

        reference, lenders = run_unsplit(self._weights, self._runner.external, self._call, self._shares, rank, take)
        own = []
        for index in sorted(index for index in {*sums, *gradients} if lenders[index] == self._world.rank):
            got, want = gradients.get(index), sums.pop(index, None)
            if got is None or want is None:
                own.append(Gap(index, math.inf, 0.0))
            else:
                own.append(Gap(index, _distance(got, want), max(_size(want), squares[index] ** 0.5)))
        gaps = [gap for share in self._world.exchange("comparing gradients", list[Gap], own) for gap in share]
        self._limit, self._rank = rounding.tolerance(rounding.precision_at(reference.epsilon), "gradients"), rank
        return max(self._check_forward(reference, loss, samples), self._check_gradients(gaps))

    def _refuse(self, unit: str, what: str, error: float) -> MismatchError:
        size = f"by {error:.1e} of its size, and rounding explains {self._limit:.0e}" if error < math.inf else "wholly"
        where = f" (rank {self._placement[unit]})" if unit in self._placement else ""
        return MismatchError(
            f"The first that differs from the unsplit model on rank {self._rank} is {unit}{where}: {what} differs "
            f"{size}. Look there for code that depends on the rank or the device, or on state outside the model."
        )

    def _check_forward(self, reference: Reference, loss: float, samples: Samples) -> float:
        largest = 0.0
        for (microbatch, layer), expected in reference.samples.items():
            found = samples.get((microbatch, layer), [])
            errors = [math.inf] * (len(found) != len(expected))
            for got, want in zip(found, expected, strict=False):
                errors += [_relative(got[:1], want[:1]), _relative(got, want)] if got else []
            if (largest := max([largest, *errors])) > self._limit:
                raise self._refuse(layer, f"its result for microbatch {microbatch}", largest)
        error = _relative([loss, 1e-2], [reference.loss, 1e-2])  # a loss near zero may be a sum of larger terms
        if error > self._limit:
            raise self._refuse("the loss", f"{loss:.6g}, in place of {reference.loss:.6g},", error)
        return max(largest, error)

    def _check_gradients(self, gaps: Sequence[Gap]) -> float:
        """A fault in backward spoils all that comes before it in forward, so the last such layer is the first."""
        states, record = self._anatomy.states, self._call.programs[0].record
        elements = {gap.state: states[gap.state].tensor.numel() for gap in gaps}
        typical = math.sqrt(sum(gap.size**2 for gap in gaps) / max(sum(elements.values()), 1))
        errors = {
            gap.state: gap.error and gap.error / (max(gap.size, FLOOR * typical * elements[gap.state] ** 0.5) or 1e-30)
            for gap in gaps
        }
        units = list(dict.fromkeys(visit.unit for visit in record.visits))
        users = {index: unit for unit in reversed(units) for index in record.uses[unit]}
        if wrong := [index for index, error in errors.items() if error > self._limit]:
            index = max(wrong, key=lambda i: (units.index(users[i]) if i in users else -1, i))
            raise self._refuse(
                users.get(index, states[index].name), f"the gradient of {states[index].name}", errors[index]
            )
        return max(errors.values(), default=0.0)


@UsersFramesOnly()
@survives("pipe.check()", Changes.GRADIENTS)
def check(calls: Calls, batch: object) -> float:
    driver = calls.driver
    with calls.open(calls.request("pipe.check()", None, batch, training=True)) as (call, shares):
        checker = Checker(driver.runner, calls.weights, shares)
        return driver.adapter.persist(call, lambda call: checker.run(driver.deployment, call))
