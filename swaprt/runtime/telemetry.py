"""What a rank tells the coordinator about its steps: their pace, and now and then its layers' times."""

from __future__ import annotations

import time

import torch
from torch import Tensor

from swaprt.comm.world import World
from swaprt.devices.device import Mark
from swaprt.runtime.stopwatch import Lap, total

SAMPLE_SECONDS = 0.05  # layers are timed at most this often


class Telemetry:
    def __init__(self, world: World) -> None:
        self._world = world
        self._laps: list[Lap] = []  # on a GPU, they can be read only once it has caught up
        self._loss: tuple[Tensor, Mark] | None = None  # likewise
        self._plan = self._microbatches = 0
        self._began = self._sampled = self._ended = 0.0
        self._scale = 1.0

    def begin_step(self) -> bool:
        """Whether to time the layers in this step."""
        self._report()
        self._began = time.perf_counter()
        if self._laps or self._began < self._sampled + SAMPLE_SECONDS:
            return False
        self._sampled = self._began
        return True

    def end_step(self, step: int, batch_size: int, microbatches: int, laps: list[Lap], plan: int, scale: float) -> None:
        """The microbatch that was timed is `scale` times as large as the plan's."""
        state, now = self._world.state, time.perf_counter()
        elapsed, self._ended = now - (self._ended or self._began), now
        state.step, state.batch_size = step, batch_size
        state.step_seconds = 0.7 * state.step_seconds + 0.3 * elapsed if state.step_seconds else elapsed
        if laps:
            self._laps, self._plan, self._microbatches, self._scale = laps, plan, microbatches, scale
        elif self._sampled == self._began:  # this rank has no layers
            state.busy = 0.0
        self._report()

    def note_loss(self, loss: Tensor) -> None:
        device = self._world.device
        if device.asynchronous and self._loss is None:
            self._loss = device.host_buffer(4).view(torch.float32).copy_(loss, non_blocking=True), device.mark()
        elif not device.asynchronous:
            self._world.state.loss = float(loss)

    def _report(self) -> None:
        world = self._world
        if self._loss is not None and world.device.reached(self._loss[1]):
            world.state.loss, self._loss = float(self._loss[0]), None
        if self._laps and all(world.device.reached(lap.last_mark) for lap in self._laps):
            sample, self._laps = total(self._laps), []
            usual = {unit: (f / self._scale, b / self._scale, w / self._scale) for unit, (f, b, w) in sample.items()}
            world.agent.add_sample(self._plan, usual)
            working = self._microbatches * sum(forward + backward for forward, backward, _ in sample.values())
            world.state.busy = min(1.0, working / world.state.step_seconds)
