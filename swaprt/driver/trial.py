"""Times the layers where they are, in a few steps that leave no trace."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from swaprt.driver import calibration
from swaprt.model.snapshot import untouched
from swaprt.plan.problem import Seconds
from swaprt.runtime import stopwatch
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.executor import Call
from swaprt.runtime.microbatches import split
from swaprt.runtime.results import Collector, Losses
from swaprt.runtime.runner import Runner
from swaprt.signatures import BatchFunction
from swaprt.weights.store import Weights


class Timing(NamedTuple):
    seconds: float
    samples: list[dict[str, Seconds]]  # by microbatch


def time_layers(
    runner: Runner, weights: Weights, deployment: Deployment, function: BatchFunction, seed: int
) -> list[calibration.Round]:
    """Every rank calls this, right after the first plan is deployed."""
    world, blueprint, plan = weights.world, deployment.blueprint, deployment.plan
    program, count = deployment.program(blueprint.recordings[0].number), calibration.MICROBATCHES * plan.replicas
    first = split(blueprint.example, blueprint.microbatches)[0]
    call = Call(function, program.training, [first] * count, [program] * count, (seed, 0, 0))
    rounds: list[calibration.Round] = []
    lengths: list[float] = []
    while not calibration.enough(lengths):
        start = time.perf_counter()
        collector = Losses(world.device, [1 / count] * count, 1.0, None, True) if call.training else Collector()
        with _gradients_and_buffers_kept(weights, blueprint.written):
            with untouched(weights.anatomy, world.device.torch), runner.external.untouched():
                laps = runner.run(deployment, call, collector, timed=range(count)).execution.laps
        world.device.synchronize()
        own = Timing(time.perf_counter() - start, [stopwatch.total(laps[number]) for number in sorted(laps)])
        timings = world.exchange("timing the layers", Timing, own)
        lengths.append(timings[0].seconds)
        rounds.append([timing.samples for timing in timings[: len(plan.ranks)]])
    return rounds[1:]


@contextlib.contextmanager
def _gradients_and_buffers_kept(weights: Weights, written: Collection[int]) -> Iterator[None]:
    gradients = [(state.tensor, state.tensor.grad) for state in weights.local()]
    contents = [(state.tensor, state.tensor.detach().clone()) for state in weights.local() if state.index in written]
    for tensor, _ in gradients:
        tensor.grad = None
    try:
        yield
    finally:
        for tensor, gradient in gradients:
            tensor.grad = gradient
        for tensor, content in contents:
            tensor.detach().copy_(content)
