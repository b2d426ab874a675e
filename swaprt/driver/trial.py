"""Calls that leave no trace, and the few of them that time the layers where they are."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from swaprt.driver import calibration
from swaprt.plan.problem import Seconds
from swaprt.runtime import stopwatch
from swaprt.runtime.call import Call
from swaprt.runtime.deployment import Deployment
from swaprt.runtime.losses import Losses
from swaprt.runtime.results import Collector
from swaprt.runtime.runner import Runner
from swaprt.state import captures
from swaprt.state.snapshot import Snapshot, untouched
from swaprt.weights.store import Weights


class Timing(NamedTuple):
    seconds: float
    samples: list[dict[str, Seconds]]  # by microbatch


def time_layers(
    runner: Runner, weights: Weights, deployment: Deployment, call: Call, has_loss: bool, is_followed_up: bool
) -> list[calibration.Round]:
    """Every rank calls this, under the first plan. It `is_followed_up` if the first real steps get a say."""
    world, count = weights.world, len(call.microbatches)
    rounds: list[calibration.Round] = []
    lengths: list[float] = []
    while not calibration.enough(lengths):
        start = time.perf_counter()
        collector = Losses(world.device, [1 / count] * count, call.rules, True) if has_loss else Collector()
        with without_trace(runner, weights, deployment, call, hooks=False):
            laps = runner.run(deployment, replace(call, counted=frozenset()), collector, range(count)).execution.laps
        world.device.synchronize()
        own = Timing(time.perf_counter() - start, [stopwatch.total(laps[number]) for number in sorted(laps)])
        timings = world.exchange("timing the layers", Timing, own)
        lengths.append(timings[0].seconds)
        rounds.append([timing.samples for timing in timings[: deployment.mesh.stages]])
        if len(rounds) == 1 and lengths[0] > calibration.BRIEF:
            if is_followed_up or calibration.confirms(deployment.plan, rounds[0]):
                break
    return rounds[1:] or rounds


@contextlib.contextmanager
def without_trace(runner: Runner, weights: Weights, deployment: Deployment, call: Call, hooks: bool) -> Iterator[None]:
    """Inside, there are no gradients at first, and backward `hooks` may be off. No layer may move."""
    anatomy, attributes, device = weights.anatomy, weights.attributes, weights.world.device
    state = Snapshot(anatomy.distinct, math.inf, runner.watch.expected(deployment.blueprint.findings | runner.noted))
    noted, holders, gradients = runner.noted, dict(attributes.holders), []
    for parameter in (state.tensor for state in weights.local_parameters()):
        gradients.append((parameter, None if parameter.grad is None else parameter.grad.cpu()))  # they leave room
        parameter.grad = None
    try:
        with untouched(anatomy, device.torch, hooks), runner.external.untouched(), call.side.untouched():
            with captures.put_back(anatomy.modules, call.function):
                yield
    finally:
        state.restore()
        runner.noted, attributes.holders = noted, holders
        for parameter, gradient in gradients:
            parameter.grad = None if gradient is None else gradient.to(device.torch)
