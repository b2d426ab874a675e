"""`swaprt.profile`: the cost of one call, in total and by layer."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from swaprt.errors import UsageError
from swaprt.hooks.calls import intercept
from swaprt.model.anatomy import Anatomy
from swaprt.plan.problem import Work
from swaprt.profiler import isolation
from swaprt.profiler.meter import Meter
from swaprt.profiler.standins import StandIns, no_tensor_swaps
from swaprt.state.snapshot import untouched
from swaprt.support import private, tree
from swaprt.support.signatures import Args, Function, Kwargs
from swaprt.support.sizes import format_bytes, format_count
from swaprt.support.tables import table


@dataclass(repr=False)
class Profile:
    """What one forward and backward pass costs. docs/planning.md defines each field."""

    forward_flops: int = 0
    backward_flops: int = 0
    param_bytes: int = 0
    saved_bytes: int = 0
    output_bytes: int = 0
    forward_temp_bytes: int = 0
    backward_temp_bytes: int = 0
    layers: dict[str, Profile] = field(default_factory=dict)
    uncounted: dict[str, int] = field(default_factory=dict)
    output: Any = None

    def _add(self, work: Work) -> None:
        self.forward_flops += work.forward.flops
        self.backward_flops += work.backward.flops
        self.saved_bytes += work.saved
        self.forward_temp_bytes = max(self.forward_temp_bytes, work.forward_temp)
        self.backward_temp_bytes = max(self.backward_temp_bytes, work.backward_temp)

    def _row(self, name: str) -> list[str]:
        sizes = (
            self.param_bytes,
            self.saved_bytes,
            self.output_bytes,
            self.forward_temp_bytes,
            self.backward_temp_bytes,
        )
        return [name, format_count(self.forward_flops), format_count(self.backward_flops), *map(format_bytes, sizes)]

    def __repr__(self) -> str:
        header = "layer", "fwd FLOPs", "bwd FLOPs", "params", "saved", "output", "fwd temp", "bwd temp"
        text = table(header, [*(layer._row(name) for name, layer in self.layers.items()), self._row("total")])
        missed = ", ".join(f"{name} ×{count}" for name, count in self.uncounted.items())
        return f"{text}\nNot counted: {missed}" if missed else text


def _bytes(value: object) -> int:
    return sum(t.numel() * t.itemsize for t in {id(t): t for t in tree.tensors(value)}.values())


def _without_storage(value: object) -> Any:
    def hollow(t: Tensor) -> Tensor:
        stride = t.stride() if t.layout is torch.strided else torch.empty(t.shape, device="meta").stride()
        return torch.empty_strided(t.shape, stride, dtype=t.dtype, device="meta", requires_grad=t.requires_grad)

    with private.no_torch_function(), private.no_dispatch_modes():
        return tree.map_tensors(hollow, value)


def profile(target: Function, /, *args: object, **kwargs: object) -> Profile:
    """Cost `target(*args, **kwargs)` and its backward pass, without allocating or changing anything."""
    if not callable(target):
        raise UsageError(
            f"profile needs a module, a function or a method as its target, and got a {type(target).__name__}."
        )
    candidates = (target, getattr(target, "__self__", None), *args, *kwargs.values())
    model = next((item for item in candidates if isinstance(item, nn.Module)), None)
    anatomy = Anatomy(nn.Module() if model is None else model)
    if any(nn.parameter.is_lazy(state.tensor) for state in anatomy.states):
        raise UsageError("The model has lazy modules with no shapes yet. Call it once before you profile it.")
    with contextlib.suppress(Exception):  # if the fault is the target's own, the real run shows it
        return _profile(anatomy, target, args, kwargs, real=False)
    return _profile(anatomy, target, args, kwargs, real=True)


def _profile(anatomy: Anatomy, target: Function, args: Args, kwargs: Kwargs, real: bool) -> Profile:
    given = [*tree.tensors((args, kwargs)), *(state.tensor for state in anatomy.states)]
    device = next((t.device for t in given if t.is_cuda), torch.device("cpu"))
    standins = StandIns(device, real)

    def stand_in(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return standins.twin(tensor)
        if real:
            made = torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.detach().clone()
        else:
            made = standins.fake(tensor) if tensor.is_meta or tensor.is_floating_point() else tensor.clone()
        return made.requires_grad_().clone() if tensor.requires_grad else made  # in-place targets need a non-leaf

    total = Profile()
    owners: list[tuple[Profile, Work]] = []
    running: list[str] = []

    def around(name: str) -> Function:
        def call_layer(module: nn.Module, call: Function, args: Args, kwargs: Kwargs) -> Any:
            if running or private.in_backward():
                return call(*args, **kwargs)
            layer = total.layers.setdefault(name, Profile(param_bytes=_bytes(list(module.parameters()))))
            owners.append((layer, meter.next_part()))
            running.append(name)
            output = call(*args, **kwargs)
            running.clear()
            meter.next_part()
            layer.output, layer.output_bytes = _without_storage(output), layer.output_bytes + _bytes(output)
            return output

        return call_layer

    with contextlib.ExitStack() as stack:
        for name, module in anatomy.layers(frozenset()).items():
            stack.enter_context(intercept(module, around(name), runtime=True))
        stack.enter_context(untouched(anatomy, device))
        stack.enter_context(no_tensor_swaps())
        standins.install(anatomy.modules)
        stack.enter_context(isolation.restored(target, (args, kwargs)))
        args, kwargs = tree.map_tensors(stand_in, (args, kwargs))
        meter = Meter(standins, [state.tensor for state in anatomy.states])
        with meter.running():
            with standins:
                output = target(*args, **kwargs)
            outputs = [t for t in tree.tensors(output) if t.requires_grad]
            loss = getattr(output, "loss", output.get("loss") if isinstance(output, dict) else None)
            meter.backward([loss] if isinstance(loss, Tensor) else outputs)
    for layer, work in owners:
        layer._add(work)
    for work in meter.parts:
        total._add(work)
    total.param_bytes = _bytes(standins.parameters())
    total.output, total.output_bytes = _without_storage(output), _bytes(output)
    total.uncounted = dict(meter.uncounted)
    return total
