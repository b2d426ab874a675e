"""Runs the unsplit model for real, forward and backward, with only a few of its weights in memory at a time.

Each parameter has a twin whose storage is empty except while operators use it. Views of it share that storage.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from swaprt.profiler.standins import StandIns, written_by
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs


class Streamed(StandIns):
    def __init__(self, device: torch.device, fetch: Callable[[Tensor], Tensor], room: int) -> None:
        """Weights leave, oldest first, once they take more than `room` bytes."""
        super().__init__(device, True, fetch)
        self._room = room
        self._streamed: dict[int, tuple[Tensor, Tensor]] = {}  # by storage: the original, and all of the twin's memory
        self._present: dict[int, int] = {}  # their sizes, oldest first
        self.coarsest = 0.0  # the machine epsilon of the least precise result

    def twin(self, tensor: Tensor, absent: bool = False) -> Tensor:
        if id(tensor) not in self._twins:
            with private.no_torch_function(), private.no_dispatch_modes():
                if isinstance(tensor, nn.Parameter):
                    memory = torch.empty_like(tensor, device=self.device, requires_grad=False).detach()
                    twin: Tensor = nn.Parameter(memory.data, tensor.requires_grad)  # it counts its own versions
                    vars(twin).update({k: v for k, v in vars(tensor).items() if not k.startswith("_swaprt")})
                    self._streamed[private.storage_id(memory)] = tensor, memory
                    memory.untyped_storage().resize_(0)
                else:
                    twin = self._fetch(tensor).to(self.device, copy=True)
            self._twins[id(tensor)] = tensor, twin
        return self._twins[id(tensor)][1]

    def _needs_twin(self, tensor: Tensor) -> bool:
        return id(tensor) in self._twins

    def bring(self, tensors: Sequence[Tensor]) -> None:
        with private.no_torch_function(), private.no_dispatch_modes():
            needed = {key: self._streamed[key] for key in map(private.storage_id, tensors) if key in self._streamed}
            present = {key for key in needed if self._present.pop(key, None) is not None}
            size = sum(memory.nbytes for _, memory in needed.values())
            while self._present and size + sum(self._present.values()) > self._room:
                del self._present[oldest := next(iter(self._present))]
                self._streamed[oldest][1].untyped_storage().resize_(0)
            for key, (original, memory) in needed.items():
                if key not in present:
                    memory.untyped_storage().resize_(memory.nbytes)
                    memory.copy_(self._fetch(original))
                self._present[key] = memory.nbytes

    def run(self, operator: private.Operator, args: Args, kwargs: Kwargs, forward: bool) -> object:
        self.bring(tree.tensors((args, kwargs)))
        for key in map(private.storage_id, written_by(operator, args, kwargs)):
            self._streamed.pop(key, None)  # it differs from the original now, so it stays
            self._present.pop(key, None)
        result = operator(*args, **kwargs)
        for tensor in tree.tensors(result):
            if tensor.is_floating_point() and tensor.itemsize > 1:
                self.coarsest = max(self.coarsest, torch.finfo(tensor.dtype).eps)
        return result

    def launch(self, _: str, launch: Function, args: Args, kwargs: Kwargs) -> object:
        args, kwargs = self.substitute((args, kwargs))
        self.bring(tree.tensors((args, kwargs)))
        with private.no_torch_function(), private.no_dispatch_modes():
            return launch(*args, **kwargs)

    def _pack(self, tensor: Tensor) -> tuple[Tensor, torch.device]:
        """What backward needs waits on the host."""
        with private.no_torch_function(), private.no_dispatch_modes():
            stays = private.storage_id(tensor) in self._streamed or tensor.is_cpu
            if stays:
                self.bring([tensor])
            return tensor.detach() if stays else tensor.detach().cpu(), tensor.device

    def _unpack(self, packed: tuple[Tensor, torch.device]) -> Tensor:
        self.bring([packed[0]])  # for a kernel that is no operator
        with private.no_torch_function(), private.no_dispatch_modes():
            return packed[0].to(packed[1])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        with private.eager(with_cudnn=True), hooks, self.unmetered():
            yield
