"""A worker that is lost between a call and its backward pass takes activations along. So the call is made again."""

from __future__ import annotations

import torch
from torch import Tensor

from swaprt.compat.splits import Split
from swaprt.errors import LostWorkerError
from swaprt.model import randomness
from swaprt.own_calls.open_calls import OpenCall
from swaprt.remote.switches import Switches
from swaprt.state import captures
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Kwargs


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class Replay:
    """Every rank makes one before the call."""

    def __init__(self, split: Split, path: str, args: Args, kwargs: Kwargs) -> None:
        world = split.weights.world
        self._split, self._workers, self._path = split, world.workers, path
        self._arguments = tree.map_tensors(_copy, (args, kwargs))
        self._switches, self._random = Switches.now(world.device.torch), randomness.capture(world.device)

    def has_run(self) -> None:
        """The call may itself have been repeated on fewer ranks."""
        self._workers = self._split.weights.world.workers

    @property
    def is_needed(self) -> bool:
        return self._split.weights.world.workers is not self._workers

    def run(self, lost: OpenCall) -> OpenCall:
        """It draws the same random numbers, and leaves no trace."""
        calls, weights, made = self._split.calls, self._split.weights, list[OpenCall]()
        anatomy, device, record = weights.anatomy, weights.world.device, lost.call.programs[0].record
        norms = {i for own in anatomy.modules if isinstance(own, private.BatchNorm) for i in anatomy.own_states(own)}
        if weights.attributes.carried or not norms.issuperset(record.findings.written):
            raise LostWorkerError(
                f"A worker was lost before the backward pass of {lost.name}. That call cannot be made again, since it "
                "changes the model. Resume from a checkpoint."
            )
        statistics = [(s.tensor, s.tensor.clone()) for s in weights.local() if s.index in norms and not s.is_parameter]
        calls.on_cached, calls.open_calls.on_open = id, made.append
        with self._switches.applied(), randomness.preserved(device, True), captures.put_back(anatomy.modules, None):
            randomness.restore(device, self._random)
            calls.module(self._path, *self._arguments)
        with torch.no_grad():
            for buffer, values in statistics:
                buffer.data.copy_(values)
        return made[0]
